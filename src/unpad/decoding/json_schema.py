"""Reads a JSON schema into the forms of `json_forms.py`, within limits on the work that takes."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from typing import Any

from unpad.cancellation import raise_if_cancelled
from unpad.decoding.json_forms import (
    Arrays,
    Compiled,
    Constants,
    Form,
    Node,
    Numbers,
    Objects,
    Scalar,
    Strings,
    are_disjoint,
    is_possible,
    typed,
)
from unpad.decoding.json_keywords import (
    LIST,
    LONGEST,
    TYPES,
    Parts,
    are_scalars,
    count_range,
    is_decimal_place,
    is_within,
    json_number,
    keyword_of,
    listed_values,
    number_range,
    scalar,
    schema_of,
    subschema,
    types_of,
)
from unpad.decoding.json_references import References, unusable
from unpad.decoding.patterns import Patterns, library_rule, search
from unpad.errors import OptionError
from unpad.options import show

MAX_OPTIONAL_PROPERTIES = 500  # of one object
MAX_SUBSCHEMAS = 10_000  # counted once for each combination that anyOf and allOf put them in
MAX_SECONDS = 1.0  # of CPU time: for what the counts miss, such as patterns that are slow to check
_UNTIMED_CHECKS, _UNTIMED_PATTERNS = 500, 4

_UNENFORCED = {
    "uniqueItems", "contains", "unevaluatedItems", "propertyNames", "dependentRequired",
    "dependentSchemas", "dependencies", "unevaluatedProperties", "not", "if", "$dynamicRef",
    "$recursiveRef", "x-guidance",
}  # fmt: skip
_ENFORCED = {
    "type", "enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf", "minLength", "maxLength", "pattern", "format", "items", "prefixItems", "minItems",
    "maxItems", "properties", "required", "additionalProperties", "patternProperties",
    "minProperties", "maxProperties",
}  # fmt: skip
# With one of these, an object may be meant to have undeclared keys.
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties", *_UNENFORCED}


@dataclass(frozen=True)
class _AnyOf:
    options: Sequence[Any]


class SchemaReader:
    """Reads the schemas of one grammar. They share the limits."""

    def __init__(self, *, closed: bool = False) -> None:
        """With `closed`, objects are held as `closing.py` describes."""
        self.closed, self.is_closable = closed, False
        self.unenforced: dict[str, None] = {}
        self._patterns = Patterns()
        self._deadline = time.thread_time() + MAX_SECONDS
        self._subschemas = self._checks = 0
        self._kept: list[Any] = []  # schemas are told apart by identity, so none may be freed
        self._roots: dict[int, References] = {}
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._forms: dict[tuple[int, ...], list[Form]] = {}
        self._spelt_out: dict[tuple[int, str], _AnyOf] = {}
        self._unread: list[tuple[Node, list[Any]]] = []
        self._one_ofs: dict[int, Sequence[Any]] = {}

    def read(self, schema: Any, root: Any) -> Node:
        self._kept += [schema, root]
        if id(root) not in self._roots:
            self._roots[id(root)] = References(root)
        self._references = self._roots[id(root)]
        top, new = self._node([schema]), []
        one_ofs: dict[int, list[Node]] = {}
        while self._unread:  # not by recursion, which references could make too deep
            node, schemas = self._unread.pop()
            new.append(node)
            for parts in self._alternatives(schemas):
                node.forms += self._forms_of(parts)
            while self._one_ofs:
                key, options = self._one_ofs.popitem()
                one_ofs[key] = [self._node([option]) for option in options]
        self._find_possible(new[::-1])
        if not all(map(self._are_disjoint, one_ofs.values())):
            self.unenforced["oneOf (read as anyOf)"] = None
        if not top.possible:
            raise unusable("no value fits it")
        return top

    def check_time(self) -> None:
        raise_if_cancelled()
        self._checks += 1
        # A small schema is never timed: a pause to collect garbage could fail it.
        large = self._checks > _UNTIMED_CHECKS or len(self._patterns) > _UNTIMED_PATTERNS
        if large and time.thread_time() > self._deadline:
            raise OptionError(
                f"the schema is too slow to compile; the limit is {MAX_SECONDS:g} s of CPU time"
            )

    def _count(self, subschemas: int) -> None:
        self.check_time()
        self._subschemas += subschemas
        if self._subschemas > MAX_SUBSCHEMAS:
            raise OptionError(
                "the schema has too many subschemas, counting each combination that anyOf and "
                f"allOf make; the limit is {MAX_SUBSCHEMAS:,}"
            )

    def _node(self, schemas: Sequence[Any]) -> Node:
        """The values that fit all of these. Its forms are filled in later."""
        self.check_time()
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        if (key := tuple(sorted(distinct))) not in self._nodes:
            self._nodes[key] = Node()
            self._unread.append((self._nodes[key], list(distinct.values())))
        return self._nodes[key]

    def _find_possible(self, nodes: list[Node]) -> None:
        while nodes:
            for node in nodes:
                self.check_time()
                node.possible = any(map(is_possible, node.forms))
            if not any(node.possible for node in nodes):
                return
            nodes = [node for node in nodes if not node.possible]

    def _are_disjoint(self, nodes: list[Node]) -> bool:
        forms = [form for node in nodes for form in node.forms]
        if len(listed := [form for form in forms if isinstance(form, Constants)]) == len(forms):
            values = [typed(value) for form in listed for value in form.values]
            return len(set(values)) == len(values)
        # Comparing pairs takes quadratic time, and all that depends on it is a warning.
        inner = [it for f in forms if isinstance(f, Objects) for it in f.properties.values()]
        if len(forms) > 64 or any(len(node.forms) > 8 for node in inner):
            return False
        for one, other in combinations(nodes, 2):
            self.check_time()
            if not are_disjoint(one, other):
                return False
        return True

    def _alternatives(self, schemas: list[Any]) -> Iterator[Parts]:
        """One for each way to choose among the `anyOf`s."""
        stack: list[tuple[dict[int, Mapping[str, Any]], list[Any]]] = [({}, schemas[::-1])]
        while stack:
            parts, unread = stack.pop()
            while unread:
                schema = unread.pop()
                if isinstance(schema, _AnyOf):
                    self._count(len(schema.options) * ((len(parts) + len(unread)) // 4))
                    stack += [(dict(parts), [*unread, it]) for it in reversed(schema.options)]
                    break
                self._count(1)
                if not isinstance(schema, Mapping | bool):
                    raise unusable(f"a schema must be an object or a boolean, not {show(schema)}")
                if schema is False or (schema is not True and schema.get("not") in ({}, True)):
                    break
                if schema is not True and id(schema) not in parts:
                    parts[id(schema)] = schema
                    unread += reversed(self._applied_by(schema))
            else:
                yield [part for part in parts.values() if not _ENFORCED.isdisjoint(part)]

    def _applied_by(self, schema: Mapping[str, Any]) -> list[Any]:
        """The other schemas that apply to the same value."""
        for keyword in sorted(_UNENFORCED & schema.keys()):
            if schema[keyword] is not False or keyword.startswith("unevaluated"):
                self.unenforced[keyword] = None
        applied = [*keyword_of(schema, "allOf", LIST, "a list", ())]
        if "$ref" in schema:
            applied.append(self._references.target(schema))
        for keyword in ("anyOf", "oneOf"):
            if (options := keyword_of(schema, keyword, LIST, "a list")) is not None:
                applied.append(_AnyOf(options))
                if keyword == "oneOf":
                    self._one_ofs[id(schema)] = options
        for keyword, values in listed_values(schema):
            if not are_scalars(values):
                if (id(schema), keyword) not in self._spelt_out:
                    self._count(len(values) // 4)
                    self._spelt_out[id(schema), keyword] = _AnyOf(list(map(schema_of, values)))
                applied.append(self._spelt_out[id(schema), keyword])
        return applied

    def _forms_of(self, parts: Parts) -> list[Form]:
        if (key := tuple(map(id, parts))) in self._forms:
            return self._forms[key]
        types = TYPES.intersection(*map(types_of, parts))
        forms: list[Form | None] = []
        if lists := [it for part in parts for _, it in listed_values(part) if are_scalars(it)]:
            forms.append(self._constants(lists, parts, types))
        else:
            words: list[Scalar] = [None] * ("null" in types)
            words += [True, False] * ("boolean" in types)
            forms.append(Constants(words) if words else None)
            if "integer" in types:
                forms.append(self._numbers(parts, integer="number" not in types))
            readers = {"string": self._strings, "array": self._arrays, "object": self._objects}
            forms += [read(parts) for name, read in readers.items() if name in types]
        self._forms[key] = [form for form in forms if form]
        return self._forms[key]

    def _constants(self, lists: list[Sequence[Any]], parts: Parts, types: set[str]) -> Form | None:
        first, *others = ({typed(scalar(value)): None for value in it} for it in lists)
        values = [key[1] for key in first if all(key in other for other in others)]
        kinds = set(map(type, values))
        strings = self._strings(parts) if "string" in types and str in kinds else None
        low, high, steps = number_range(parts) if Decimal in kinds else (None, None, [])
        steps += [Decimal(1)] * ("number" not in types)

        def fits(value: Scalar) -> bool:
            self.check_time()
            if isinstance(value, Decimal):
                whole = all(Fraction(value) % Fraction(step) == 0 for step in steps)
                return "integer" in types and whole and is_within(value, low, high)
            if not isinstance(value, str):
                return ("null" if value is None else "boolean") in types
            if isinstance(strings, Strings):
                return (
                    strings.least
                    <= len(value)
                    <= (LONGEST if strings.most is None else strings.most)
                )
            text = json.dumps(value, ensure_ascii=False)
            return strings is not None and self._patterns.matches(strings.expression, text)

        fitting = list(filter(fits, values))
        return Constants(fitting) if fitting else None

    def _numbers(self, parts: Parts, *, integer: bool) -> Form | None:
        low, high, steps = number_range(parts)
        places = [0] * integer + [-step.adjusted() for step in steps if is_decimal_place(step)]
        if others := [step for step in steps if not is_decimal_place(step)]:
            schema: dict[str, Any] = {"type": "integer" if integer else "number"}
            schema["allOf"] = [{"multipleOf": json_number(step)} for step in steps]
            for name, bound in (("Minimum", low), ("Maximum", high)):
                if bound:
                    keyword = f"exclusive{name}" if bound.exclusive else name.lower()
                    schema[keyword] = json_number(bound.value)
            if not (error := self._patterns.error(expression := library_rule(schema))):
                return Compiled(expression, all(step == int(step) for step in steps) or integer)
            if "Unsatisfiable" in error:
                return None
            self.unenforced[f"multipleOf {others[0]}"] = None
        if low and high:
            unit = Fraction(1, 10 ** min(places, default=400))  # finer than any float
            edge, most = Fraction(low.value) / unit, Fraction(high.value) / unit
            least = math.floor(edge) + 1 if low.exclusive else math.ceil(edge)
            if least > most or (least == most and high.exclusive):
                return None
        return Numbers(low, high, min(places, default=None))

    def _strings(self, parts: Parts) -> Strings | Compiled | None:
        least, most = count_range(parts, "Length")
        if most is not None and least > most:
            return None
        form: Strings | Compiled = Strings(least, most)
        kept: list[dict[str, str]] = []
        lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
        for part, keyword in ((part, it) for part in parts for it in ("format", "pattern")):
            if (value := keyword_of(part, keyword, str, "a string")) is None:
                continue
            self.check_time()
            trial = [*kept, {keyword: value}]
            expression = library_rule({"type": "string", **lengths, "allOf": trial})
            error = self._patterns.error(expression, *(it.get("pattern", "") for it in trial))
            if "Unsatisfiable schema" in error:
                return None
            if error:
                self.unenforced[f"{keyword} {value!r:.60}"] = None
            else:
                form, kept = Compiled(expression), trial
        return form

    def _arrays(self, parts: Parts) -> Form:
        firsts, rests = [], []
        for part in parts:
            old = isinstance(part.get("items"), LIST)  # before the draft of 2020
            firsts.append(keyword_of(part, "items" if old else "prefixItems", LIST, "a list", ()))
            rests.append(subschema(part, "additionalItems" if old else "items"))
        self._count(length := max(map(len, firsts), default=0))
        first = [
            self._node(
                [it[n] if n < len(it) else rest for it, rest in zip(firsts, rests, strict=True)]
            )
            for n in range(length)
        ]
        return Arrays(first, self._node(rests), *count_range(parts, "Items"))

    def _objects(self, parts: Parts) -> Form:
        declared = [keyword_of(part, "properties", Mapping, "an object", {}) for part in parts]
        required = [
            key for part in parts for key in keyword_of(part, "required", LIST, "a list", ())
        ]
        keys = [*(key for properties in declared for key in properties), *required]
        if not all(isinstance(key, str) for key in keys):
            raise unusable("the names of properties must be strings")
        if (optional := len(set(keys) - set(required))) > MAX_OPTIONAL_PROPERTIES:
            raise OptionError(
                f"an object in the schema has {optional:,} optional properties; "
                f"the limit is {MAX_OPTIONAL_PROPERTIES}"
            )
        undeclared = list(map(self._undeclared, parts))

        def value_of(key: str) -> Node:
            schemas = []
            for properties, (patterns, other) in zip(declared, undeclared, strict=True):
                own = [it for found, it in patterns.items() if self._patterns.matches(found, key)]
                own += [properties[key]] if key in properties else []
                schemas += own or [other]
            return self._node(schemas)

        others = [other for _, other in undeclared]
        if any(declared) and all(map(_ABOUT_OTHER_KEYS.isdisjoint, parts)):
            self.is_closable = True
            others += [False] * self.closed
        several_keys = len(set(keys)) > 1 or all(other is not False for other in others)
        self.is_closable |= bool(required) and several_keys
        return Objects(
            {key: value_of(key) for key in dict.fromkeys(keys)},
            frozenset(required),
            {
                found: self._node([patterns.get(found, other) for patterns, other in undeclared])
                for patterns, _ in undeclared
                for found in patterns
            },
            self._node(others),
            *count_range(parts, "Properties"),
            required_in_order=self.closed,
        )

    def _undeclared(self, part: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """The schemas for keys that match a pattern, and the schema for any other."""
        patterns, other = {}, subschema(part, "additionalProperties")
        for pattern, schema in keyword_of(
            part, "patternProperties", Mapping, "an object", {}
        ).items():
            self.check_time()
            if self._patterns.error(expression := search(str(pattern)), str(pattern)):
                self.unenforced[f"patternProperties {pattern!r:.60}"] = None
                other = True  # or else the keys that match would be refused
            else:
                patterns[expression] = schema
        return patterns, other


@lru_cache(16)
def read_schema(text: str) -> Node:
    return SchemaReader().read(schema := json.loads(text), schema)
