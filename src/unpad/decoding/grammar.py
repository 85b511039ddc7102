"""JSON schemas, regular expressions and tool calls as constraints, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from unpad.errors import OptionError, UnpadError
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer
from unpad.text.replies import Tools
from unpad.text.tool_calls import GEMMA_QUOTE, properties_of, referred_to, types_of

# Given free white space, a weak model can spend all its tokens on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_REFERENCES = 256  # the compiler follows them by recursion, on a stack that it does not check
_MAX_DEPTH = 32  # of a Gemma tool's schema, past which any value is allowed
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# llguidance precomputes a mask for each slice of the vocabulary, holding the GIL and so pausing
# every stream. One slice, for the inside of JSON strings, takes half the time of its default four.
_SLICES = [r'[^"\\\x00-\x1F\x7F]+']
_SPECIAL = b"\xff"  # llguidance's prefix for a special token


class Vocabulary:
    """A tokenizer as llguidance needs it. Slow to make, so one serves all of a model's grammars."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.size = size
        self.special = {text: token for token, text in tokenizer.special.items() if token < size}
        self.tokens = [
            (_SPECIAL if token in tokenizer.special else b"") + tokenizer.token_bytes(token)
            for token in range(size)
        ]
        # Requests differ in their EOS tokens, so llguidance gets one past the model's own.
        self.tokens.append(_SPECIAL + b"<end>")
        self.eos_token_id, self.bos_token_id = size, None
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), slices=_SLICES)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that a grammar forces."""
        try:
            tokens = self._tokenizer.encode(data.decode(), add_special_tokens=False)
            if b"".join(self.tokens[token] for token in tokens) == data:
                return tokens
        except (UnpadError, UnicodeError, IndexError):
            pass
        # The tokenizer adds a space, normalises, or sees a special token: take the longest matches.
        tokens = []
        while data:
            sizes = range(min(len(data), self._longest), 0, -1)
            size = next((size for size in sizes if data[:size] in self._ids), 0)
            if not size:
                break
            tokens.append(self._ids[data[:size]])
            data = data[size:]
        return tokens


class Grammar:
    """A state of a grammar."""

    text = None

    def __init__(self, matcher: llguidance.LLMatcher, size: int, end_ids: Indices) -> None:
        self._matcher, self._size, self._end_ids = matcher, size, end_ids
        # Computed eagerly, so that an error fails this request and not the next whole step.
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise OptionError(f"the grammar cannot be followed: {_brief(matcher.get_error())}")
        mask = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        mask[end_ids] = matcher.is_accepting()
        self._allowed = np.flatnonzero(mask).astype(end_ids.dtype)
        self.complete = not len(self._allowed) and matcher.is_accepting()

    def allowed(self) -> Indices:
        return self._allowed

    def after(self, token: int) -> "Grammar":
        if token in self._end_ids:
            return self
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)
        return Grammar(matcher, self._size, self._end_ids)


def compile_grammar(source: str, vocabulary: Vocabulary, end_ids: Sequence[int]) -> Grammar:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary.compiled, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise OptionError(f"the schema or regex is not usable: {_brief(matcher.get_error())}")
    return Grammar(matcher, vocabulary.size, indices(end_ids))


def grammar_source(
    json_schema: str | None, regex: str | None, tools: Tools | None, special: Mapping[str, int]
) -> str:
    """The answer's grammar. With tools, a call may replace the answer, and must if required."""
    grammars = []
    if json_schema is not None:
        grammars.append({"name": "answer", "json_schema": _with_layout(json.loads(json_schema))})
    elif regex is not None:
        [grammar] = json.loads(llguidance.LLMatcher.grammar_from_regex(regex))["grammars"]
        grammars.append({**grammar, "name": "answer"})
    if tools:
        start = "calls" if tools.required else "@answer | calls"
        rules = f"start: {start}\n{_calls(tools, special)}"
        calls: dict[str, Any] = {"name": "reply", "lark_grammar": rules}
        grammars = [calls] if tools.required else [calls, *grammars]
    return json.dumps({"grammars": grammars})


def _calls(tools: Tools, special: Mapping[str, int]) -> str:
    """Lark rules, of which `calls` is the first."""

    def marker(text: str) -> str:
        return f"<[{special[text]}]>" if text in special else _literal(text)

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
    gemma = _GemmaValues(special.get(GEMMA_QUOTE))
    for index, name in enumerate(names):
        schema = {"type": "object", **(tools.schemas[name] or {"properties": {}})}
        if "properties" in schema:  # a model left to invent arguments may never stop
            schema.setdefault("additionalProperties", False)
        if tools.syntax == "xml":
            rules.append(f"call{index}: {_xml_call(name, schema)}")
        elif tools.syntax == "gemma":
            rules.append(f"call{index}: {_literal(f'call:{name}')} {gemma.rule(schema, schema)}")
        else:
            key = "parameters" if tools.syntax == "bare" else "arguments"
            head = _literal(f'{{"name": {_literal(name)}, "{key}": ')
            rules.append(f'call{index}: {head} {_json_rule(schema)} "}}"')
    if tools.syntax == "xml":
        rules.append(r'text[lazy]: /(?s:.*)/ "</parameter>"')
    return "\n".join(rules + gemma.rules if tools.syntax == "gemma" else rules)


def _xml_call(name: str, schema: Mapping[str, Any]) -> str:
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    required = _required(schema)
    parts, end = [_literal(f"<function={name}>\n")], _literal("\n</parameter>")
    for key, described in properties_of(schema).items():
        described = described if isinstance(described, dict) else {}
        listed = [described["const"]] if "const" in described else described.get("enum")
        if isinstance(listed, list) and listed and all(isinstance(v, str) for v in listed):
            value = f"({' | '.join(map(_literal, listed))}) {end}"
        elif "string" in (types_of(described, schema) or {"string"}):
            value = "text"
        else:
            value = f"{_json_rule({**shared, **described})} {end}"
        opening = _literal(f"<parameter={key}>\n")
        parts.append(rf'({opening} {value} "\n")' + "?" * (key not in required))
    return " ".join([*parts, '"</function>"'])


class _GemmaValues:
    """Schemas as rules for Gemma's notation: types, properties, enums and bounds on numbers."""

    def __init__(self, quote_token: int | None) -> None:
        if quote_token is None:
            self._quote, rest = _literal(GEMMA_QUOTE), "text[lazy]: /(?s:.*)/ "
        else:
            self._quote, rest = f"<[{quote_token}]>", "text: /(?s:.+)/? "
        self.rules = [
            rest + self._quote,
            f"string: {self._quote} text",
            f"any: string | object | array | {_json_rule({'type': ['number', 'boolean', 'null']})}",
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
                forms.append(_json_rule({"type": kind, **bounds}))
        return forms or ["any"]

    def _constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return _literal(json.dumps(value))
        return f"{self._quote} {_literal(value) if value else ''} {self._quote}"

    def _record(
        self, schema: Mapping[str, Any], root: Mapping[str, Any], name: str, depth: int
    ) -> str:
        """Members in alphabetical order, as in the template. Optional ones may be absent."""
        properties, required = properties_of(schema), _required(schema)
        firsts, rest, may_be_empty = list[str](), "", True
        for place, key in enumerate(sorted(properties, key=str.lower, reverse=True)):
            member = f"{_literal(f'{key}:')} {self.rule(properties[key], root, depth)}"
            if key in required:
                firsts, may_be_empty = [], False
            firsts.append(f"{member} {rest}")
            self.rules.append(f'{name}_{place}: ("," {member}){"?" * (key not in required)} {rest}')
            rest = f"{name}_{place}"
        members = f"({' | '.join(firsts)}){'?' * may_be_empty}" if firsts else ""
        return f'"{{" {members} "}}"'


def _required(schema: Mapping[str, Any]) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []


def _json_rule(schema: Mapping[str, Any]) -> str:
    # Tools come from other people's programs, so keywords that cannot be enforced are ignored.
    return "%json " + json.dumps(_with_layout(schema, lenient=True, coerce_one_of=True))


def _with_layout(schema: Mapping[str, Any], **more: bool) -> dict[str, Any]:
    if len(references := set(_references(schema))) > _MAX_REFERENCES:
        raise OptionError(
            f"the schema refers to {len(references)} definitions; the limit is {_MAX_REFERENCES}"
        )
    own = schema.get("x-guidance")
    if isinstance(own, dict) and own.get("whitespace_flexible"):
        return {**schema, "x-guidance": {**more, **own}}
    return {**schema, "x-guidance": {**_LAYOUT, **more, **(own if isinstance(own, dict) else {})}}


def _references(schema: Any) -> list[str]:
    found, unread = [], [schema]
    while unread:
        if isinstance(part := unread.pop(), Mapping):
            found += [part["$ref"]] if isinstance(part.get("$ref"), str) else []
            unread += part.values()
        elif isinstance(part, list):
            unread += part
    return found


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _brief(error: str) -> str:
    return " ".join(error.split())[:300]
