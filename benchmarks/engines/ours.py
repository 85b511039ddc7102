"""unpad, through its public interface: its times include scheduling, sampling and text."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import unpad
from benchmarks.models import gguf_file
from benchmarks.tasks import Decode, Prompt, Task
from benchmarks.workload import Sampler, Setup
from benchmarks.workspace import BenchmarkError

GREEDY: dict[str, Any] = {"do_sample": False, "ignore_eos": True}


@contextmanager
def warm_llm(model: str, setup: Setup, **arguments: Any) -> Iterator["unpad.LLM"]:
    path = str(gguf_file(setup.workspace, model))
    # Greedy output after random tokens soon loops, and drafts would skip most of its steps.
    arguments = {"prefix_cache": False, "draft": None, **arguments}
    with unpad.LLM(path, threads=setup.threads, **arguments) as llm:
        llm.generate(list(range(16)), max_new_tokens=2, **GREEDY)
        yield llm


def random_prompts(llm: "unpad.LLM", count: int, tokens: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(llm.vocab_size), k=tokens) for _ in range(count)]


def seconds_to_generate(
    llm: "unpad.LLM", prompts: list[list[int]], new_tokens: int, cached: int = 0, **options: Any
) -> float:
    start = time.perf_counter()
    results = llm.generate(prompts, max_new_tokens=new_tokens, **GREEDY, **options)
    seconds = time.perf_counter() - start
    if any(len(r.token_ids) != new_tokens or r.usage.cached_tokens != cached for r in results):
        raise BenchmarkError("unpad did less work than the workload asks for")
    return seconds


@contextmanager
def timed(task: Task, setup: Setup) -> Iterator[Sampler]:
    depth = task.depth if isinstance(task, Decode | Prompt) else 0
    # At depth the clock starts at the first token, so the prefix cache saves untimed work.
    with warm_llm(task.model, setup, prefix_cache=depth > 0) as llm:
        rounds = task.rounds(setup)
        first = next(task.rounds(setup))
        if depth:
            llm.generate(first.prompts[0][:depth], max_new_tokens=1, **GREEDY)

        def at_depth() -> float:
            new_tokens = first.new_tokens + 1
            pieces = iter(llm.stream(first.prompts[0], max_new_tokens=new_tokens, **GREEDY))
            next(pieces)
            start = time.perf_counter()
            tokens = sum(len(piece.token_ids) for piece in pieces)
            return tokens / (time.perf_counter() - start)

        def whole() -> float:
            work = next(rounds)
            seconds = seconds_to_generate(
                llm, work.prompts, work.new_tokens, depth, num_beams=work.beams
            )
            return work.counted / seconds

        yield Sampler(at_depth if depth and isinstance(task, Decode) else whole, llm.description)
