"""The arguments of an LLM, checked before anything is downloaded or read."""

import os
import re
from dataclasses import dataclass

from unpad.decoding.options import one_of, whole_number
from unpad.errors import OptionError

MAX_THREADS = 1024
MAX_STEP_TOKENS = 65536
MAX_GRAPHS = 4096
MAX_CONTEXT = 1 << 24  # past this, float32 cannot tell positions apart
DRAFTERS = ("auto", "ngram", "mtp", "none")  # any other `draft` is a model


@dataclass(frozen=True)
class EngineConfig:
    quant: str | None = None
    kv_dtype: str = "float16"
    device: str = "auto"
    backend: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    context: int | None = None
    memory: int | str | None = None
    step_tokens: int = 512
    prefix_cache: bool = True
    draft: str | os.PathLike[str] | None = "auto"
    tensor_parallel: int = 1
    bucket_size: int = 128
    max_graphs: int = 64
    warm_up: bool = False
    random_weights: bool = False

    def __post_init__(self) -> None:
        one_of("quant", self.quant, (None, "q8_0", "q4_0"))
        one_of("kv_dtype", self.kv_dtype, ("float16", "float32", "q8_0"))
        one_of("backend", self.backend, ("auto", "native", "torch"))
        one_of("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32"))
        one_of("warm_up", self.warm_up, (True, False))
        one_of("prefix_cache", self.prefix_cache, (True, False))
        one_of("random_weights", self.random_weights, (True, False))
        if self.draft == "" or not isinstance(self.draft, str | os.PathLike | None):
            raise OptionError(
                f'draft must be "auto", "ngram", "mtp", a model or None, not {self.draft!r:.60}'
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", str(self.device)):
            raise OptionError(
                f'device must be "auto", "cpu", "cuda" or "cuda:N", not {self.device!r}'
            )
        whole_number("step_tokens", self.step_tokens, 1, MAX_STEP_TOKENS)
        whole_number("tensor_parallel", self.tensor_parallel, 1, 1024)
        whole_number("bucket_size", self.bucket_size, 1, MAX_CONTEXT)
        whole_number("max_graphs", self.max_graphs, 0, MAX_GRAPHS)
        if self.threads is not None:
            whole_number("threads", self.threads, 1, MAX_THREADS)
        if self.context is not None:
            whole_number("context", self.context, 1, MAX_CONTEXT)
