"""Whole-model training against transformers: one optimiser step on the same weights and rows.

Each model is a sixth of a well-known one, in layers and in vocabulary, so that the head keeps its
share of the work and the slowest peer finishes.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.workload import Sampler, Setup, Workload
from benchmarks.workspace import BenchmarkError

# The mean length of each eighth of Self-Instruct's seed tasks, in SmolLM2's tokens.
LENGTHS = (26, 37, 52, 79, 100, 121, 169, 363)
VOCAB_SIZE = 8192
LEARNING_RATE = 1e-5

_MAMBA = {"hidden_size": 768, "num_hidden_layers": 4, "tie_word_embeddings": True}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {  # SmolLM2-135M
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 5,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
    # mamba-130m and mamba2-130m, with the settings that are fastest in transformers on a CPU
    "mamba": _MAMBA | {"use_mambapy": True},
    "mamba2": _MAMBA | {"num_heads": 24, "n_groups": 1, "chunk_size": 64},
}

Rows = list[list[int]]


def _rows() -> Rows:
    draw = random.Random(0)
    return [draw.choices(range(VOCAB_SIZE), k=length) for length in LENGTHS]


def _new_model(kind: str, setup: Setup) -> Any:
    import torch
    import transformers

    torch.set_num_threads(setup.threads)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCAB_SIZE, initializer_range=0.02, use_cache=False, **CONFIGS[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def _sampler(step: Callable[[], float]) -> Sampler:
    """The first step warms up, and its loss shows that all contenders do the same work."""

    def sample() -> float:
        started = time.perf_counter()
        step()
        return sum(LENGTHS) / (time.perf_counter() - started)

    return Sampler(sample, f"first loss {step():.4f}")


@contextmanager
def _ours(kind: str, setup: Setup) -> Iterator[Sampler]:
    import torch

    from unpad.training.config import TrainConfig
    from unpad.training.corpus import read_corpus
    from unpad.training.distributed import DistributedEnv
    from unpad.training.examples import Columns, ExampleTokenizer
    from unpad.training.initial_model import InitialModel
    from unpad.training.trainer import Trainer

    with tempfile.TemporaryDirectory() as scratch:
        _new_model(kind, setup).save_pretrained(scratch)
        data = Path(scratch, "rows.jsonl")
        data.write_text("\n".join(json.dumps({"input_ids": row}) for row in _rows()))
        options = TrainConfig(scratch, (data,), Path(scratch, "unused"))
        trainer = Trainer(
            InitialModel.open(options).model, options, DistributedEnv(torch.device("cpu"))
        )
        corpus = read_corpus(
            options.data,
            ExampleTokenizer(None, None, Columns(None)),
            options,
            max_length=max(LENGTHS),
            vocab_size=VOCAB_SIZE,
            tell=lambda message: None,
        )

    def step() -> float:
        losses, _ = trainer.find_gradients(corpus, list(range(len(corpus))), 0)
        trainer.update(LEARNING_RATE)
        return losses["loss"]

    yield _sampler(step)


def _one_at_a_time(rows: Rows) -> list[dict[str, Any]]:
    return [{"input_ids": [row], "labels": [row]} for row in rows]


def _padded(rows: Rows) -> list[dict[str, Any]]:
    # Padding on the right needs no mask in a causal model, and attention is faster without one.
    def filled(value: int) -> Rows:
        return [row + [value] * (max(LENGTHS) - len(row)) for row in rows]

    return [{"input_ids": filled(0), "labels": filled(-100)}]


def _flattened(rows: Rows) -> list[dict[str, Any]]:
    """As DataCollatorWithFlattening packs. Only attention honours it: a scan would leak."""
    return [
        {
            "input_ids": [[token for row in rows for token in row]],
            "labels": [[label for row in rows for label in (-100, *row[1:])]],
            "position_ids": [[position for row in rows for position in range(len(row))]],
        }
    ]


@contextmanager
def _transformers(
    kind: str, collate: Callable[[Rows], list[dict[str, Any]]], setup: Setup
) -> Iterator[Sampler]:
    import torch

    if kind == "mamba" and not find_spec("mambapy"):
        raise BenchmarkError("transformers' fastest Mamba needs mambapy: pip install mambapy")
    model = _new_model(kind, setup)
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    passes = [{name: torch.tensor(x) for name, x in part.items()} for part in collate(_rows())]
    targets = sum(LENGTHS) - len(LENGTHS)

    def step() -> float:
        total = 0.0
        for part in passes:
            share = (part["labels"][:, 1:] >= 0).sum() / targets
            loss = model(**part).loss * share
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return total

    yield _sampler(step)


_BATCHINGS = {"one row at a time": _one_at_a_time, "padded": _padded, "flattened": _flattened}
# Padded, transformers' Mamba needs gigabytes and is several times slower than row by row.
_PEERS = {"llama": 3, "mamba": 1, "mamba2": 2}

WORKLOADS = [
    Workload(
        f"train-model-{kind}",
        "tokens/s",
        partial(_ours, kind),
        {
            f"transformers, {name}": partial(_transformers, kind, collate)
            for name, collate in list(_BATCHINGS.items())[:count]
        },
    )
    for kind, count in _PEERS.items()
]
