"""Peak memory of `unpad batch` against the length of its input."""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.workload import Sampler, Setup, Workload
from benchmarks.workspace import BenchmarkError, note

# The child reports its own peak, since the one that `wait4` gives includes its parent's.
_MEASURED = """
import atexit, unpad.cli
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
unpad.cli.main()
"""


def _peak_mib(rows: int) -> float:
    from tests.support.zoo import VOCAB, tiny  # so small that the job's own memory shows

    model, chance = tiny("llama").folder, random.Random(0)
    prefixes = [chance.choices(range(VOCAB), k=40) for _ in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with data.open("w") as file:
            for _ in range(rows):
                prompt = chance.choice(prefixes) + chance.choices(range(VOCAB), k=4)
                print(json.dumps({"prompt": prompt}), file=file)
        command = [sys.executable, "-c", _MEASURED, "batch", str(model), str(data), "--out"]
        command += [str(out), "--max-new-tokens", "2", "--threads", "1"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode or out.read_bytes().count(b"\n") != rows:
            raise BenchmarkError(f"unpad batch failed:\n{done.stderr}")
    note("  " + done.stderr.splitlines()[-1])
    return int(done.stdout) / 1024


@contextmanager
def peak_memory(rows: int, setup: Setup) -> Iterator[Sampler]:
    yield Sampler(partial(_peak_mib, rows), "one thread")


WORKLOADS = [
    Workload(
        f"batch-job-memory-{rows // 1000}k",
        "MiB",
        partial(peak_memory, rows),
        {},
        lower_is_better=True,
        timed=False,
    )
    for rows in (10_000, 100_000)
]
