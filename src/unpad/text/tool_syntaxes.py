"""How models write tool calls. One description drives a syntax's parser, grammar and prompt."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from string import Template
from typing import Any, Literal, NamedTuple

from unpad.text.tool_schemas import json_type

GEMMA_QUOTE = '<|"|>'  # on both sides of a string, in which nothing is escaped

_PIECE = re.compile(r'\$[a-z_]+|<[^<>\s$"]+>|\[/?[A-Z_]+\]|\s+|\w+|.')
_MARKER = re.compile(r'<[^<>\s$"]+>?|\[[A-Z_]+\]')
_PLAIN_MARKER = re.compile(r"[^\s$\[{<,;]{3,}")


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Syntax:
    """A reply's calls are `opening`, each `call` with `separator` between, and `closing`.

    `call` has the placeholders $name and $arguments, and may have $id and $index. Arguments are
    a JSON object, `(key=value)` as in Python, Gemma's `{key:value}`, or tags. In tags each is
    `argument`, which has $key and $value, and may have $type or $is_string.
    """

    call: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    notation: Literal["json", "python", "gemma", "tags"] = "json"
    argument: str = ""
    argument_separator: str = ""
    cdata: bool = False  # whether a value in tags may be in XML's <![CDATA[...]]>
    several: bool = True  # whether the model writes more than one call in a reply
    headers: tuple[str, ...] = ()  # where a call is a message, one of these comes before `call`

    @cached_property
    def beginnings(self) -> tuple[tuple[str, str], ...]:
        """Each marker that can begin a call in text, with the call's pattern from there on.

        Models leave out an outer tag, so every marker before the name counts.
        """
        for pattern in (self.opening + self.call, self.separator + self.call):
            head = pattern.partition("$")[0]
            plain = _PLAIN_MARKER.match(head, len(head) - len(head.lstrip()))
            if found := [it for it in (plain, *_MARKER.finditer(head)) if it]:
                return tuple((it[0], pattern[it.start() :]) for it in found)
        return ()

    @property
    def marker(self) -> str:
        """What a first call begins with. Empty if nothing marks it, as in Llama 3's bare JSON."""
        first = self.beginnings[0][0] if self.beginnings else ""
        return first if (self.opening + self.call).lstrip().startswith(first) else ""

    @property
    def is_list(self) -> bool:
        """Whether the calls are in brackets, which a model may leave empty."""
        return self.opening.rstrip().endswith("[")

    @property
    def patterns(self) -> tuple[str, ...]:
        quote = GEMMA_QUOTE * (self.notation == "gemma")
        parts = self.opening, self.call, self.separator, self.closing, self.argument, quote
        return *parts, *self.headers

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            Template("".join([*self.headers[:1], self.call])).safe_substitute(
                name=call.name, id=call.id, index=index, arguments=self._arguments(call.arguments)
            )
            for index, call in enumerate(calls)
        )
        return self.opening + self.separator.join(written) + self.closing

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.notation == "json":
            return to_json(arguments)
        if self.notation == "python":
            values = {
                k: to_json(v) if isinstance(v, str) else repr(v) for k, v in arguments.items()
            }
            return f"({', '.join(f'{key}={value}' for key, value in values.items())})"
        if self.notation == "gemma":
            return _gemma_value(arguments)
        return self.argument_separator.join(
            Template(self.argument).safe_substitute(
                key=key,
                value=value if isinstance(value, str) else to_json(value),
                type=json_type(value).replace("integer", "number"),
                is_string=to_json(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )


def pieces(pattern: str) -> list[str]:
    """A pattern cut into placeholders, tags, words, white space and single characters."""
    return _PIECE.findall(pattern)


def common_start(a: Sequence[str], b: Sequence[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda it: it[0] == it[1], zip(a, b, strict=False))]


def common_end(a: Sequence[str], b: Sequence[str]) -> list[str]:
    return common_start(a[::-1], b[::-1])[::-1]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


_OBJECT = '{"name": "$name", "arguments": $arguments}'


def _deepseek(name: str) -> str:
    return f"<｜{name.replace(' ', '▁')}｜>"


# Most syntaxes are derived from what a template renders (`tool_probes.py`). These cannot be, or
# belong to models whose templates write no calls, or share a marker, so that models mix them up.
SYNTAXES = {
    "hermes": Syntax(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "smollm2": Syntax(_OBJECT, "<tool_call>[", ", ", "]</tool_call>"),
    "qwen-xml": Syntax(
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        separator="\n",
        notation="tags",
        argument="<parameter=$key>\n$value\n</parameter>\n",
    ),
    "mistral-list": Syntax(_OBJECT, "[TOOL_CALLS][", ", ", "]"),
    "mistral-args": Syntax("[TOOL_CALLS]$name[ARGS]$arguments"),
    "mistral-id": Syntax("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
    "mistral-plain": Syntax("[TOOL_CALLS]$name$arguments"),
    "llama3": Syntax('{"name": "$name", "parameters": $arguments}', several=False),
    "gemma4": Syntax("<|tool_call>call:$name$arguments<tool_call|>", notation="gemma"),
    "granite3": Syntax(_OBJECT, "<|tool_call|>[", ", ", "]"),
    "phi4": Syntax(_OBJECT, "<|tool_call|>[", ", ", "]<|/tool_call|>"),
    "lfm2": Syntax("$name$arguments", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>", "python"),
    "olmo3": Syntax("$name$arguments", "<function_calls>", "\n", "</function_calls>", "python"),
    "kimi-k2": Syntax(
        "<|tool_call_begin|>functions.$name:$index"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "deepseek-r1": Syntax(
        f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}$name\n"
        f"```json\n$arguments\n```{_deepseek('tool call end')}",
        _deepseek("tool calls begin"),
        "\n",
        _deepseek("tool calls end"),
    ),
}
DEFAULT_SYNTAX = SYNTAXES["hermes"]
