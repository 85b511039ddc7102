import ast
import json
import random
from itertools import combinations_with_replacement

import pytest

from unpad.text.reasoning import Reasoning
from unpad.text.replies import ReplyFormat, ReplyParser
from unpad.text.tool_choice import Tools
from unpad.text.tool_syntaxes import SYNTAXES, Call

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
TAGGED = Tools(SCHEMAS)
GEMMA = Tools(SCHEMAS, SYNTAXES["gemma4"])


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


def test_an_empty_thought_is_dropped_though_thinking_is_off():
    off = Reasoning("<|channel>thought", "<channel|>").after("model\n<|channel>thought\n<channel|>")
    for text in ("<|channel>thought\n<channel|>Paris.", "<channel|>Paris.", "Paris."):
        assert parse_both_ways(text, off) == ("", "Paris.", [])


@pytest.mark.parametrize(
    "call", [xml(count=1), '<tool_call>{"name": "f", "arguments": {"count": 1}}']
)
def test_a_call_ends_reasoning_that_is_never_closed(call):
    text = f"A <tool_call> then.\n\n{call}"
    assert parse_both_ways(text, BEGUN) == ("A <tool_call> then.", "", [("f", '{"count": 1}')])
    assert parse_both_ways(text, BEGUN, cut_short=True) == (text, "", [])


def arguments_of(text, tools=TAGGED):
    _, rest, calls = parse_both_ways(text, tools=tools)
    assert rest == ""
    return [json.loads(arguments) for _, arguments in calls]


@pytest.mark.parametrize("name", SYNTAXES)
def test_whatever_a_syntax_writes_parses_back(name):
    rng, syntax = random.Random(0), SYNTAXES[name]
    fragments = [*"ab \n\t\"'\\<>{}[](),:=ż1", "true", "</parameter> ", "</tool_call> x", "[ARGS]"]

    def text():
        return "".join(rng.choices(fragments, k=rng.randint(0, 5))) + "."

    for _ in range(40):
        values = dict(text=text(), count=-3, flag=False, maybe=None, items=[text(), {"k": 0.5}])
        given = [dict(rng.sample([*values.items()], rng.randint(0, 4))) for _ in range(2)]
        given = given[: 1 + syntax.several]
        written = syntax.write([Call("f", it, "abcdefghi") for it in given])
        assert arguments_of(written, Tools(SCHEMAS, syntax)) == given


@pytest.mark.parametrize("template", ["mistral-list", "mistral-args"])
@pytest.mark.parametrize(
    "written",
    ["f[ARGS]{}", "f[CALL_ID]a1b2c3d4e[ARGS]{}", "f{}", ' [{"name": "f", "arguments": {}}]'],
)
def test_each_of_mistrals_syntaxes_is_read(template, written):
    tools = Tools(SCHEMAS, SYNTAXES[template])
    assert arguments_of(f"[TOOL_CALLS]{written}" * 2, tools) == [{}, {}]


@pytest.mark.parametrize(
    "value",
    [
        "End with </parameter> here",
        "a\n</parameter>\nb",
        "</parameter>",
        "Use <parameter=count> and\n<parameter=other>",
        "x\n</function>\nand </tool_call> too",
    ],
)
def test_a_tag_in_a_value_is_part_of_it(value):
    assert arguments_of(xml(text=value, count=1)) == [{"text": value, "count": 1}]
    assert arguments_of(xml(count=1, text=value)) == [{"text": value, "count": 1}]


@pytest.mark.parametrize("gap", ["\n", ""])
def test_a_call_that_lacks_any_one_or_two_tags_is_the_call_that_was_meant(gap):
    parts = ["<tool_call>", "<function=f>", "<parameter=text>", "a b", "</parameter>"]
    parts += ["<parameter=count>", "7", "</parameter>", "</function>", "</tool_call>"]
    for lacking in combinations_with_replacement([0, 4, 7, 8, 9], 2):
        text = gap.join(part for index, part in enumerate(parts) if index not in lacking)
        assert arguments_of(text + gap + xml()) == [{"text": "a b", "count": 7}, {}], text
        assert arguments_of(text) == [{"text": "a b", "count": 7}], text
    assert parse_both_ways("Write <function=g> here.")[1] == "Write <function=g> here."


ZIP = {"properties": {"zip": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a~1b", "$defs": {"a/b": ZIP}},
        {"anyOf": [{"properties": {"n": {"type": "integer"}}}, ZIP]},
        {"allOf": [{"properties": {"zip": {"type": ["string", "integer"]}}}, {"oneOf": [ZIP]}]},
        {"anyOf": [{"$ref": "#"}, ZIP]},
        {"if": {"required": ["n"]}, "then": ZIP},
        {"additionalProperties": {"pattern": "^9"}},
    ],
)
def test_types_are_found_through_any_keyword(schema):
    assert arguments_of(xml(zip=90210), Tools({"f": schema})) == [{"zip": "90210"}]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"text": "a\n\tb"}', {"text": "a\n\tb"}),
        ('"{\\"text\\": \\"a\\nb\\"}"', {"text": "a\nb"}),
        (r'{"text": "\d it\'s C:\users \u017c"}', {"text": r"\d it's C:\users ż"}),
        ("{'flag': True, items: [1, None,],}", {"flag": True, "items": [1, None]}),
    ],
)
def test_slips_in_json_give_valid_json_with_the_same_value(written, expected):
    call = f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'
    assert arguments_of(call) == [expected]


@pytest.mark.parametrize("written", ['{"a": "x "y" z"}', '{"a": [...]}'])
def test_json_with_no_one_meaning_is_not_made_valid(written):
    [(_, arguments)] = parse_both_ways(f'<tool_call>{{"name": "f", "arguments": {written}}}')[2]
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize(
    "value",
    [r"'\x1b[0m \u017c'", '"""a "b", c\nd"""', "''''''", "''", r"'it\'s'", "[None, {'a': -1.5}]"],
)
def test_pythons_literals_are_read_as_python_reads_them(value):
    call = f"<|tool_call_start|>[f(new={value}, flag=True)]<|tool_call_end|>"
    expected = {"new": ast.literal_eval(value), "flag": True}
    assert arguments_of(call, Tools(SCHEMAS, SYNTAXES["lfm2"])) == [expected]


def test_a_reply_that_is_a_call_without_its_tags_is_the_call():
    for end in ("", "\n</tool_call>"):
        assert arguments_of('{"name": "f", "arguments": {"count": 1}}' + end) == [{"count": 1}]
    for text in ('{"name": "f", "age": 4}', '{"name": "g", "arguments": {}}', " \n[]", ", a"):
        assert parse_both_ways(text) == ("", text, [])


def test_an_empty_list_of_calls_is_no_text():
    assert parse_both_ways("<tool_call>[]</tool_call>") == ("", "", [])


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
    listed, bare = (Tools(SCHEMAS, SYNTAXES[name]) for name in ("mistral-list", "llama3"))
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
    single = Tools(SCHEMAS, SYNTAXES["qwen-xml"], parallel=False)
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
        reasoning, cut_short = rng.choice([None, BEGUN, OPTIONAL]), rng.random() < 0.3
        calls += len(parse_both_ways(text, reasoning, cut_short=cut_short)[2])
    assert calls > 100


@pytest.mark.timeout(20)
def test_a_reply_that_loops_on_the_start_of_a_call_is_read_in_linear_time():
    text = '<tool_call>{"a": [' * 5000
    assert parse([text], ReplyFormat(None, TAGGED)) == ("", text, [])


def test_a_long_call_is_read_whole():
    arguments = json.dumps({"text": "a line\n" * 5000})
    call = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    assert parse([call * 2], ReplyFormat(None, TAGGED)) == ("", "", [("f", arguments)] * 2)
