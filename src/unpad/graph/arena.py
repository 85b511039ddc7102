"""Lays buffers out in one block of memory, reusing the space of those that are dead."""

from collections.abc import Sequence
from dataclasses import dataclass

ALIGNMENT = 64


@dataclass(eq=False)
class Buffer:
    size: int
    first_use: int
    last_use: int
    offset: int = 0


def lay_out(buffers: Sequence[Buffer]) -> int:
    """Sets each buffer's offset, largest first, to the lowest that is free. Returns the size."""
    live: dict[int, list[Buffer]] = {}
    total = 0
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        times = range(buffer.first_use, buffer.last_use + 1)
        neighbours = {other for time in times for other in live.get(time, ())}
        buffer.offset = 0
        for other in sorted(neighbours, key=lambda other: other.offset):
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = max(buffer.offset, aligned(other.offset + other.size))
        for time in times:
            live.setdefault(time, []).append(buffer)
        total = max(total, buffer.offset + buffer.size)
    return aligned(total)


def lay_out_by_size(buffers: Sequence[Buffer]) -> int:
    """As lay_out, but only buffers of one size share space.

    That takes about twice the memory. An address then always belongs to the same row, and so to
    the same thread, which saves moving its cache line between cores.
    """
    total = 0
    for size in dict.fromkeys(buffer.size for buffer in buffers):
        alike = [buffer for buffer in buffers if buffer.size == size]
        start, total = total, total + lay_out(alike)
        for buffer in alike:
            buffer.offset += start
    return total


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
