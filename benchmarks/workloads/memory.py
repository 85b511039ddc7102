"""Measured memory against the plan."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.models import gguf_file
from benchmarks.workload import Sampler, Setup, Target, Workload

# In a process of its own, so that the peak is the engine's alone. Distinct prompts overfill the
# pool, and the prefix cache keeps their pages.
FILL_THE_CACHE = """
import re, sys, unpad
llm = unpad.LLM(sys.argv[1], memory=int(sys.argv[2]), context=512, threads=int(sys.argv[3]))
llm.chat([{"role": "user", "content": "Hello"}], max_new_tokens=1)
llm.score(list(range(64)))
for token in range(1, 1000):
    before = llm.stats.cached_bytes
    llm.generate([token] * 511, max_new_tokens=1)
    if llm.stats.cached_bytes <= before:
        break
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
print(1024 * int(peak[1]) / llm.plan.total)
"""


def _plan(setup: Setup, model: str, *flags: object) -> dict[str, int]:
    command = [sys.executable, "-m", "unpad", "plan", gguf_file(setup.workspace, model), "--json"]
    output = subprocess.check_output([*map(str, [*command, "--threads", setup.threads, *flags])])
    return dict(json.loads(output))


@contextmanager
def peak_error(model: str, sequences: int, setup: Setup) -> Iterator[Sampler]:
    plan = _plan(setup, model, "--context", 512)
    memory = plan["least_total"] + (sequences - 1) * plan["cache_for_one_sequence"]
    arguments = map(str, (gguf_file(setup.workspace, model), memory, setup.threads))
    command = [sys.executable, "-c", FILL_THE_CACHE, *arguments]
    yield Sampler(lambda: 100 * abs(float(subprocess.check_output(command)) - 1))


@contextmanager
def compute(context: int, setup: Setup) -> Iterator[Sampler]:
    flags = "--step-tokens", 2048, "--context", context, "--memory", "64GiB"
    yield Sampler(lambda: _plan(setup, "1.7b-q4_k_m", *flags)["compute"] / 2**20)


WORKLOADS = [
    Workload(
        name,
        unit,
        ours,
        {},
        (Target("value", bound, at_most=True),),
        lower_is_better=True,
        timed=False,
    )
    for name, unit, ours, bound in [
        ("peak-memory-135m-q8_0", "% off plan", partial(peak_error, "135m-q8_0", 6), 5),
        ("peak-memory-1.7b-q4_k_m", "% off plan", partial(peak_error, "1.7b-q4_k_m", 1), 5),
        ("compute-memory-1.7b-8k", "MiB", partial(compute, 8192), 128),
        ("compute-memory-1.7b-128k", "MiB", partial(compute, 131072), 128),
    ]
]
