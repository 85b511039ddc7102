"""A constraint changes no answer that was already valid, and lets no model waste its tokens."""

import json

import jsonschema
import pytest

import unpad
from tests.support.chat_models import babbler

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


@pytest.mark.parametrize("favourites", [" ", "\n", "\t", " \n\t\r"])
def test_a_model_that_loves_white_space_still_finishes(favourites):
    schema = {"const": {"ok": [True]}}
    with unpad.LLM(babbler(), threads=1, context=512) as llm:
        bias = {token: 100 for text in favourites for token in llm.tokenizer.encode(text)}
        result = llm.generate("a", json_schema=schema, logit_bias=bias, max_new_tokens=250)
    assert (result.parsed, result.finish_reason) == ({"ok": [True]}, "stop")
    assert result.text.endswith("}") and any(map(result.text.count, favourites))
