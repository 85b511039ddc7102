"""/v1/responses: the same answers and prompts as the equivalent chat, as items and events."""

import base64
import json
import random
import threading
from collections import Counter
from contextlib import contextmanager

import openai
import pydantic
import pytest

import unpad
from tests.support.chat_families import ARGUMENTS, FAMILIES, scripted
from tests.support.chat_models import CLOCK, PATCH, PATCH_GRAMMAR, WEATHER
from tests.support.responses import create, events_of, streamed, summary
from tests.support.servers import HI, metrics, serving, until
from tests.support.vision_zoo import picture, seeing
from unpad.frontend.prompts import Chat, ChatSettings, InputProcessor
from unpad.protocols.openai.responses.endpoint import Responses
from unpad.protocols.store import Store
from unpad.server.json_io import encode

TOOLS = [{"type": "function", **it["function"]} for it in (WEATHER, CLOCK)]
RESULT = "It rains. " * 40  # long enough for the second prompt to end after the first reply
THOUGHT, YES = ("reasoning", "Let me see"), ("message", "Yes!")
PATCHER = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}


@pytest.fixture
def prompts(monkeypatch):
    """The text of each chat that is tokenized."""
    texts, tokenize = [], InputProcessor.tokenize

    def recorded(inputs, chat):
        prompt = tokenize(inputs, chat)
        texts.append(b"".join(map(inputs.tokenizer.token_bytes, prompt.ids)).decode())
        return prompt

    monkeypatch.setattr(InputProcessor, "tokenize", recorded)
    return texts


@contextmanager
def saying(family, *script):
    with unpad.LLM(scripted(FAMILIES[family], script), threads=1) as llm, serving(llm) as live:
        yield live


def test_an_answer_is_the_chats(plain):
    options = dict(temperature=0.8, top_p=0.9, extra_body={"seed": 3, "top_k": 20})
    system = {"role": "system", "content": "Be brief."}
    chat = plain.chat([system, *HI], max_tokens=9, logprobs=True, top_logprobs=2, **options)
    fields = dict(
        instructions="Be brief.", max_output_tokens=9, top_logprobs=2, metadata={"a": "b"}
    )
    whole = create(plain, **fields, **options)
    for response in (whole, streamed(plain, **fields, **options.pop("extra_body"), **options)):
        [message], usage = response.output, response.usage
        assert response.output_text == chat.choices[0].message.content
        scores = [it.to_dict() for it in message.content[0].logprobs]
        assert scores == [it.to_dict() for it in chat.choices[0].logprobs.content]
        assert (response.status, message.status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 9)
        assert usage.input_tokens_details.cached_tokens > 0
        assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
        assert "ignored_fields" not in response.model_extra


def test_reasoning_is_an_item(thinking):
    for response in (create(thinking), streamed(thinking), streamed(thinking, num_beams=2)):
        assert summary(response) == [THOUGHT, YES] and response.status == "completed"
        assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert summary(streamed(thinking, max_output_tokens=2)) == [("reasoning", "Let me")]
    assert summary(streamed(thinking, stop="Yes")) == [THOUGHT, ("message", "")]
    quiet = create(thinking, reasoning={"effort": "none", "summary": "auto"})
    assert [it.type for it in quiet.output] == ["message"]


def test_text_format_and_the_clients_helpers(plain):
    class Answer(pydantic.BaseModel):
        wet: bool

    responses, fields = plain.client.responses, dict(model="any", input="Hi", text_format=Answer)
    parsed = responses.parse(**fields).output_parsed
    with responses.stream(**fields) as stream:
        deltas = [it for it in stream if it.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Answer) and Answer.model_validate_json(deltas[-1].snapshot) == parsed
    any_object = create(plain, text={"format": {"type": "json_object"}}, max_output_tokens=4)
    assert any_object.output_text.lstrip().startswith("{")


@pytest.mark.parametrize("name", ["gpt-oss", "glm", "lfm2.5", "smollm3"])
def test_a_tool_loop_gives_the_chats_prompts(name, prompts):
    family, settings = FAMILIES[name], ChatSettings(tools=[WEATHER, CLOCK])
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    called = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    later = [*HI, called, {"role": "tool", "content": RESULT}]
    script = (Chat(HI, settings), family.call), (Chat(later, settings), family.answer)
    with saying(name, *script) as live:
        expected = prompts[:2]
        calls = [("reasoning", "Hm."), ("function_call", "weather", json.dumps(ARGUMENTS))]
        for choice in ("required", {"type": "function", "name": "weather"}):
            assert summary(streamed(live, tools=TOOLS, tool_choice=choice)) == calls
        first = create(live, tools=TOOLS, include=["reasoning.encrypted_content"])
        assert summary(first) == calls and prompts[-1] == expected[0]

        thought, call = (it.to_dict() for it in first.output)
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
        bare = {"type": "reasoning", "summary": []}
        for fields in (
            dict(input=[result], previous_response_id=first.id),
            dict(input=[*HI, *first.output, result]),
            dict(input=[*HI, {"id": thought["id"]}, {"type": "item_reference", **call}, result]),
            dict(input=[*HI, {**call, "type": "item_reference"}, thought, result]),
            *(
                dict(input=[*HI, bare | {key: thought[key]}, call, result])
                for key in ("content", "encrypted_content", "id")
            ),
        ):
            second = create(live, tools=TOOLS, **fields)
            assert prompts[-1] == expected[1]
            assert summary(second) == [("reasoning", "Hm."), ("message", "Rain.")]


def test_a_chain_of_stored_responses(thinking, prompts):
    responses = thinking.client.responses
    first = streamed(thinking, instructions="For the first turn alone.")
    second = create(thinking, "And then?", previous_response_id=first.id)
    assert [responses.retrieve(it.id).to_dict() for it in (first, second)] == [
        it.to_dict() for it in (first, second)
    ]
    responses.delete(first.id)
    third = create(thinking, "Why?", previous_response_id=second.id, instructions="Be brief.")
    said = {"role": "assistant", "content": "Yes!", "reasoning_content": "Let me see"}
    then, why = ({"role": "user", "content": it} for it in ("And then?", "Why?"))
    thinking.chat([{"role": "system", "content": "Be brief."}, *HI, said, then, said, why])
    assert prompts[-2] == prompts[-1] and third.previous_response_id == second.id

    for gone in (first, create(thinking, store=False)):
        for ask in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                ask(gone.id)
        with pytest.raises(openai.BadRequestError, match=gone.id) as refused:
            create(thinking, previous_response_id=gone.id)
        assert refused.value.code == "previous_response_not_found"


@pytest.mark.parametrize("name", ["glm", "smollm3", "gpt-oss"])
def test_a_custom_tool_in_a_namespace(name, prompts):
    family, chat_tools = FAMILIES[name], [PATCHER | {"name": "files__patch"}]
    arguments = {"input": PATCH}
    reply = family.call.replace("weather", "files__patch")
    reply = reply.replace(json.dumps(ARGUMENTS), json.dumps(arguments, ensure_ascii=False))
    reply = reply.replace("city", "input").replace("Oslo", PATCH)
    reply = reply.replace("<arg_key>days</arg_key><arg_value>2</arg_value>", "")
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [PATCHER]}]
    with saying(name, (Chat(HI, ChatSettings(chat_tools)), reply)) as live:
        for first in (create(live, tools=tools), streamed(live, tools=tools)):
            assert summary(first) == [("reasoning", "Hm."), ("custom_tool_call", "patch", PATCH)]
            call = first.output[1]
            assert call.namespace == "files"
        cut = streamed(live, tools=tools, max_output_tokens=first.usage.output_tokens - 25)
        assert PATCH.startswith(cut.output[1].input) and cut.output[1].status == "incomplete"

        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
        create(live, [result], tools=tools, previous_response_id=first.id, max_output_tokens=1)
        called = {"role": "assistant", "reasoning_content": "Hm."}
        called["tool_calls"] = [{"function": {"name": "files__patch", "arguments": arguments}}]
        live.chat(
            [*HI, called, {"role": "tool", "content": "Done."}], tools=chat_tools, max_tokens=1
        )
        assert prompts[-2] == prompts[-1] and (name == "gpt-oss" or "%import" in prompts[0])


def test_a_model_that_would_not_is_held_to_the_grammar(plain):
    shape = {"type": "grammar", "syntax": "regex", "definition": r'"\d\d"\n\\'}
    tools = [*TOOLS, {"type": "custom", "name": "digits", "format": shape}]
    only = {"type": "allowed_tools", "mode": "required", "tools": tools[2:]}
    for choice in ({"type": "custom", "name": "digits"}, only):
        [call] = streamed(plain, tools=tools, tool_choice=choice, parallel_tool_calls=False).output
        assert call.input[1:3].isdigit() and call.input[0] + call.input[3:] == '""\n\\'


def agents_body():
    """With every kind of item and tool that Codex sends."""

    def said(role, text, kind="input_text"):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {}}}
    found = {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": TOOLS[:1]}
    own = {"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}
    called = dict(type="function_call", name="weather", namespace="mcp__sky__", call_id="b")
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [own]},
        said("developer", "Rule 1"),
        said("user", "Task 2"),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        said("assistant", "Plan 3", "output_text") | {"phase": "commentary"},
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"q": 4}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": [found]},
        called | {"arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "b", "output": said("", "Wet 5")["content"]},
        said("", "Report 6") | {"type": "agent_message", "author": "/a", "recipient": "/"},
    ]
    fields = dict(instructions="Code.", tools=[search, {"type": "web_search"}], tool_choice="auto")
    fields |= dict(parallel_tool_calls=False, reasoning=None, store=False, prompt_cache_key="k")
    fields |= dict(include=[], text={"verbosity": "low"}, client_metadata={"a": "b"})
    return {"input": items, **fields}


AGENT = agents_body()


def test_what_a_coding_agent_sends(thinking, prompts, caplog):
    response, search = streamed(thinking, **AGENT), AGENT["tools"][0]
    assert summary(response) == [THOUGHT, YES] and [it.type for it in response.tools] == [
        "tool_search"
    ]
    assert response.ignored_fields == ["web_search", "web_search_call"]
    assert "leaving out 'web_search'" in caplog.text and "web_search" not in prompts[-1]
    parts = ['"exec"', "Sky.", "Code.", "Rule 1", "Task 2", "Plan 3", "<function=tool_search>"]
    parts += ["found: mcp__sky__weather", "<function=mcp__sky__weather>", "Wet 5", "Report 6"]
    assert sorted(parts, key=prompts[-1].index) == parts

    only = {"type": "allowed_tools", "mode": "required", "tools": [search]}
    call = create(thinking, tools=[search], tool_choice=only, parallel_tool_calls=False).output[-1]
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {})


def test_events_are_sent_while_nothing_is_generated(plain, monkeypatch):
    engine, released = plain.llm._client._engine, threading.Event()
    submit = engine.submit

    def submit_later(*arguments):
        threading.Thread(target=lambda: released.wait(30) and submit(*arguments)).start()

    monkeypatch.setattr(engine, "submit", submit_later)
    with serving(plain.llm, keep_alive_seconds=0.01) as live:
        kinds, fields = [], dict(input="Hi", extra_body={"choices": ["Yes"]})
        with live.client.responses.stream(model="any", **fields) as stream:
            for event in stream:
                kinds.append(event.type)
                if len(kinds) == 5:
                    released.set()
        assert kinds[:5] == ["response.created", *["response.in_progress"] * 4]
        assert stream.get_final_response().output_text == "Yes"


def test_a_failure_ends_the_stream_and_raises(plain):
    dead_end = {"type": "grammar", "syntax": "lark", "definition": 'start: "ab" <[5]>'}
    tools = [{"type": "custom", "name": "f", "format": dead_end}]
    fields = dict(input="Hi", tools=tools, tool_choice="required", stream=True)
    *_, error, last = events_of(plain.fetch("/v1/responses", fields).text)
    failed = plain.client.responses.retrieve(last["response"]["id"])
    assert (error["type"], last["type"], failed.status) == ("error", "response.failed", "failed")
    assert "cannot be followed" in failed.error.message == error["message"]
    assert [it.status for it in failed.output] == ["incomplete"]
    with pytest.raises(openai.APIError, match="cannot be followed"):
        list(plain.client.responses.create(model="any", **fields))


def test_a_client_that_leaves_cancels_its_request(plain):
    before = metrics(plain).get(("unpad_requests_total", "499"), 0)
    with plain.client.responses.stream(
        model="any", input="Hi", extra_body={"ignore_eos": True}
    ) as it:
        next(event for event in it if event.type == "response.output_text.delta")
    until(lambda: metrics(plain).get(("unpad_requests_total", "499"), 0) > before)


def test_stored_responses_need_the_key(plain):
    with serving(plain.llm, api_key="secret") as live:
        body, key = {"input": "Hi", "max_output_tokens": 1}, {"authorization": "Bearer secret"}
        assert live.json("/v1/responses", body)[0] == 401
        path = f"/v1/responses/{live.json('/v1/responses', body, **key)[1]['id']}"
        assert [live.json(path, method=it)[0] for it in ("GET", "DELETE")] == [401, 401]
        assert [live.json(path, method=it, **key)[0] for it in ("GET", "DELETE")] == [200, 200]


def test_pictures_are_read_as_in_a_chat(tmp_path):
    picture(40, 30).save(path := tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    image, own = {"type": "image_url", "image_url": {"url": url}}, {"type": "input_image"}
    call = {"name": "look", "arguments": "{}"}
    called = {"role": "assistant", "tool_calls": [{"function": call}]}
    messages = [{"role": "user", "content": [image]}, called, {"role": "tool", "content": [image]}]
    later = [
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": [own | {"image_url": url}]},
    ]
    with seeing().llm() as llm, serving(llm) as live:
        first = create(live, **part(**own, image_url=url, detail="auto"), max_output_tokens=5)
        chat = live.chat(messages[:1], max_tokens=5)
        assert first.output_text == chat.choices[0].message.content
        called["content"] = first.output_text
        second = streamed(live, later, previous_response_id=first.id, max_output_tokens=5)
        chat = live.chat(messages, max_tokens=5)
        assert second.output_text == chat.choices[0].message.content
        assert second.usage.input_tokens == chat.usage.prompt_tokens
        for source in (str(path), f"{live.url}/health"):
            with pytest.raises(openai.BadRequestError, match="opens no path"):
                create(live, **part(**own, image_url=source))


def test_any_damage_to_a_body_is_taken_or_refused(thinking):
    def damaged(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
            return rng.choice([None, 1e999, -1, True, "", "\ud800", [], [[]], {}, {"type": []}])
        copy, key = value.copy(), rng.choice([*value] if type(value) is dict else range(len(value)))
        copy[key] = damaged(value[key])
        return copy

    rng, outcomes, store = random.Random(0), Counter(), Store()
    named = [{"type": "namespace", "name": "mcp__sky__"}, {"type": "custom", "name": "exec"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": named}
    shape = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "null"}}}
    for body in (AGENT, AGENT | {"tool_choice": choice, "text": shape, "store": True}):
        for key in rng.choices([*body, *["input"] * 20, "tools", "tool_choice"], k=300):
            endpoint = Responses(thinking.llm._client, "tiny", store=store)
            try:
                endpoint.parse(body | {key: damaged(body[key])})
            except unpad.UnpadError:
                outcomes["refused"] += 1
            else:
                outcomes["taken"] += bool(encode(endpoint.stream_start()))
    assert min(outcomes["taken"], outcomes["refused"]) > 50


def part(**fields):
    return {"input": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input is required"),
        ({"input": []}, "input is empty"),
        ({"input": 5}, "input must be a string or a list of items"),
        ({"input": [*HI, "Hi"]}, "input.1 must be a JSON object"),
        ({"input": [{"role": "robot", "content": ""}]}, "input.0.role must be"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id is required"),
        ({"input": [{"type": "compaction"}]}, "input.0 has the type 'compaction'"),
        ({"input": [{"id": "msg_1"}]}, "input.0 refers to 'msg_1'"),
        ({"input": "a " * 2000}, "maximum context length is 1024"),
        (part(type="input_file", file_id="f"), "input.0.content.0 has the type 'input_file'"),
        (part(type="input_image", file_id="f"), "input.0.content.0.image_url is required"),
        (part(type="input_text"), "input.0.content.0.text is required"),
        ({"messages": HI}, "messages is not supported: use input"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "use previous_response_id"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"n": 2}, "a response has one output"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is required"),
        ({"tools": [WEATHER]}, "tools.0.name is required"),
        ({"tools": [PATCHER, {"type": "function", "name": "patch"}]}, "name of another tool"),
        ({"tools": [{"type": "mcp"}], "tool_choice": {"type": "mcp"}}, "does not have"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "names 'x'"),
        ({"tool_choice": 1}, "tool_choice must be"),
    ],
)
def test_refusals_name_the_cause(thinking, fields, cause):
    status, body = thinking.json("/v1/responses", {"input": "Hi", "stream": True, **fields})
    assert status in (400, 404) and cause in body["error"]["message"]
