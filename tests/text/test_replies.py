import json
import random

import pytest

from unpad.text.replies import Reasoning, ReplyFormat, ReplyParser, Tools

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "named": {"$ref": "#/$defs/Name"},
    "items": {"type": "array"},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"Name": {"enum": ["1", "2"]}}}}
BEGUN, OPTIONAL = (Reasoning("<think>", "</think>", begun) for begun in (True, False))
TAGGED = Tools(SCHEMAS, "json", "<tool_call>")
GEMMA = Tools(SCHEMAS, *Tools.syntax_of("<|tool_call>call:"))


def parse(chunks, reply_format, cut_short=False):
    parser, reasoning, text, calls = ReplyParser(reply_format), "", "", []
    for chunk in [*chunks, None]:
        delta = parser.push(chunk or "", last=chunk is None, cut_short=cut_short and chunk is None)
        reasoning, text = reasoning + delta.reasoning, text + delta.text
        for call in delta.tool_calls:
            if "id" in call:
                calls.append([call["function"]["name"], ""])
            calls[call["index"]][1] += call["function"]["arguments"]
    return reasoning, text, [tuple(call) for call in calls]


def parse_both_ways(text, reasoning=None, tools=TAGGED, **ending):
    reply_format = ReplyFormat(reasoning, tools)
    whole = parse([text], reply_format, **ending)
    assert whole == parse(text, reply_format, **ending)
    return whole


def xml(**values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        (BEGUN, "a < b\n</think>\n\n  Yes\n", ("a < b", "  Yes\n")),
        (BEGUN, "never ends </thi", ("never ends </thi", "")),
        (BEGUN, f"{xml()}</think>No", (xml(), "No")),
        (OPTIONAL, "\n<think>\nHm\n</think>\n\nYes", ("Hm", "Yes")),
        (OPTIONAL, " <thin air> <think>", ("", " <thin air> <think>")),
    ],
)
def test_reasoning(reasoning, text, expected):
    assert parse_both_ways(text, reasoning) == (*expected, [])


def test_the_prompt_says_whether_reasoning_has_begun():
    assert Reasoning.after("assistant\n<think>\n", "</think>") == BEGUN
    assert Reasoning.after("assistant\n", "</think>") == OPTIONAL
    assert Reasoning.after("<think>\n\n</think>\n\n", "</think>") is None
    assert Reasoning.after("a user's <think>", "no such marker") is None


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (r'{"name": "f", "arguments": {"a": "}\" </tool_call>"}}', r'{"a": "}\" </tool_call>"}'),
        ('{"arguments": {"a": [1, {}]}, "id": 7, "name": "f"}', '{"a": [1, {}]}'),
        (r'{"name": "f", "arguments": "{\"a\": 1}"}', '{"a": 1}'),
        ('{"name": "f"}', "{}"),
    ],
)
def test_json_calls(body, arguments):
    call = f"<tool_call>\n{body}\n</tool_call>"
    assert parse_both_ways(f"Sure.\n\n{call}\n{call}") == ("", "Sure.", [("f", arguments)] * 2)


def test_calls_as_a_list_and_as_the_whole_reply():
    call, found = '{"name": "f", "parameters": {}}', ("f", "{}")
    listed, bare = Tools(SCHEMAS, "list", "[TOOL_CALLS]"), Tools(SCHEMAS, "bare", "<tool_call>")
    assert parse_both_ways(f"[TOOL_CALLS] [{call}, {call}]", tools=listed) == ("", "", [found] * 2)
    assert parse_both_ways(call, tools=bare) == ("", "", [found])
    assert parse_both_ways('{"name": "Ann"}', tools=bare) == ("", '{"name": "Ann"}', [])


def test_xml_values_take_their_schemas_types():
    written = dict(text=' 1\n"x"\n', count=3, flag=True, maybe=None, named=1, items='["a"]', new=2)
    [(_, arguments)] = parse_both_ways(xml(**written))[2]
    assert json.loads(arguments) == written | {"named": "1", "items": ["a"]}
    [(_, arguments)] = parse_both_ways(xml(count="many", maybe=7, items="NaN"))[2]
    assert json.loads(arguments) == {"count": "many", "maybe": "7", "items": "NaN"}


def test_a_long_string_streams_and_a_truncated_call_stays_open():
    text = xml(text="some text", count=12)
    delta = ReplyParser(ReplyFormat(None, TAGGED)).push(text[: text.index(" text\n")])
    assert delta.tool_calls[0]["function"]["arguments"] == '{"text": "some'
    for length in range(text.index("</function>")):
        calls = parse_both_ways(text[:length], cut_short=True)[2]
        assert not any(arguments.endswith("}") for _, arguments in calls)


@pytest.mark.parametrize("text", ["Use <tool_call> tags. ", '<tool_call>{"nam', "a <tool_c"])
def test_what_is_no_call_stays_text(text):
    assert parse_both_ways(text) == ("", text, [])


def test_without_parallel_calls_only_the_first_is_kept():
    single = Tools(SCHEMAS, "xml", "<tool_call>", parallel=False)
    assert parse_both_ways(xml(count=1) + xml(count=2), tools=single)[2] == [("f", '{"count": 1}')]


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("'", '<|"|>')


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("", {}),
        ("text:'a \"}, b:\n\\ <tool_call|>'", {"text": 'a "}, b:\n\\ <tool_call|>'}),
        ("count:-3,flag:true,maybe:None", {"count": -3, "flag": True, "maybe": None}),
        ("items:[1.5,'',[],{a b:{'c:':null}}]", {"items": [1.5, "", [], {"a b": {"c:": None}}]}),
        (
            'text: 12, "new": "x, y", url:http://a ,',
            {"text": "12", "new": "x, y", "url": "http://a"},
        ),
    ],
)
def test_gemmas_calls(written, expected):
    _, text, calls = parse_both_ways("Sure." + gemma(written) * 2, tools=GEMMA)
    assert text == "Sure."
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("f", expected)] * 2


def test_gemmas_strings_stream_and_a_truncated_call_stays_open():
    text = gemma("items:['a',12],text:'some text'")
    delta = ReplyParser(ReplyFormat(None, GEMMA)).push(text[: text.index(" text")])
    assert delta.tool_calls[0]["function"]["arguments"] == '{"items": ["a", 12], "text": "some'
    for length in range(text.index("}") + 1):
        calls = parse_both_ways(text[:length], tools=GEMMA, cut_short=True)[2]
        assert not any(arguments.endswith("}") for _, arguments in calls)


def test_any_closed_call_of_gemmas_gives_json():
    rng = random.Random(0)
    for _ in range(500):
        written = "".join(rng.choices(["'x'", '"y"', "text:", *"{}[],: 1ż<"], k=rng.randint(0, 12)))
        [(_, arguments)] = parse_both_ways(gemma(written), tools=GEMMA)[2]
        assert isinstance(json.loads(arguments), dict)


def test_any_text_parses_the_same_however_it_is_cut():
    rng = random.Random(0)
    fragments = [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"),
        *("<parameter=text>", "<parameter=count>", "</parameter>", '<tool_call>{"name": "f", '),
        *('"arguments": ', "<tool_call><function=f>", *'\n\n {}[]"\\,<1ż'),
    ]
    calls = 0
    for _ in range(1500):
        text = "".join(rng.choices(fragments, k=rng.randint(0, 14)))
        calls += len(parse_both_ways(text, rng.choice([None, BEGUN, OPTIONAL]))[2])
    assert calls > 100


@pytest.mark.timeout(20)
def test_a_reply_that_loops_on_the_start_of_a_call_is_read_in_linear_time():
    text = '<tool_call>{"a": [' * 5000
    assert parse([text], ReplyFormat(None, TAGGED)) == ("", text, [])


def test_a_long_call_is_read_whole():
    arguments = json.dumps({"text": "a line\n" * 5000})
    call = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    assert parse([call * 2], ReplyFormat(None, TAGGED)) == ("", "", [("f", arguments)] * 2)
