"""Tool calls as Lark rules, from their syntax's description."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from unpad.cancellation import raise_if_cancelled
from unpad.decoding.grammar import Vocabulary
from unpad.decoding.json_grammar import JsonRules, literal
from unpad.decoding.tool_inputs import Quoting, input_mark
from unpad.errors import OptionError
from unpad.text.custom_tools import KEY
from unpad.text.tool_choice import Tools
from unpad.text.tool_schemas import (
    Schema,
    alternatives,
    constants_of,
    properties_of,
    required_of,
    types_of,
)
from unpad.text.tool_syntaxes import GEMMA_QUOTE, Syntax, pieces

_MAX_DEPTH = 32  # of a Gemma tool's schema, past which any value is allowed
_MAX_IN_ANY_ORDER = 5  # arguments, since each subset of them needs a rule
_MAX_VALUES = 4096  # of all the tools, in a notation other than JSON
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PLACEHOLDERS = {
    "$id": "/[A-Za-z0-9]{9}/",
    "$index": "/[0-9]{1,3}/",
    "$key": r"/[\w.-]{1,64}/",
    "$_": r"/[ \n]{1,12}/?",
}
_BRACKETS = {"[": "[$_", "{": "{$_", "]": "$_]", "}": "$_}"}
_ANY_TEXT = "/(?s:.+)/"


def reply_rules(
    tools: Tools,
    answer: str | None,
    vocabulary: Vocabulary,
    end_ids: Collection[int],
    values: JsonRules,
) -> str:
    """Rules for a reply of calls. Unless those are required, it may be `answer`, a Lark
    expression; or without one, any text, up to a marker that begins a call."""
    rules = _CallRules(tools, vocabulary, end_ids, values)
    syntax = tools.syntax
    starts = [rules.calls(syntax.opening + syntax.call)]
    if not tools.required:
        starts += [answer] if answer else rules.text_then_calls()
    return "\n".join([f"start: {' | '.join(starts)}", *rules.lines])


def input_quoting(syntax: Syntax) -> Quoting:
    """How the syntax writes a string argument."""
    if syntax.notation != "tags":
        return Quoting(GEMMA_QUOTE.encode() * (syntax.notation == "gemma"))
    after = syntax.argument.partition("$value")[2]
    return Quoting(pieces(after.lstrip())[0].encode(), b"\n" * after.startswith("\n"))


class _CallRules:
    def __init__(
        self, tools: Tools, vocabulary: Vocabulary, end_ids: Collection[int], values: JsonRules
    ) -> None:
        self._tools, self._syntax, self._values = tools, tools.syntax, values
        syntax, written = tools.syntax, " ".join(tools.syntax.patterns)
        self._special = {text: it for text, it in vocabulary.special.items() if text in written}
        self._input_marks = {
            name: input_mark(number, vocabulary.mark)
            for number, (name, _) in enumerate(tools.grammars)
        }
        self._ends = {text for text, token in self._special.items() if token in end_ids}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._parts = re.compile(
            f"({'|'.join([r'[$](?:_|[a-z_]+)', *map(re.escape, longest_first)])})"
        )
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._gemma_names: dict[int, str] = {}  # by the schema's identity: references may loop
        self._kept: list[Any] = []
        self._value_count = 0

        head, name, rest = (
            ("", "", syntax.call) if syntax.headers else syntax.call.partition("$name")
        )
        self._named = name + rest
        named = self._rule(" | ".join(self._call(*tool) for tool in tools.schemas.items()))
        several = syntax.several and tools.parallel and not self._has_end(syntax.separator + rest)
        more = f"({self._text(syntax.separator + head)} {named})*" if several else ""
        closing = "" if self._has_end(rest) else self._text(syntax.closing)
        # A model that ends a list with a comma must not be forced into one more call.
        comma = '","?' if syntax.is_list else ""
        # Nor must one that ends every call with a line break, as Nemotron 3 does.
        if not syntax.closing and syntax.separator.isspace() and not self._has_end(rest):
            closing = f"({self._text(syntax.separator)})?"
        self._from_name = self._rule(f"{named} {more} {comma} {closing}")

    def calls(self, pattern: str) -> str:
        """All the calls, of which the first is written as `pattern`."""
        return f"{self._text(pattern.removesuffix(self._named))} {self._from_name}"

    def text_then_calls(self) -> list[str]:
        syntax, free = self._syntax, "tool_text"
        if syntax.marker:
            self.lines.append(f"{free}: {_ANY_TEXT}")
        else:  # the text may not begin as a call does
            first, second = [it for it in pieces(syntax.call) if not it.isspace()][:2]
            names = "|".join(_pattern(name) for name in self._tools.schemas)
            start = (
                rf"({names})\s*[{_pattern(second[0])}{{]" if first == "$name" else _pattern(first)
            )
            self.lines += [f"{free}: TOOL_TEXT", rf"TOOL_TEXT: {_ANY_TEXT} & ~/\s*{start}(?s:.*)/"]
        starts = [f"{free}?"]
        for marker, pattern in syntax.beginnings:
            starts.append(f"{self._until(marker)} {self.calls(pattern.removeprefix(marker))}")
        if syntax.is_list and syntax.marker:
            empty = syntax.opening.lstrip().removeprefix(syntax.marker) + syntax.closing
            starts.append(f"{self._until(syntax.marker)} {self._text(empty)}")
        return starts

    def _call(self, name: str, given: Schema) -> str:
        raise_if_cancelled()
        schema = {"type": "object", **(given or {"properties": {}})}
        if "properties" in schema and len(alternatives(schema, schema)) == 1:
            # A model left to invent arguments may never stop.
            schema = {"additionalProperties": bool(schema.keys() & {"allOf", "$ref"}), **schema}
        match self._syntax.notation:
            case _ if name in self._input_marks:
                arguments = self._input(self._input_marks[name])
            case "json":
                arguments = self._values.rule(schema)
            case "gemma":
                arguments = self._gemma(schema, schema, 0)
            case "python":
                arguments = f'"(" {self._arguments(schema, literal(", "))} ")"'
            case "tags":
                arguments = self._arguments(schema, self._text(self._syntax.argument_separator))
        headers = " | ".join(self._exactly(it, name=name) for it in self._syntax.headers)
        call = self._text(self._named, name=name, arguments=arguments)
        return f"({headers}) {call}" if headers else call

    def _input(self, mark: str) -> str:
        """The arguments of a custom tool that has a grammar."""
        syntax = self._syntax
        match syntax.notation:
            case "json":
                key, quote = literal(json.dumps(KEY)), literal('"')
                return f"JSON_OBJECT {key} JSON_COLON {quote} {mark} JSON_OBJECT_END"
            case "gemma":
                return f'{self._text(f"{{{KEY}:{GEMMA_QUOTE}")} {mark} "}}"'
            case "python":
                opener = literal(f'({KEY}="')
                return f'{opener} {mark} ")"'
        before, _, after = syntax.argument.partition("$value")
        opener = self._text(before, key=KEY, type="string", is_string="true")
        rest = after.partition(input_quoting(syntax).tag.decode())[2]
        return f"{opener} {mark} {self._text(rest)}"

    def _arguments(self, schema: Schema, separator: str) -> str:
        write = self._tagged if self._syntax.notation == "tags" else self._keyword
        forms = []
        for part in self._alternatives(schema, schema):
            if "properties" in part:
                members = {key: write(key, it, schema) for key, it in properties_of(part).items()}
                forms.append(self._record(members, required_of(part), separator))
            else:
                member = write(None, part.get("additionalProperties"), schema)
                forms.append(f"({member} ({separator} {member})*)?")
        return self._rule(" | ".join(it or '""' for it in forms))

    def _keyword(self, key: str | None, schema: Any, root: Schema) -> str:
        schema = schema if isinstance(schema, Mapping) else {}
        value = self._values.rule(schema, root)
        if types_of(schema, root) == {"boolean"} and not constants_of(schema):
            value += ' | "True" | "False"'
        return self._rule(f"{self._text('$key=', key=key)} ({value})")

    def _tagged(self, key: str | None, schema: Any, root: Schema) -> str:
        before, _, after = self._syntax.argument.partition("$value")
        closer, strings, others = self._text(after), list[str](), list[Schema]()
        for part in self._alternatives(schema, root):
            constants, types = constants_of(part), types_of(part, root) or {"string"}
            if constants is not None:
                strings += [self._text("$it" + after, it=it) for it in constants if type(it) is str]
                rest = [it for it in constants if type(it) is not str]
                others += [{"enum": rest}] if rest else []
            elif "string" in types:
                tag = pieces(after.lstrip())[0]
                strings, others = [f"{self._until(tag)} {self._text(after.partition(tag)[2])}"], []
                break
            else:
                others.append(part)

        def opener(name: str) -> str:
            is_string = json.dumps(name == "string")
            return self._text(before, key=key, type=name, is_string=is_string)

        forms = [f"{opener('string')} ({' | '.join(strings)})"] if strings else []
        for part in others:
            name = min(types_of(part, root)).replace("integer", "number")
            forms.append(f"{opener(name)} {self._values.rule(part, root)} {closer}")
        return self._rule(" | ".join(forms))

    def _record(self, members: Mapping[str, str], required: Sequence[Any], separator: str) -> str:
        """Each member at most once, and the required ones surely. A few may come in any order."""
        keys, needed = tuple(members), {key for key in members if key in required}
        if len(keys) <= _MAX_IN_ANY_ORDER:

            def rest(left: tuple[str, ...], gap: str) -> str:
                if (left, gap) not in made:
                    options = [
                        f"{gap} {members[key]} {rest(left[:at] + left[at + 1 :], separator)}"
                        for at, key in enumerate(left)
                    ]
                    optional = "?" * needed.isdisjoint(left)
                    made[left, gap] = (
                        self._rule(f"({' | '.join(options)}){optional}") if left else ""
                    )
                return made[left, gap]

            made: dict[tuple[tuple[str, ...], str], str] = {}
            return rest(keys, "")
        firsts, later = list[str](), ""
        for key in reversed(keys):
            firsts = [*([] if key in needed else firsts), f"{members[key]} {later}"]
            later = self._rule(f"({separator} {members[key]}){'?' * (key not in needed)} {later}")
        return f"({' | '.join(firsts)}){'?' * (not needed)}"

    def _gemma(self, schema: Any, root: Schema, depth: int) -> str:
        """A value in Gemma's notation, held to its types, properties, enums and number bounds."""
        schema = schema if isinstance(schema, Mapping) and schema and depth <= _MAX_DEPTH else None
        if id(schema) not in self._gemma_names:
            self._kept.append(schema)
            name = self._gemma_names[id(schema)] = f"tool_value{len(self._gemma_names)}"
            parts = self._alternatives(schema, root)
            forms = [it for part in parts for it in self._gemma_forms(part, root, depth + 1)]
            self.lines.append(f"{name}: {' | '.join(forms)}")
        return self._gemma_names[id(schema)]

    def _gemma_forms(self, schema: Schema, root: Schema, depth: int) -> list[str]:
        constants = constants_of(schema)
        if constants and not any(type(it) in (dict, list) for it in constants):
            quoted = f"{GEMMA_QUOTE}$it{GEMMA_QUOTE}"
            return [
                self._text(quoted, it=it) if isinstance(it, str) else literal(json.dumps(it))
                for it in constants
            ]
        forms, every = [], {"string", "object", "array", "number", "boolean", "null"}
        for kind in sorted(types_of(schema, root) or every):
            if kind == "string":
                forms.append(f"{self._text(GEMMA_QUOTE)} {self._until(GEMMA_QUOTE)}")
            elif kind == "array":
                item = self._gemma(schema.get("items"), root, depth)
                forms.append(f'"[" ({item} ("," {item})*){"?" * (not schema.get("minItems"))} "]"')
            elif kind == "object" and "properties" in schema:
                properties = properties_of(schema)
                members = {  # in alphabetical order, as the template writes them
                    key: f"{literal(key + ':')} {self._gemma(properties[key], root, depth)}"
                    for key in sorted(properties, key=str.lower)
                }
                record = self._record(members, required_of(schema), '","')
                forms.append(f'"{{" {record} "}}"')
            elif kind == "object":
                value = self._gemma(schema.get("additionalProperties"), root, depth)
                member = rf"/[\w$.-]+:/ {value}"
                forms.append(f'"{{" ({member} ("," {member})*)? "}}"')
            else:
                bounds = {key: schema[key] for key in _NUMBER_BOUNDS if key in schema}
                forms.append(self._values.rule({"type": kind, **bounds}))
        return forms

    def _text(self, pattern: str, arguments: str = "", **given: str | None) -> str:
        is_json = self._syntax.notation == "json"
        return self._exactly(_with_free_layout(pattern) if is_json else pattern, arguments, **given)

    def _exactly(self, pattern: str, arguments: str = "", **given: str | None) -> str:
        """A pattern as an expression. It stops before an EOS token, which ends the output."""
        parts, text = [], ""
        for index, part in enumerate(self._parts.split(pattern)):
            if part in self._ends:
                break
            if index % 2 == 0 or given.get(part[1:]) is not None:
                text += given[part[1:]] or "" if index % 2 else part
                continue
            parts += [literal(text)] if text else []
            text = ""
            if part in self._special:
                parts.append(f"<[{self._special[part]}]>")
            else:
                parts.append(arguments if part == "$arguments" else _PLACEHOLDERS[part])
        return " ".join([*parts, literal(text)] if text else parts)

    def _until(self, marker: str) -> str:
        """Any text, up to and with the marker's first occurrence."""
        if token := self._parts.search(marker):  # text cannot run past a special token
            return f"{_ANY_TEXT}? {self._text(marker[token.start() :])}"
        return self._rule(f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def _alternatives(self, schema: Any, root: Schema) -> list[Schema]:
        raise_if_cancelled()
        parts = alternatives(schema, root)
        self._value_count += len(parts) - 1 + sum(len(properties_of(it)) for it in parts)
        if self._value_count > _MAX_VALUES:
            raise OptionError(f"the tools have too many arguments; the limit is {_MAX_VALUES:,}")
        return parts

    def _has_end(self, pattern: str) -> bool:
        return any(end in pattern for end in self._ends)

    def _rule(self, expression: str, attribute: str = "") -> str:
        if expression not in self._names:
            name = self._names[expression] = f"tool_{len(self._names)}"
            self.lines.append(f"{name}{attribute}: {expression}")
        return self._names[expression]


def _with_free_layout(pattern: str) -> str:
    """With $_ for optional white space: where the pattern has some, and inside its brackets."""
    marked = ("$_" if it.isspace() else _BRACKETS.get(it, it) for it in pieces(pattern))
    return re.sub(r"(\$_)+", "$_", "".join(marked))


def _pattern(text: str) -> str:
    """A regular expression for the text, which Lark's slashes can hold."""
    return "".join(it if it.isalnum() else f"\\x{{{ord(it):x}}}" for it in text)
