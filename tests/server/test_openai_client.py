"""The `openai` package, validating every response by its own types."""

import json

import numpy as np
import openai
import pydantic
import pytest

from tests.support.chat_models import CLOCK, WEATHER
from tests.support.servers import HI


def texts_of(chunks):
    texts, finishes = {}, []
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        finishes += [choice["index"]] * bool(choice["finish_reason"])
    return texts, finishes


def events(live, path, **body):
    """OpenAI's type for completions has no room for the null finish_reason that it streams."""
    *lines, done = live.fetch(path, {**body, "stream": True}).text.strip().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


def gathered(live, messages=HI, **fields):
    with live.client.chat.completions.stream(model="m", messages=messages, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def test_a_chat_is_the_same_whole_streamed_and_in_process(plain):
    sampled = dict(temperature=0.9, seed=0, top_p=0.9, frequency_penalty=0.5)
    expected = plain.llm.chat(HI, max_new_tokens=8, num_return_sequences=2, **sampled)
    whole = plain.chat(max_completion_tokens=8, n=2, **sampled)
    for answer in (whole, gathered(plain, max_tokens=8, n=2, **sampled)):
        assert [c.message.content for c in answer.choices] == [o.text for o in expected.outputs]
        assert {choice.finish_reason for choice in answer.choices} == {"length"}
    assert (whole.model, whole.usage.prompt_tokens) == ("any", expected.usage.prompt_tokens)
    assert whole.usage.prompt_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1


def test_usage_comes_once_in_a_last_chunk_without_choices(plain):
    fields = dict(n=2, max_tokens=4, seed=1)
    plain.chat(**fields)
    *chunks, last = plain.chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert all(chunk.usage is None and chunk.choices for chunk in chunks)
    assert (last.choices, last.usage) == ([], plain.chat(**fields).usage)


@pytest.mark.parametrize("prompts", [["One", "Two and"], [[5, 600], [700]]])
def test_several_prompts_and_samples_are_numbered_through(plain, prompts):
    fields = dict(n=3, seed=3, max_tokens=5)
    texts, finishes = texts_of(events(plain, "/v1/completions", prompt=prompts, **fields))
    assert sorted(finishes) == list(range(6)) and len(set(texts.values())) == 6
    assert {c.index: c.text for c in plain.complete(prompts, **fields).choices} == texts


def test_n_greedy_answers_are_alike(plain):
    choices = plain.complete("a", n=2, temperature=0).choices
    assert [c.text for c in choices] == [plain.llm.generate("a", max_new_tokens=16).text] * 2


@pytest.mark.parametrize("top", [None, 0, 5])
def test_logprobs_bytes_join_to_the_text(plain, top):
    fields = dict(logprobs=True, top_logprobs=top, extra_body={"choices": ["a 🐢"], "top_k": 1})
    [choice], [streamed] = plain.chat(**fields).choices, gathered(plain, **fields).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode() == choice.message.content == "a 🐢"
    assert all(len(e.top_logprobs) == (top or 0) and -99 < e.logprob < 0 for e in entries)
    assert [e.model_dump() for e in streamed.logprobs.content] == [e.model_dump() for e in entries]


def test_a_stop_string_cuts_text_and_logprobs_alike(plain):
    fields = dict(stop="wo thr", logprobs=True, extra_body={"regex": "one two three"})
    for [choice] in (plain.chat(**fields).choices, gathered(plain, **fields).choices):
        assert (choice.message.content, choice.finish_reason) == ("one t", "stop")
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == b"one t"


@pytest.mark.parametrize("new", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_even_when_it_is_cached(plain, new, stream):
    prompt = "Roses are red 🐢 and so on"
    scores = plain.llm.score(prompt)
    # The new token is EOS, which evaluations count on being listed.
    body = dict(prompt=prompt, echo=True, logprobs=2, max_tokens=new, logit_bias={2: 100})
    answers = events(plain, "/v1/completions", **body) if stream else None
    [answer] = answers or [plain.json("/v1/completions", body)[1]]
    [choice] = answer["choices"]
    table = choice["logprobs"]
    assert choice["text"] == prompt and len(table["tokens"]) == len(scores) + 1 + new
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
    np.testing.assert_array_equal(table["token_logprobs"][1 : len(scores) + 1], scores)
    assert table["text_offset"][table["tokens"].index(" and")] == prompt.index(" and")
    assert table["top_logprobs"][1][table["tokens"][1]] == scores[0]


def test_no_new_tokens_still_ends_a_stream(plain):
    assert texts_of(events(plain, "/v1/completions", prompt="a", max_tokens=0)) == ({0: ""}, [0])


def test_beams_come_best_first_with_scores(plain):
    expected = plain.llm.chat(HI, num_beams=3, num_return_sequences=2, max_new_tokens=4).outputs
    fields = dict(n=2, max_tokens=4, extra_body={"num_beams": 3})
    scored = [(choice.message.content, choice.score) for choice in plain.chat(**fields).choices]
    parts = [chunk.choices[0] for chunk in plain.chat(stream=True, **fields)]
    assert [(part.delta.content, part.score) for part in parts if part.finish_reason] == scored
    assert scored == [(output.text, output.score) for output in expected]


def test_null_means_absent_and_zero_does_not(plain):
    _, document = plain.json("/openapi.json")
    for path, given in (("/v1/chat/completions", {"messages": HI}), ("/v1/completions", {})):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        nulls = dict.fromkeys(schema["schema"]["properties"])
        body = (given or {"prompt": "a"}) | dict(max_tokens=4, temperature=1, seed=0)
        bodies = (body, nulls | body, body | {"seed": 1})
        first, same, other = (plain.json(path, b)[1]["choices"] for b in bodies)
        assert first == same != other


def test_text_parts_are_text_and_images_are_refused(plain):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    answer = plain.chat([{"role": "user", "content": parts}], max_tokens=3)
    assert answer.choices == plain.chat(max_tokens=3).choices
    image = {"type": "image_url", "image_url": {"url": f"{plain.url}/health"}}
    with pytest.raises(openai.BadRequestError, match="only text"):
        plain.chat([{"role": "user", "content": [image]}])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [1100, 100_000])
def test_a_long_prompt_gets_the_code_that_agents_know(thinking, stream, words):
    with pytest.raises(openai.BadRequestError, match="context length is 1024") as refusal:
        thinking.chat([{"role": "user", "content": "word " * words}], stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


def test_unknown_fields_are_ignored_with_one_warning(plain, caplog):
    for _ in range(2):
        assert plain.complete(
            "a secret", max_tokens=1, user="u", extra_body={"mirostat": 2}
        ).choices
    assert [r.getMessage() for r in caplog.records if r.name == "unpad"] == [
        "ignoring the unknown field 'mirostat' of requests"
    ]


def test_models(plain):
    assert [model.id for model in plain.client.models.list()] == ["tiny"]
    assert plain.client.models.retrieve("org/other").id == "org/other"


def test_reasoning_is_kept_apart(thinking):
    for answer in (thinking.chat(), gathered(thinking)):
        message = answer.choices[0].message
        assert (message.reasoning_content, message.content) == ("Let me see", "Yes!")


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_turned_off(thinking, off):
    message = thinking.chat(extra_body=off | {"regex": "[a-z]{3}"}).choices[0].message
    assert len(message.content) == 3 and not hasattr(message, "reasoning_content")


def test_a_pydantic_class_is_filled_in_after_the_reasoning(thinking):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        years: int = pydantic.Field(ge=0, le=9)

    parse = thinking.client.chat.completions.parse
    message = parse(model="m", messages=HI, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed, Verdict) and message.reasoning_content == "Let me see"


@pytest.mark.parametrize("server", ["plain", "thinking"])
def test_tool_choice_is_honoured_in_json_and_xml(request, server):
    live, tools = request.getfixturevalue(server), [CLOCK, WEATHER]
    named = dict(tools=tools, tool_choice={"type": "function", "function": {"name": "weather"}})
    for answer in (live.chat(**named), gathered(live, **named)):
        [choice] = answer.choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        arguments = json.loads(call.function.arguments)
        assert arguments["city"] in ("Oslo", "Kraków") and type(arguments["days"]) is int
    required = live.chat(tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert len(required.choices[0].message.tool_calls) == 1
    none = live.chat(tools=tools, tool_choice="none", max_tokens=3)
    assert none.choices == live.chat(max_tokens=3).choices


def test_two_calls_and_one_cut_short(plain):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    fields = dict(tools=[WEATHER], extra_body={"choices": [f"Sure.\n{call}\n{call}"]})
    whole = plain.chat(**fields)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    [cut] = gathered(plain, max_tokens=whole.usage.completion_tokens - 9, **fields).choices
    first, second = (call.function.arguments for call in cut.message.tool_calls)
    assert cut.finish_reason == "length" and json.loads(first) == {"city": "Oslo"}
    assert first.startswith(second) and second != first


AGENT_HISTORY = [
    {"role": "system", "content": "One."},
    {"role": "developer", "content": [{"type": "text", "text": "Two."}]},
    *HI,
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm.",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": "ż"}'}},
            {"id": "2", "type": "function", "function": {"name": "f", "arguments": '{"x": "cu'}},
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    {"role": "system", "content": "Three."},
]


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ("thinking", "<think>\nHm.\n</think>\n\n<tool_call>\n<function=f>\n<parameter=x>\nż\n"),
        ("plain", '<tool_call>[{"name": "f", "arguments": {"x": "ż"}}, '),
    ],
)
def test_an_agents_history_reaches_the_template(request, server, expected):
    live = request.getfixturevalue(server)
    _, counted = live.json("/tokenize", {"messages": AGENT_HISTORY, "tools": [WEATHER]})
    prompt = live.json("/detokenize", counted)[1]["prompt"]
    assert all(part in prompt for part in (expected, "One.\n\nTwo.", "Kraków"))
    assert prompt.index("Three.") > prompt.index("Rain")
    assert "None" not in prompt
    usage = live.chat(AGENT_HISTORY, tools=[WEATHER], max_tokens=1).usage
    assert usage.prompt_tokens == counted["count"]


def test_a_failure_in_mid_stream_reaches_the_client(plain):
    with pytest.raises(openai.APIError, match="ban every token"):
        list(plain.chat(stream=True, extra_body={"choices": ["a a a"], "no_repeat_ngram_size": 1}))
