"""unpad, through its public interface: its times include scheduling, sampling and text."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import unpad
from benchmarks.models import gguf_file
from benchmarks.tasks import Batch, Decode, Prompt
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


def seconds_to_generate(llm: "unpad.LLM", prompts: list[list[int]], new_tokens: int) -> float:
    start = time.perf_counter()
    results = llm.generate(prompts, max_new_tokens=new_tokens, **GREEDY)
    seconds = time.perf_counter() - start
    if any(len(r.token_ids) != new_tokens or r.usage.cached_tokens for r in results):
        raise BenchmarkError("unpad did less work than the workload asks for")
    return seconds


@contextmanager
def decode(task: Decode, setup: Setup) -> Iterator[Sampler]:
    # The clock starts at the first token, so the prefix cache only spares the untimed prompt.
    with warm_llm(task.model, setup, prefix_cache=task.depth > 0) as llm:
        [prompt] = random_prompts(llm, 1, max(task.depth, 1))

        def at_depth() -> float:
            pieces = iter(llm.stream(prompt, max_new_tokens=task.tokens + 1, **GREEDY))
            next(pieces)
            start = time.perf_counter()
            tokens = sum(len(piece.token_ids) for piece in pieces)
            return tokens / (time.perf_counter() - start)

        def from_empty() -> float:
            return task.tokens / seconds_to_generate(llm, [prompt], task.tokens)

        yield Sampler(at_depth if task.depth else from_empty, llm.description)


@contextmanager
def prompt(task: Prompt, setup: Setup) -> Iterator[Sampler]:
    with warm_llm(task.model, setup) as llm:
        prompts = random_prompts(llm, 1, task.tokens)
        yield Sampler(lambda: task.tokens / seconds_to_generate(llm, prompts, 1), llm.description)


@contextmanager
def batch(task: Batch, setup: Setup) -> Iterator[Sampler]:
    with warm_llm(task.model, setup) as llm:
        prompts = random_prompts(llm, task.sequences, task.prompt_tokens)
        tokens = task.sequences * task.new_tokens
        yield Sampler(
            lambda: tokens / seconds_to_generate(llm, prompts, task.new_tokens), llm.description
        )


RUNNERS: dict[type, Callable[[Any, Setup], AbstractContextManager[Sampler]]] = {
    Decode: decode,
    Prompt: prompt,
    Batch: batch,
}
