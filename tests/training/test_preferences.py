"""DPO: the rows that it reads, and its loss against the paper's formula and against TRL."""

import copy
import random
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from tests.support.batch_jobs import write_rows
from tests.training.reading import FILES
from tests.training.setups import metrics, preference_rows, run, weights
from unpad.errors import DataError, OptionError
from unpad.training.trainer import Trainer


def said(role, text):
    return [{"role": role, "content": text}]


ASKED = [*said("user", "the cat"), *said("assistant", "ran"), *said("user", "sat on")]
GOOD, BAD = said("assistant", "a mat"), said("assistant", "a dog ran")
CHATS = {"prompt": ASKED, "chosen": GOOD, "rejected": BAD}
TEXTS = {"prompt": "the cat sat on", "chosen": " a mat", "rejected": " the dog ran"}
ROWS = [CHATS, TEXTS, TEXTS | {"rejected": " un"}, *preference_rows(3)]


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "preferences.jsonl", preference_rows(12))


def log_probability(model, tokenizer, row, side):
    """Of all that follows the prompt, as TRL tokenizes it."""
    if isinstance(prompt := row["prompt"], str):
        before, ids = tokenizer.encode(prompt), tokenizer.encode(prompt + row[side] + "</s>")
    else:
        options = {"return_dict": False}
        before = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **options)
        ids = tokenizer.apply_chat_template(prompt + row[side], **options)
    scores = model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1)
    return sum(scores[at - 1, ids[at]] for at in range(len(before), len(ids)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("mamba2", {"micro_batch_tokens": 30, "recompute": True})],
)
def test_steps_follow_the_formula(checkpoint, read, kind, options, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "out"
    options = options | {"beta": 0.3, "schedule": "constant", "max_grad_norm": 0}
    ours = run(checkpoint(kind), data, out, steps=3, learning_rate=3e-4, **options)

    def preferences(model):
        sides = (
            torch.stack([log_probability(model, read.peer, row, side) for row in ROWS])
            for side in ("chosen", "rejected")
        )
        return torch.sub(*sides)

    peer = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(kind))
    reference = preferences(copy.deepcopy(peer)).detach()
    optimiser = torch.optim.AdamW(peer.parameters(), 3e-4, weight_decay=0)
    for entry in ours.entries:
        margins = 0.3 * (preferences(peer) - reference)
        loss = -logsigmoid(margins).mean()
        loss.backward()
        expected = {
            "loss": loss,
            "reward_accuracy": (margins > 0).float().mean(),
            "reward_margin": margins.mean(),
            "gradient_norm": torch.nn.utils.clip_grad_norm_(peer.parameters(), torch.inf),
        }
        for name, value in expected.items():
            assert entry[name] == pytest.approx(value.item(), rel=5e-4), name
        optimiser.step()
        optimiser.zero_grad()
    assert ours.series("reward_accuracy") == [0, 1, 1]


# Each step's loss, gradient norm and mean margin under TRL 1.21's DPOTrainer, in float32, with all
# rows in one batch and a constant learning rate of 3e-3.
FROM_TRL = {
    "texts": (
        [TEXTS, TEXTS | {"prompt": "un"}],
        [(0.693147, 3.019546, 0.0), (0.560134, 2.378011, 0.286512), (0.460434, 1.737409, 0.537105)],
    ),
    "chats": (
        [CHATS, {"prompt": ASKED[:1], "chosen": BAD, "rejected": ASKED[1:2]}],
        [(0.693147, 0.994077, 0.0), (0.648192, 0.875169, 0.092147), (0.612995, 0.62583, 0.16788)],
    ),
    "whole chats": (
        [{"chosen": ASKED + GOOD, "rejected": ASKED + BAD}],
        [(0.693147, 1.769873, 0.0), (0.608965, 1.608264, 0.176109), (0.53683, 1.356992, 0.341681)],
    ),
}


@pytest.mark.parametrize(("rows", "expected"), FROM_TRL.values(), ids=FROM_TRL)
def test_steps_are_those_that_trl_took(rows, expected, tmp_path):
    model, data = Path(__file__).parents[1] / "released/model", tmp_path / "rows.jsonl"
    ours = run(model, write_rows(data, rows), tmp_path / "out", steps=3, schedule="constant")
    found = [(it["loss"], it["gradient_norm"], it["reward_margin"]) for it in ours.entries]
    assert found == [pytest.approx(step, rel=1e-4, abs=1e-5) for step in expected]


def test_a_prompt_counts_once_and_nothing_drops_out(checkpoint, read, tmp_path):
    model = checkpoint("gpt2", resid_pdrop=0.1)
    (entry,) = run(model, write_rows(tmp_path / "rows.jsonl", [TEXTS]), tmp_path / "out").entries
    prompt = len(read.peer.encode(TEXTS["prompt"]))
    answers = sum(len(read.peer.encode(TEXTS[side])) for side in ("chosen", "rejected"))
    assert (entry["tokens"], entry["targets"]) == (prompt + answers, answers)
    assert entry["reward_margin"] == 0


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_reference_is_computed_once_and_kept_across_a_resume(
    checkpoint, data, lora_rank, tmp_path, monkeypatch
):
    scored, score = [], Trainer.log_probabilities
    monkeypatch.setattr(
        Trainer, "log_probabilities", lambda *given: scored.extend(given[2]) or score(*given)
    )
    model, whole, broken = checkpoint("llama"), tmp_path / "whole", tmp_path / "broken"
    options = {"epochs": 2, "batch_tokens": 80, "holdout": 0.25, "lora_rank": lora_rank}
    run(model, data, broken, stop_after=1, objective="dpo", **options)
    with pytest.raises(OptionError, match=r"--beta was 0\.1"):
        run(model, data, broken, resume=True, beta=0.2, **options)
    summary = run(model, data, broken, resume=True, **options).summary
    assert len(scored) == 24 and summary.held_out_reward_accuracy is not None
    run(model, data, whole, **options)
    assert metrics(broken) == metrics(whole)
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)


def test_other_held_out_pairs_are_scored_by_the_initial_model(checkpoint, data, tmp_path):
    one, other = (
        write_rows(tmp_path / f"{at}.jsonl", [row]) for at, row in enumerate([TEXTS, CHATS])
    )
    model = checkpoint("llama")
    run(model, data, tmp_path / "a", steps=2, stop_after=1, eval_data=one)
    resumed = run(model, data, tmp_path / "a", steps=2, resume=True, eval_data=other)
    assert (
        resumed.entries[-1]
        == run(model, data, tmp_path / "b", steps=2, eval_data=other).entries[-1]
    )


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "row",
    [
        CHATS,
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "sat on", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": ASKED, "chosen": "a mat", "rejected": "a dog ran"},
        {"conversations": ASKED, "chosen": GOOD[0], "rejected": BAD[0]},
        {"instruction": "sat on", "history": ASKED[:2], "chosen": "a mat", "rejected": "a dog ran"},
    ],
)
def test_each_layout_of_a_chat_gives_the_same_pair(read, row, name):
    corpus = read([row], name)
    assert corpus.paired and not read.warnings
    render = read.peer.apply_chat_template
    assert read.texts(corpus) == [render(ASKED + it, tokenize=False) for it in (GOOD, BAD)]
    assert read.learnt(corpus) == ["a mat<|im_end|>\n", "a dog ran<|im_end|>\n"]


def test_texts_without_a_prompt_are_scored_from_the_word_in_which_they_part(read):
    corpus = read([{"chosen": "the cat sat on a mat", "rejected": "the cat sad"}])
    assert read.learnt(corpus) == [" sat on a mat</s>", " sad</s>"]


@pytest.mark.parametrize("seed", range(5))
def test_both_answers_follow_the_same_tokens_wherever_the_prompt_ends(read, seed):
    draw, whole = random.Random(seed), "the unhappy cat sat on a mat"
    cuts = [draw.randrange(1, len(whole)) for _ in range(10)]
    corpus = read([{"prompt": whole[:c], "chosen": whole[c:], "rejected": "happy"} for c in cuts])
    for at, cut in enumerate(cuts):
        chosen, rejected = (corpus.sequence(2 * at + side) for side in (0, 1))
        assert (chosen[~chosen["target"]] == rejected[~rejected["target"]]).all()
        assert read.learnt(corpus)[2 * at].endswith(whole[cut:] + "</s>")


def test_columns_name_the_parts_and_make_chats(read):
    row = {"q": "sat on", "better": "a mat", "worse": "dog", "system": "be a cat"}
    corpus = read([row], columns="user=q,chosen=better,rejected=worse")
    chat = [*said("system", "be a cat"), *said("user", "sat on"), *GOOD]
    assert read.texts(corpus)[0] == read.peer.apply_chat_template(chat, tokenize=False)
    read([row], columns="prompt=q,chosen=better,rejected=worse")
    assert "--columns user=q makes chats" in read.warnings


def test_the_objective_decides_how_a_row_with_both_is_read(read):
    row = CHATS | {"messages": ASKED + GOOD}
    assert not read([row]).paired and "--objective dpo" in read.warnings
    assert read([row], objective="dpo").paired and not read.warnings
    corpus = read([CHATS, TEXTS, {"text": "dog"}], objective="sft")
    assert read.learnt(corpus) == ["a mat<|im_end|>", " a mat</s>", "dog</s>"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "b"}, "'prompt', 'chosen', but training needs"),
        (TEXTS | {"rejected": " "}, "'rejected' is empty"),
        (TEXTS | {"chosen": None}, "'chosen' must be text"),
        (TEXTS | {"prompt": ""}, "'prompt' is empty"),
        (CHATS | {"rejected": []}, "'rejected' must be a non-empty list"),
        (
            CHATS | {"chosen": said("assistant", "")},
            "with 'chosen': message 3, an answer, is empty",
        ),
        (CHATS | {"rejected": said("user", "a")}, "'rejected' goes on with a message by the user"),
        (CHATS | {"rejected": said("robot", "a")}, "message 0 of 'rejected' has the unknown role"),
        (CHATS | {"rejected": [*BAD, {"role": "user"}]}, "'rejected': message 4 has no content"),
        ({"chosen": "cat", "rejected": "dog"}, "no prompt"),
        ({"chosen": GOOD, "rejected": BAD}, "no prompt"),
        ({"chosen": ASKED + GOOD, "rejected": ASKED[:2] + said("user", "a") + BAD}, "by the"),
        ({"text": "the cat"}, "the rows before it are pairs"),
    ],
)
def test_a_bad_row_is_named(read, row, cause):
    with pytest.raises(DataError, match=f"line 2.*{cause}"):
        read([TEXTS, row, CHATS])
    assert len(read([TEXTS, row, CHATS], skip_bad_rows=True)) == 4


def test_a_pair_that_teaches_nothing_is_skipped_with_a_warning(read):
    late = {"prompt": "x" * 15, "chosen": "x" * 9 + "y", "rejected": "x" * 9 + "z"}
    cut = TEXTS | {"chosen": "x" * 30}
    corpus = read([cut, TEXTS | {"rejected": TEXTS["chosen"]}, late], max_length=20)
    assert len(corpus) == 2 and corpus.lengths[0] == 20
    assert "are the same (first: " in read.warnings and "line 2" in read.warnings
    assert "do not differ within 20 tokens" in read.warnings and "line 3" in read.warnings


def test_options_that_do_not_fit_the_rows_are_refused(checkpoint, data, pairs, tmp_path):
    model = checkpoint("llama")
    for start, rows, options, message in [
        (model, pairs, {"objective": "dpo"}, "line 1.*needs chosen and rejected"),
        (model, pairs, {"beta": 0.2}, "line 1.*needs chosen and rejected"),
        (model, data, {"objective": "sft", "beta": 0.2}, "--beta is for"),
        (model, data, {"beta": 0.0}, "--beta must be a positive"),
        (model, data, {"eval_data": pairs}, "24 sequences, but the training data has 12 pairs"),
        (model / "config.json", data, {"tokenizer": str(model)}, "MODEL is a config"),
    ]:
        with pytest.raises((DataError, OptionError), match=message):
            run(start, rows, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
