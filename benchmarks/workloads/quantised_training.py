"""LoRA over 4-bit weights: the peak resident memory of a whole `unpad train`, and its speed."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.models import checkpoint_folder, gguf_file
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError

TOKENS, RANK, VOCAB_SIZE = 1024, 16, 49152


@contextmanager
def _ours(name: str, setup: Setup) -> Iterator[Sampler]:
    source = name.removeprefix("qlora-")
    model, _, quant = source.partition("-quant-")
    if quant:
        base = [checkpoint_folder(setup.workspace, model), "--quant", quant]
    else:
        base = [gguf_file(setup.workspace, source)]
    rates: list[float] = []

    def sample() -> float:
        with tempfile.TemporaryDirectory() as scratch:
            data, draw = Path(scratch, "rows.jsonl"), random.Random(0)
            # A short step comes first, so that the optimiser's state exists during the long one.
            rows = [0] * 8, draw.choices(range(1, VOCAB_SIZE), k=TOKENS)
            data.write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
            command = [sys.executable, "-m", "unpad", "train", *base, data]
            command += ["--out", Path(scratch, "out"), "--lora-rank", RANK, "--device", "cpu"]
            command += ["--batch-tokens", TOKENS, "--threads", setup.threads]
            with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise BenchmarkError(f"unpad train failed on {source}")
            last = json.loads(Path(scratch, "out", "metrics.jsonl").read_text().splitlines()[-1])
        if (last["step"], last["tokens"]) != (2, TOKENS):
            raise BenchmarkError("the long row was not the second step")
        rates.append(TOKENS / last["seconds"])
        return usage.ru_maxrss / 2**20

    settings = f"rank {RANK}, {TOKENS:,} tokens a pass"
    yield Sampler(sample, settings, {f"{name}-speed": rates})


WORKLOADS = [
    Workload(
        name,
        "GiB",
        partial(_ours, name),
        {},
        (Target("value", 4, at_most=True),),
        lower_is_better=True,
        timed=False,
        beside=(Workload(f"{name}-speed", "tokens/s", partial(_ours, name), {}),),
    )
    for name in ("qlora-1.7b-quant-q4_0", "qlora-1.7b-q4_k_m")
]
