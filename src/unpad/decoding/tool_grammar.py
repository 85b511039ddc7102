"""Tool calls as Lark rules, for `decoding/grammar.py`."""

import json
from collections.abc import Mapping
from typing import Any

from unpad.decoding.json_grammar import JsonRules, literal
from unpad.text.replies import Tools
from unpad.text.tool_calls import GEMMA_QUOTE, properties_of, referred_to, types_of

_MAX_DEPTH = 32  # of a Gemma tool's schema, past which any value is allowed
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def call_rules(tools: Tools, special: Mapping[str, int], values: JsonRules) -> str:
    """Lark rules, of which `calls` is the first."""

    def marker(text: str) -> str:
        return f"<[{special[text]}]>" if text in special else literal(text)

    opening, closing = marker(tools.opening), marker(tools.closing)
    if tools.syntax == "bare":
        rules = ["calls: call"]
    elif tools.syntax == "list":
        rules = [f'calls: {opening} "[" call ' + '(", " call)* ' * tools.parallel + '"]"']
    elif tools.syntax == "gemma":
        rules = [f"calls: ({opening} call {closing})" + "+" * tools.parallel]
    else:
        rules = ["calls: tagged" + r' ("\n" tagged)*' * tools.parallel]
        rules.append(rf'tagged: {opening} "\n" call "\n" {closing}')
    names = tools.required or tuple(tools.schemas)
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(names))))
    gemma = _GemmaValues(special.get(GEMMA_QUOTE), values)
    for index, name in enumerate(names):
        schema = {"type": "object", **(tools.schemas[name] or {"properties": {}})}
        if "properties" in schema:  # a model left to invent arguments may never stop
            schema.setdefault("additionalProperties", False)
        if tools.syntax == "xml":
            rules.append(f"call{index}: {_xml_call(name, schema, values)}")
        elif tools.syntax == "gemma":
            rules.append(f"call{index}: {literal(f'call:{name}')} {gemma.rule(schema, schema)}")
        else:
            key = "parameters" if tools.syntax == "bare" else "arguments"
            head = literal(f'{{"name": {literal(name)}, "{key}": ')
            rules.append(f'call{index}: {head} {values.rule(schema)} "}}"')
    if tools.syntax == "xml":
        rules.append(r'text[lazy]: /(?s:.*)/ "</parameter>"')
    return "\n".join(rules + gemma.rules if tools.syntax == "gemma" else rules)


def _xml_call(name: str, schema: Mapping[str, Any], values: JsonRules) -> str:
    required = _required(schema)
    parts, end = [literal(f"<function={name}>\n")], literal("\n</parameter>")
    for key, described in properties_of(schema).items():
        described = described if isinstance(described, dict) else {}
        listed = [described["const"]] if "const" in described else described.get("enum")
        if isinstance(listed, list) and listed and all(isinstance(v, str) for v in listed):
            value = f"({' | '.join(map(literal, listed))}) {end}"
        elif "string" in (types_of(described, schema) or {"string"}):
            value = "text"
        else:
            value = f"{values.rule(described, schema)} {end}"
        opening = literal(f"<parameter={key}>\n")
        parts.append(rf'({opening} {value} "\n")' + "?" * (key not in required))
    return " ".join([*parts, '"</function>"'])


class _GemmaValues:
    """Schemas as rules for Gemma's notation: types, properties, enums and bounds on numbers."""

    def __init__(self, quote_token: int | None, values: JsonRules) -> None:
        self._values = values
        if quote_token is None:
            self._quote, rest = literal(GEMMA_QUOTE), "text[lazy]: /(?s:.*)/ "
        else:
            self._quote, rest = f"<[{quote_token}]>", "text: /(?s:.+)/? "
        self.rules = [
            rest + self._quote,
            f"string: {self._quote} text",
            "any: string | object | array | "
            + values.rule({"type": ["number", "boolean", "null"]}),
            'array: "[" (any ("," any)*)? "]"',
            'object: "{" (KEY any ("," KEY any)*)? "}"',
            r"KEY: /[\w$.-]+:/",
        ]
        self._names: dict[int, str] = {}  # by the schema's identity, so that references may loop
        self._kept: list[Any] = []

    def rule(self, schema: Any, root: Mapping[str, Any], depth: int = 0) -> str:
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return "any"
        if id(schema) not in self._names:
            self._kept.append(schema)
            name = self._names[id(schema)] = f"value{len(self._names)}"
            self.rules.append(f"{name}: " + " | ".join(self._forms(schema, root, name, depth + 1)))
        return self._names[id(schema)]

    def _forms(
        self, schema: Mapping[str, Any], root: Mapping[str, Any], name: str, depth: int
    ) -> list[str]:
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list) and listed and not any(type(v) in (dict, list) for v in listed):
            return list(map(self._constant, listed))
        if isinstance(reference := schema.get("$ref"), str):
            return [self.rule(referred_to(reference, root), root, depth)]
        for key in ("anyOf", "oneOf", "allOf"):
            if "type" not in schema and isinstance(parts := schema.get(key), list) and parts:
                return [self.rule(part, root, depth) for part in parts]
        forms = []
        for kind in sorted(types_of({"type": schema.get("type")}, root)):
            if kind == "object" and "properties" in schema:
                forms.append(self._record(schema, root, name, depth))
            elif kind == "array":
                item = self.rule(schema.get("items"), root, depth)
                forms.append(f'"[" ({item} ("," {item})*){"?" * (not schema.get("minItems"))} "]"')
            elif kind in ("object", "string"):
                forms.append(kind)
            else:
                bounds = {key: schema[key] for key in _NUMBER_BOUNDS if key in schema}
                forms.append(self._values.rule({"type": kind, **bounds}))
        return forms or ["any"]

    def _constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return literal(json.dumps(value))
        return f"{self._quote} {literal(value) if value else ''} {self._quote}"

    def _record(
        self, schema: Mapping[str, Any], root: Mapping[str, Any], name: str, depth: int
    ) -> str:
        """Members in alphabetical order, as in the template. Optional ones may be absent."""
        properties, required = properties_of(schema), _required(schema)
        firsts, rest, may_be_empty = list[str](), "", True
        for place, key in enumerate(sorted(properties, key=str.lower, reverse=True)):
            member = f"{literal(f'{key}:')} {self.rule(properties[key], root, depth)}"
            if key in required:
                firsts, may_be_empty = [], False
            firsts.append(f"{member} {rest}")
            self.rules.append(f'{name}_{place}: ("," {member}){"?" * (key not in required)} {rest}')
            rest = f"{name}_{place}"
        members = f"({' | '.join(firsts)}){'?' * may_be_empty}" if firsts else ""
        return f'"{{" {members} "}}"'


def _required(schema: Mapping[str, Any]) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []
