"""Memory for a training step's large tensors, kept for the next step.

malloc gives such memory back to the system, so each step would fault all of it in again.
"""

import bisect
import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_BLOCK_BYTES = 256 << 20  # pages that no tensor has reached take no memory
_ALIGNMENT = 64

current_arena: ContextVar["Arena | None"] = ContextVar("arena", default=None)


@dataclass(eq=False)
class _Block:
    memory: NDArray[np.uint8]
    free: list[tuple[int, int]]  # ranges, in order, of which no two touch

    @classmethod
    def of(cls, size: int) -> "_Block":
        memory = np.empty(size + _ALIGNMENT, np.uint8)  # numpy asks for huge pages
        return cls(memory[-memory.ctypes.data % _ALIGNMENT :][:size], [(0, size)])

    def take(self, size: int) -> int | None:
        for index, (start, stop) in enumerate(self.free):
            if stop - start >= size:
                self.free[index : index + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self.free, (start, stop))
        if last < len(self.free) and self.free[last][0] == stop:
            stop, last = self.free[last][1], last + 1
        if first and self.free[first - 1][1] == start:
            start, first = self.free[first - 1][0], first - 1
        self.free[first:last] = [(start, stop)]


class Arena:
    """A first-fit allocator for one thread. Memory returns to it when its array is collected."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        # A finaliser may run in any thread, or during `empty`, so it only queues its range.
        self._collected: deque[tuple[_Block, int, int]] = deque()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = current_arena.set(self)
        try:
            yield
        finally:
            current_arena.reset(token)

    def empty(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        size = math.ceil(4 * math.prod(shape) / _ALIGNMENT) * _ALIGNMENT
        block, start = self._take(size)
        array: NDArray[np.float32] = np.ndarray(shape, np.float32, block.memory, start)
        weakref.finalize(array, self._collected.append, (block, start, start + size))
        return array

    def release(self) -> None:
        """Gives the blocks that hold no array back to the system."""
        self._reclaim()
        self._blocks = [it for it in self._blocks if it.free != [(0, len(it.memory))]]

    def _take(self, size: int) -> tuple[_Block, int]:
        self._reclaim()
        for block in self._blocks:
            if (start := block.take(size)) is not None:
                return block, start
        self.release()  # those blocks are too small
        self._blocks.append(_Block.of(max(size, _BLOCK_BYTES)))
        return self._take(size)

    def _reclaim(self) -> None:
        while self._collected:
            block, start, stop = self._collected.popleft()
            block.give_back(start, stop)
