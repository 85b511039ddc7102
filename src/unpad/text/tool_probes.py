"""Finds the syntax of a template's tool calls, from calls that it has rendered."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from unpad.text.replies import ReplyFormat, ReplyParser
from unpad.text.tool_choice import Tools
from unpad.text.tool_syntaxes import SYNTAXES, Call, Syntax, common_end, common_start, pieces

_STRINGS = {"key_a": "value_a", "key_b": "value_b"}
_MIXED = {"key_a": 'a "b" <c> &\nd', "key_c": 7357, "key_d": ["x", {"y": True}]}
_TYPES = {"key_a": "string", "key_b": "string", "key_c": "integer", "key_d": "array"}

CALLS = (Call("probe_one", _STRINGS, "idprobe01"), Call("probe_two", _STRINGS, "idprobe02"))
SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": name, "description": "A key."} | ({"items": {}} if name == "array" else {})
        for key, name in _TYPES.items()
    },
    "required": ["key_a"],
}

_PLACEHOLDERS = (
    (r"probe_(one|two)", "$name"),
    (r"idprobe0\d", "$id"),
    (r'(?<=[":])[0-2](?=["<])', "$index"),
    (r'(?<=string=")true', "$is_string"),
    (r'(?<=type=")string', "$type"),
)
_JSON = re.compile(r'\{\s*"key_a":\s*"value_a",\s*"key_b":\s*"value_b"\s*\}')
_PYTHON = re.compile(r"\(key_a=.value_a., ?key_b=.value_b.\)")
_TAGS = re.compile(r"(.*?)key_a(.*?)value_a(.*?)key_b\2value_b(.*)", re.S)


def find_syntax(write: Callable[[Sequence[Call]], str], several: bool) -> Syntax | None:
    """`write` gives the reply that the template renders for calls. None if it cannot be parsed."""
    calls = CALLS if several else CALLS[:1]
    mixed = [call._replace(arguments=_MIXED) for call in calls]
    reply, mixed_reply = write(calls), write(mixed)
    for found in _candidates(reply, calls):
        syntax = replace(found, cdata=True) if "<![CDATA[" in mixed_reply else found
        if _parses(syntax, reply, calls) and _parses(syntax, mixed_reply, mixed):
            return syntax
    return None


def _candidates(reply: str, calls: Sequence[Call]) -> Iterator[Syntax]:
    yield from (it for it in SYNTAXES.values() if it.write(calls) == reply)
    with suppress(ValueError):
        yield _derived(reply, len(calls))
    packed = "".join(reply.split())
    yield from (it for it in SYNTAXES.values() if "".join(it.write(calls).split()) in packed)


def _parses(syntax: Syntax, reply: str, calls: Sequence[Call]) -> bool:
    tools = Tools({call.name: SCHEMA for call in calls}, syntax, required=True)
    found = ReplyParser(ReplyFormat(None, tools)).push(reply, last=True).tool_calls
    try:
        parsed = [(it["function"]["name"], json.loads(it["function"]["arguments"])) for it in found]
    except ValueError:
        return False
    return parsed == [(call.name, call.arguments) for call in calls]


def _derived(reply: str, count: int) -> Syntax:
    """The reply with placeholders for what the calls held. ValueError if it has no known shape."""
    for pattern, placeholder in _PLACEHOLDERS:
        reply = re.sub(pattern, placeholder, reply)
    shape = Syntax("", several=count > 1)
    if _JSON.search(reply):
        reply = _JSON.sub("$arguments", reply)
    elif _PYTHON.search(reply):
        reply, shape = _PYTHON.sub("$arguments", reply), replace(shape, notation="python")
    else:
        for _ in range(count):
            reply, shape = _with_tags(reply, shape)
    first, *between, last = map(pieces, reply.split("$arguments"))
    if len(between) != count - 1 or "$name" not in first + last:
        raise ValueError(reply)
    if not between:
        return replace(shape, call=reply)
    # The second call has the first's head, and the first has the second's tail.
    head = common_end(first, between[0])
    gap = between[0][: len(between[0]) - len(head)]
    tail = common_start(gap, last)
    return replace(
        shape,
        call="".join([*head, "$arguments", *tail]),
        opening="".join(first[: len(first) - len(head)]),
        separator="".join(gap[len(tail) :]),
        closing="".join(last[len(tail) :]),
    )


def _with_tags(reply: str, shape: Syntax) -> tuple[str, Syntax]:
    """The reply with $arguments for its first call's tags, and the syntax that those have."""
    if not (found := _TAGS.fullmatch(reply)):
        raise ValueError(reply)
    before, between, after = pieces(found[1]), pieces(found[3]), pieces(found[4])
    opener = common_end(before, between)
    # Both a name's tag and a value's may end in `>` or white space, which begins no argument.
    while opener and not opener[0].startswith(("<", "[")):
        del opener[0]
    gap = between[: len(between) - len(opener)]
    closer = common_start(gap, after)
    if not opener or not "".join(closer).strip():
        raise ValueError(reply)
    argument = "".join([*opener, "$key", found[2], "$value", *closer])
    separator = "".join(gap[len(closer) :])
    reply = "".join([*before[: len(before) - len(opener)], "$arguments", *after[len(closer) :]])
    return reply, replace(shape, notation="tags", argument=argument, argument_separator=separator)
