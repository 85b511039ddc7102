"""Reduces a text's hidden states to one vector, as they arrive."""

from collections.abc import Sequence

import numpy as np

from unpad.arrays import Floats
from unpad.models.pooling import Mode


class Pooler:
    """Rows are summed one by one, so the result is the same wherever prefill was chunked."""

    def __init__(self, modes: Sequence[Mode], first: int, length: int) -> None:
        """It pools positions `first` to `length`."""
        self._modes, self._first, self._length = modes, first, length
        self._reduced: dict[Mode, Floats] = {}
        # The positions that it still needs. The others cost no output row.
        self.wanted = range(
            length - 1 if set(modes) == {"lasttoken"} else first,
            first + 1 if set(modes) == {"cls"} else length,
        )

    def add(self, rows: Floats) -> None:
        """Takes the first rows of `wanted`."""
        positions, self.wanted = self.wanted[: len(rows)], self.wanted[len(rows) :]
        for mode in dict.fromkeys(self._modes):
            terms = rows
            if mode == "weightedmean":
                terms = rows * (np.array(positions, np.float32)[:, None] + 1)
            if mode in self._reduced:
                terms = np.concatenate([self._reduced[mode][None], terms])
            if mode in ("cls", "lasttoken"):
                self._reduced[mode] = terms[0 if mode == "cls" else -1].copy()
            else:
                self._reduced[mode] = terms.max(0) if mode == "max" else terms.sum(0)

    def result(self) -> Floats:
        count = self._length - self._first
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (self._first + 1 + self._length) / 2,
        }
        return np.concatenate([self._reduced[it] / divisors.get(it, 1) for it in self._modes])
