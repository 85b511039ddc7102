"""JSON schemas, regular expressions and tool calls as constraints, through llguidance."""

import json
import logging
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llguidance
import numpy as np

from unpad.decoding.json_grammar import DOCUMENT, JsonRules
from unpad.decoding.patterns import Patterns, longest_fixed_text, whole_match
from unpad.errors import OptionError, UnpadError
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer

# llguidance precomputes a mask for each slice of the vocabulary, holding the GIL and so pausing
# every stream. One slice, for the inside of JSON strings, takes half the time of its default four.
_SLICES = [r'[^"\\\x00-\x1F\x7F]+']
_SPECIAL = b"\xff"  # llguidance's prefix for a special token
_MAX_ITEMS = 16384  # of the parser at one position: closing an object takes a few for each member
_MAX_LISTED = 8
_MAX_FORCED = 4096  # characters, which are tokenized again at each step
# llguidance compiles nested rules by recursion, at about 10 KiB for each object, with no check.
_STACK_BYTES = 48 << 20
_stack_size_lock = threading.Lock()  # the size is a setting of the process

logger = logging.getLogger("unpad")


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
        self.tokens.append(_SPECIAL + b"<mark>")
        self.mark = size + 1  # no model writes it: it marks a place in a grammar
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
        return self.spell(data)  # the tokenizer adds a space, normalises, or sees a special token

    def spell(self, data: bytes) -> list[int]:
        """By the longest matches, up to a byte that no token has."""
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
        self._allowed: Indices | None = None

    @property
    def complete(self) -> bool:
        """Needs no mask, which would be computed for all of a request's sequences at once."""
        matcher = self._matcher
        if len(self._end_ids) or not matcher.is_accepting():
            return False
        return matcher.is_stopped() or matcher.get_capture(DOCUMENT) is not None

    def allowed(self) -> Indices:
        """Computed when a row needs it, so that the scheduler can share that time out."""
        if self._allowed is None:
            matcher = self._matcher
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                cause = _brief(matcher.get_error())
                if cause.startswith("NoExtension"):
                    cause = "the model has no token for what must come next, as T5 has none for {"
                raise OptionError(f"the grammar cannot be followed: {cause}")
            mask = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
            if matcher.get_capture(DOCUMENT) is not None:
                mask[:] = False  # white space may follow the value only in the token that ends it
            mask[self._end_ids] = matcher.is_accepting()
            self._allowed = np.flatnonzero(mask).astype(self._end_ids.dtype)
        return self._allowed

    def after(self, token: int) -> "Grammar":
        return self if token in self._end_ids else self.after_all([token])

    def after_all(self, tokens: list[int]) -> "Grammar":
        if not tokens:
            return self
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(tokens)
        return Grammar(matcher, self._size, self._end_ids)

    def takes(self, tokens: list[int], *, to_end: bool = False) -> bool:
        """Whether the tokens may come next; and with `to_end`, whether they may be the last."""
        matcher = self._matcher
        if not tokens:
            return not to_end or matcher.is_accepting()
        asked = [*tokens, self._size] if to_end else tokens
        return not matcher.is_stopped() and matcher.validate_tokens(asked) == len(asked)


def compile_grammar(source: str, vocabulary: Vocabulary, end_ids: Sequence[int]) -> Grammar:
    limits = llguidance.LLParserLimits(max_items_in_row=_MAX_ITEMS, verbose_errors=False)
    make = partial(llguidance.LLMatcher, vocabulary.compiled, source, log_level=0, limits=limits)
    with ThreadPoolExecutor(1, "unpad-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                making = pool.submit(make)
            finally:
                threading.stack_size(usual)
        matcher = making.result()
    if matcher.is_error():
        raise OptionError(f"the schema or regex is not usable: {_brief(matcher.get_error())}")
    start = Grammar(matcher, vocabulary.size, indices(end_ids))
    start.allowed()  # before threads share it, and while an error can still refuse the request
    return start


def answer_rule(json_schema: str | None, regex: str | None, values: JsonRules) -> str:
    """A Lark expression for a whole answer."""
    if json_schema is not None:
        return values.document(json.loads(json_schema))
    assert regex is not None
    Patterns().count(regex)
    return whole_match(regex)


def forces_tokens(regex: str | None, *, beams: bool) -> bool:
    """Whether fixed text must have the tokenizer's own tokens.

    That could change a valid answer, but it keeps beams from filling up with spellings of one text.
    """
    return beams and regex is not None and longest_fixed_text(regex) <= _MAX_FORCED


def lark_source(rules: str, values: JsonRules, *, forcing: bool = False) -> str:
    """A grammar from Lark rules, which include `start`, and the JSON values that they use."""
    return f"%llguidance {json.dumps({'no_forcing': not forcing})}\n{rules}\n{values.lark}"


def warn_of_unenforced(values: JsonRules) -> None:
    if unenforced := values.unenforced:
        listed = ", ".join(unenforced[:_MAX_LISTED]) + ", ..." * (len(unenforced) > _MAX_LISTED)
        logger.warning(f"The output may break what cannot be enforced in the schema: {listed}.")


def _brief(error: str) -> str:
    """llguidance's message, without the lines of our grammar that it quotes."""
    cause = " ".join(
        re.sub(r"^at \d+\(\d+\): |(\n *\d+ \| |<backtrace>)(?s:.*)", "", error).split()
    )[:300]
    too_much = re.search(r"fuel|too (many|big|large|complex)|max is|u16::MAX", cause, re.I)
    return f"it is too complex for the limits of the parser ({cause})" if too_much else cause
