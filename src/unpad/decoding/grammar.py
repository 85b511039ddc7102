"""JSON schemas, regular expressions and tool calls as constraints, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from unpad.errors import OptionError, UnpadError
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer
from unpad.text.replies import CALL_CLOSING, Tools
from unpad.text.tool_calls import properties_of, types_of

# With free white space, a weak model can fill its whole budget with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_REFERENCES = 256  # the compiler follows them by recursion, on a stack that it does not check
_SPECIAL = b"\xff"  # llguidance's mark on a token that no text can spell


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
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """How the model would spell text that a grammar forces."""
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
    """A place in a grammar."""

    text = None

    def __init__(self, matcher: llguidance.LLMatcher, size: int, end_ids: Indices) -> None:
        self._matcher, self._size, self._end_ids = matcher, size, end_ids
        # Now, not when it is asked for: an error here fails one request, not the whole step.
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
    """The answer. With tools, a call may stand in its place, and must if one is required."""
    grammars = []
    if json_schema is not None:
        grammars.append({"name": "answer", "json_schema": _laid_out(json.loads(json_schema))})
    elif regex is not None:
        [grammar] = json.loads(llguidance.LLMatcher.grammar_from_regex(regex))["grammars"]
        grammars.append({**grammar, "name": "answer"})
    if tools:
        start = "calls" if tools.required else "@answer | calls"
        calls: dict[str, Any] = {
            "name": "reply",
            "lark_grammar": f"start: {start}\n{_calls(tools, special)}",
        }
        grammars = [calls] if tools.required else [calls, *grammars]
    return json.dumps({"grammars": grammars})


def _calls(tools: Tools, special: Mapping[str, int]) -> str:
    """Lark rules, of which `calls` is the first."""

    def marker(text: str) -> str:
        return f"<[{special[text]}]>" if text in special else _literal(text)

    opening, closing = marker(tools.opening), marker(CALL_CLOSING)
    if tools.syntax == "bare":
        rules = ["calls: call"]
    elif tools.syntax == "list":
        rules = [f'calls: {opening} "[" call ' + '(", " call)* ' * tools.parallel + '"]"']
    else:
        rules = ["calls: tagged" + r' ("\n" tagged)*' * tools.parallel]
        rules.append(rf'tagged: {opening} "\n" call "\n" {closing}')
    names = tools.required or tuple(tools.schemas)
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(names))))
    for index, name in enumerate(names):
        schema = {"type": "object", **(tools.schemas[name] or {"properties": {}})}
        if "properties" in schema:  # a model left to invent arguments may never stop
            schema.setdefault("additionalProperties", False)
        if tools.syntax == "xml":
            rules.append(f"call{index}: {_xml_call(name, schema)}")
        else:
            key = "parameters" if tools.syntax == "bare" else "arguments"
            head = _literal(f'{{"name": {_literal(name)}, "{key}": ')
            rules.append(f'call{index}: {head} {_json_rule(schema)} "}}"')
    if tools.syntax == "xml":
        rules.append(r'text[lazy]: /(?s:.*)/ "</parameter>"')
    return "\n".join(rules)


def _xml_call(name: str, schema: Mapping[str, Any]) -> str:
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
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


def _json_rule(schema: Mapping[str, Any]) -> str:
    # Tools come from other people's programs, so a keyword that cannot be enforced is let pass.
    return "%json " + json.dumps(_laid_out(schema, lenient=True, coerce_one_of=True))


def _laid_out(schema: Mapping[str, Any], **more: bool) -> dict[str, Any]:
    if len(references := set(_references(schema))) > _MOST_REFERENCES:
        raise OptionError(
            f"the schema refers to {len(references)} definitions; the limit is {_MOST_REFERENCES}"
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
