"""No field that would change the answer is ignored: it works, or the client is told."""

import json

import openai
import pytest

from tests.support.chat_models import CLOCK
from tests.support.servers import HI

ONE = {"const": {"a": 1}}


def text(live, **fields):
    return live.chat(max_tokens=60, extra_body=fields).choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_choice": ["7"]}, 7),
        ({"guided_regex": "7"}, 7),
        ({"guided_json": ONE}, {"a": 1}),
        ({"guided_json": json.dumps(ONE)}, {"a": 1}),
        ({"structured_outputs": {"choice": ["7"], "json": None, "disable_fallback": False}}, 7),
        ({"structured_outputs": {"json": ONE}}, {"a": 1}),
    ],
)
def test_other_servers_constraints_work(plain, fields, expected):
    assert json.loads(text(plain, **fields)) == expected


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"grammar": 'root ::= "a"'}, "response_format"),
        ({"structured_outputs": {"grammar": "a"}}, "response_format"),
        ({"structured_outputs": "json"}, "response_format"),
        ({"guided_regex": "a", "regex": "b"}, "not both"),
        ({"functions": [CLOCK["function"]]}, "tools"),
        ({"function_call": "auto"}, "tool_choice"),
        ({"typical_p": 0.5, "temperature": 1}, "top_p"),
        ({"best_of": 3}, "num_beams"),
        ({"modalities": ["text", "audio"]}, "only text"),
        ({"stop_token_ids": [10**9]}, "token id"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot go with"),
    ],
)
def test_what_cannot_be_done_is_refused_with_what_to_use(plain, fields, advice):
    with pytest.raises(openai.BadRequestError, match=advice):
        text(plain, **fields)


def test_fields_that_change_nothing_pass_and_unknown_ones_are_named(plain):
    body = {"messages": HI, "max_tokens": 2, "temperature": 1, "seed": 0}
    neutral = dict(grammar="", functions=[], typical_p=1.0, mirostat=0, best_of=1, user="me")
    neutral |= dict(guided_regex="", guided_json={}, guided_choice=[])
    _, usual = plain.json("/v1/chat/completions", body | neutral)
    _, told = plain.json("/v1/chat/completions", body | {"mood": "glad"})
    assert usual["choices"] == told["choices"] and "ignored_fields" not in usual
    assert told["ignored_fields"] == ["mood"]


def test_a_seed_of_minus_one_is_random(plain):
    def samples(seed):
        answers = (plain.complete("a", seed=seed, temperature=2, max_tokens=8) for _ in range(2))
        return {answer.choices[0].text for answer in answers}

    assert (len(samples(-1)), len(samples(-2))) == (2, 1)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_stop_token_ids_end_the_output_too(thinking, ignore_eos):
    [mark] = thinking.llm.tokenizer.encode("!")
    assert text(thinking, stop_token_ids=[mark], ignore_eos=ignore_eos) == "Yes"
    assert (text(thinking, stop_token_ids=[0], ignore_eos=ignore_eos) == "Yes!") != ignore_eos


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
    ],
)
def test_other_servers_switches_turn_thinking_off(thinking, off):
    usual = thinking.chat(max_tokens=1, reasoning_effort="none").usage.prompt_tokens
    assert thinking.chat(max_tokens=1, extra_body=off).usage.prompt_tokens == usual
    assert thinking.chat(max_tokens=1).usage.prompt_tokens < usual


def test_the_final_message_is_continued(plain):
    def prompt(message, **fields):
        _, tokens = plain.json("/tokenize", {"messages": [*HI, message], **fields})
        return plain.json("/detokenize", tokens)[1]["prompt"]

    start = {"role": "assistant", "content": "Dear"}
    expected = prompt(start, continue_final_message=True, add_generation_prompt=False)
    assert expected.endswith("assistant\nDear") and prompt(start | {"prefix": True}) == expected
    assert prompt(start, add_generation_prompt=False) == expected + "<|im_end|>\n"
    continued = plain.llm.chat([*HI, start], continue_final_message=True, max_new_tokens=3)
    assert continued.token_ids == plain.llm.generate(expected, max_new_tokens=3).token_ids
