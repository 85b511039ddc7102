import json
import re

import jsonschema
import pytest

import unpad
from tests.support.chat_models import (
    CLOCK,
    THINKING_TEMPLATE,
    WEATHER,
    babbler,
    thinker,
)
from unpad.errors import OptionError

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = WEATHER["function"]["parameters"] | {"additionalProperties": False}
WAYS = [
    {},
    dict(temperature=1.5, seed=0, num_return_sequences=4),
    dict(num_beams=4, num_return_sequences=4),
]


@pytest.fixture(scope="module")
def llm():
    with unpad.LLM(babbler(), threads=1, context=512) as llm:
        yield llm


@pytest.fixture(scope="module")
def reasoner():
    with unpad.LLM(thinker("special", ()), threads=1, context=512) as llm:
        yield llm


@pytest.fixture
def template(monkeypatch):
    def use(llm, source):
        monkeypatch.setitem(llm.tokenizer._spec.templates, "default", source)
        monkeypatch.setattr(llm.tokenizer._chat, "_compiled", {})

    return use


@pytest.mark.parametrize("way", WAYS)
def test_outputs_obey_a_schema_and_a_regex(llm, way):
    for output in llm.generate("a", json_schema=SCHEMA, **way).outputs:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    pattern = r"[ż🐢/]{2}-\d{1,3}"
    for output in llm.generate("a", regex=pattern, **way).outputs:
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


def test_beams_score_as_the_model_does(llm):
    for output in llm.generate([5], regex="[a-c]{2}", **WAYS[2]).outputs:
        assert output.score == pytest.approx(llm.score([5, *output.token_ids]).mean(), abs=1e-4)


def test_a_beam_with_every_token_banned_drops_out(llm):
    # After "1" only EOS may come, which min_new_tokens bans.
    result = llm.generate("a", regex="1|234", min_new_tokens=2, num_beams=2)
    assert result.text == "234"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(regex="(?=a)"), "not usable"),
        (dict(regex="(" * 5000 + ")" * 5000), "not usable"),
        (dict(regex="\ud800"), "surrogate"),
        (dict(regex="a" * 300_000), "the limit"),
        (dict(json_schema="{"), "not valid JSON"),
        (dict(json_schema=[]), "JSON object"),
        (dict(json_schema={"$ref": "#/missing"}), "not usable"),
        (dict(json_schema={"type": "integer", "minimum": 2, "maximum": 1}), "not usable"),
        (dict(json_schema={"anyOf": [{"$ref": f"#/{n}"} for n in range(300)]}), "the limit"),
        (dict(regex="a", choices=["a"]), "together"),
        (dict(regex="a", ignore_eos=True), "ignore_eos"),
    ],
)
def test_a_bad_grammar_is_a_clear_error(llm, options, cause):
    with pytest.raises(OptionError, match=cause):
        llm.generate("a", **options)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("constraint", [dict(regex="\n? [a-c]"), dict(choices=[" a", "\n b"])])
def test_constraints_start_after_the_reasoning(reasoner, constraint, way):
    best = reasoner.chat(HI, max_new_tokens=12, **constraint, **way).outputs[0]
    assert best.reasoning == "Let me see" and re.fullmatch("\n? [a-c]", best.text)


def test_each_beam_meets_its_constraint_when_its_own_reasoning_ends(reasoner):
    [closing] = reasoner.tokenizer.encode("</think>")
    outputs = reasoner.chat(HI, regex="[0-9]", logit_bias={closing: 200}, **WAYS[2]).outputs
    assert len(outputs) == 4 and all(output.text.isdigit() for output in outputs)


def test_reasoning_cannot_end_the_reply_or_run_into_the_answer(llm, template):
    template(llm, THINKING_TEMPLATE)  # here the closing takes three tokens
    opening, think, closing, run_on = (
        llm.tokenizer.encode(t)[0] for t in ("</", "think", ">", '>"')
    )
    eager = {2: 900, opening: 400, think: 300, run_on: 230, closing: 220}
    options = dict(logit_bias=eager, presence_penalty=100, frequency_penalty=100, max_new_tokens=20)
    result = llm.chat(HI, regex="7", **options)
    assert result.token_ids[:3] == [opening, think, closing] and result.text == "7"


def test_a_model_may_open_its_reasoning_itself(reasoner, template):
    template(reasoner, "{# </think> #}Hi")
    [think], [newline] = reasoner.tokenizer.encode("<think>"), reasoner.tokenizer.encode("\n")
    for bias, reasoning in (({think: 12, newline: 11}, "Let me see"), ({think: -99}, None)):
        [output] = reasoner.chat(HI, regex="[0-9]", logit_bias=bias, max_new_tokens=20).outputs
        assert output.reasoning == reasoning and output.text.isdigit()


@pytest.mark.parametrize("constraint", [{}, dict(regex="[A-Z].+")])
def test_a_beam_that_is_still_reasoning_comes_after_those_that_answer(reasoner, constraint):
    # The script's four tokens end with its reasoning, so only unlikelier beams get to answer.
    [closing] = reasoner.tokenizer.encode("</think>")
    options = dict(num_beams=4, num_return_sequences=4, logit_bias={closing: 10}, max_new_tokens=4)
    outputs = reasoner.chat(HI, **options, **constraint).outputs
    assert outputs[0].text and not outputs[-1].text
    assert max(output.score for output in outputs if not output.text) > outputs[0].score


def test_an_unfinished_match_comes_after_the_finished(llm):
    [likely], [other] = map(llm.tokenizer.encode, "a7")
    options = dict(num_beams=2, num_return_sequences=2, max_new_tokens=3)
    options["logit_bias"] = {likely: 90, other: 50}
    best, cut = llm.generate("a", regex="a{40}|7", **options).outputs
    assert (best.text, cut.finish_reason) == ("7", "length") and cut.score > best.score


def test_a_schema_leaves_room_for_a_tool_call(reasoner):
    [opening] = reasoner.tokenizer.encode("<tool_call>")
    options = dict(tools=[CLOCK], json_schema=SCHEMA, thinking=False, parallel_tool_calls=False)
    [called] = reasoner.chat(HI, logit_bias={opening: 99}, **options).outputs
    assert called.tool_calls[0]["function"] == {"name": "clock", "arguments": "{}"}
    answered = reasoner.chat(HI, logit_bias={opening: -99}, **options)
    jsonschema.validate(json.loads(answered.text), SCHEMA)
