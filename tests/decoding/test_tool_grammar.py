import json

import jsonschema
import numpy as np
import pytest

import unpad
from tests.support.chat_models import CLOCK, GEMMA_MARKERS, WEATHER, thinker
from tests.support.chat_templates import TEMPLATES
from tools.check_templates import byte_tokenizer
from unpad.decoding.grammar import Vocabulary, compile_grammar, lark_source
from unpad.decoding.json_grammar import JsonRules
from unpad.decoding.tool_grammar import reply_rules
from unpad.text.tool_choice import Tools
from unpad.text.tool_syntaxes import SYNTAXES, Call, pieces

HI = [{"role": "user", "content": "Hi"}]
COLOUR = {"$defs": {"C": {"enum": ["red"]}}, "required": ["colour"]}
PAINT = {"allOf": [{"properties": {"colour": {"$ref": "#/$defs/C"}, "n": {"type": "integer"}}}]}
PAINT |= COLOUR


@pytest.fixture(scope="module")
def llm():
    more = (*GEMMA_MARKERS, "[TOOL_CALLS]", "[ARGS]")
    with unpad.LLM(thinker("special", more), threads=1, context=1024) as llm:
        yield llm


def acceptor(tools, special=False):
    """Tells whether the grammar takes a whole reply. The syntax's tags may be special tokens."""
    tokenizer = byte_tokenizer("")
    if special:
        tags = [it for it in pieces("".join(tools.syntax.patterns)) if it[0] in "<[" and it[1:]]
        tokenizer._backend.add_special_tokens([*tags, '<|"|>'])
        tokenizer = type(tokenizer)(tokenizer._spec)
    vocabulary, values = Vocabulary(tokenizer, tokenizer.vocab_size), JsonRules()
    rules = reply_rules(tools, None, vocabulary, [1], values)
    start = compile_grammar(lark_source(rules, values), vocabulary, [1])

    def accepts(text):
        state = start
        for token in [*tokenizer.encode(text), 1]:
            if token not in state.allowed():
                return False
            state = state.after(token)
        return True

    return accepts


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", SYNTAXES)
def test_a_strict_tool_is_held_to_its_schema_and_text_stays_free(name, special):
    syntax = SYNTAXES[name]
    accepts = acceptor(Tools({"paint": PAINT}, syntax, strict=frozenset({"paint"})), special)

    def call(name="paint", **arguments):
        return syntax.write([Call(name, arguments, "abcdefghi")])

    assert accepts("The sky is <b>blue</b> [1].") and accepts("")
    for before in ["", "Sure. "] if syntax.marker else [""]:
        assert accepts(before + call(colour="red")) and accepts(before + call(n=1, colour="red"))
        for wrong in (call(colour="sky"), call(n=1), call(colour="red", n="x"), call("other")):
            assert not accepts(before + wrong), wrong


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4"])
def test_too_many_arguments_are_refused(name):
    many = {"properties": {str(key): {"type": "string"} for key in range(8000)}}
    with pytest.raises(unpad.UnpadError, match="the limit is 4,096"):
        acceptor(Tools({"f": many}, SYNTAXES[name], required=True))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", ["qwen-xml", "hermes"])
def test_a_line_break_after_a_call_forces_no_further_call(name, special):
    accepts = acceptor(Tools({"f": {}}, SYNTAXES[name], required=True), special)
    call = SYNTAXES[name].write([Call("f", {})])
    assert accepts(f"{call}\n") and accepts(f"{call}\n{call}\n") and not accepts(f"{call}\nHi")


def test_a_call_in_json_may_have_any_layout():
    accepts = acceptor(Tools({"f": {}}, SYNTAXES["smollm2"], required=True))
    assert accepts('<tool_call>[\n{"name": "f", "arguments": {}},\n]</tool_call>')
    assert accepts('<tool_call>[{\n  "name":"f",\n  "arguments":{}\n}]</tool_call>')
    assert not accepts("<tool_call>[" + " " * 40 + '{"name": "f", "arguments": {}}]</tool_call>')


def test_a_strict_call_without_its_outer_tag_is_held_too():
    accepts = acceptor(Tools({"f": PAINT}, SYNTAXES["qwen-xml"], strict=frozenset("f")))
    call = "<function=f>\n<parameter=colour>\nred\n</parameter>\n</function>\n</tool_call>"
    assert accepts(call) and not accepts(call.replace("red", "sky"))


def test_a_required_calls_free_text_ends_at_its_tag():
    schemas = {"f": {"properties": {key: {"type": "string"} for key in "abcdefg"}}}
    accepts = acceptor(Tools(schemas, SYNTAXES["qwen-xml"], required=True))
    call = SYNTAXES["qwen-xml"].write([Call("f", {"b": "if a < b:\n</p>", "g": "x"})])
    assert accepts(call) and not accepts(call[:-1]) and not accepts("Hi")


@pytest.mark.parametrize("special", [False, True])
def test_gemmas_calls_are_held_to_nested_schemas(special):
    link = {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}
    node = {"type": "object", "properties": {"next": link, "id": {"type": "integer", "maximum": 9}}}
    listed = {"type": "array", "items": {"$ref": "#/$defs/Node"}}
    properties = {"text": {"type": "string"}, "Nodes": listed, "free": {}, "z": {"enum": ["a", 1]}}
    schemas = {"f": {"properties": properties, "required": ["text"], "$defs": {"Node": node}}}
    takes = acceptor(Tools(schemas, SYNTAXES["gemma4"], required=True), special)

    def accepts(arguments):
        return takes(f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("'", '<|"|>'))

    assert accepts("text:''") and accepts("text:'if a < b: {\n',z:'a'")
    assert accepts("free:[{k:'v'},2.5],Nodes:[{},{id:1,next:{next:null}}],text:'x',z:1")
    for wrong in ("", "z:1", "text:1", ",text:''", "text:'',z:'b'", "Nodes:[{id:10}],text:''"):
        assert not accepts(wrong)


@pytest.mark.parametrize("name", [None, *TEMPLATES])
def test_a_required_call_is_written_in_the_templates_syntax(llm, monkeypatch, name):
    if name:
        monkeypatch.setitem(llm.tokenizer._spec.templates, "default", TEMPLATES[name])
        monkeypatch.setattr(llm.tokenizer._chat, "_compiled", {})
    options = dict(tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    sampled = dict(temperature=1.5, seed=0, num_return_sequences=2)
    for output in llm.chat(HI, **options, **sampled).outputs:
        [call] = output.tool_calls
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, WEATHER["function"]["parameters"])
        assert output.text == ""


def test_a_strict_tool_gets_its_enum_whatever_the_model_prefers(llm):
    tool = {"type": "function", "function": {"name": "paint", "parameters": PAINT, "strict": True}}
    [opening], [sky] = map(llm.tokenizer.encode, ("<tool_call>", "sky"))
    options = dict(tools=[tool], parallel_tool_calls=False, max_new_tokens=200)
    [call] = llm.chat(HI, logit_bias={opening: 60, sky: 50}, thinking=False, **options).tool_calls
    assert json.loads(call["function"]["arguments"])["colour"] == "red"
    [answer] = llm.chat(HI, **options).outputs
    assert (answer.reasoning, answer.text, answer.tool_calls) == ("Let me see", "Yes!", [])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(llm, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "clock"}}]}
    options = dict(tools=[WEATHER, CLOCK], parallel_tool_calls=False, max_new_tokens=60)
    options["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    bias = {llm.tokenizer.encode(text)[0]: 60 for text in ("<tool_call>", "weather")}
    [call] = llm.chat(HI, logit_bias=bias, thinking=False, **options).tool_calls
    assert call["function"] == {"name": "clock", "arguments": "{}"}
    assert llm.chat(HI, **options).text == ("Yes!" if mode == "auto" else "")


@pytest.mark.parametrize(
    "options",
    [
        dict(tool_choice=np.array(["auto", "none"])),
        dict(tool_choice={"type": np.arange(2)}),
        dict(tool_choice={"type": "allowed_tools", "mode": np.arange(2), "tools": [CLOCK]}),
        dict(tool_choice={"type": "allowed_tools", "allowed_tools": {"tools": [WEATHER]}}),
        dict(tool_choice=[10**5000]),
        dict(tools=np.arange(2)),
        dict(tools=[{"name": "f", "parameters": {"maximum": 10**5000}}]),
        dict(chat_template_kwargs={"a": [10**5000]}),
        dict(chat_template_kwargs={"continue_final_message": np.arange(2)}),
        dict(parallel_tool_calls=np.arange(2)),
    ],
)
def test_odd_chat_options_are_our_own_errors(llm, options):
    with pytest.raises(unpad.UnpadError):
        llm.chat(HI, **{"tools": [CLOCK]} | options)
    with pytest.raises(unpad.UnpadError):
        llm.stream("Hi", **options)


@pytest.mark.parametrize(
    ("stop", "reasoning", "text"),
    [
        ("me", "Let me see", "Yes!"),
        (["\n", "e"], "Let me see", "Y"),
        ("</think>", "Let me see", ""),
    ],
)
def test_stop_strings_apply_only_after_the_reasoning(llm, stop, reasoning, text):
    [output] = llm.chat(HI, stop=stop).outputs
    assert (output.reasoning, output.text) == (reasoning, text)
    streamed = list(llm.stream(HI, stop=stop))
    assert "".join(piece.reasoning for piece in streamed) == reasoning
    assert "".join(piece.text for piece in streamed) == text
