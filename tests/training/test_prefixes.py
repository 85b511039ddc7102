"""Shared prefixes: finding them, packing by them, and training on them once."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support.batch_jobs import write_rows
from tests.support.mtp import headed
from tests.support.zoo import ZOO, random_ids, tiny
from tests.training.reading import Reader
from tests.training.setups import CHATML, metrics, run, weights
from unpad.nn.packed_reference import checked_parents
from unpad.training.batches import Batch, BatchSchedule, split_between_ranks
from unpad.training.config import TrainConfig
from unpad.training.distributed import DistributedEnv
from unpad.training.folder import CheckpointWriter
from unpad.training.initial_model import InitialModel
from unpad.training.prefixes import Forest
from unpad.training.trainer import Trainer

CPU = torch.device("cpu")


def answered(prompt, answer):
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def distinct_prefixes(sequences):
    return len({tuple(ids[: at + 1]) for ids in sequences for at in range(len(ids))})


# The trunk is longer than any window, and some segments are shorter than a convolution.
TRUNK = random_ids(45)
TREE = [
    answered(TRUNK, [5, 6, 7, 8]),
    answered([9], [10, 11]),
    answered(TRUNK, [5, 12]),
    answered([*TRUNK, 5, 6], [13] * 20),
    answered(TRUNK[:2], [14, 15, 16]),
    answered(TRUNK[:20], TRUNK[20:30]),  # it ends inside another
    answered(TRUNK, [5, 12]),
]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=7), min_size=1))
def test_a_forest_holds_each_prefix_once_and_spells_each_sequence(sequences):
    forest = Forest.of([np.array(ids, np.int32) for ids in sequences])
    assert len(forest.tokens) == distinct_prefixes(sequences)
    parents = checked_parents(torch.tensor(forest.parents), torch.tensor(forest.offsets))
    owners, segments = forest.paths()
    for index, (ids, rows) in enumerate(zip(sequences, forest.rows, strict=True)):
        path = segments[owners == index].tolist()
        assert [parents[segment] for segment in path] == [-1, *path[:-1]]
        assert [r for s in path for r in range(*forest.offsets[s : s + 2])] == rows.tolist()
        assert forest.tokens[rows].tolist() == ids
        assert forest.positions[rows].tolist() == list(range(len(ids)))


@pytest.mark.parametrize("seed", range(10))
def test_steps_keep_their_budget_and_use_each_sequence_once(read, seed):
    draw = random.Random(seed)

    def ids(most):
        return draw.choices(range(4, 7), k=draw.randint(1, most))

    systems = [ids(30) for _ in range(3)]
    prompts = [draw.choice(systems) + ids(15) for _ in range(draw.randint(1, 20))]
    corpus = read([answered(draw.choice(prompts), ids(19)) for _ in range(60)])
    steps = [step for _, step in BatchSchedule(corpus, 64, seed, epochs=1, steps=None).remaining(0)]
    assert sorted(index for step in steps for index in step) == list(range(60))
    for step in steps:
        batch = Batch.of(corpus, step, CPU)
        assert len(batch.tokens) <= 64 and len(batch.targets) <= 64
        parts = [part for rank in split_between_ranks(corpus, step, 2, 40) for part in rank]
        assert sorted(index for part in parts for index in part) == sorted(step)
        assert all(len(Batch.of(corpus, p, CPU).tokens) <= 40 for p in parts if len(p) > 1)


def test_answers_to_one_prompt_meet_in_a_step_wherever_they_are_in_the_file(read):
    prompts = [[4 + at] * 30 for at in range(20)]
    corpus = read([answered(prompt, [40 + at] * 5) for at in range(4) for prompt in prompts])
    steps = BatchSchedule(corpus, 100, 0, epochs=1, steps=None).remaining(0)
    assert [len(Batch.of(corpus, step, CPU).tokens) for _, step in steps] == [100] * 10


def test_a_prompt_with_more_answers_than_fit_a_step_gets_them_mixed(read):
    corpus = read([answered([4] * 10, [5 + at // 100, 10 + at % 100]) for at in range(200)])
    for _, step in BatchSchedule(corpus, 50, 0, epochs=1, steps=None).remaining(0):
        assert 0.3 <= np.mean(np.array(step) < 100) <= 0.7


def test_a_system_prompt_takes_room_once_in_a_step(read):
    rows = [{"system": "x" * 200, "user": f"{at:03}", "assistant": "a mat"} for at in range(64)]
    corpus = read(rows)
    assert corpus.lengths.min() > 200
    assert BatchSchedule(corpus, 1024, 0, epochs=1, steps=None).steps <= 3


def test_a_chat_whose_template_drops_reasoning_holds_its_history_once(tmp_path):
    earlier = "m.content if loop.last else m.content.split('</think>')[-1]"
    read = Reader(tmp_path, template=CHATML.replace("m.content", earlier))
    turn = [("user", "the cat sat"), ("assistant", "<think>un happy</think>on a mat")]
    chat = [{"role": role, "content": text} for role, text in turn * 4]
    corpus = read([{"messages": chat}, {"text": "dog"}])
    budget = distinct_prefixes([corpus.tokens(index) for index in range(4)])
    assert len(corpus) == 5 and budget < 0.7 * corpus.lengths.sum()
    steps = BatchSchedule(corpus, budget + 8, 0, epochs=1, steps=None).remaining(0)
    assert any({0, 1, 2, 3} <= set(step) for _, step in steps)
    assert len(Batch.of(corpus, range(4), CPU).tokens) == budget


def test_a_prompt_is_held_out_with_all_its_answers(read):
    corpus = read([answered([4 + at % 25] * 3, [50 + at]) for at in range(100)])
    kept, held = ({side.tokens(at)[0] for at in range(len(side))} for side in corpus.split(0.2, 0))
    assert len(held) == 5 and not kept & held


def gradients(folder, corpus, **options):
    config = TrainConfig(str(folder), (), folder / "unused", max_grad_norm=0, **options)
    trainer = Trainer(InitialModel.open(config).model, config, DistributedEnv(CPU))
    losses, _ = trainer.find_gradients(corpus, list(range(len(corpus))), 0)
    return losses, {name: parameter.grad for name, parameter in trainer.trained.items()}


def assert_as_separate(folder, corpus, **options):
    """tests/models/test_training.py holds separate sequences to transformers."""
    assert len(Batch.of(corpus, range(len(TREE)), CPU).tokens) == 45 + 4 + 3 + 1 + 20 + 3
    expected_losses, expected = gradients(folder, replace(corpus, shares=False), **options)
    losses, found = gradients(folder, corpus, **options)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    scale = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 2e-4 * gradient.norm() + 1e-6 * scale, name


def without_dropout(config):
    config.update({key: 0.0 for key in config if key.endswith("pdrop")})


@pytest.mark.parametrize("name", ZOO)
def test_every_family_has_the_gradients_of_separate_sequences(name, read):
    assert_as_separate(tiny(name).edited(without_dropout).folder, read(TREE))


@pytest.mark.parametrize("options", [{"recompute": True}, {"micro_batch_tokens": 60}])
def test_so_do_an_mtp_head_and_the_routers_balancing_loss(options, read):
    model = headed("qwen3_5_moe").edited(lambda config: config.update(router_aux_loss_coef=0.5))
    assert_as_separate(model.folder, read(TREE), mtp_weight=0.4, **options)


def test_metrics_count_a_shared_token_once(checkpoint, tmp_path):
    data = write_rows(tmp_path / "ids.jsonl", TREE)
    ours = run(checkpoint("llama"), data, tmp_path / "out")
    total = sum(len(row["input_ids"]) for row in TREE)
    assert (ours.series("tokens"), ours.series("shared_tokens")) == ([76], [total - 76])
    assert ours.summary.sharing_saved == pytest.approx(1 - 76 / total)


def test_a_run_from_before_there_were_trees_keeps_its_steps(checkpoint, tmp_path, monkeypatch):
    data, model = write_rows(tmp_path / "ids.jsonl", TREE), checkpoint("llama")
    options = {"epochs": 2, "batch_tokens": 100, "holdout": 0.2, "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "legacy_arithmetic", lambda self: True)
        whole = run(model, data, tmp_path / "whole", **options)
        run(model, data, tmp_path / "begun", stop_after=1, **options)
    assert whole.summary.steps > 4 and not whole.series("shared_tokens")
    path = tmp_path / "begun/training.json"
    record = json.loads(path.read_text())
    del record["arithmetic_version"], record["run"]["--objective"], record["run"]["--beta"]
    path.write_text(json.dumps(record))
    run(model, data, tmp_path / "begun", **options)
    assert metrics(tmp_path / "begun") == metrics(tmp_path / "whole")
    assert_close(weights(tmp_path / "begun"), weights(tmp_path / "whole"), rtol=0, atol=0)
