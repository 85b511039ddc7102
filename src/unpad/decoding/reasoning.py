"""Delays a constraint until the model's reasoning has ended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from unpad.decoding.policy import Constraint
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer
from unpad.text.reasoning import GAP, Reasoning

_GAPS = tuple(b"\n" * count for count in range(GAP + 1))


class ReasoningTokens:
    """The tokens that open and close reasoning. It scans the vocabulary, so callers cache it."""

    def __init__(
        self, reasoning: Reasoning, tokenizer: Tokenizer, size: int, end_ids: Sequence[int]
    ) -> None:
        self.closing = reasoning.closing.encode()
        [self.opening] = tokenizer.encode_plain([reasoning.opening])
        silent = {t for t, text in tokenizer.special.items() if text not in reasoning.closing}
        self.data = [b"" if t in silent else tokenizer.token_bytes(t) for t in range(size)]
        self.newline_first = np.array([data.startswith(b"\n") for data in self.data])
        self.gaps = [
            indices(
                int(t) for t in np.flatnonzero(self.newline_first) if self.data[t] in _GAPS[: n + 1]
            )
            for n in range(GAP + 1)
        ]
        self._end_ids = list(end_ids)
        self._closers = [t for t, data in enumerate(self.data) if self.closing[-1] in data]
        self._allowed: dict[bytes, Indices] = {}

    def allowed(self, tail: bytes) -> Indices:
        """Every token but EOS, and those that would close the reasoning and begin the answer."""
        if tail not in self._allowed:
            mask = np.ones(len(self.data), bool)
            mask[self._end_ids] = False
            for token in self._closers:
                mask[token] &= (tail + self.data[token]).partition(self.closing)[2] in _GAPS
            self._allowed[tail] = np.flatnonzero(mask).astype(self.gaps[0].dtype)
        return self._allowed[tail]


@dataclass(frozen=True, slots=True)
class AfterReasoning:
    tokens: ReasoningTokens
    answer: Constraint
    stage: Literal["opening", "inside", "gap", "answer"]
    count: int = 0  # opening tokens generated so far; in the gap, newlines still allowed
    tail: bytes = b""  # the part of the closing tag generated so far
    early: Constraint | None = None  # the answer, if it may have begun with the opening's tokens

    text = None  # the answer's `text` would omit the reasoning

    @property
    def complete(self) -> bool:
        return self.stage == "answer" and self.answer.complete

    def allowed(self) -> Indices | None:
        tokens = self.tokens
        if self.stage == "inside":
            return tokens.allowed(self.tail)
        if self.stage == "opening" and self.count:
            rest = self.early.allowed() if self.early else indices([])
            return None if rest is None else np.union1d(rest, indices([tokens.opening[self.count]]))
        answers = self.answer.allowed()
        if answers is None or self.stage == "answer":
            return answers
        if self.stage == "opening":
            return np.union1d(answers, indices(tokens.opening[:1]))
        # The parser drops newlines in the gap, so the answer may start with one only after it.
        return np.union1d(answers[~tokens.newline_first[answers]], tokens.gaps[self.count])

    def after(self, token: int) -> Constraint:
        tokens, data = self.tokens, self.tokens.data[token]
        if self.stage == "answer":
            return self._answering(token)
        if self.stage == "gap":
            is_gap = data.startswith(b"\n")
            return self._gap(self.count - len(data)) if is_gap else self._answering(token)
        if self.stage == "opening":
            return self._opening(token)
        written, closed, rest = (self.tail + data).partition(tokens.closing)
        if closed:
            return self._gap(GAP - len(rest))
        ends = (written[-size:] for size in range(len(tokens.closing) - 1, 0, -1))
        tail = next((end for end in ends if tokens.closing.startswith(end)), b"")
        return self if tail == self.tail else replace(self, tail=tail)

    def _opening(self, token: int) -> Constraint:
        """An opening of several tokens may begin as the answer does, as `<think>` and a call do."""
        opening, answer = self.tokens.opening, self.early if self.count else self.answer
        if token != opening[self.count] and answer:
            return AfterReasoning(self.tokens, answer.after(token), "answer")
        if self.count + 1 == len(opening):
            return replace(self, stage="inside", early=None)
        fits = answer and ((allowed := answer.allowed()) is None or token in allowed)
        early = answer.after(token) if answer and fits else None
        return replace(self, count=self.count + 1, early=early)

    def _answering(self, token: int) -> Constraint:
        return AfterReasoning(self.tokens, self.answer.after(token), "answer")

    def _gap(self, newlines: int) -> Constraint:
        return replace(self, stage="gap" if newlines > 0 else "answer", count=newlines)
