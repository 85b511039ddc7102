"""unpad against itself: with fewer threads, with too many, and beside a busy program."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from benchmarks.engines.ours import timed
from benchmarks.tasks import Decode, Prompt, Task
from benchmarks.workload import Sampler, Setup, Target, Workload

TASKS = {"prompt": Prompt("135m-q8_0", 512), "decode": Decode("135m-q8_0", 64)}


def _with_threads(factor: float, task: Task, setup: Setup) -> AbstractContextManager[Sampler]:
    return timed(task, replace(setup, threads=max(1, int(factor * setup.threads))))


@contextmanager
def _beside_a_busy_program(task: Task, setup: Setup) -> Iterator[Sampler]:
    with timed(task, setup) as sampler:

        def sample() -> float:
            with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as neighbour:
                try:
                    return sampler.sample()
                finally:
                    neighbour.kill()

        yield Sampler(sample, sampler.settings)


def _workloads(name: str, task: Task) -> list[Workload]:
    usual = {"unpad, as usual": partial(timed, task)}
    half = {"unpad, half the threads": partial(_with_threads, 0.5, task)}
    scaling = (Target("ratio", 1.9),) if isinstance(task, Prompt) else ()
    return [
        Workload(f"threads-scaling-{name}", "tok/s", partial(timed, task), half, scaling),
        Workload(f"threads-fourfold-{name}", "tok/s", partial(_with_threads, 4, task), usual),
        Workload(
            f"threads-neighbour-{name}", "tok/s", partial(_beside_a_busy_program, task), usual
        ),
    ]


WORKLOADS = [workload for name, task in TASKS.items() for workload in _workloads(name, task)]
