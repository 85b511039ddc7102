"""/v1/messages, through the `anthropic` client, which validates every body and event."""

import base64
import io
import json
import logging
import random
import re
from contextlib import suppress

import anthropic
import pydantic
import pytest
from PIL import Image

import unpad
from tests.support.chat_families import ARGUMENTS, FAMILIES, scripted
from tests.support.chat_models import CLOCK, WEATHER, babbler
from tests.support.servers import ENDLESS, HI, serving, until
from unpad.decoding.results import Piece
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.protocols.anthropic.content import block_events, whole_block
from unpad.protocols.anthropic.endpoints import Messages
from unpad.protocols.blocks import Blocks

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
TOOLS = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]
THINKS = {"type": "enabled", "budget_tokens": 1024}
RESULT = "It rains. " * 40


def client_of(live, **settings):
    settings = {"api_key": "-", "max_retries": 0, "timeout": 60, **settings}
    return anthropic.Anthropic(base_url=live.url, _strict_response_validation=True, **settings)


def summary(message):
    blocks = [it.to_dict(exclude_none=True, warnings=False) for it in message.content]
    for block in blocks:
        block.pop("id", None)
    usage = message.usage
    prompt = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return blocks, message.stop_reason, message.stop_sequence, prompt, usage.output_tokens


def ask(live, messages=HI, **fields):
    """The whole message, which the stream and the count must agree with."""
    fields = {"model": "any", "max_tokens": 20, "messages": messages, **fields}
    with client_of(live) as client:
        whole = client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            assert summary(stream.get_final_message()) == summary(whole)
        del fields["max_tokens"]
        fields.pop("stop_sequences", None)
        assert client.messages.count_tokens(**fields).input_tokens == summary(whole)[3]
    return whole


def said(message):
    return [getattr(it, it.type, None) or (it.name, it.input) for it in message.content]


def events_of(response):
    events = []
    for text in response.text.strip().split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def prompt_of(live, **fields):
    [request] = Messages(live.llm._client, "tiny").parse({"max_tokens": 1, **fields})
    return live.llm.tokenizer.decode(request.prompt.ids)


def text(value, **more):
    return {"type": "text", "text": value, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def use(number):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": "weather", "input": {"n": number}}


def result(number, content, **more):
    return {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": content, **more}


def image(colour="red"):
    Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_an_answer_is_the_chats(plain):
    chat = [{"role": "system", "content": "Be brief."}, *HI]
    for options in ({}, {"temperature": 0.9, "top_k": 9, "seed": 1}, {"num_beams": 2}):
        expected = plain.llm.chat(chat, max_new_tokens=20, **options)
        message = ask(plain, system="Be brief.", extra_body=options)
        tokens = expected.usage.prompt_tokens
        assert summary(message) == ([text(expected.text)], "max_tokens", None, tokens, 20)
        assert (message.model, message.id[:4]) == ("any", "msg_")


def test_thinking_is_off_until_asked_for_and_keeps_its_budget(thinking):
    assert "<think>\n\n</think>" in prompt_of(thinking, messages=HI)
    for switch in (THINKS, {"type": "adaptive"}):
        message = ask(thinking, thinking=switch)
        assert (said(message), message.stop_reason) == (["Let me see", "Yes!"], "end_turn")
    assert said(ask(thinking, thinking=THINKS | {"budget_tokens": 2})) == ["Let me", "Yes!"]
    assert said(ask(thinking, thinking=THINKS, max_tokens=2)) == ["Let me"]


def test_omitted_thinking_comes_back_in_its_signature(thinking):
    message = ask(thinking, thinking={"type": "adaptive", "display": "omitted"})
    thought = message.content[0].to_dict()
    assert thought["thinking"] == ""
    foreign = thought | {"signature": "EqQBCgIYAhIM"}
    for block, kept in ((thought, True), (foreign, False)):
        turn = [*HI, {"role": "assistant", "content": [block, use(1)]}, user(result(1, "A"))]
        assert ("Let me see" in prompt_of(thinking, messages=turn)) == kept


def test_stop_reasons(thinking):
    message = ask(thinking, thinking=THINKS, stop_sequences=["see", "no", "s!"])
    assert summary(message)[1:3] == ("stop_sequence", "s!")
    assert said(message) == ["Let me see", "Ye"]
    long = [{"role": "user", "content": " a" * (thinking.llm.context - 14)}]
    assert ask(thinking, long, thinking=THINKS).stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(plain):
    begun = [*HI, {"role": "assistant", "content": "Well, "}]
    expected = plain.llm.chat(begun, continue_final_message=True, max_new_tokens=20)
    assert said(ask(plain, begun)) == [expected.text]
    empty = [*HI, {"role": "assistant", "content": []}]
    assert prompt_of(plain, messages=empty) == prompt_of(plain, messages=HI)


def test_usage_counts_the_cache_apart_from_the_first_event_on(plain):
    body = {"messages": [{"role": "user", "content": "Some new words. " * 30}], "max_tokens": 0}
    warmed = plain.json(PATH, body)[1]
    assert (warmed["content"], warmed["stop_reason"]) == ([], "max_tokens")
    total = plain.json(COUNT, body)[1]["input_tokens"]
    assert warmed["usage"]["input_tokens"] > 100 and warmed["usage"]["output_tokens"] == 0
    events = events_of(plain.fetch(PATH, body | {"max_tokens": 2, "stream": True}))
    for usage in (events[0]["message"]["usage"], events[-2]["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, total - 1)
    assert [it["type"].removeprefix("content_") for it in events] == [
        *("message_start", "block_start", "block_delta", "block_delta", "block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("name", ["gpt-oss", "glm", "lfm2"])
def test_a_tool_loop(name):
    family, settings = FAMILIES[name], ChatSettings(tools=[WEATHER], thinking=True)
    thought = ["Hm."] * family.reasons
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    called = {"role": "assistant", "reasoning_content": "Hm." if thought else None}
    later = [*HI, called | {"tool_calls": [call]}, {"role": "tool", "content": RESULT}]
    script = [(Chat(HI, settings), family.call), (Chat(later, settings), family.answer)]
    fields = {"tools": TOOLS, "thinking": THINKS, "max_tokens": 190}
    with unpad.LLM(scripted(family, script), threads=1) as llm, serving(llm) as live:
        for choice in ({"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "weather"}):
            first = ask(live, tool_choice=choice, **fields)
            assert said(first) == [*thought, ("weather", ARGUMENTS)]
            assert first.stop_reason == "tool_use"
        answer = result(0, RESULT) | {"tool_use_id": first.content[-1].id}
        messages = [*HI, {"role": "assistant", "content": first.content}, user(answer)]
        second = ask(live, messages, **fields)
        assert (said(second), second.stop_reason) == ([*thought, "Rain."], "end_turn")
        cut = ask(live, **fields | {"max_tokens": first.usage.output_tokens - 4})
        assert cut.stop_reason == "max_tokens" and cut.content[-1].input["city"] == "Oslo"


def test_tool_choice_and_output_formats_hold_a_model_that_knows_neither(plain):
    tools = [*TOOLS, {"name": "clock", "input_schema": {"type": "object", "properties": {}}}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    [call] = ask(plain, tools=tools, tool_choice=choice, max_tokens=200).content
    assert call.name in ("weather", CLOCK["function"]["name"])
    assert ask(plain, tools=tools, tool_choice={"type": "none"}).content[0].type == "text"

    class Answer(pydantic.BaseModel):
        wet: bool

    with client_of(plain) as client:
        parsed = client.messages.parse(
            model="any", max_tokens=60, messages=HI, output_format=Answer
        )
    assert isinstance(parsed.parsed_output, Answer)


def test_any_arguments_give_an_object_and_stream_as_that():
    rng = random.Random(0)
    whole = json.dumps({"a": [1, {"b": 'x"\n'}], "c": True, "d": -1.5})
    for arguments in (*(whole[:size] for size in range(len(whole) + 1)), "print(1)", "[1]"):
        blocks, cut = Blocks(), rng.randrange(len(arguments) + 1)
        first = {"id": "call_1", "function": {"name": "f", "arguments": arguments[:cut]}}
        rest = {"function": {"arguments": arguments[cut:]}}
        changes = blocks.push(Piece("", tool_calls=[first]))
        changes += blocks.push(Piece("", finish_reason="length", tool_calls=[rest]))
        events = [it.data for c in changes for it in block_events(c, hides_reasoning=False)]
        sent = "".join(it["delta"]["partial_json"] for it in events if "delta" in it)
        given = whole_block(blocks.blocks[0], hides_reasoning=False)["input"]
        assert isinstance(given, dict)
        assert sent == arguments if arguments[:1] == "{" else json.loads(sent) == given


def test_what_claude_code_sends_is_the_equivalent_chat(thinking, caplog):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    searched = [
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
    ]
    thought = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    found = [text("A"), {"type": "tool_reference", "tool_name": "weather"}, image()]
    body = {
        "system": [text("x-anthropic-billing-header: cch=1a;"), text("One."), text("Two.")],
        "messages": [
            user(text("<system-reminder>R</system-reminder>\n"), text("Hi", **cached)),
            {"role": "system", "content": [text("Skills.")]},
            {"role": "assistant", "content": [thought, *searched, text("So."), use(1)]},
            {"role": "assistant", "content": [use(2)]},
            user(result(2, "No file", is_error=True), result(1, found, **cached)),
            {"role": "system", "output_config": {"effort": "low"}},
        ],
        "tools": [
            TOOLS[0] | {"defer_loading": True, "eager_input_streaming": True},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "metadata": {"user_id": "{}"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }  # fmt: skip
    calls = [{"id": str(n), "function": {"name": "weather", "arguments": {"n": n}}} for n in (1, 2)]
    seen = "A\nThe tool weather is available.\n[Left out: an image, which you cannot read.]"
    chat = [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "<system-reminder>R</system-reminder>\nHi\n\nSkills."},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": seen},
        {"role": "tool", "content": "Error: No file"},
    ]
    expected = thinking.llm._client.inputs.render(Chat(chat, ChatSettings([WEATHER])))[0]
    assert prompt_of(thinking, **body) == expected
    with caplog.at_level(logging.WARNING, "unpad"):
        status, answer = thinking.json(f"{PATH}?beta=true", body)
    assert (status, answer["stop_reason"], "ignored_fields" in answer) == (200, "end_turn", False)
    assert "web_search_20250305" in caplog.text


def test_clients_that_expect_threads_send_the_whole_conversation(plain):
    @anthropic.beta_tool
    def clock() -> str:
        """The time."""
        return "Noon."

    fields = {"model": "any", "max_tokens": 200, "messages": HI}
    fields["tool_choice"] = {"type": "tool", "name": "clock"}
    with client_of(plain) as client:
        runner = client.beta.messages.tool_runner(tools=[clock], max_iterations=4, **fields)
        prompts = [summary(message)[3] for message in runner]
        assert len(prompts) == 4 and prompts == sorted(set(prompts))
        thread = client.beta.messages.thread(model="any", max_tokens=2)
        first, second, third = (summary(thread.send(*HI))[3] for _ in range(3))
        assert first < second < third


def test_system_messages_add_and_remove_tools(thinking):
    clock = {"name": "clock", "input_schema": {}}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": clock}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    changed = prompt_of(
        thinking, messages=[*HI, {"role": "system", "content": changes}], tools=TOOLS
    )
    assert changed == prompt_of(thinking, messages=HI, tools=[clock])


def test_documents_and_search_results_are_text(plain):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    blocks = [
        {"type": "document", "title": "Title", "source": source},
        {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}},
        {"type": "search_result", "title": "T", "source": "S", "content": [text("C")]},
    ]
    prompt = prompt_of(plain, messages=[user(*blocks, text("Why?"))])
    assert "Title\nBody\n\nA\nB\n\nT\nS\nC\n\nWhy?" in prompt


def test_pictures_are_read_in_messages_and_results():
    from tests.support.vision_zoo import seeing

    with seeing("idefics3").llm() as llm, serving(llm) as live:
        data = base64.b64decode(image()["source"]["data"])
        chat = [user({"type": "image", "image": data}, text("hi"))]
        expected = llm.chat(chat, max_new_tokens=4)
        message = ask(live, [user(image(), text("hi"))], max_tokens=4)
        assert summary(message)[3] == expected.usage.prompt_tokens
        assert "".join(said(message)) == expected.text

        def count(*content):
            turn = [*HI, {"role": "assistant", "content": [use(1)]}, user(result(1, content))]
            return live.json(COUNT, {"messages": turn})[1]["input_tokens"]

        assert count(image(), image("blue")) > count(image()) > count()
        for url in (f"{live.url}/health", __file__):
            linked = {"type": "image", "source": {"type": "url", "url": url}}
            status, answer = live.json(PATH, {"messages": [user(linked)], "max_tokens": 1})
            assert status == 400 and "fetches no URL" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role must be"),
        ({"messages": [{"role": "user"}]}, "messages.0.content must be a string or a list"),
        ({"messages": [user(5)]}, "messages.0.content.0 must be a JSON object"),
        ({"messages": [user(text(5))]}, "messages.0.content.0.text must be a string"),
        ({"messages": [user(use(1))]}, "has the type 'tool_use'"),
        ({"messages": [user(result(1, [result(1, "a")]))]}, "content.0.content.0 has the type"),
        ({"messages": [user(image())]}, "image|picture"),
        ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, "is a PDF"),
        ({"messages": [*HI, {"role": "assistant", "content": [use(1)]}]}, "tool_result must"),
        ({"system": [image()]}, "system.0 has the type 'image'"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema is required"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"stop_sequences": "a"}, "stop_sequences must be a list"),
        ({"stop_sequences": ["a" * 20_000]}, "characters in stop_sequences"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ({"temperature": -1}, "temperature must be"),
        ({"system": " a" * 2000}, r"prompt is too long: 20\d\d tokens > 1024 maximum"),
        ({"messages": HI * 2000}, "prompt is too long"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_in_anthropics_shape(thinking, fields, cause, stream):
    status, answer = thinking.json(
        PATH, {"messages": HI, "max_tokens": 1, "stream": stream, **fields}
    )
    error = anthropic.types.ErrorResponse.model_validate(answer).error
    assert (status, error.type) == (400, "invalid_request_error")
    assert re.search(cause, error.message)


def test_a_damaged_request_is_taken_or_refused(thinking):
    thought = {"type": "thinking", "thinking": "", "signature": "unpad1/+SG0u"}
    nested = {"type": "document", "source": {"type": "content", "content": [text("A")]}}
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("C")]}
    added = {"type": "tool_addition", "tool": {"definition": TOOLS[0]}}
    body = {
        "system": [text("x-anthropic-billing-header: a"), text("B")],
        "messages": [
            user(nested, found),
            {"role": "assistant", "content": [thought, text("So."), use(1)]},
            user(result(1, [text("A"), image()], is_error=True)),
            {"role": "system", "content": [text("C"), added]},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "auto"},
        "thinking": THINKS,
        "thread": {"type": "create"},
        "output_config": {"effort": "low"},
        "stop_sequences": ["a"],
        "max_tokens": 1,
    }
    values = [None, True, -1, 1.5, "", "\ud800", "text", "system", [], [[]], [None], {}, text("")]
    rng, taken = random.Random(0), 0
    for _ in range(600):
        damaged = child = json.loads(json.dumps(body))
        while child is damaged or (
            child and isinstance(child, dict | list) and rng.random() < 0.85
        ):
            keys = list(child) if isinstance(child, dict) else range(len(child))
            parent, key = child, rng.choice([*keys, *["messages"] * 9 * (child is damaged)])
            child = parent[key]
        parent[key] = rng.choice(values)
        with suppress(unpad.UnpadError):
            taken += len(Messages(thinking.llm._client, "tiny").parse(damaged))
    assert 50 < taken < 550


def test_a_prompt_past_the_context_is_counted(thinking):
    assert thinking.json(COUNT, {"messages": HI, "system": " a" * 2000})[1]["input_tokens"] > 2000


def test_the_key_the_limits_pings_and_leaving():
    settings = dict(
        api_key="secret", max_requests=2, max_body_bytes=1 << 16, keep_alive_seconds=0.01
    )
    fields, key = {"model": "any", "messages": HI, "max_tokens": 1}, {"x_api_key": "secret"}
    with unpad.LLM(babbler(), threads=1) as llm, serving(llm, **settings) as live:

        def refusal(kind, api_key="secret", **more):
            with client_of(live, api_key=api_key) as client, pytest.raises(kind) as raised:
                client.messages.create(**fields | more)
            assert raised.value.body["type"] == "error"
            return raised.value.body["error"]["type"]

        assert refusal(anthropic.AuthenticationError, "wrong") == "authentication_error"
        assert refusal(anthropic.APIStatusError, system="a" * 70_000) == "request_too_large"
        with client_of(live, api_key=None, auth_token="secret") as client:
            assert client.messages.create(**fields).usage.output_tokens == 1
        status, answer = live.json(f"{PATH}/batches", fields, **key)
        assert (status, answer["error"]["type"]) == (404, "not_found_error")

        endless = fields | {"max_tokens": ENDLESS["max_tokens"], "ignore_eos": True, "stream": True}
        first = live.send(PATH, endless, **key)
        until(lambda: llm.stats.running == 1)
        second = live.send(PATH, endless | {"system": " a" * 30_000}, **key)
        response = second.getresponse()
        names = [line for _ in range(9) if (line := response.readline()).startswith(b"event")]
        assert names[0] == b"event: message_start\n" and b"event: ping\n" in names
        assert refusal(anthropic.RateLimitError) == "rate_limit_error"
        for it in (first, response, second):
            it.close()
        until(lambda: llm.stats.running + llm.stats.waiting == 0)

        with client_of(live, api_key="secret") as client:
            stream = client.messages.create(
                **fields | {"max_tokens": 60_000}, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            llm.close()
            with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
                list(stream)
        assert refusal(anthropic.InternalServerError) == "overloaded_error"
