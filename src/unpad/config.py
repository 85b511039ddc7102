"""The arguments of an LLM. They are checked before anything is downloaded or read."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from unpad.errors import OptionError, UnsupportedError
from unpad.options import (
    BOOLEAN,
    Default,
    check_options,
    choice,
    integer,
    one_of,
    option,
    show,
    text,
)
from unpad.sizes import parse_bytes

MAX_THREADS = 1024
MAX_STEP_TOKENS = 65536
MAX_GRAPHS = 4096
MAX_ADAPTERS = 256
STEP_TOKENS, BUCKET_SIZE = Default(512), Default(128)
MAX_CONTEXT = 1 << 24  # past this, float32 cannot tell positions apart
DRAFT_METHODS = ("auto", "ngram", "mtp", "self", "none")  # any other `draft` names a draft model

Source = str | os.PathLike[str]  # a hub id, a folder or a file
Quant = Literal["q8_0", "q4_0", "Q8_0", "Q4_0"]
KVDtype = Literal["float16", "float32", "q8_0"]
BackendName = Literal["auto", "native", "torch"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]


def model_name(source: str) -> str:
    """What requests call a model: its hub id, or the last part of its path."""
    return os.path.basename(os.path.abspath(source)) if os.path.exists(source) else source


def _quant(name: str, value: Any) -> str:
    return one_of(name, value.lower() if isinstance(value, str) else value, ("q8_0", "q4_0"))


def _device(name: str, value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", str(value)):  # str takes a torch.device too
        raise OptionError(f'{name} must be "auto", "cpu", "cuda" or "cuda:N", not {show(value)}')
    return str(value)


def _draft(name: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | None) or value == "":
        methods = ", ".join(f'"{method}"' for method in DRAFT_METHODS[:-1])
        raise OptionError(f"{name} must be {methods}, a model or None, not {show(value)}")
    return None if value == "none" else value


def _size(name: str, value: Any) -> int:
    return parse_bytes(value, name)


def _path(name: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise OptionError(f"{name} must be a path, not {show(value)}")
    return path


def _folder(name: str, value: Any) -> str:
    """Absolute, since the program may change its working folder."""
    return os.path.abspath(os.path.expanduser(_path(name, value)))


def _adapters(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(it, str) and it for it in value):
        raise OptionError(f"{name} must map names to folders or hub ids, not {show(value)}")
    if len(value) > MAX_ADAPTERS:
        raise OptionError(f"{name} may hold up to {MAX_ADAPTERS}, not {len(value):,}")
    return {key: _path(f"the adapter {key!r:.80}", source) for key, source in value.items()}


@dataclass(frozen=True)
class EngineConfig:
    quant: str | None = option(
        None, text("TYPE", _quant), "Quantise at load: q8_0 or q4_0. Default: as stored."
    )
    kv_dtype: str = option(
        "float16", choice(*get_args(KVDtype)), "Type of the KV cache: float16, float32 or q8_0."
    )
    device: str = option("auto", text("NAME", _device), "auto, cpu, cuda or cuda:N.")
    backend: str = option("auto", choice(*get_args(BackendName)), "auto, native or torch.")
    dtype: str = option(
        "auto", choice(*get_args(Dtype)), "Type to compute in: auto, bfloat16, float16 or float32."
    )
    threads: int | None = option(
        None, integer(1, MAX_THREADS), "CPU threads. Default: the cores that this process may use."
    )
    context: int | None = option(
        None, integer(1, MAX_CONTEXT), "Longest sequence. Default: the model's, if memory allows."
    )
    memory: int | None = option(None, text("SIZE", _size), "Budget, in bytes or as 6GiB.")
    step_tokens: int = option(
        STEP_TOKENS,
        integer(1, MAX_STEP_TOKENS),
        "Most tokens in one step. Default: 512, or up to 8,192 on a GPU.",
    )
    prefix_cache: bool = option(True, BOOLEAN, "Reuse the KV cache of prompts that start alike.")
    cache_dir: str | None = option(
        None, text("DIR", _folder), "Keep the prefix cache in this folder, across restarts."
    )
    cache_dir_size: int = option(
        "10GiB", text("SIZE", _size), "The most to keep in that folder. Default: 10GiB."
    )
    draft: Source | None = option(
        "auto",
        text("NAME", _draft),
        "Speculative decoding: auto, ngram, mtp, self, a model or none.",
    )
    adapters: Mapping[str, str] | None = option(
        None, text("NAME=PATH", _adapters), "PEFT LoRA adapters, which requests choose by name."
    )
    adapter: str | None = option(
        None, text("PATH", _path), "A PEFT LoRA adapter that is on unless a request names another."
    )
    tensor_parallel: int = option(1, integer(1, 1024), "Devices to split the model over.")
    bucket_size: int = option(
        BUCKET_SIZE,
        integer(1, MAX_CONTEXT),
        "A CUDA graph's context is a multiple of this many tokens. Default: doubling from 128.",
    )
    max_graphs: int = option(64, integer(0, MAX_GRAPHS), "Most CUDA graphs to keep; 0 uses none.")
    warm_up: bool = option(False, BOOLEAN, "Capture CUDA graphs at load, not when first needed.")
    tokenizer: Source | None = option(
        None, text("MODEL"), "Take the tokenizer from another checkpoint."
    )
    chat_template: str | None = option(
        None, text("TEMPLATE"), "Jinja source, or its file, in place of the model's chat template."
    )
    mmproj: str | None = option(
        None, text("FILE", _path), "A GGUF model's vision tower. Default: the one beside it."
    )
    image_tokens: int | None = option(
        None, integer(1, MAX_CONTEXT), "Most tokens for one image; a larger one is scaled down."
    )
    random_weights: bool = option(
        False, BOOLEAN, "Run the model's shape on random weights, for timing."
    )
    # Not an option. The baseline of `unpad bench`: torch decode attends over the whole context.
    unbucketed: bool = False
    # Not an option. This model's part of the free memory, if it is loaded with others.
    free_memory: int | None = None

    def __post_init__(self) -> None:
        check_options(self)
        if self.cache_dir and not self.prefix_cache:
            raise OptionError("cache_dir keeps the prefix cache, so it needs prefix_cache=True")
        if self.cache_dir and self.tensor_parallel > 1:
            raise UnsupportedError("cache_dir does not support tensor_parallel; leave one out")
