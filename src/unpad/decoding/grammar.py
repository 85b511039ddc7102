"""JSON schemas, regular expressions and tool calls as constraints, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from unpad.decoding.json_grammar import JsonRules, with_layout
from unpad.decoding.tool_grammar import call_rules
from unpad.errors import OptionError, UnpadError
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer
from unpad.text.replies import Tools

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
        grammars.append({"name": "answer", "json_schema": with_layout(json.loads(json_schema))})
    elif regex is not None:
        [grammar] = json.loads(llguidance.LLMatcher.grammar_from_regex(regex))["grammars"]
        grammars.append({**grammar, "name": "answer"})
    if tools:
        start = "calls" if tools.required else "@answer | calls"
        rules = f"start: {start}\n{call_rules(tools, special, JsonRules())}"
        calls: dict[str, Any] = {"name": "reply", "lark_grammar": rules}
        grammars = [calls] if tools.required else [calls, *grammars]
    return json.dumps({"grammars": grammars})


def _brief(error: str) -> str:
    return " ".join(error.split())[:300]
