"""Whole-model training against transformers: one optimiser step on the same weights and rows.

`train-gsm8k-*` tunes SmolLM2-135M on GSM8K's answers. In `train-model-*`, each model is a sixth of
a well-known one, in layers and in vocabulary, so that the head keeps its share of the work and the
slowest peer finishes.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.models import checkpoint_folder
from benchmarks.workload import Sampler, Setup, Target, Workload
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

GSM8K_STEPS, GSM8K_ROWS = 8, 8  # transformers' default batch: about 1,300 tokens
LORA_RANK = 16

Rows = list[dict[str, list[int]]]  # with input_ids and labels
Passes = list[dict[str, list[list[int]]]]


@dataclass(frozen=True)
class _Job:
    folder: Path
    steps: list[Rows]  # every contender takes them in turn
    lora_rank: int | None = None


_Jobs = Callable[[Setup, Path], _Job]  # given a scratch folder


def _small_job(kind: str, setup: Setup, scratch: Path) -> _Job:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCAB_SIZE, initializer_range=0.02, **CONFIGS[kind]
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
    draw = random.Random(0)
    rows = [draw.choices(range(VOCAB_SIZE), k=length) for length in LENGTHS]
    return _Job(scratch, [[{"input_ids": row, "labels": [-100, *row[1:]]} for row in rows]])


def _gsm8k_job(lora_rank: int | None, setup: Setup, scratch: Path) -> _Job:
    import transformers

    assert setup.questions
    folder, count = checkpoint_folder(setup.workspace, "135m"), GSM8K_STEPS * GSM8K_ROWS
    try:
        lines = setup.questions.read_text(encoding="utf-8").splitlines()[:count]
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, lines)]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchmarkError('--questions: each line needs a "question" and an "answer"') from error
    if len(pairs) < count:
        raise BenchmarkError(f"--questions: {setup.questions} has fewer than {count} lines")
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), []
    for question, answer in pairs:
        prompt = tokenizer.encode(f"{question}\n")
        targets = [*tokenizer.encode(answer), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + targets, "labels": [-100] * len(prompt) + targets})
    return _Job(
        folder, [rows[at : at + GSM8K_ROWS] for at in range(0, count, GSM8K_ROWS)], lora_rank
    )


def _sampler(job: _Job, step: Callable[[int], float]) -> Sampler:
    """The first step warms up, and its loss shows that all contenders do the same work."""
    numbers = cycle(range(len(job.steps)))

    def sample() -> float:
        number, started = next(numbers), time.perf_counter()
        step(number)
        seconds = time.perf_counter() - started
        return sum(len(row["input_ids"]) for row in job.steps[number]) / seconds

    return Sampler(sample, f"first loss {step(next(numbers)):.4f}")


@contextmanager
def _ours(jobs: _Jobs, setup: Setup) -> Iterator[Sampler]:
    import torch

    from unpad.training.config import TrainConfig
    from unpad.training.corpus import read_corpus
    from unpad.training.distributed import DistributedEnv
    from unpad.training.examples import Columns, ExampleTokenizer
    from unpad.training.initial_model import InitialModel
    from unpad.training.trainer import Trainer

    torch.set_num_threads(setup.threads)
    with tempfile.TemporaryDirectory() as scratch:
        job, data = jobs(setup, Path(scratch)), Path(scratch, "rows.jsonl")
        data.write_text("\n".join(json.dumps(row) for rows in job.steps for row in rows))
        options = TrainConfig(
            str(job.folder), (data,), Path(scratch, "unused"), lora_rank=job.lora_rank
        )
        model = InitialModel.open(options).model
        trainer = Trainer(model, options, DistributedEnv(torch.device("cpu")))
        corpus = read_corpus(
            options.data,
            ExampleTokenizer(None, None, Columns(None)),
            options,
            max_length=options.batch_tokens,
            vocab_size=model.vocab_size,
            tell=lambda message: None,
        )

    def step(number: int) -> float:
        size = len(job.steps[0])
        indices = list(range(number * size, (number + 1) * size))
        losses, _ = trainer.find_gradients(corpus, indices, number)
        trainer.update(LEARNING_RATE)
        return losses["loss"]

    yield _sampler(job, step)


def _one_at_a_time(rows: Rows) -> Passes:
    return [{name: [values] for name, values in row.items()} for row in rows]


def _padded(rows: Rows) -> Passes:
    # Padding on the right needs no mask in a causal model, and attention is faster without one.
    def filled(name: str, value: int) -> list[list[int]]:
        longest = max(len(row[name]) for row in rows)
        return [row[name] + [value] * (longest - len(row[name])) for row in rows]

    return [{"input_ids": filled("input_ids", 0), "labels": filled("labels", -100)}]


def _flattened(rows: Rows) -> Passes:
    """As DataCollatorWithFlattening packs. Only attention honours it: a scan would leak."""
    joined = {name: [[value for row in rows for value in row[name]]] for name in rows[0]}
    return [joined | {"position_ids": [[at for row in rows for at in range(len(row["labels"]))]]}]


@contextmanager
def _transformers(
    jobs: _Jobs, collate: Callable[[Rows], Passes], setup: Setup
) -> Iterator[Sampler]:
    import torch
    import transformers

    torch.set_num_threads(setup.threads)
    with tempfile.TemporaryDirectory() as scratch:
        job = jobs(setup, Path(scratch))
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            job.folder, dtype=torch.float32, use_cache=False
        ).train()
    if model.config.model_type == "mamba" and not find_spec("mambapy"):
        raise BenchmarkError("transformers' fastest Mamba needs mambapy: pip install mambapy")
    if job.lora_rank:
        import peft

        lora = peft.LoraConfig(
            r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def step(number: int) -> float:
        total, rows = 0.0, job.steps[number]
        targets = sum(label >= 0 for row in rows for label in row["labels"])
        for part in collate(rows):
            tensors = {name: torch.tensor(values) for name, values in part.items()}
            loss = model(**tensors).loss * ((tensors["labels"] >= 0).sum() / targets)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return total

    yield _sampler(job, step)


_BATCHINGS = {"one row at a time": _one_at_a_time, "padded": _padded, "flattened": _flattened}
# Padded, transformers' Mamba needs gigabytes and is several times slower than row by row.
_PEERS = {"llama": 3, "mamba": 1, "mamba2": 2}

WORKLOADS = [
    Workload(
        f"train-model-{kind}",
        "tokens/s",
        partial(_ours, partial(_small_job, kind)),
        {
            f"transformers, {name}": partial(_transformers, partial(_small_job, kind), collate)
            for name, collate in list(_BATCHINGS.items())[:count]
        },
    )
    for kind, count in _PEERS.items()
]
WORKLOADS += [
    Workload(
        f"train-gsm8k-{name}",
        "tokens/s",
        partial(_ours, partial(_gsm8k_job, rank)),
        {"transformers, flattened": partial(_transformers, partial(_gsm8k_job, rank), _flattened)},
        (Target("ratio", 1.8),),
        needs="questions",
    )
    for name, rank in (("full", None), ("lora", LORA_RANK))
]
