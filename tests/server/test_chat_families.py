"""Each family's reasoning and calls, from a scripted model to the `openai` client and back."""

import json

import pytest

import unpad
from tests.support.chat_families import ARGUMENTS, FAMILIES, scripted
from tests.support.chat_models import CLOCK, WEATHER
from tests.support.servers import HI, serving
from unpad.frontend.prompts import Chat, ChatSettings

TOOLS = [WEATHER, CLOCK]
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
RESULT = "It rains. " * 40  # long enough for the second prompt to end after the first reply


def later(message):
    return [*HI, message, {"role": "tool", "content": RESULT}]


def summary(completion):
    [choice] = completion.choices
    calls = [it.function for it in choice.message.tool_calls or ()]
    return (
        getattr(choice.message, "reasoning_content", None),
        choice.message.content or "",
        [(it.name, json.loads(it.arguments)) for it in calls],
        choice.finish_reason,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop(name):
    family, settings = FAMILIES[name], ChatSettings(tools=TOOLS, thinking=True)
    thought = "Hm." if family.reasons else None
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    called = {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]}
    script = [(Chat(HI, settings), family.call), (Chat(later(called), settings), family.answer)]
    expected = thought, "", [("weather", ARGUMENTS)], "tool_calls"
    with unpad.LLM(scripted(family, script), threads=1) as llm, serving(llm) as live:
        for choice in ("auto", "required", {"type": "function", "function": {"name": "weather"}}):
            first = live.chat(tools=TOOLS, tool_choice=choice, extra_body=THINKS)
            assert summary(first) == expected
        chunks = live.chat(tools=TOOLS, stream=True, extra_body=THINKS)
        deltas = [it.choices[0].delta for it in chunks]
        assert "".join(getattr(it, "reasoning_content", "") for it in deltas) == (thought or "")
        assert not any(it.content for it in deltas)
        parts = [call.function for it in deltas for call in it.tool_calls or ()]
        assert json.loads("".join(it.arguments for it in parts)) == ARGUMENTS

        messages = later(first.choices[0].message)
        second = live.chat(messages, tools=TOOLS, extra_body=THINKS)
        assert summary(second) == (thought, "Rain.", [], "stop")
        for options in ({"regex": r"Rain\."}, {"choices": ["Rain.", "Sun."]}, {"num_beams": 2}):
            options |= {"tools": TOOLS, "thinking": True, "max_new_tokens": 150}
            [result] = llm.chat(messages, **options).outputs
            assert (result.reasoning, result.text, result.tool_calls) == (thought, "Rain.", [])


@pytest.mark.parametrize("name", ["gpt-oss", "muse"])
def test_a_schema_holds_only_the_answers_channel(name):
    family = FAMILIES[name]
    script = [(Chat(HI, ChatSettings()), family.answer.replace("Rain.", '{"wet": true}'))]
    wet = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    with unpad.LLM(scripted(family, script), threads=1) as llm, serving(llm) as live:
        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": wet}}
        assert summary(live.chat(response_format=shape)) == ("Hm.", '{"wet": true}', [], "stop")
        other = llm.chat(HI, json_schema={"enum": [7]})
        assert (other.outputs[0].reasoning, other.parsed) == ("Hm.", 7)
        assert summary(live.chat(stop=["m", "true"])) == ("Hm.", '{"wet": ', [], "stop")
        assert summary(live.chat(max_tokens=4))[1:] == ("", [], "length")
