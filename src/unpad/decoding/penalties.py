"""What the options add to logits: biases, penalties, and banned tokens and n-grams."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unpad.decoding.options import GenerationOptions
from unpad.ragged import Indices, indices

Biases = tuple[Indices, np.ndarray]  # tokens, and what is added to their scores
_SHORT_NGRAM = 8  # comparing longer ones at every place would take quadratic time


class FixedBiases:
    """Those that do not depend on which tokens have been generated."""

    def __init__(self, options: GenerationOptions) -> None:
        given = options.logit_bias or {}
        always = [
            (indices(given), np.array(list(given.values()))),
            _banned(options.suppress_tokens),
        ]
        self._always = [biases for biases in always if len(biases[0])]
        self._first, self._ends = _banned(options.begin_suppress_tokens), _banned(options.end_ids)
        self._min_new_tokens = options.min_new_tokens

    def at(self, position: int, allowed: Indices | None) -> list[Biases]:
        """`allowed` is what a constraint allows there."""
        biases = [*self._always] if position else [*self._always, self._first]
        if position < self._min_new_tokens:
            ends = self._ends[0]
            if allowed is None or len(allowed) > len(ends) or not np.isin(allowed, ends).all():
                biases.append(self._ends)  # unless the constraint leaves nothing else
        return biases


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

    def biases(self, counts: TokenCounts) -> list[Biases]:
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
    if size > _SHORT_NGRAM:
        ends = ends[_hashes_agree(tokens, ends, size - 1)]
        ends = ends[np.unique(tokens[ends], return_index=True)[1]]
    back = np.arange(2, size)
    return np.unique(tokens[ends[(tokens[ends[:, None] - back] == tokens[-back]).all(axis=1)]])


def _hashes_agree(tokens: Indices, ends: np.ndarray, length: int) -> np.ndarray:
    """Whether the `length` tokens before each end hash as the last ones do."""
    powers = np.cumprod(np.full(len(tokens), 0x9E3779B97F4A7C15, np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(tokens.astype(np.uint64) * powers)])
    starts, last = ends - length, np.array([len(tokens) - length])
    ours, theirs = sums[last + length] - sums[last], sums[ends] - sums[starts]
    return np.asarray(theirs * powers[last] == ours * powers[starts])


def _banned(tokens: Sequence[int]) -> Biases:
    return indices(tokens), np.full(len(tokens), -np.inf)
