"""Which tokens of a file are trained on."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.training.reading import CHAT, Reader
from tests.training.setups import CHATML, VOCAB_SIZE
from unpad.errors import DataError, OptionError, TemplateError
from unpad.training import examples
from unpad.training.batches import Batch, BatchSchedule, advice_on_few_steps, split_between_ranks
from unpad.training.columns import Columns
from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus


def test_no_target_crosses_a_boundary(read):
    corpus = read([{"input_ids": [11, 12, 13]}, {"input_ids": [21, 22]}])
    batch = Batch.of(corpus, [0, 1], torch.device("cpu"))
    assert batch.targets.tolist() == [12, 13, 22]
    assert batch.output_rows.tolist() == [0, 1, 3]
    assert (batch.positions.tolist(), batch.offsets.tolist()) == ([0, 1, 2, 0, 1], [0, 3, 5])


def test_labels_mark_targets(read):
    corpus = read([{"input_ids": [11, 12, 13], "labels": [-100, -100, 13]}])
    assert Batch.of(corpus, [0], torch.device("cpu")).targets.tolist() == [13]


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("completion", ["happy", " happy", "happy</s>", "\nhappy"])
def test_the_whole_completion_and_one_eos_are_learnt(tmp_path, sentencepiece, completion):
    read = Reader(tmp_path, sentencepiece=sentencepiece)
    sequence = read([{"prompt": "un", "completion": completion}]).sequence(0)
    assert sequence["token"][~sequence["target"]].tolist() == read.peer.encode("un")
    assert read.peer.decode(sequence["token"][1:]) == f"un{completion.removesuffix('</s>')}</s>"


def test_a_chat_has_transformers_ids_and_only_answers_are_learnt(read):
    corpus = read([{"messages": CHAT}])
    expected = read.peer.apply_chat_template(CHAT, return_dict=False)
    assert corpus.sequence(0)["token"].tolist() == expected
    assert read.learnt(corpus) == ["a mat<|im_end|>the dog<|im_end|>"]


def test_answers_that_the_template_later_rewrites_are_learnt_as_they_were_given(tmp_path):
    forgetful = CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    read = Reader(tmp_path, template=forgetful)
    chat = [*CHAT[1:2], {"role": "assistant", "content": "hmm|a mat"}, *CHAT[3:]]
    assert read.learnt(read([{"messages": chat}])) == ["hmm|a mat<|im_end|>", "the dog<|im_end|>"]


def test_a_system_message_that_moves_to_the_last_question_stays_out_of_the_answers(tmp_path):
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{{ messages[0].content + ': ' if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}<|im_end|></s>{% endif %}{% endfor %}"
    )
    read = Reader(tmp_path, template=moving)
    corpus = read([{"messages": CHAT}])
    assert read.learnt(corpus) == ["a mat<|im_end|></s>", "the dog<|im_end|></s>"]
    prompt = read.tokenizer.encode_chat(CHAT[:-1])
    assert corpus.sequence(1)["token"][: len(prompt)].tolist() == prompt


def test_a_template_without_an_end_of_turn_gets_eos(tmp_path):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"
    read = Reader(tmp_path, template=plain + "{{ 'assistant:' if add_generation_prompt }}")
    assert read.learnt(read([{"messages": CHAT}])) == [" a mat.</s>", " the dog.</s>"]


def test_other_spellings_of_a_chat_give_the_same_tokens(read):
    expected = read([{"messages": CHAT[:3]}]).digest
    names = {"system": "System", "user": "human", "assistant": "gpt"}
    turns = [{"from": names[m["role"]], "value": m["content"]} for m in CHAT[:3]]
    cell = json.dumps(CHAT[:3]).replace('"', '""')
    assert read([{"talk": turns}], columns="messages=talk").digest == expected
    assert read(f'id,Messages\n1,"{cell}"\n', "a.csv").digest == expected
    table = "Title\nsystem;Q;A\nbe a cat;sat on;a mat\n"
    assert read(table, "a.csv", columns="user=q, assistant=a").digest == expected
    assert any("line 1: skipped" in message for message in read.messages)


def test_an_answer_of_weight_zero_is_not_learnt(read):
    chat = [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]
    assert read.learnt(read([{"messages": chat}])) == ["the dog<|im_end|>"]


def test_columns_can_be_joined(read):
    rows = [{"i": "the", "x": "cat", "o": 42}, {"i": "the", "x": "", "o": "a"}]
    clean = [{"prompt": "the\n\ncat", "completion": "42"}, {"prompt": "the", "completion": "a"}]
    assert read(rows, columns="prompt=i+x,completion=o").digest == read(clean).digest


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_each_token_of_a_long_text_is_learnt_once(tmp_path, monkeypatch, sentencepiece):
    read = Reader(tmp_path, sentencepiece=sentencepiece)
    monkeypatch.setattr(examples, "_TEXT_BLOCK", 50)
    text = "the cat sat\non a mat\n\n" * 20 + "end"
    corpus = read(text + "\n", "book.txt", max_length=16)
    assert corpus.lengths.max() == 16
    learnt = corpus.records["token"][corpus.records["target"]]
    assert read.peer.decode(learnt) == text + "</s>"


def test_rows_that_do_not_fit_are_counted_and_reported(read):
    long = " ".join(["cat"] * 30)
    rows = [
        {"prompt": "the", "completion": " cat"},
        {"prompt": "the", "completion": long},
        {"prompt": long, "completion": " cat"},
        {"prompt": long, "completion": " dog"},
        {"text": long},
        {"text": " "},
    ]
    read(rows, max_length=10)
    logged = "\n".join(read.messages)
    for event in (
        "1 row cut",
        "2 rows skipped: no answer",
        "1 row split",
        "1 row skipped: nothing",
    ):
        assert event in logged
    assert "line 3" in logged
    with pytest.raises(DataError, match=r"no tokens to predict.*cuts off every answer"):
        read(rows[2:4], max_length=10)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (None, "null"),
        ({"question": "a", "answer": "b"}, "'question', 'answer'.*--columns"),
        ({"prompt": "a", "completion": None}, "'completion' must be text, but is null"),
        ({"prompt": "a", "completion": float("nan")}, "NaN"),
        ({"prompt": "Total", "completion": ""}, "'completion' is empty"),
        ({"prompt": "a", "completion": None, "text": "a"}, "'completion' must be text"),
        ({"text": ["a"]}, "must be text"),
        ({"text": "\ud800"}, "surrogate"),
        ({"messages": "hello"}, "not a JSON list"),
        ({"messages": []}, "non-empty"),
        ({"messages": ["hi"]}, "role and content"),
        ({"messages": CHAT[:2]}, "no answer"),
        ({"messages": [*CHAT, {"role": "asistant", "content": "a"}]}, "'asistant'"),
        ({"messages": [*CHAT[:2], {"role": "assistant", "content": ""}]}, "empty"),
        ({"input_ids": [1.5, 2]}, "whole numbers"),
        ({"input_ids": [5, 6], "labels": [6, 7]}, "repeat"),
    ],
)
def test_a_bad_row_stops_the_run_unless_skipping_is_asked_for(read, row, cause):
    rows = [{"text": "the cat"}, row, {"text": "a dog"}]
    with pytest.raises(DataError, match=f"data.jsonl, line 2: .*{cause}"):
        read(rows)
    assert len(read(rows, skip_bad_rows=True)) == 2
    assert any("1 row skipped as bad" in message for message in read.messages)


def test_faults_of_the_whole_setup_are_not_blamed_on_rows(tmp_path):
    read = Reader(tmp_path, template=None)
    with pytest.raises(TemplateError, match="no chat template"):
        read([{"messages": CHAT}], skip_bad_rows=True)
    with pytest.raises(DataError, match="line 1: token id 320"):
        read([{"input_ids": [1, VOCAB_SIZE]}])
    with pytest.raises(DataError, match="no rows"):
        read("prompt,completion\n", "a.csv")
    with pytest.raises(OptionError, match="plain text"):
        read("q\ta\nthe\tcat\n", "a.txt", columns="prompt=q,completion=a")
    for columns in ("question", "question=prompt", "prompt=a,prompt=b", "text=a,prompt=b"):
        with pytest.raises(OptionError, match="--columns"):
            Columns(columns)


def test_held_out_sequences_are_not_trained_on(read):
    corpus = read([{"input_ids": [n, n]} for n in range(200)])
    kept, held_out = corpus.split(None, 0)
    assert len(held_out) == 10
    assert sorted([*kept.starts, *held_out.starts]) == corpus.starts.tolist()
    assert corpus.split(0, 0)[1] is None


def corpus_of(lengths):
    """Of sequences with nothing in common."""
    lengths, each = np.array(lengths), np.arange(len(lengths))
    records = np.rec.fromarrays([each.repeat(lengths)], names="token")
    starts = lengths.cumsum() - lengths
    return Corpus(records, starts, lengths, lengths - 1, "", each * 0 + 1, each, each, each * 0.0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 64), min_size=1, max_size=80), st.integers(1, 5), st.integers(1, 64))
def test_every_sequence_is_used_whole_once_an_epoch(lengths, processes, micro_batch_tokens):
    lengths, corpus = np.array(lengths), corpus_of(lengths)
    schedule = BatchSchedule(corpus, 64, 0, epochs=2, steps=None)
    steps = list(schedule.remaining(0))
    assert list(schedule.remaining(1)) == steps[1:]
    for epoch in (1, 2):
        used = [index for number, batch in steps if number == epoch for index in batch]
        assert sorted(used) == list(range(len(lengths)))
    for _, batch in steps:
        assert lengths[batch].sum() <= 64
        shares = split_between_ranks(corpus, batch, processes, micro_batch_tokens)
        micro_batches = [part for share in shares for part in share]
        assert {len(share) for share in shares} == {len(micro_batches) // processes}
        assert sorted(index for part in micro_batches for index in part) == sorted(batch)
        assert all(
            len(part) < 2 or lengths[part].sum() <= micro_batch_tokens for part in micro_batches
        )


def test_batches_fill_their_budget():
    lengths = np.random.RandomState(0).lognormal(4.3, 0.9, 3000).clip(2, 1400).astype(int)
    steps = BatchSchedule(corpus_of(lengths), 2048, 0, epochs=1, steps=None).steps
    assert lengths.sum() / (2048 * steps) > 0.98


@pytest.mark.parametrize("given", [{}, {"steps": 2}, {"epochs": 3, "max_length": 1000}])
@pytest.mark.parametrize("lengths", [[9], [60] * 50, [3000, 20, 20], [100] * 120])
def test_the_advice_on_a_run_of_few_steps_gives_enough_and_cuts_nothing(lengths, given):
    lengths = np.array(lengths).clip(max=given.get("max_length"))

    def advice(options):
        config = TrainConfig("model", (), "out", **options)
        assert config.batch_tokens >= lengths.max()
        limits = {"epochs": config.epochs, "steps": config.steps}
        steps = BatchSchedule(corpus_of(lengths), config.batch_tokens, 0, **limits).steps
        return advice_on_few_steps(steps, corpus_of(lengths), config), steps

    flags = re.findall(r"--(\S+) (\d+)", advice(given)[0])
    warning, steps = advice(given | {name.replace("-", "_"): int(value) for name, value in flags})
    assert warning is None and 40 <= steps < 80
