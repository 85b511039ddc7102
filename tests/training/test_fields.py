"""Every field of a row works, or the user is told."""

import json
import random
import re

import pytest

from tests.training.reading import CHAT, FILES
from unpad.errors import DataError

SYSTEM, QUESTION, ANSWER = CHAT[:3]
PAIR = {"prompt": "Hi", "completion": " there"}


def sequences(corpus):
    return [corpus.sequence(index).tolist() for index in range(len(corpus))]


@pytest.mark.parametrize("name", FILES)
def test_padding_is_removed_and_all_masks_apply_together(read, name):
    draw, rows, expected = random.Random(0), [], []
    masks = ["completion_mask", "assistant_masks", "labels"]
    for _ in range(60):
        size, left, right = draw.randint(2, 9), draw.randint(0, 3), draw.randint(0, 3)
        ids = draw.choices([1, 5, 6], k=size)  # 1 is also the padding
        row = {"input_ids": [1] * left + ids + [1] * right}
        row["attention_mask"] = [0] * left + [1] * size + [0] * right
        targets = [False] + [True] * (size - 1)
        for mask in draw.sample(masks, draw.randint(0, 3)):
            marks = [int(draw.random() < 0.8) for _ in row["input_ids"]]
            targets = [t and bool(mark) for t, mark in zip(targets, marks[left:], strict=False)]
            labels = [
                id_ if mark else -100 for id_, mark in zip(row["input_ids"], marks, strict=True)
            ]
            row[mask] = labels if mask == "labels" else marks
        rows.append(row)
        expected += [list(zip(ids, targets, strict=True))] * any(targets)
    assert sequences(read(rows, name)) == expected
    assert not read.warnings


def test_masks_may_be_booleans_or_floats_and_padding_may_be_any_id(read):
    row = {"input_ids": [-1, 5, 6, 7.0], "attention_mask": [False, True, True, True]}
    corpus = read([row | {"Loss mask": [1.0, 1.0, 0.0, 1.0], "labels": [9, 5, 6, 7]}])
    assert sequences(corpus) == [[(5, False), (6, False), (7, True)]]


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": [1, 0, 1, 2, 0, 1]},
        {"position_ids": [0, 1, 2, 3, 0, 1]},
        {"seq_lengths": [3, 2]},
        {"seq_lengths": [4, 2]},
        {"attention_mask": [0, 1, 1, 1, 2, 2]},
    ],
)
def test_a_packed_row_is_split_into_its_sequences(read, packing):
    row = {"input_ids": [1, 11, 12, 13, 21, 22], "attention_mask": [0, 1, 1, 1, 1, 1]} | packing
    assert read([row]).digest == read([{"input_ids": [11, 12, 13]}, {"input_ids": [21, 22]}]).digest


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "row",
    [
        {"system": "be a cat", "messages": [QUESTION, ANSWER]},
        {"system": "be a cat", "messages": CHAT[:3]},
        {"system": "", "messages": CHAT[:3]},
        {
            "system_prompt": "be a cat",
            "conversations": [
                {"from": "human", "value": "sat on"},
                {"from": "gpt", "value": "a mat"},
            ],
        },
        {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
        {"prompt": [QUESTION], "completion": "a mat", "system": "be a cat"},
        {"prompt": [QUESTION], "completion": CHAT[:3]},
        {"System": "be a cat", "Instruction": "sat on", "Input": "", "Output": "a mat"},
        {"system": "be a cat", "instruction": "", "input": "sat on", "response": "a mat"},
    ],
)
def test_each_layout_of_a_chat_gives_the_same_tokens(read, row, name):
    expected = read([{"messages": CHAT[:3]}]).digest
    assert read([row], name).digest == expected
    assert not read.warnings


def test_an_instruction_is_joined_to_its_input_after_its_history(read):
    row = {
        "instruction": "a",
        "input": "mat",
        "output": "the dog",
        "history": [["sat on", "a mat"]],
    }
    chat = [QUESTION, ANSWER, {"role": "user", "content": "a\n\nmat"}, CHAT[4]]
    assert read([row]).digest == read([{"messages": chat}]).digest


def test_a_system_field_beside_another_system_message_comes_first(read):
    [text] = read.texts(read([{"system": "the dog", "messages": CHAT[:3]}]))
    assert text.startswith("<|im_start|>system\nthe dog\n\nbe a cat<|im_end|>")
    assert "joined" in read.warnings
    corpus = read([{"system": "the dog", "messages": CHAT[:3]}], columns="system=")
    assert "dog" not in read.texts(corpus)[0] and len(read.messages) == 1


def test_only_the_completion_of_a_chat_is_learnt(read):
    corpus = read([{"prompt": CHAT[:4], "completion": CHAT[4:]}])
    assert read.learnt(corpus) == ["the dog<|im_end|>"]
    expected = read.peer.apply_chat_template(CHAT, return_dict=False)
    assert corpus.sequence(0)["token"].tolist() == expected


def test_a_completion_that_only_looks_like_messages_stays_text(read):
    text = json.dumps([ANSWER])
    assert read.learnt(read([{"prompt": "As JSON:", "completion": text}])) == [f"{text}</s>"]


@pytest.mark.parametrize(
    "mark",
    [{"weight": "0"}, {"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}],
)
def test_other_marks_leave_an_answer_out(read, mark):
    chat = [*CHAT[:2], ANSWER | mark, CHAT[3], CHAT[4] | {"weight": 1}]
    for name in ("data.jsonl", "data.parquet")[: 1 + (mark != {"weight": "0"})]:
        assert read.learnt(read([{"messages": chat}], name)) == ["the dog<|im_end|>"]
        assert not read.warnings


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("yes", "no"), [(True, False), ("TRUE", " FALSE"), (1, 0), (1.0, 0.0), (1, -1), ("Yes", "no")]
)
def test_a_rejected_answer_is_not_learnt(read, name, yes, no):
    rows = [PAIR | {"label": yes}, {"prompt": "Hi", "completion": " Go away.", "label": no}, PAIR]
    assert read.learnt(read(rows, name)) == [" there</s>"] * 2
    assert "1 row left out as rejected answers: 'label' is false" in read.warnings


def test_gaps_and_decimal_commas_do_not_hide_a_mark(read):
    assert len(read([PAIR | {"label": label} for label in (1, 0, "n/a")], "data.csv")) == 2
    assert len(read([PAIR | {"weight": weight} for weight in ("1,0", "0,0")], "data.csv")) == 1
    assert len(read([{"messages": [QUESTION, ANSWER | {"weight": float("nan")}]}])) == 1


def test_a_label_that_is_no_verdict_leaves_nothing_out(read):
    classes = [PAIR | {"label": number} for number in range(3)]
    assert len(read(classes)) == 3 and "whatever 'label' says" in read.warnings
    assert len(read([{"text": "a cat", "label": 0}])) == 1 and "'label' is ignored" in read.warnings
    assert len(read(classes[:1], columns="label=")) == 1 and not read.warnings
    answers = read([{"prompt": "Is it? ", "label": "false"}], columns="completion=label")
    assert read.learnt(answers) == ["false</s>"]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (PAIR | {"system": "be a cat"}, "'system' is ignored.*user=prompt,assistant=completion"),
        (PAIR | {"tools": [{"name": "f"}]}, "'tools' is ignored"),
        (PAIR | {"weight": 0.5}, "'weight' is neither 0 nor 1"),
        (PAIR | {"sample_weight": 0}, "1 row left out: 'sample_weight' is 0"),
        ({"messages": CHAT, "chosen": CHAT, "rejected": CHAT}, "--objective dpo trains on"),
        ({"messages": CHAT, "reasoning": "hmm"}, "'reasoning' is ignored"),
        ({"messages": [QUESTION, ANSWER | {"weight": 2}]}, "weight is neither 0 nor 1"),
        ({"messages": [QUESTION | {"weight": 1}, ANSWER]}, "weight on a user message"),
        ({"text": "a", "instruction": "b", "output": "c"}, "instruction=instruction,output=output"),
        ({"text": "a", "input_ids": [5, 6], "labels": [-100, 6]}, "input_ids=input_ids"),
        ({"user": "a", "assistant": "b", "input": "c"}, "'input' is ignored"),
    ],
)
def test_what_would_change_the_result_gets_a_warning(read, row, said):
    read([PAIR, row])
    assert re.search(said, read.warnings) and "line 2" in read.warnings


def test_other_fields_are_listed_and_a_misspelt_column_is_reported(read):
    row = {"id": 1, "messages": CHAT, "source": "web", "blank": None}
    read([row, row])
    assert read.messages[1].endswith("fields that are not used: 'source'") and not read.warnings
    read([row], columns="system=sytem")
    assert "nothing under 'sytem'" in read.warnings


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, 6], "attention_mask": [1]}, "'attention_mask' has 1 items"),
        ({"input_ids": [5, 6], "completion_mask": [0, 2]}, "only 0 and 1"),
        ({"input_ids": [5, 6], "loss_mask": [0, 0.5]}, "whole numbers"),
        ({"input_ids": [5, 6], "position_ids": [0, 7]}, "skips positions"),
        ({"input_ids": [5, 6], "seq_lengths": [3]}, "add up"),
        ({"input_ids": "[5 6]"}, "not a JSON list"),
        ({"prompt": "[{'role': 'user'}\n {'role': 'user'}]", "completion": "a"}, "not a JSON list"),
        ({"prompt": [QUESTION, ANSWER], "completion": [QUESTION]}, "no answer"),
        ({"messages": [QUESTION, ANSWER | {"weight": "high"}]}, "must be 0 or 1"),
        ({"messages": [QUESTION, ANSWER | {"value": "a dog"}]}, "two values"),
        ({"messages": CHAT, "chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "must be a JSON object"),
    ],
)
def test_a_field_that_cannot_work_is_refused(read, row, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        read([row])


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"history": "the cat sat"}, "history"),
        ({"history": ["c"]}, "history"),
        ({"system": True}, "system"),
        ({"functions": "maths"}, "functions"),
        ({"enable_thinking": "auto"}, "enable_thinking"),
        ({"messages": [QUESTION, ANSWER | {"training": "v1"}]}, "training"),
    ],
)
def test_a_field_that_only_has_a_parts_name_is_ignored_with_a_warning(read, more, name):
    row = {"user": "sat on", "assistant": "a mat"}
    assert read([row]).digest == read([row | more]).digest
    assert f"'{name}' is ignored" in read.warnings


def test_a_history_and_a_system_field_may_hold_messages(read):
    expected, turn = read([{"messages": CHAT}]).digest, {"user": "a mat", "assistant": "the dog"}
    for system in (SYSTEM, [SYSTEM], [{"type": "text", "text": "be a cat"}]):
        assert read([turn | {"system": system, "history": CHAT[1:3]}]).digest == expected


@pytest.mark.parametrize("prompt", ['[{"from": "Oslo"}]', '[{"role": "user", "content": "a"}] So:'])
def test_a_prompt_that_only_begins_like_messages_is_text(read, prompt):
    [text] = read.texts(read([{"prompt": prompt, "completion": " a mat"}]))
    assert text == f"<s>{prompt} a mat</s>"


def test_an_untrained_call_may_have_broken_arguments(read):
    call = {"type": "function", "function": {"name": "f", "arguments": "city=Oslo"}}
    mistake = {"role": "assistant", "tool_calls": [call], "weight": 0}
    corpus = read(
        [{"messages": [QUESTION, mistake, {"role": "tool", "content": "no"}, ANSWER]}],
        max_length=5000,
    )
    assert read.learnt(corpus) == ["a mat<|im_end|>"]
