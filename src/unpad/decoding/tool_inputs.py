"""Holds a custom tool's input to the tool's own grammar.

The model writes the input as a string argument: with JSON's escapes, or as it is up to a tag. The
grammar describes the text, not that spelling, so it has a matcher of its own, which is fed the
decoded bytes. The grammar of the calls has a mark where the input goes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from unpad.cancellation import raise_if_cancelled
from unpad.decoding.grammar import Grammar, Vocabulary, compile_grammar
from unpad.decoding.patterns import Patterns, whole_match
from unpad.decoding.policy import Constraint
from unpad.errors import OptionError
from unpad.ragged import Indices, indices
from unpad.text.custom_tools import InputGrammar

MAX_GRAMMARS = 32

_ESCAPES = dict(zip(b'"\\/bfnrt', (bytes([it]) for it in b'"\\/\b\f\n\r\t'), strict=True))
_JSON_STRING = re.compile(rb'((?:[^"\\]|\\["\\/bfnrt])*)(?:(\\?)|"(.*))', re.DOTALL)
# A string, a comment, or a regular expression and its flags.
_LARK_PART = re.compile(r'"(?:\\.|[^"\\\n])*+"|(?:#|//).*|/((?:\\.|[^/\\])++)/([a-z]*)')


class Split(NamedTuple):
    text: bytes  # of the input, decoded
    held: bytes = b""  # the start of an escape or of the closing tag
    rest: bytes | None = None  # what follows the input, if that has ended


@dataclass(frozen=True)
class Quoting:
    """How a string ends: at `tag`, which `gap` may precede; or without one, as in JSON."""

    tag: bytes = b""
    gap: bytes = b""

    def split(self, data: bytes) -> Split | None:
        """None for a bad escape, and for \\u: a model can write the character itself."""
        if not self.tag:
            if not (found := _JSON_STRING.fullmatch(data)):
                return None
            text = re.sub(rb"\\(.)", lambda it: _ESCAPES[it[1][0]], found[1])
            return Split(text, found[2] or b"", found[3])
        text, tag, rest = data.partition(self.tag)
        if tag:
            return Split(text.removesuffix(self.gap), b"", rest)
        ends = (self.gap + self.tag, self.tag)
        at = next(at for at in range(len(data) + 1) if any(e.startswith(data[at:]) for e in ends))
        return Split(data[:at], data[at:])


class _Choices(NamedTuple):
    """What tokens do after some held bytes."""

    verbatim: np.ndarray  # a mask of those that may add the held bytes and their own to the text
    others: Indices  # those that may do something else,
    splits: list[Split]  # what each does,
    leads: Indices  # and the first token of its text; the vocabulary's size for no text


class QuotedTokens:
    """The tokens that do not simply add their bytes to a string. It scans the vocabulary."""

    def __init__(self, vocabulary: Vocabulary, quoting: Quoting, end_ids: Sequence[int]) -> None:
        self.vocabulary, self.quoting = vocabulary, quoting
        self.data = vocabulary.tokens[: vocabulary.size]
        self._text = np.ones(vocabulary.size, bool)
        for text, token in vocabulary.special.items():
            self.data[token] = text.encode() if text.encode() in quoting.tag else b""
            self._text[token] = False
        for token in end_ids:
            self.data[token], self._text[token] = b"", False
        self._first_bytes = np.array([data[0] if data else 256 for data in self.data])
        marks = re.compile(b"[%s]" % re.escape(quoting.gap + quoting.tag[:1] or b'"\\'))
        self._marked = np.array([bool(marks.search(it)) for it in self.data]) | ~self._text
        self.after = cache(self._after)
        self.spell = lru_cache(1 << 16)(self._spell)

    def _spell(self, data: bytes) -> list[int]:
        """If the vocabulary lacks one of the bytes, tokens that no grammar takes."""
        tokens, known = self.vocabulary.spell(data), self.vocabulary.tokens
        is_whole = sum(len(known[it]) for it in tokens) == len(data)
        return tokens if is_whole else [self.vocabulary.mark] * 2

    def _after(self, held: bytes) -> _Choices:
        quoting = self.quoting
        if quoting.tag:
            ends = (quoting.gap + quoting.tag, quoting.tag)
            following = [end[len(held)] for end in ends if held and end.startswith(held)]
        else:
            following = list(_ESCAPES) if held else []
        others = np.flatnonzero(self._marked | np.isin(self._first_bytes, following)).tolist()
        splits = {at: quoting.split(held + self.data[at]) for at in others if self.data[at]}
        verbatim = self._text & bool(quoting.tag or not held)
        for token, split in splits.items():
            verbatim[token] &= bool(quoting.tag and split and split.rest is None)
        valid = {token: it for token, it in splits.items() if it}
        leads = indices((self.spell(it.text) or [self.vocabulary.size])[0] for it in valid.values())
        return _Choices(verbatim, indices(valid), list(valid.values()), leads)


def compile_inputs(
    grammars: Sequence[tuple[str, InputGrammar]], vocabulary: Vocabulary
) -> list[Grammar]:
    if len(grammars) > MAX_GRAMMARS:
        raise OptionError(f"{len(grammars):,} tools have grammars; the limit is {MAX_GRAMMARS}")
    patterns = Patterns()  # its limits are for all of them together
    return [_compile(name, grammar, vocabulary, patterns) for name, grammar in grammars]


def _compile(
    name: str, grammar: InputGrammar, vocabulary: Vocabulary, patterns: Patterns
) -> Grammar:
    raise_if_cancelled()
    source = grammar.definition
    try:
        if grammar.syntax == "regex":
            patterns.count(source)
            source = f"start: {whole_match(source)}"
        else:
            for pattern, flags in _LARK_PART.findall(source):
                patterns.count(f"(?{flags}){pattern}" if flags else pattern)
        return compile_grammar(f'{source}\n%llguidance {{"no_forcing": true}}', vocabulary, ())
    except (OptionError, UnicodeError) as error:
        cause = str(error).removeprefix("the schema or regex is not usable: ")
        raise OptionError(f"the grammar of the tool {name!r:.60} is not usable: {cause}") from None


def input_mark(number: int, vocabulary_mark: int) -> str:
    """A Lark expression that stands for an input with grammar `number`, and its closing."""
    return f'<[{vocabulary_mark}]> "{number}" <[{vocabulary_mark}]>'


@dataclass(frozen=True, slots=True)
class WithInputs:
    """A state of the calls' grammar, outside any input."""

    calls: Grammar
    inputs: Sequence[Grammar]
    tokens: QuotedTokens

    text = None

    @property
    def complete(self) -> bool:
        return self.calls.complete

    def allowed(self) -> Indices:
        return self.calls.allowed()

    def after(self, token: int) -> Constraint:
        return self.moved_to(self.calls.after(token))

    def moved_to(self, calls: Grammar) -> Constraint:
        mark = self.tokens.vocabulary.mark
        for number, start in enumerate(self.inputs if calls.takes([mark]) else ()):
            if calls.takes(marks := [mark, *self.tokens.spell(b"%d" % number), mark]):
                following = WithInputs(calls.after_all(marks), self.inputs, self.tokens)
                return _Input(_Ending(following), start)
        return WithInputs(calls, self.inputs, self.tokens)


class _Ending:
    """What follows one input."""

    def __init__(self, state: WithInputs) -> None:
        self.state, self.tokens = state, state.tokens
        self._fitting: dict[bytes, np.ndarray] = {}

    def after(self, rest: bytes) -> Constraint:
        return self.state.moved_to(self.state.calls.after_all(self.tokens.spell(rest)))

    def fits(self, held: bytes) -> np.ndarray:
        """For each of the choices' `others`, whether the call takes its part after the input."""
        if held not in self._fitting:
            rests = (self.tokens.spell(it.rest or b"") for it in self.tokens.after(held).splits)
            self._fitting[held] = np.fromiter(map(self.state.calls.takes, rests), bool)
        return self._fitting[held]


@dataclass(frozen=True)
class _Input:
    ending: _Ending
    grammar: Grammar
    held: bytes = b""

    text = None
    complete = False

    def allowed(self) -> Indices:
        return self._allowed

    def after(self, token: int) -> Constraint:
        tokens = self.ending.tokens
        text, held, rest = tokens.quoting.split(self.held + tokens.data[token]) or Split(b"")
        if rest is not None:
            return self.ending.after(rest)
        return _Input(self.ending, self.grammar.after_all(tokens.spell(text)), held)

    @cached_property
    def _allowed(self) -> Indices:
        tokens, grammar = self.ending.tokens, self.grammar
        verbatim, others, splits, leads = tokens.after(self.held)
        size = len(verbatim)
        mask = np.zeros(len(tokens.vocabulary.tokens), bool)
        mask[grammar.allowed()] = mask[size] = True
        possible = mask[leads] & self.ending.fits(self.held)
        if self.held:
            mask[:] = False
            if tokens.quoting.tag and grammar.takes(held := tokens.spell(self.held)):
                mask[grammar.after_all(held).allowed()] = True
        mask = mask[:size] & verbatim
        for at in np.flatnonzero(possible & ~mask[others]).tolist():
            mask[others[at]] = self._takes(splits[at])
        if not mask.any():
            raise OptionError("a tool's grammar cannot be followed: no token can come next")
        return np.flatnonzero(mask).astype(others.dtype)

    def _takes(self, split: Split) -> bool:
        tokens, takes = self.ending.tokens, self.grammar.takes
        text, held, rest = split
        if not held:
            return takes(tokens.spell(text), to_end=rest is not None)
        if tokens.quoting.tag:
            return takes(tokens.spell(text), to_end=True) or takes(tokens.spell(text + held))
        return any(takes(tokens.spell(text + it)) for it in _ESCAPES.values())
