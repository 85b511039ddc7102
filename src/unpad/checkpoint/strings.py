"""GGUF's arrays of strings, found and kept without making a Python object of each.

A vocabulary and its merges are up to a million strings, each an 8-byte length and then UTF-8.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


class StringArray:
    def __init__(self, data: bytes, bounds: NDArray[np.int64]) -> None:
        self._data = data
        self._bounds = bounds  # the offset of each length prefix, then the end of the last string

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        start, stop = self._bounds[index : index + 2]
        return self._data[start + 8 : stop].decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        # Not cached: a tokenizer has its own copy, and these would weigh tens of megabytes.
        if (joined := self._joined()) is None:
            spans = pairwise(self._bounds.tolist())
            return (self._data[start + 8 : stop].decode(errors="replace") for start, stop in spans)
        return iter(joined.decode(errors="replace").split("\0")[1:])

    def __repr__(self) -> str:
        return f"<{len(self)} strings>"

    def find(self, texts: Sequence[str]) -> dict[str, int]:
        """The last index of each text that is present. Decodes only the strings that end alike."""
        is_ending = np.zeros(256, np.bool_)
        is_ending[[text.encode()[-1] for text in texts]] = True
        last_bytes = np.frombuffer(self._data, np.uint8)[self._bounds[1:] - 1]
        indices = np.flatnonzero(is_ending[last_bytes])
        spans = np.stack([indices, self._bounds[indices] + 8, self._bounds[indices + 1]], 1)
        found = {self._data[start:stop]: index for index, start, stop in spans.tolist()}
        return {text: found[text.encode()] for text in texts if text.encode() in found}

    def words(self) -> list[str]:
        """All the strings, each cut at its spaces, as one flat list."""
        if (joined := self._joined()) is None:
            return " ".join(self).split(" ")
        return joined.replace(b" ", b"\0").decode(errors="replace").split("\0")[1:]

    def _joined(self) -> bytes | None:
        """The strings with a zero byte before each, or None if one holds a zero byte itself."""
        data = np.frombuffer(self._data, np.uint8).copy()
        uint64_at_each_byte = np.ndarray(max(len(data) - 7, 0), "<u8", data.data, strides=(1,))
        uint64_at_each_byte[self._bounds[:-1]] = 0  # the length prefixes
        keep = data != 0
        keep[self._bounds[:-1]] = True
        joined = data[keep].tobytes()
        return joined if len(joined) == len(data) - 7 * len(self) else None


def short_string_ends(window: bytes, limit: int) -> NDArray[np.int64]:
    """Where the first strings in `window` end: at most `limit`, for as long as they are short.

    Following the length prefixes one by one is slow in Python. So take each non-zero byte before
    seven zeros as a candidate prefix, and keep the candidates that chain from the start.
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
