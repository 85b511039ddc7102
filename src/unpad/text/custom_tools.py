"""Custom tools, whose input is free text or text in a grammar.

Open models are trained to call functions, so such a tool is a function with one string argument.
"""

import json
import re
from typing import Any, Literal, NamedTuple

from unpad.errors import OptionError
from unpad.options import show

KEY = "input"
MAX_GRAMMAR_CHARACTERS = 1 << 15  # also bounds the stack that compiling takes

_OPENING = re.compile(rf'\s*\{{\s*"{KEY}"\s*:\s*"')
# Whole characters of a JSON string. Half of a surrogate pair waits for the other.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+'
)


class InputGrammar(NamedTuple):
    syntax: Literal["lark", "regex"]
    definition: str


def is_custom(tool: dict[str, Any]) -> bool:
    return tool.get("type") == "custom" and isinstance(tool.get("name"), str)


def grammar_of(tool: dict[str, Any]) -> InputGrammar | None:
    name = f"the tool {tool['name']!r:.60}"
    match tool.get("format"):
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(text)}:
            if len(text) > MAX_GRAMMAR_CHARACTERS:
                raise OptionError(
                    f"the grammar of {name} has {len(text):,} characters; "
                    f"the limit is {MAX_GRAMMAR_CHARACTERS:,}"
                )
            return InputGrammar(syntax, text)
    raise OptionError(
        f'the format of {name} must be {{"type": "text"}} or {{"type": "grammar", "syntax": '
        f'"lark" or "regex", "definition": ...}}, not {show(tool["format"])}'
    )


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool as the prompt shows it."""
    described = "The whole input, as plain text."
    if grammar := grammar_of(tool):
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        described += f" It must match this {kind}:\n{grammar.definition}"
    properties = {KEY: {"type": "string", "description": described}}
    function = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
    function["parameters"] = {"type": "object", "properties": properties, "required": [KEY]}
    return {"type": "function", "function": function}


class InputReader:
    """Takes a call's arguments as they are generated, and gives the text of its input."""

    def __init__(self) -> None:
        self._unread, self._opened = "", False

    def push(self, arguments: str) -> str:
        self._unread += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._unread, self._opened = self._unread[opening.end() :], True
        whole = _CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
