"""Repetition, presence and frequency penalties, and banned n-grams."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unpad.decoding.options import GenerationOptions
from unpad.ragged import Indices, indices


@dataclass(slots=True)
class TokenCounts:
    """An output's tokens, counted incrementally so that no step loops over them all."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    distinct: "array[int]" = field(default_factory=lambda: array("i"))
    counts: "array[int]" = field(default_factory=lambda: array("i"))  # of each distinct token
    index_of: dict[int, int] = field(default_factory=dict)  # in `distinct`

    def copy(self) -> "TokenCounts":
        return TokenCounts(self.tokens[:], self.distinct[:], self.counts[:], self.index_of.copy())

    def update(self, generated: Sequence[int]) -> None:
        for token in generated[len(self.tokens) :]:
            self.tokens.append(token)
            index = self.index_of.setdefault(token, len(self.distinct))
            if index == len(self.distinct):
                self.distinct.append(token)
                self.counts.append(0)
            self.counts[index] += 1


class Penalties:
    def __init__(self, prompt: Sequence[int], options: GenerationOptions) -> None:
        self._options = options
        self._prompt = indices(prompt)
        # The extra last entry is False, and larger ids are clipped to it.
        self._in_prompt = np.zeros(self._prompt.max(initial=0) + 2, bool)
        self._in_prompt[self._prompt] = True
        self._distinct = np.flatnonzero(self._in_prompt).astype(np.int32)

    @staticmethod
    def needed_by(options: GenerationOptions) -> bool:
        return options.repetition_penalty != 1 or bool(
            options.presence_penalty or options.frequency_penalty or options.no_repeat_ngram_size
        )

    def repeated(self, counts: TokenCounts) -> Indices:
        """Each token of the prompt and the output, once."""
        generated = np.array(counts.distinct, np.int32)
        new = generated[~self._in_prompt.take(generated, mode="clip")]
        return np.concatenate([self._distinct, new])

    def biases(self, counts: TokenCounts) -> list[tuple[Indices, np.ndarray]]:
        """Tokens, and what is added to their scores."""
        options, biases = self._options, []
        if options.presence_penalty or options.frequency_penalty:
            uses = np.array(counts.counts, np.float64)
            amounts = -options.presence_penalty - options.frequency_penalty * uses
            biases.append((np.array(counts.distinct, np.int32), amounts))
        if options.no_repeat_ngram_size:
            tokens = np.concatenate([self._prompt, np.array(counts.tokens, np.int32)])
            banned = _ngram_completions(tokens, options.no_repeat_ngram_size)
            biases.append((banned, np.full(len(banned), -np.inf)))
        return biases


def _ngram_completions(tokens: Indices, size: int) -> Indices:
    """The tokens that would complete an n-gram of this size that has occurred before."""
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
