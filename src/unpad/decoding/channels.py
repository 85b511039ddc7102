"""Holds a reply in channels to its format, and applies a constraint to the answer or the calls.

The reply may have one message of reasoning and one of text beside calls, so that it must go on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from unpad.decoding.policy import Constraint
from unpad.ragged import Indices, indices
from unpad.text import Tokenizer
from unpad.text.channels import Channels, Kind, tags_by_id


class ChannelTokens:
    """A format's tags and headers as tokens. It holds large arrays, so callers cache it."""

    def __init__(
        self, channels: Channels, tokenizer: Tokenizer, size: int, end_ids: Sequence[int]
    ) -> None:
        texts = [channels.separator, channels.reasoning, channels.preamble, *channels.answers]
        separator, self._reasoning, self._preamble, *self._answers = map(
            tuple, tokenizer.encode_plain(texts)
        )
        self._end, *self._start = separator
        mask = np.ones(size, bool)
        tags = tags_by_id(channels, tokenizer._backend.token_to_id)
        mask[[token for token in (*tags, *end_ids) if token < size]] = False
        text = indices(np.flatnonzero(mask).tolist())
        self._inner = np.union1d(text, indices([self._end]))  # of a message that another follows
        self._last = np.union1d(self._inner, indices(end_ids))

    def reply(
        self, at: Kind, answer: Constraint | None, calls: Constraint | None, *, required: bool
    ) -> Constraint | None:
        """`at` is where the prompt ends. `calls` is a grammar from the first call's header on."""
        to_calls = calls and _then(self._start, calls)
        if at != "header":
            return _Text(self._inner, self._end, to_calls) if to_calls and required else answer
        options = [calls] if calls else []
        if answer is None and to_calls and not required:
            answer = _Text(self._last, self._end, to_calls)
            if self._preamble not in self._answers:
                options.append(_then(self._preamble, _Text(self._inner, self._end, to_calls)))
        if answer and not required:
            options += [_then(header, answer) for header in self._answers]
        thought = _Text(self._inner, self._end, _then(self._start, _OneOf(tuple(options))))
        return _OneOf((*options, _then(self._reasoning, thought)))


@dataclass(frozen=True, slots=True)
class _Step:
    """A state before the constraint on the reply's last message."""

    text = None
    complete = False


@dataclass(frozen=True, slots=True)
class _Token(_Step):
    token: int
    following: Constraint

    def allowed(self) -> Indices:
        return indices([self.token])

    def after(self, token: int) -> Constraint:
        return self.following


@dataclass(frozen=True, slots=True)
class _Text(_Step):
    """Any of `tokens`, up to `end`."""

    tokens: Indices
    end: int
    following: Constraint

    def allowed(self) -> Indices:
        return self.tokens

    def after(self, token: int) -> Constraint:
        return self.following if token == self.end else self


@dataclass(frozen=True, slots=True)
class _OneOf(_Step):
    """The headers that the tokens so far may belong to."""

    options: tuple[Constraint, ...]

    def allowed(self) -> Indices:
        return reduce(np.union1d, map(_allowed, self.options))

    def after(self, token: int) -> Constraint:
        left = [it for it in self.options if token in _allowed(it)] or self.options[:1]
        first, *others = (it.after(token) for it in left)
        return _OneOf((first, *others)) if others else _Last(first)


@dataclass(frozen=True, slots=True)
class _Last:
    """A constraint without its `text`, which would omit the earlier messages."""

    inner: Constraint

    text = None

    @property
    def complete(self) -> bool:
        return self.inner.complete

    def allowed(self) -> Indices | None:
        return self.inner.allowed()

    def after(self, token: int) -> Constraint:
        following = self.inner.after(token)
        return following if isinstance(following, _Last) else replace(self, inner=following)


def _then(tokens: Sequence[int], following: Constraint) -> Constraint:
    for token in reversed(tokens):
        following = _Token(token, following)
    return following


def _allowed(header: Constraint) -> Indices:
    allowed = header.allowed()
    assert allowed is not None
    return allowed
