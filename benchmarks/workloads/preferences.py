"""DPO on prompts of 400 tokens and answers of 50: against TRL, and against unpad without trees.

A sample is all the work that one epoch does for a step's pairs: the reference's log-probabilities,
and then the optimiser step.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.models import HYBRID, SMOLLM2, checkpoint_folder
from benchmarks.workload import Contender, Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError

PROMPT_TOKENS, ANSWER_TOKENS = 400, 50
BETA, LEARNING_RATE = 0.1, 1e-6
HYBRID_LAYERS = 4  # a sixth of Qwen3.5-0.8B's; SmolLM2's vocabulary is a fifth of its

Folder = Callable[[Setup], Path]


def _rows(pairs: int) -> list[dict[str, str]]:
    """Of words that are one token each. EOS is an answer's last token."""
    from transformers import AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(SMOLLM2), random.Random(0)
    words = [tokenizer.decode([token]) for token in range(1000, 5000)]
    words = [w for w in words if w[0] == " " and w[1:].isalpha() and len(tokenizer.encode(w)) == 1]
    counts = {"prompt": PROMPT_TOKENS, "chosen": ANSWER_TOKENS - 1, "rejected": ANSWER_TOKENS - 1}
    return [
        {part: "".join(draw.choices(words, k=count)) for part, count in counts.items()}
        for _ in range(pairs)
    ]


def _smollm2(setup: Setup) -> Path:
    return checkpoint_folder(setup.workspace, "135m")


def _hybrid(setup: Setup) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder = setup.workspace.folder / f"hybrid-{HYBRID_LAYERS}-layers"
    if not folder.exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**HYBRID | {"num_hidden_layers": HYBRID_LAYERS})
        with setup.workspace.creating(folder) as partial_folder:
            AutoModelForCausalLM.from_config(config).save_pretrained(partial_folder)
            AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(partial_folder)
    return folder


def _sampler(
    name: str, pairs: int, score: Callable[[], None], step: Callable[[], float]
) -> Sampler:
    """The first step warms up. Its gradient's norm shows that all do the same work."""
    later: list[float] = []

    def sample() -> float:
        started = time.perf_counter()
        score()
        scored = time.perf_counter()
        step()
        ended = time.perf_counter()
        later.append(60 * pairs / (ended - scored))
        return 60 * pairs / (ended - started)

    return Sampler(sample, f"first gradient norm {step():.3f}", {f"{name}-later-epochs": later})


@contextmanager
def _ours(
    name: str, folder: Folder, pairs: int, setup: Setup, *, trees: bool = True
) -> Iterator[Sampler]:
    import torch

    from unpad.training.config import TrainConfig
    from unpad.training.corpus import read_corpus
    from unpad.training.distributed import DistributedEnv
    from unpad.training.examples import Columns, ExampleTokenizer
    from unpad.training.initial_model import InitialModel
    from unpad.training.trainer import Trainer

    torch.set_num_threads(setup.threads)
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "pairs.jsonl"), Path(scratch, "unused")
        data.write_text("\n".join(map(json.dumps, _rows(pairs))))
        config = TrainConfig(str(folder(setup)), (data,), out, beta=BETA)
        initial = InitialModel.open(config)
        corpus = read_corpus(
            config.data,
            ExampleTokenizer(initial.tokenizer, initial.eos, Columns(None)),
            config,
            max_length=config.batch_tokens,
            vocab_size=initial.model.vocab_size,
            tell=lambda message: None,
        )
    assert set(corpus.lengths) == {PROMPT_TOKENS + ANSWER_TOKENS}
    corpus, indices = replace(corpus, shares=trees), list(range(len(corpus)))
    trainer = Trainer(initial.model, config, DistributedEnv(torch.device("cpu")))

    def score() -> None:
        corpus.reference[:] = trainer.log_probabilities(corpus, indices)

    def step() -> float:
        _, norm = trainer.find_gradients(corpus, indices, 0)
        trainer.update(LEARNING_RATE)
        return norm

    score()
    yield _sampler(name, pairs, score, step)


@contextmanager
def _trl(name: str, pairs: int, setup: Setup) -> Iterator[Sampler]:
    """The calls that `DPOTrainer.train` makes for a step, without its loop and its logging."""
    if not find_spec("trl"):
        raise BenchmarkError("this workload needs TRL: pip install trl")
    import torch
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    torch.set_num_threads(setup.threads)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = DPOConfig(
            scratch,
            model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            precompute_ref_log_probs=True,
            per_device_train_batch_size=1,  # faster on a CPU than several pairs in a pass
            gradient_accumulation_steps=pairs,
            optim="adamw_torch_fused",
            beta=BETA,
            learning_rate=LEARNING_RATE,
        )
        trainer = DPOTrainer(
            str(_smollm2(setup)),
            args=arguments,
            train_dataset=Dataset.from_list(_rows(pairs)),
        )
        model, passes = trainer.model, list(trainer.get_train_dataloader())
        optimiser = trainer.create_optimizer()
        trainer.current_gradient_accumulation_steps = len(passes)

        def score() -> None:
            for inputs in passes:
                found = trainer.compute_ref_log_probs(model, inputs)
                inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = found

        def step() -> float:
            for inputs in passes:
                trainer.training_step(model, inputs)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
            optimiser.step()
            model.zero_grad()
            return float(norm)

        yield _sampler(name, pairs, score, step)


def _workload(name: str, ours: Contender, peers: dict[str, Contender], ratio: float) -> Workload:
    targets = (Target("ratio", ratio),)
    later = Workload(f"{name}-later-epochs", "pairs/min", ours, peers, targets)
    return Workload(name, "pairs/min", ours, peers, targets, beside=(later,))


def _against_trl(name: str, pairs: int) -> Workload:
    ours = partial(_ours, name, _smollm2, pairs)
    return _workload(name, ours, {"TRL": partial(_trl, name, pairs)}, 2.5)


def _against_packing(name: str, pairs: int) -> Workload:
    ours = partial(_ours, name, _hybrid, pairs)
    return _workload(name, ours, {"unpad, without trees": partial(ours, trees=False)}, 1.6)


WORKLOADS = [_against_trl("train-dpo-135m", 2), _against_packing("train-dpo-hybrid", 2)]
