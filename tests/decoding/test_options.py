"""An option or a checkpoint's default works, or the user is told."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import unpad
from tests.support.decoding import END, TEXT_VOCAB, assert_same_outputs, reference, speaking
from unpad.checkpoint import defaults
from unpad.decoding.options import OPTIONS
from unpad.errors import OptionError
from unpad.hf import AutoModelForCausalLM

PROMPT = [40, 50, 60]
EVEN = list(range(0, TEXT_VOCAB, 2))


@pytest.fixture(scope="module")
def llm():
    with unpad.LLM(speaking("llama").folder, threads=1, kv_dtype="float32") as llm:
        yield llm


@pytest.fixture
def folder_with(tmp_path):
    def make(**fields):
        folder = shutil.copytree(speaking("llama").folder, tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, **fields}))
        return folder

    return make


@pytest.mark.parametrize("beams", [1, 3])
def test_suppressed_tokens_give_transformers_ids(llm, folder_with, beams, caplog):
    options = dict(max_new_tokens=8, num_beams=beams)
    first = llm.generate(PROMPT, suppress_tokens=np.array(EVEN), **options).token_ids[0]
    banned = dict(suppress_tokens=[*EVEN, TEXT_VOCAB + 5], begin_suppress_tokens=[first])
    expected = reference(speaking("llama").model, PROMPT, eos_token_id=[END], **banned, **options)
    model = AutoModelForCausalLM.from_pretrained(folder_with(**banned), threads=1)
    with model.llm as own:
        assert_same_outputs(own.generate(PROMPT, **options), expected)
        assert model.generate(torch.tensor([PROMPT]), **options)[0, 3:].tolist() == expected[0][0]
        free = own.generate(PROMPT, suppress_tokens=[], begin_suppress_tokens=[], **options)
    assert free.token_ids == llm.generate(PROMPT, **options).token_ids != expected[0][0]
    assert not caplog.messages


def test_a_checkpoints_stop_strings_end_the_output(llm, folder_with):
    text = llm.generate(PROMPT, max_new_tokens=8, regex="[a-z ]+").text
    with unpad.LLM(folder_with(stop_strings=text[4:7]), threads=1, kv_dtype="float32") as own:
        stopped = own.generate(PROMPT, max_new_tokens=8, regex="[a-z ]+").text
    assert stopped == text[: text.index(text[4:7])]


def test_defaults_that_are_not_applied_are_named(folder_with, caplog):
    fields = dict(typical_p=0.5, bad_words_ids=[[5, 6]], max_length=20, num_return_sequences=2)
    off = dict(min_length=0, eta_cutoff=0.0, sequence_bias=[], use_cache=False)
    with unpad.LLM(folder_with(**fields, **off), threads=1) as own:
        assert len(own.generate(PROMPT, max_new_tokens=1).outputs) == 1
    [message] = caplog.messages
    assert [name for name in fields | off if name in message] == list(fields)


def test_every_field_of_transformers_is_applied_or_named_or_changes_no_token():
    harmless = (
        "cache", "compile", "output_", "return_", "assistant", "lookbehind", "lookup", "use_mtp",
        "speculation", "matching", "batching", "chunk", "low_memory", "pad_", "decoder_start",
        "version", "_from_", "_commit", "_original",
    )  # fmt: skip
    fields = vars(transformers.GenerationConfig()).keys() - {
        *defaults._EXPECTED,
        *defaults._UNAPPLIED,
    }
    assert [name for name in fields if not any(word in name for word in harmless)] == []


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (dict(top_p=0.9), "top_p has no effect without sampling; pass a temperature."),
        (dict(top_k=5, min_p=0.1, num_beams=2), "top_k and min_p have no effect"),
        (dict(temperature=0.5, do_sample=False), "temperature has no effect"),
        (
            dict(length_penalty=2, early_stopping=True),
            "early_stopping have no effect without beams",
        ),
        (dict(eos_token_id=5, ignore_eos=True), "eos_token_id has no effect"),
        (dict(top_p=0.9, temperature=0.5), None),
        (dict(top_p=0.9, temperature=0), None),
        (dict(top_p=1, length_penalty=1, seed=3), None),
    ],
)
def test_an_option_with_no_effect_gets_one_warning(llm, caplog, options, warning):
    llm.generate([PROMPT, PROMPT], max_new_tokens=1, **options)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    "way", [{}, dict(temperature=1, num_return_sequences=2), dict(num_beams=2)]
)
def test_a_finished_constraint_ends_before_min_new_tokens(llm, way):
    options = dict(min_new_tokens=90, max_new_tokens=300, **way)
    result = llm.generate("a", json_schema={"const": {"ok": True}}, **options)
    assert (result.parsed, result.finish_reason) == ({"ok": True}, "stop")
    for constraint in (dict(regex="ok"), dict(choices=["ok"])):
        result = llm.generate("a", **constraint, **options)
        assert (result.text, result.finish_reason) == ("ok", "stop")
    longer = llm.generate("a", regex="7+", logit_bias={END: 99}, **options | {"min_new_tokens": 3})
    assert longer.text == "777"


@pytest.mark.parametrize(
    "way", [dict(temperature=1, num_return_sequences=2), dict(num_beams=2), {}]
)
@pytest.mark.parametrize(
    "ban",
    [
        dict(logit_bias=dict.fromkeys(range(TEXT_VOCAB), -math.inf)),
        dict(suppress_tokens=range(TEXT_VOCAB)),
        dict(choices=["a"], no_repeat_ngram_size=1),
        dict(regex="a", eos_token_id=list(range(TEXT_VOCAB))),
    ],
)
def test_banning_every_token_is_an_option_error(llm, ban, way):
    with pytest.raises(OptionError, match="ban every token"):
        llm.generate("a", **ban, **way)


def test_beams_limit_the_eos_ids(llm):
    with pytest.raises(OptionError, match="500 ids; with 128 beams the limit is 64"):
        llm.generate("a", num_beams=128, eos_token_id=EVEN)


def test_no_strange_value_escapes_as_another_error(llm):
    deep = []
    for _ in range(5000):
        deep = [deep]
    huge, array = 10**5000, np.array(["never", "a"])
    strange = [huge, array, np.array(1.5), np.zeros((2, 2)), deep, math.nan, object, b"\xff", 1j]
    values = [it for odd in strange for it in (odd, [odd], {"a": odd}, {1: odd})] + [{huge: 1}]
    refused = 0
    for name in OPTIONS:
        for value in values:
            try:
                llm.generate("a", **{"max_new_tokens": 0, name: value})
            except unpad.UnpadError:
                refused += 1
    assert refused > 0.95 * len(OPTIONS) * len(values)
