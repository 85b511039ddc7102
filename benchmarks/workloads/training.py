"""Training Mamba and Mamba-2 on sequences of uneven length. Rates count real tokens alone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import Any

from benchmarks.self_instruct import BATCH, LENGTHS
from benchmarks.tuning import best_settings
from benchmarks.workload import Contender, Sampler, Setup, Target, Workload
from benchmarks.workspace import run

# The peers take seconds over a few rows, and Mamba's are the slower.
PEER_ROWS = {"mamba": 8, "mamba2": 16}


def _blocks(setup: Setup) -> Any:
    import torch

    from benchmarks import mamba_blocks

    torch.set_num_threads(setup.threads)
    return mamba_blocks


def _contender(function: str, kind: str, batches: list[list[int]]) -> Contender:
    @contextmanager
    def start(setup: Setup) -> Iterator[Sampler]:
        yield Sampler(getattr(_blocks(setup), function)(kind, batches))

    return start


def _in_batches(lengths: list[int], rows: int) -> list[list[int]]:
    return [lengths[first : first + rows] for first in range(0, len(lengths), rows)]


def _peer(name: str, kind: str, **choices: tuple[int, ...]) -> Contender:
    """A peer's rows are sorted by length, which gives its batches the least padding."""
    lengths = sorted(LENGTHS[: PEER_ROWS[kind]])
    every = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    candidates = {" ".join(f"{k}={v}" for k, v in one.items()): one for one in every}

    def contender(setup: Setup) -> Any:
        def start(settings: str) -> Any:
            options = dict(candidates[settings])
            batches = _in_batches(lengths, options.pop("rows"))
            return nullcontext(getattr(_blocks(setup), f"{name}_block")(kind, batches, **options))

        return best_settings(f"{name} {kind} block", list(candidates), start, setup)

    return contender


def _memory(kind: str, tokens: int, packed: bool) -> Workload:
    @contextmanager
    def start(setup: Setup) -> Iterator[Sampler]:
        lengths = (LENGTHS * 2 if packed else []) + [tokens]
        command = sys.executable, "-m", "benchmarks.mamba_blocks", kind, setup.threads, tokens
        yield Sampler(lambda: float(run(*command, *lengths).split()[0]))

    name = f"train-{kind}-memory-{tokens // 1000}k{'' if packed else '-unbroken'}"
    return Workload(name, "MiB", start, {}, lower_is_better=True, timed=False)


def _workloads(kind: str, peers: dict[str, Contender], lead: float) -> list[Workload]:
    def race(name: str, batches: list[list[int]], others: Any, *targets: Target) -> Workload:
        ours = _contender("packed_block", kind, batches)
        return Workload(f"train-{kind}-{name}", "tokens/s", ours, others, targets)

    batches, few = _in_batches(LENGTHS, BATCH), [LENGTHS[: PEER_ROWS[kind]]]
    padded = {"padded": _contender("padded_block", kind, batches)}
    projections = {"projections": _contender("projections", kind, batches[:1])}
    unbroken = {"no boundaries": _contender("packed_block", kind, [[sum(batches[0])]])}
    model = _contender("whole_model", kind, [LENGTHS[:8]])
    return [
        race("padding", batches, padded, Target("ratio", 4)),
        race("peers", few, peers, Target("ratio", lead)),
        race("projections", batches[:1], projections, Target("ratio", 0.7)),
        race("boundaries", batches[:1], unbroken, Target("ratio", 0.97)),
        Workload(f"train-{kind}-130m", "tokens/s", model, {}),
        *(_memory(kind, tokens, packed) for packed in (True, False) for tokens in (4000, 40000)),
    ]


_MAMBA_PEERS = {
    "mambapy": _peer("mambapy", "mamba", rows=(1, 2, 4)),
    "transformers": _peer("transformers", "mamba", rows=(1, 2), use_mambapy=(0, 1)),
}
_MAMBA2_PEERS = {
    "transformers": _peer("transformers", "mamba2", rows=(1, 2, 4), chunk_size=(32, 64, 128)),
}
WORKLOADS = [*_workloads("mamba", _MAMBA_PEERS, 4), *_workloads("mamba2", _MAMBA2_PEERS, 2)]
