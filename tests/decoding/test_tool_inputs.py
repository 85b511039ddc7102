"""Custom tools' grammars, against Python's `re` and `json`, in every syntax of calls."""

import json
import random
import re
from functools import cache
from itertools import pairwise

import pytest

from tests.support.chat_models import GEMMA_MARKERS, PATCH, PATCH_GRAMMAR, thinker
from tools.check_templates import byte_tokenizer
from unpad.checkpoint import open_checkpoint
from unpad.decoding.options import resolve_options
from unpad.errors import OptionError
from unpad.frontend.constraints import Constraints
from unpad.frontend.prompts import InputProcessor
from unpad.text import load_tokenizer
from unpad.text.custom_tools import MAX_GRAMMAR_CHARACTERS, InputReader
from unpad.text.replies import ReplyFormat
from unpad.text.tool_choice import read_tools
from unpad.text.tool_syntaxes import SYNTAXES, Call, Syntax

ALL = SYNTAXES | {
    "glm": Syntax(
        "<tool_call>$name$arguments</tool_call>",
        notation="tags",
        argument="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    )
}


@cache
def constraints(vocabulary):
    tokenizer = byte_tokenizer("")
    if vocabulary == "published":
        folder = thinker("special", (*GEMMA_MARKERS, "[TOOL_CALLS]", "[ARGS]"))
        tokenizer = load_tokenizer(open_checkpoint(folder, weights=False), None)
    return tokenizer, Constraints(InputProcessor(tokenizer, tokenizer.vocab_size, 99, None, False))


def custom(name, syntax, definition):
    shape = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": name, "format": shape}


class Caller:
    def __init__(self, syntax, *tools, vocabulary="bytes", choice="required"):
        self.tokenizer, compiler = constraints(vocabulary)
        self.syntax, self.end = ALL[syntax], self.tokenizer.eos_token_id
        read = read_tools(tools, choice, None)[1]
        self.tools = type(read)(**vars(read) | {"syntax": self.syntax})
        options = resolve_options({}, {"eos_token_id": [self.end]}, self.tokenizer.vocab_size)
        self.start = compiler.grammar(options, self.tools)

    def takes(self, *calls):
        """With the tokenizer's own tokens, which start afresh at each input."""
        text = self.syntax.write([Call(name, {"input": f"@@@{it}"}, "a" * 9) for name, it in calls])
        state = self.start
        for token in [
            *(t for it in text.split("@@@") for t in self.tokenizer.encode(it)),
            self.end,
        ]:
            if token not in state.allowed():
                return False
            state = state.after(token)
        return True

    def inputs_of_a_walk(self, rng):
        state, data = self.start, b""
        while (token := int(rng.choice(state.allowed()))) != self.end:
            state, data = state.after(token), data + self.tokenizer.token_bytes(token)
        calls = ReplyFormat(None, self.tools).parser().push(data.decode(), last=True).tool_calls
        return [json.loads(it["function"]["arguments"])["input"] for it in calls]


@pytest.mark.parametrize("syntax", ALL)
def test_each_tool_is_held_to_its_own_grammar(syntax):
    tools = custom("patch", "lark", PATCH_GRAMMAR), custom("date", "regex", r"\d{4}-\d\d")
    caller = Caller(syntax, *tools, {"type": "custom", "name": "free"}, choice="auto")
    assert caller.takes(("patch", PATCH)) and caller.takes(("patch", PATCH + "\n"))
    assert caller.takes(("date", "2024-05")) and caller.takes(("free", 'any "text"\n'))
    for wrong in ("", PATCH[:-1], PATCH + "\n\n", PATCH.replace("\n+", "\n"), "2024-05"):
        assert not caller.takes(("patch", wrong))
    assert not caller.takes(("date", "2024-051")) and not caller.takes(("date", PATCH))
    if caller.syntax.several:
        assert caller.takes(("date", "2024-05"), ("patch", PATCH), ("date", "1999-01"))
        assert not caller.takes(("patch", PATCH), ("date", "1999-1"))


@pytest.mark.parametrize("syntax", ["hermes", "qwen-xml", "gemma4", "lfm2", "glm"])
def test_any_allowed_tokens_parse_as_an_input_that_matches(syntax):
    pattern, rng = r'[a-c"\\\n\t<>/é.)]{0,6}(\n|;)?', random.Random(0)
    named = {"type": "custom", "name": "f"}
    caller = Caller(syntax, custom("f", "regex", pattern), vocabulary="published", choice=named)
    for _ in range(12):
        [text] = caller.inputs_of_a_walk(rng)
        assert re.fullmatch(pattern, text), text
    for _ in range(30):  # among these, tokens span escapes, and the end of the input
        text = "".join(rng.choices('abcd"\\\n\t<>/é.);', k=rng.randrange(8)))
        assert caller.takes(("f", text)) == bool(re.fullmatch(pattern, text)), text


def test_an_input_cannot_hold_the_tag_that_ends_it():
    caller = Caller("glm", custom("f", "regex", ".*;"))
    assert caller.takes(("f", "a</arg_valu>;")) and not caller.takes(("f", "a</arg_value>;"))


def test_ignored_terminals_and_recursion():
    sums = 'start: e\ne: INT | "(" e "+" e ")"\n%import common.INT\n%ignore /[ \\n]/'
    caller = Caller("hermes", custom("f", "lark", sums))
    assert caller.takes(("f", "(1 +\n(2+ 3))")) and not caller.takes(("f", "(1 + (2 + 3)"))


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "start: missing", "the tool 'f' is not usable: unknown name"),
        ("lark", "", "the tool 'f' is not usable"),
        ("lark", 'start: "\ud800"', "the tool 'f' is not usable"),
        ("lark", "start: " + r"/[\p{L}]/i " * 40, "the limit is 32"),
        ("regex", "(?=a)b", "the tool 'f' is not usable"),
        ("regex", "a" * (MAX_GRAMMAR_CHARACTERS + 1), "the limit is 32,768"),
        ("ebnf", "a", "the format of the tool 'f' must be"),
    ],
    ids=range(7),
)
def test_a_bad_grammar_is_refused(syntax, definition, cause):
    with pytest.raises(OptionError, match=cause):
        Caller("hermes", custom("f", syntax, definition))


def test_the_deepest_grammar_leaves_the_stack_whole():
    chain = "\n".join(f"r{at:x}:r{at + 1:x}" for at in range(3300))
    assert Caller("hermes", custom("f", "lark", f'start:r0\n{chain}\nrce4:"a"')).takes(("f", "a"))


def test_an_input_is_read_however_its_arguments_are_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a"\\\nu😀é\x01}', k=rng.randrange(9)))
        written = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=1)
        cuts = [0, *sorted(rng.choices(range(len(written)), k=9)), len(written)]
        reader = InputReader()
        assert "".join(reader.push(written[a:b]) for a, b in pairwise(cuts)) == text
