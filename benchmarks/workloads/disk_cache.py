"""The prefix cache on disk: the first token after a restart, and decode while it is written."""

import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.engines.ours import GREEDY, random_prompts, seconds_to_generate, warm_llm
from benchmarks.workload import Sampler, Setup, Target, Workload

PROMPT_TOKENS = 4096
DECODE_PROMPT_TOKENS, DECODE_TOKENS = 1024, 128


def _drop_from_file_cache(folder: str) -> None:
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def restarted(model: str, setup: Setup) -> Iterator[Sampler]:
    """The cache is in the work folder, since the temporary one may be in memory."""
    with tempfile.TemporaryDirectory(dir=setup.workspace.folder) as folder:
        load = partial(warm_llm, model, setup, prefix_cache=True, cache_dir=folder)
        with load() as llm:
            seconds_to_generate(llm, prompts := random_prompts(llm, 1, PROMPT_TOKENS), 1)
        after_reboot: list[float] = []

        def first_token() -> float:
            with load() as llm:
                return seconds_to_generate(llm, prompts, 1, cached=PROMPT_TOKENS - 1)

        def sample() -> float:
            _drop_from_file_cache(folder)
            after_reboot.append(first_token())
            return first_token()

        yield Sampler(sample, beside={f"disk-reboot-{model}": after_reboot})


@contextmanager
def cold(model: str, setup: Setup) -> Iterator[Sampler]:
    with warm_llm(model, setup) as llm:
        prompts = random_prompts(llm, 1, PROMPT_TOKENS)
        yield Sampler(lambda: seconds_to_generate(llm, prompts, 1))


@contextmanager
def decoding(model: str, writes: bool, setup: Setup) -> Iterator[Sampler]:
    """Each prompt is new, so all of it is written."""
    with (
        tempfile.TemporaryDirectory(dir=setup.workspace.folder) as folder,
        warm_llm(model, setup, prefix_cache=True, cache_dir=folder if writes else None) as llm,
    ):
        rng, prefill = random.Random(0), list[float]()

        def sample() -> float:
            prompt = rng.choices(range(llm.vocab_size), k=DECODE_PROMPT_TOKENS)
            start = time.perf_counter()
            pieces = llm.stream(prompt, max_new_tokens=DECODE_TOKENS + 1, **GREEDY)
            next(pieces)
            prefill.append(DECODE_PROMPT_TOKENS / ((first := time.perf_counter()) - start))
            tokens = sum(len(piece.token_ids) for piece in pieces)
            rate = tokens / (time.perf_counter() - first)
            time.sleep(0.3)  # what is left to write must not slow the other contender
            return rate

        yield Sampler(sample, beside={f"disk-prefill-{model}": prefill})


def _workloads(model: str) -> list[Workload]:
    ours, peers = partial(restarted, model), {"unpad, cold": partial(cold, model)}
    reboot = Workload(f"disk-reboot-{model}", "s", ours, {}, lower_is_better=True)
    writing, plain = partial(decoding, model, True), partial(decoding, model, False)
    in_memory = {"unpad, no cache_dir": plain}
    return [
        Workload(
            f"disk-restart-{model}",
            "s",
            ours,
            peers,
            (Target("ratio", 0.05, at_most=True),),
            lower_is_better=True,
            beside=(reboot,),
        ),
        Workload(
            f"disk-decode-{model}",
            "tok/s",
            writing,
            in_memory,
            (Target("ratio", 0.97),),
            beside=(Workload(f"disk-prefill-{model}", "tok/s", writing, in_memory),),
        ),
    ]


WORKLOADS = [*_workloads("135m-q8_0"), *_workloads("1.7b-q8_0")]
