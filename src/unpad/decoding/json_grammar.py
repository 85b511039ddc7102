"""JSON schemas as Lark rules that take a valid value however it is laid out.

A grammar that bans the model's own layout changes its answer, not only its white space: kept from
a line break after `{`, a model writes an empty key. llguidance's own compiler also fixes the order
of keys, so it is used only for single strings and numbers.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from unpad.decoding import json_scalars as scalars
from unpad.decoding.json_forms import (
    Arrays,
    Compiled,
    Constants,
    Form,
    Node,
    Numbers,
    Objects,
    Strings,
    is_possible,
)
from unpad.decoding.json_objects import object_rules
from unpad.decoding.json_scalars import literal
from unpad.decoding.json_schema import SchemaReader
from unpad.errors import OptionError

__all__ = ["DOCUMENT", "JsonRules", "literal"]

DOCUMENT = "json_document"
MAX_RULE_CHARACTERS = 1 << 20
MAX_CONTAINERS = 2048  # also bounds the stack that compiling takes
_CHARACTERS_PER_BIT = 128  # llguidance writes rules of about this size for each bit of a count

# White space is bounded, or a weak model would spend all its tokens on it. It is part of the
# punctuation, so that it costs the parser nothing.
_SHARED = (
    f"JSON_CHARACTER: /{scalars.CHARACTER}/"
    + r"""
JSON_SPACE: /[ \t]{1,4}|[ \t]{0,2}(\r?\n){1,3}[ \t]{0,32}/
JSON_RARE_SPACE: /[ \t]{1,2}| ?(\r?\n){1,2}[ \t]{0,8}/
JSON_COMMA: JSON_RARE_SPACE? "," JSON_SPACE?
JSON_COLON: JSON_RARE_SPACE? ":" JSON_SPACE?
JSON_OBJECT: "{" JSON_SPACE?
JSON_OBJECT_END: JSON_SPACE? "}"
JSON_ARRAY: "[" JSON_SPACE?
JSON_ARRAY_END: JSON_SPACE? "]"
"""
)


class JsonRules:
    """The rules for all the JSON values of one grammar. Their names start with `json_`."""

    def __init__(self, *, closed: bool = False) -> None:
        self._reader = SchemaReader(closed=closed)
        self._lines = [_SHARED]
        self._characters = self._nestable = 0
        self._names: dict[str, str] = {}  # of terminals and simple rules, by their definition
        self._containers: dict[Arrays | Objects, str] = {}
        self._unwritten: list[Arrays | Objects] = []
        self._values: dict[Node, str] = {}

    @property
    def lark(self) -> str:
        return "\n".join(self._lines)

    @property
    def unenforced(self) -> list[str]:
        """What the schemas ask for and the rules let pass."""
        return list(self._reader.unenforced)

    @property
    def is_closable(self) -> bool:
        """Whether `closed` changes the rules."""
        return self._reader.is_closable

    def rule(self, schema: Mapping[str, Any], root: Mapping[str, Any] | None = None) -> str:
        """A Lark expression for a value. `$ref` is resolved in `root`, or else in `schema`."""
        name = self._value(self._reader.read(schema, root or schema))
        while self._unwritten:
            form = self._unwritten.pop()
            own = self._containers[form]
            if isinstance(form, Arrays):
                lines = self._array_rules(own, form)
            else:
                lines = object_rules(own, form, self._terminal, self._value)
            for line in lines:
                self._add(line)
        return name

    def document(self, schema: Mapping[str, Any]) -> str:
        """A value with white space around it. The matcher captures the value as DOCUMENT."""
        self._add(f"{DOCUMENT}[capture]: {self.rule(schema)}")
        return f"JSON_RARE_SPACE? {DOCUMENT} JSON_SPACE?"

    def _add(self, line: str) -> None:
        self._reader.check_time()
        self._lines.append(line)
        self._characters += len(line)
        if self._characters > MAX_RULE_CHARACTERS:
            raise OptionError(
                "the schema's keys, constants, counts and bounds make too large a grammar; "
                f"the limit is {MAX_RULE_CHARACTERS:,} characters"
            )

    def _named(self, prefix: str, definition: str) -> str:
        if definition not in self._names:
            self._names[definition] = f"{prefix}{len(self._names)}"
            self._add(f"{self._names[definition]}: {definition}")
        return self._names[definition]

    def _terminal(self, definition: str) -> str:
        return self._named("JSON_", definition)

    def _value(self, node: Node) -> str:
        if node not in self._values:
            listed = [form for form in node.forms if isinstance(form, Constants)]
            rest: list[Form] = [form for form in node.forms if not isinstance(form, Constants)]
            if listed:  # as one terminal, which the parser handles in one step
                rest.append(Constants([value for form in listed for value in form.values]))
            options = list(dict.fromkeys(map(self._form, filter(is_possible, rest))))
            several = self._named("json_", " | ".join(options)) if options[1:] else None
            self._values[node] = several or options[0]
        return self._values[node]

    def _form(self, form: Form) -> str:
        match form:
            case Constants(values):
                spelt = []
                for value in values:
                    self._reader.check_time()
                    spelt.append(scalars.constant(value))
                return self._terminal(" | ".join(spelt))
            case Numbers():
                return self._terminal(scalars.number(form))
            case Strings(least, most):
                return self._terminal(scalars.string(least, most))
            case Compiled(expression, integer):
                name = self._named("json_", expression)
                return self._named("json_", rf"{name} /\.{scalars.ZEROS}/?") if integer else name
        if form not in self._containers:
            self._count_containers(1)
            self._containers[form] = f"json_c{len(self._containers)}"
            self._unwritten.append(form)
        return self._containers[form]

    def _array_rules(self, name: str, form: Arrays) -> Iterator[str]:
        items, most = [*form.first, form.rest], form.most
        if not all(item.possible for item in items):
            usable = [item.possible for item in items].index(False)
            most = usable if most is None else min(most, usable)
        first = [self._value(item) for item in (form.first or [form.rest])[:most]]
        self._count_containers(len(first[1:]))
        for count, item in enumerate(first[1:], 1):  # what follows this many items
            end = " | JSON_ARRAY_END" * (count >= form.least)
            yield f"{name}_{count}: JSON_COMMA {item} {name}_{count + 1}{end}"
        rest = ""
        if most is None or most > len(first):
            low, high = max(form.least - len(first), 0), None if most is None else most - len(first)
            rest = f"(JSON_COMMA {self._value(form.rest)}){{{low},{high or ''}}}"
            self._characters += _CHARACTERS_PER_BIT * (low.bit_length() + (high or 0).bit_length())
        options = ['JSON_ARRAY "]"'] * (not form.least)
        if first:
            yield f"{name}_{len(first)}: {rest} JSON_ARRAY_END"
            options.append(f"JSON_ARRAY {first[0]} {name}_1")
        yield f"{name}: {' | '.join(options)}"

    def _count_containers(self, count: int) -> None:
        self._nestable += count
        if self._nestable > MAX_CONTAINERS:
            raise OptionError(
                "the schema has too many objects, arrays and prefixItems; "
                f"the limit is {MAX_CONTAINERS:,}"
            )
