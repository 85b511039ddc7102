"""What unpad spends outside its kernels: Python, start-up and scratch memory."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import unpad
from benchmarks.engines.ours import random_prompts, seconds_to_generate, warm_llm
from benchmarks.models import gguf_file
from benchmarks.workload import Contender, Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError

MODEL = "135m-q8_0"
SHORT_CONTEXT, LONG_CONTEXT = 2048, 131072


@contextmanager
def python_share(setup: Setup) -> Iterator[Sampler]:
    with warm_llm(MODEL, setup) as llm:
        prompts = random_prompts(llm, 1, 1)

        def sample() -> float:
            before = llm.stats.backend_seconds
            seconds = seconds_to_generate(llm, prompts, 128)
            return 100 * (1 - (llm.stats.backend_seconds - before) / seconds)

        yield Sampler(sample, llm.description)


@contextmanager
def first_token(setup: Setup) -> Iterator[Sampler]:
    model = str(gguf_file(setup.workspace, MODEL))
    command = [sys.executable, "-m", "unpad", "generate", model, "The capital of France is"]
    command += ["--max-new-tokens", "1", "--threads", str(setup.threads)]

    def sample() -> float:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            _, errors = process.communicate()
        if process.returncode:
            raise BenchmarkError(f"unpad generate failed:\n{errors.decode(errors='replace')}")
        return seconds

    sample()  # fills the system's file cache and Python's bytecode cache
    yield Sampler(sample)


def _compute_mib(setup: Setup, context: int) -> float:
    model = str(gguf_file(setup.workspace, MODEL))
    with unpad.LLM(model, threads=setup.threads, context=context, step_tokens=512) as llm:
        if llm.context != context:
            raise BenchmarkError(f"a context of {context} was lowered to {llm.context}")
        return llm.plan.compute / 2**20


@contextmanager
def compute_memory(setup: Setup) -> Iterator[Sampler]:
    yield Sampler(lambda: _compute_mib(setup, LONG_CONTEXT))


@contextmanager
def compute_growth(setup: Setup) -> Iterator[Sampler]:
    yield Sampler(lambda: _compute_mib(setup, LONG_CONTEXT) - _compute_mib(setup, SHORT_CONTEXT))


def _under(name: str, ours: Contender, bound: float, unit: str, timed: bool = True) -> Workload:
    target = Target("value", bound, at_most=True)
    return Workload(f"{name}-{MODEL}", unit, ours, {}, (target,), lower_is_better=True, timed=timed)


WORKLOADS = [
    _under("python-share", python_share, 5, "%"),
    _under("first-token", first_token, 1, "s"),
    _under("compute-memory", compute_memory, 12, "MiB", timed=False),
    _under("compute-growth", compute_growth, 1, "MiB", timed=False),
]
