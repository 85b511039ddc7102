"""Checks tool use against every chat template in a folder.

    python tools/check_templates.py llama.cpp/models/templates

For each template: every tool, message, call and result of some conversations must be in the
prompt; calls that the template renders must parse back to themselves, whole and streamed; and the
grammar must accept them. It exits with 1 if a template gives a wrong result in silence.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from unpad.decoding.grammar import Vocabulary, compile_grammar, lark_source
from unpad.decoding.json_grammar import JsonRules
from unpad.decoding.tool_grammar import reply_rules
from unpad.errors import TemplateError
from unpad.text.channels import ChannelProgress, Channels
from unpad.text.conversation import adapt_chat
from unpad.text.replies import ReplyFormat
from unpad.text.tokenizer import Tokenizer, TokenizerSpec
from unpad.text.tool_choice import Tools
from unpad.text.tool_syntaxes import Call, pieces

Message = dict[str, Any]

SCHEMAS: dict[str, Any] = {
    "get_weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "code": {"type": "string"},
            "days": {"type": "integer"},
            "metric": {"type": "boolean"},
            "places": {"type": "array", "items": {"type": "object"}},
        },
        "required": ["city"],
    },
    "read_clock": {},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMAS["get_weather"]}},
    {"type": "function", "function": {"name": "read_clock", "description": "Tells the time."}},
]
CALLS = [
    Call("get_weather", {"city": 'Kraków, "old" <town>\nline 2', "code": "90210"}, "abcdefgh1"),
    Call("get_weather", {"city": "Oslo", "days": 3, "metric": True}, "abcdefgh2"),
    Call("get_weather", {"city": "Rome", "places": [{"near": ["x", 1.5]}]}, "abcdefgh3"),
    Call("read_clock", {}, "abcdefgh4"),
]
PASSED = ("own syntax", "prompted syntax")


def conversations() -> Iterator[list[Message]]:
    """Every text that must reach the prompt starts with `Zq`."""

    def said(role: str, text: str) -> Message:
        return {"role": role, "content": f"Zq{text}."}

    def called(text: str | None, *cities: str) -> list[Message]:
        calls = [
            {
                "id": f"call_{city * 9}",
                "type": "function",
                "function": {
                    "name": "get_weather",
                    "arguments": json.dumps({"city": f"Zq{city}."}),
                },
            }
            for city in cities
        ]
        results = [said("tool", f"At{it}") | {"tool_call_id": f"call_{it * 9}"} for it in cities]
        return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]

    system, user, answer, later = (
        said("system", "Rules"),
        said("user", "Ask"),
        said("assistant", "Answer"),
        said("user", "Again"),
    )
    yield [user]
    yield [system, user, *called(None, "A")]
    yield [user, *called("", "A", "B"), answer, later]
    yield [system, user, *called("ZqChecking.", "A", "B"), *called("ZqMore.", "C")]
    yield [user, *called("ZqChecking.", "A"), answer, later, *called(None, "B", "C")]
    yield [system, said("developer", "Style"), user, *called(None, "A"), later]


def byte_tokenizer(template: str, special: Sequence[str] = (), eos: str = "</s>") -> Tokenizer:
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(alphabet, range(258), strict=True)), [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*alphabet[:2], *special])
    names = {"bos_token": "<s>", "eos_token": eos}
    return Tokenizer(TokenizerSpec("this file", backend, names, {"default": template}))


def check(template: str) -> tuple[str, str]:
    """The verdict, and its cause."""
    channels = Channels.find(template, lambda tag: 0)
    tokenizer = byte_tokenizer(template, list(channels.marks) if channels else ())
    try:
        chat = adapt_chat(tokenizer, next(conversations()), TOOLS)
        chat.render()
    except TemplateError as error:
        return "takes no chat", str(error)
    for messages in conversations():
        try:
            prompt = adapt_chat(tokenizer, messages, TOOLS).render()
        except TemplateError as error:
            return "FAILED", str(error)
        texts = [f"Zq{it.partition('.')[0]}." for it in json.dumps(messages).split("Zq")[1:]]
        if missing := [it for it in (*texts, *SCHEMAS) if it not in prompt]:
            return "FAILED", f"the prompt lacks {missing}"
    try:
        syntax = chat.syntax()
    except TemplateError as error:
        return "refused", str(error)
    traits, vocabulary = chat.traits, Vocabulary(tokenizer, tokenizer.vocab_size)
    if channels and (body := channels.body_syntax(syntax)):
        syntax = body
    write = traits.reply_with if traits.call_form else syntax.write
    several = traits.takes_several_calls if traits.call_form else syntax.several
    for calls in [*([call] for call in CALLS), *[CALLS] * several]:
        reply = channels.marked(write(calls)) if channels else write(calls)
        for chunks in ([reply], list(reply)):
            if (found := parsed(chunks, Tools(SCHEMAS, syntax), channels)) != [
                it[:2] for it in calls
            ]:
                return "FAILED", f"{reply!r} parses as {found}"
    calls = [CALLS[0], CALLS[3]] if syntax.several and several else CALLS[:1]
    strict = [] if channels else [Tools(SCHEMAS, syntax, strict=frozenset(SCHEMAS))]
    for tools in (Tools(SCHEMAS, syntax, True), *strict):
        values = JsonRules()
        rules = reply_rules(tools, None, vocabulary, [1], values)
        state = compile_grammar(lark_source(rules, values), vocabulary, [1])
        for token in [*tokenizer.encode(syntax.write(calls)), 1]:
            if token not in state.allowed():
                return "FAILED", f"the grammar refuses {syntax.write(calls)!r}"
            state = state.after(token)
    return PASSED[not traits.call_form], repr(syntax.write([Call("f", {"a": "b"}, "id")]))


def parsed(chunks: list[str], tools: Tools, channels: Channels | None) -> list[Any]:
    """The calls' names and arguments, and any text that is left over."""
    parser = ReplyFormat(None, tools, channels=channels and ChannelProgress(channels)).parser()
    names, arguments, text = [], [], ""
    for index, chunk in enumerate(chunks, 1):
        delta = parser.push(chunk, last=index == len(chunks))
        text += delta.text
        for call in delta.tool_calls:
            if "id" in call:
                names.append(call["function"]["name"])
                arguments.append("")
            arguments[-1] += call["function"]["arguments"]
    # Other tags, such as a turn's end, are special tokens, which the parser never sees.
    tags = [it for it in pieces(text) if it[0] == "<" and it not in " ".join(tools.syntax.patterns)]
    text = "".join(it for it in pieces(text) if it not in tags).strip()
    try:
        return [*zip(names, map(json.loads, arguments), strict=True), *filter(None, [text])]
    except ValueError:
        return arguments


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    if not (files := sorted(parser.parse_args().folder.glob("*.jinja"))):
        parser.error("the folder has no .jinja files")
    verdicts: Counter[str] = Counter()
    for file in files:
        verdict, cause = check(file.read_text(encoding="utf-8-sig"))
        verdicts[verdict] += 1
        print(f"{file.stem:48} {verdict:16} {cause:.300}")
    counts = ", ".join(f"{name}: {count}" for name, count in verdicts.most_common())
    print(f"\n{sum(verdicts[it] for it in PASSED)} of {len(files)} templates pass ({counts})")
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
