"""A constraint changes no answer that was already valid, and lets no model waste its tokens."""

import json
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import unpad
from tests.support.chat_models import babbler, thinker
from unpad.backends.base import SampleOutput, TopK
from unpad.decoding.options import GenerationOptions
from unpad.decoding.output_processor import OutputProcessor
from unpad.decoding.results import Output, Usage
from unpad.decoding.sampling import Sampling

NAME, AGE = {"type": "string"}, {"type": "integer"}
PROMPTS = [
    "Return JSON with keys name and age: Bob is 40.",
    "Return JSON with keys name and age: Zoë turned 7 last week.",
    "Return JSON with keys age and name: At 82, Ingrid still swims daily.",
]
SCHEMAS = [
    {"type": "object"},
    {"type": "object", "properties": {"age": AGE, "name": NAME, "city": NAME}},
    {"properties": {"age": AGE}, "required": ["age"]},
    {
        "properties": {"age": AGE | {"minimum": 0}, "name": NAME | {"maxLength": 20}},
        "required": ["age", "name"],
        "additionalProperties": False,
    },
]


def test_a_real_models_valid_answers_are_not_changed():
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with unpad.LLM(name, quant="q8_0", threads=1, context=256) as llm:
        free = [json.loads(result.text) for result in llm.chat(PROMPTS, max_new_tokens=40)]
        assert free[0] == {"name": "Bob", "age": 40}
        for schema in SCHEMAS:
            assert all(map(jsonschema.Draft202012Validator(schema).is_valid, free))
            held = llm.chat(PROMPTS, json_schema=schema, max_new_tokens=40)
            assert [result.parsed for result in held] == free

        # Unasked for JSON, the model misnames keys, and must still finish where others are allowed.
        schema = SCHEMAS[-1] | {"type": "object", "additionalProperties": True}
        held = llm.chat("Bob is 40. Give the name and age.", json_schema=schema, max_new_tokens=40)
        assert held.parsed == free[0]


@pytest.mark.parametrize("favourites", [" ", "\n", "\t", " \n\t\r"])
def test_a_model_that_loves_white_space_still_finishes(favourites):
    schema = {"const": {"ok": [True]}}
    with unpad.LLM(babbler(), threads=1, context=512) as llm:
        bias = {token: 100 for text in favourites for token in llm.tokenizer.encode(text)}
        result = llm.generate("a", json_schema=schema, logit_bias=bias, max_new_tokens=250)
    assert (result.parsed, result.finish_reason) == ({"ok": [True]}, "stop")
    assert result.text.endswith("}") and any(map(result.text.count, favourites))


class Person(pydantic.BaseModel):
    name: Literal["Bob"]
    age: Literal[4]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"thinking": False, "temperature": 1, "seed": 0, "num_return_sequences": 3},
        {"thinking": False, "num_beams": 2},
    ],
)
def test_a_model_that_is_overruled_invents_no_keys(options):
    with unpad.LLM(thinker(), threads=1, context=512) as llm:
        options = dict(options, json_schema=Person, max_new_tokens=150)
        # The first token is chosen under the open grammar, and must not begin a key.
        options["begin_suppress_tokens"] = llm.tokenizer.encode('{"') + llm.tokenizer.encode(' {"')
        for output in llm.chat("Hi", **options).outputs:
            assert list(json.loads(output.text).items()) == [("name", "Bob"), ("age", 4)]
            assert output.logprobs is None
        [scored] = llm.generate("a", json_schema=Person, max_new_tokens=3, logprobs=True).outputs
    assert len(scored.logprobs) == 3 and not any(scored.top_logprobs)


def test_a_draft_is_not_followed_past_the_token_that_closes_the_grammar():
    options = GenerationOptions(json_schema=json.dumps(Person.model_json_schema()))
    with unpad.LLM(babbler(), threads=1, context=128) as llm:
        grammar = llm._client.constraints.grammar(options)
        [space], [brace], [word] = map(llm.tokenizer.encode, (" ", "{", "Hello"))
    policy = Sampling(OutputProcessor([1], options, 9, None, grammar))
    draft = policy.start_draft(0, policy.params(0))
    assert draft.push(space) and draft.push(brace)

    def sample(token, likeliest):
        return SampleOutput(token, -1.0, TopK(np.array([likeliest]), np.zeros(1), np.zeros(1)))

    assert draft.accept(0, sample(space, space))
    assert not draft.accept(1, sample(brace, word))


class Strict(pydantic.BaseModel, strict=True):
    text: str
    counts: dict[str, int]
    pair: tuple[int | None, float]
    level: Literal[1, 2]
    either: int | float


def test_an_integer_that_the_model_wrote_with_a_point_is_parsed_as_an_int():
    text = r'{"text": "\"1.0", "counts": {"a": -4.00}, '
    text += '"pair": [1.0, 1.0], "level": 2.0, "either": 3.0}'
    plain = {"text": '"1.0', "counts": {"a": -4}, "pair": [1, 1.0], "level": 2, "either": 3.0}
    outputs, usage = [Output(text, [], "stop")], Usage(1, 0, 1)
    assert repr(unpad.Result(outputs, usage, Strict.model_json_schema()).parsed) == repr(plain)
    assert unpad.Result(outputs, usage, Strict).parsed.counts == {"a": -4}
