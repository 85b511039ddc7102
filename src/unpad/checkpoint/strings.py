"""GGUF's arrays of strings, found and kept without making a Python object of each.

A vocabulary and its merges are up to a million strings, each an 8-byte length and then UTF-8.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import overload

import numpy as np
from numpy.typing import NDArray


class StringArray(Sequence[str]):
    def __init__(self, data: bytes, bounds: NDArray[np.int64]) -> None:
        self._data = data
        self._bounds = bounds  # where each string's length starts, then the end of the last

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._strings()[index]
        index = range(len(self))[index]
        return self._data[self._bounds[index] + 8 : self._bounds[index + 1]].decode(
            errors="replace"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._strings())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StringArray | list) and self._strings() == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} strings>"

    def words(self) -> list[str]:
        """All the strings, each cut at its spaces, as one flat list."""
        if (joined := self._joined()) is None:
            return " ".join(self).split(" ")
        return joined.replace(b" ", b"\0").decode(errors="replace").split("\0")[1:]

    def _joined(self) -> bytes | None:
        """The strings with a zero byte before each, or None if one holds a zero byte itself."""
        data = np.frombuffer(self._data, np.uint8).copy()
        _lengths(data)[self._bounds[:-1]] = 0
        keep = data != 0
        keep[self._bounds[:-1]] = True
        joined = data[keep].tobytes()
        return joined if len(joined) == len(data) - 7 * len(self) else None

    def _strings(self) -> list[str]:
        # Not kept: a tokenizer has its own copy, and these would weigh tens of megabytes.
        if (joined := self._joined()) is not None:
            return joined.decode(errors="replace").split("\0")[1:]
        spans = pairwise(self._bounds.tolist())
        return [self._data[start + 8 : stop].decode(errors="replace") for start, stop in spans]


def _lengths(data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """A view of the 64-bit number that starts at each byte."""
    return np.ndarray(max(len(data) - 7, 0), "<u8", data.data, strides=(1,))


def short_string_ends(window: bytes, limit: int) -> NDArray[np.int64]:
    """Where the first strings in `window` end: at most `limit`, for as long as they are short.

    Each length says where the next one is, which is slow to follow in Python. So guess that every
    non-zero byte before seven zeros is a length, and keep the guesses that chain from the start.
    """
    data = np.frombuffer(window, np.uint8)
    zeros = data == 0
    two = zeros[:-1] & zeros[1:]
    four = two[:-2] & two[2:]
    seven = four[:-3] & four[3:]
    starts = np.flatnonzero(seven[1:] > zeros[:-7])[:limit]
    ends: NDArray[np.int64] = starts + 8 + data[starts]
    chained = (starts == np.concatenate([[0], ends[:-1]])) & (ends <= len(data))
    return ends if chained.all() else ends[: chained.argmin()]
