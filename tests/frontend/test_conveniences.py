"""What a new user reaches for: parsed answers, functions as tools, and plain strings."""

import json
import pickle
from dataclasses import asdict, replace
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from transformers.utils import get_json_schema

import unpad
from tests.support.chat_models import thinker
from unpad.errors import OptionError
from unpad.frontend.tool_functions import describe_function

HI = [{"role": "user", "content": "Hi"}]


class Light(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    colour: Literal["red", "green"]
    on: bool


def weather(city: Literal["Oslo", "Rome"], metric: bool = True):
    """Looks up the weather.

    Args:
        city: Where to look,
            by its English name.
        metric: Whether to use Celsius.

    Returns:
        A forecast.
    """


@pytest.fixture(scope="module")
def llm():
    with unpad.LLM(thinker(), threads=1, context=1024, quant="Q8_0") as llm:
        yield llm


def test_a_string_is_a_user_message_and_any_iterable_is_a_list(llm):
    expected = llm.chat(HI).outputs
    assert llm.chat("Hi").outputs == expected
    for several in (iter(["Hi", HI]), {"Hi": 0}.keys(), (text for text in ["Hi"])):
        assert {result.outputs == expected for result in llm.chat(several)} == {True}
    assert [len(scores) for scores in llm.score(map(str.strip, ["a b ", " a"]))] == [1, 0]


def test_parsed_is_the_pydantic_object_or_the_json(llm):
    result = llm.chat("Hi", json_schema=Light)
    assert (
        result.parsed
        == Light(**json.loads(result.text))
        == pickle.loads(pickle.dumps(result)).parsed
    )
    assert llm.chat("Hi", json_schema=Light.model_json_schema()).parsed == json.loads(result.text)
    assert asdict(result).keys() == {"outputs", "usage"}
    assert llm.chat("Hi").parsed is None


def test_a_result_can_be_copied_and_pickled_whatever_its_schema(llm):
    class Local(Light):
        pass

    result = llm.chat("Hi", json_schema=Local)
    assert isinstance(replace(result).parsed, Local)
    restored = pickle.loads(pickle.dumps(result))
    assert (restored, restored.parsed) == (result, json.loads(result.text))


def test_an_answer_that_cannot_be_parsed_says_why(llm):
    class Never(Light):
        @pydantic.field_validator("on")
        def refuse(cls, value):
            raise ValueError("not today")

    with pytest.raises(unpad.UnpadError, match="cut short; raise max_new_tokens"):
        _ = llm.generate("Hi", json_schema=Light, max_new_tokens=2).parsed
    with pytest.raises(unpad.UnpadError, match="not today"):
        _ = llm.generate("Hi", json_schema=Never).parsed


def test_a_function_is_a_tool(llm):
    result = llm.chat("Hi", tools=[weather], tool_choice="required", parallel_tool_calls=False)
    [call] = result.tool_calls
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Rome")


def test_one_function_outside_a_list_is_refused_as_such(llm):
    with pytest.raises(unpad.UnpadError, match="tools must be a list"):
        llm.chat("Hi", tools=weather)


def test_a_function_is_described_as_transformers_describes_it():
    ours, theirs = describe_function(weather), get_json_schema(weather)
    assert ours["function"]["parameters"]["properties"]["metric"].pop("default") is True
    assert ours == theirs


def test_any_signature_with_json_types_is_described():
    def act(
        title: str,
        json: Light,
        _count: Annotated[int, pydantic.Field(ge=1, description="How many")],
        anything=None,
        *rest,
        **more,
    ): ...

    schema = describe_function(act)["function"]["parameters"]
    assert schema["required"] == ["title", "json", "_count"]
    assert schema["properties"]["_count"]["description"] == "How many"
    arguments = {"title": "a", "json": {"colour": "red", "on": True}, "_count": 1, "anything": []}
    jsonschema.validate(arguments, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(arguments | {"_count": 0}, schema)


def test_a_function_that_cannot_be_described_is_refused():
    def paint(canvas: unpad.LLM): ...

    with pytest.raises(OptionError, match="the tool paint have no JSON schema"):
        describe_function(paint)
    with pytest.raises(OptionError, match="needs a name"):
        describe_function(lambda: None)
