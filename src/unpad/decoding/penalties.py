"""The rules that look back: repetition, presence and frequency penalties, and banned n-grams."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unpad.decoding.options import GenerationOptions
from unpad.ragged import Indices, indices


@dataclass(slots=True)
class TokenCounts:
    """An output's tokens, counted as they come, so that no step loops over them all."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    distinct: "array[int]" = field(default_factory=lambda: array("i"))
    counts: "array[int]" = field(default_factory=lambda: array("i"))  # of each distinct token
    places: dict[int, int] = field(default_factory=dict)  # in `distinct`

    def copy(self) -> "TokenCounts":
        return TokenCounts(self.tokens[:], self.distinct[:], self.counts[:], self.places.copy())

    def follow(self, written: Sequence[int]) -> None:
        for token in written[len(self.tokens) :]:
            self.tokens.append(token)
            place = self.places.setdefault(token, len(self.distinct))
            if place == len(self.distinct):
                self.distinct.append(token)
                self.counts.append(0)
            self.counts[place] += 1


class Penalties:
    def __init__(self, prompt: Sequence[int], options: GenerationOptions) -> None:
        self._options = options
        self._prompt = indices(prompt)
        self._in_prompt = np.zeros(self._prompt.max(initial=0) + 2, bool)  # the last is no id's
        self._in_prompt[self._prompt] = True
        self._distinct = np.flatnonzero(self._in_prompt).astype(np.int32)

    @staticmethod
    def are_in(options: GenerationOptions) -> bool:
        return options.repetition_penalty != 1 or bool(
            options.presence_penalty or options.frequency_penalty or options.no_repeat_ngram_size
        )

    def repeated(self, tally: TokenCounts) -> Indices:
        """Each token of the prompt and the output, once."""
        written = np.array(tally.distinct, np.int32)
        new = written[~self._in_prompt.take(written, mode="clip")]
        return np.concatenate([self._distinct, new])

    def biases(self, tally: TokenCounts) -> list[tuple[Indices, np.ndarray]]:
        """Tokens, and what is added to their scores."""
        options, biases = self._options, []
        if options.presence_penalty or options.frequency_penalty:
            counts = np.array(tally.counts, np.float64)
            amounts = -options.presence_penalty - options.frequency_penalty * counts
            biases.append((np.array(tally.distinct, np.int32), amounts))
        if options.no_repeat_ngram_size:
            tokens = np.concatenate([self._prompt, np.array(tally.tokens, np.int32)])
            banned = _ngram_completions(tokens, options.no_repeat_ngram_size)
            biases.append((banned, np.full(len(banned), -np.inf)))
        return biases


def _ngram_completions(tokens: Indices, size: int) -> Indices:
    """The tokens that have followed the last size - 1 before."""
    if size == 1:
        return np.unique(tokens)
    if len(tokens) < size:
        return tokens[:0]
    ends = np.flatnonzero(tokens[size - 2 : -1] == tokens[-1]) + (size - 1)
    for back in range(2, size):
        if not len(ends):
            break
        ends = ends[tokens[ends - back] == tokens[-back]]
    return np.unique(tokens[ends])
