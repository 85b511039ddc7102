"""Keeps the engine's batch full from a stream of rows, and gives their results in input order.

A row is read ahead, then in flight, then held until the rows before it have ended. Each stage is
bounded, so memory does not depend on how many rows there are.
"""

import queue
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from unpad.engine import Engine, Request
from unpad.errors import EngineClosedError, UnpadError
from unpad.state import common_length, key_of

T = TypeVar("T")
S = TypeVar("S", bound=Sized)

_BYTES_PER_TOKEN = 44  # a Python integer, its place in a list, and its part of a key
# A row jumps the queue only to save this many tokens: it delays the results of those it passes.
_WORTH_A_JUMP = 32
_TICK_SECONDS = 0.2  # also how soon Ctrl-C is noticed


@dataclass(frozen=True)
class QueueLimits:
    in_flight: int = 128
    ahead_rows: int = 1024
    ahead_bytes: int = 64 << 20
    held_rows: int = 32768
    held_bytes: int = 64 << 20

    @classmethod
    def for_steps_of(cls, step_tokens: int) -> "QueueLimits":
        """A quarter of a step decodes, which leaves the rest to prompts and beams."""
        in_flight = min(max(step_tokens // 4, 16), 2048)
        return cls(in_flight, ahead_rows=max(cls.ahead_rows, 2 * in_flight))


@dataclass(frozen=True)
class RowTask(Generic[T]):
    """One row. With no requests, its result is known already."""

    requests: Sequence[Request]
    finish: Callable[[UnpadError | None], T]  # called once the requests have ended
    extra_bytes: int = 0  # what it holds beside its prompts


class _PrefixQueue(Generic[S]):
    """Rows that wait for their turn: the oldest, unless another shares more with the last one."""

    def __init__(self) -> None:
        self.rows: OrderedDict[int, tuple[bytes, RowTask[S]]] = OrderedDict()
        self.bytes = 0
        self._by_prompt: list[tuple[bytes, int]] = []
        self._last = b""

    def add(self, index: int, work: RowTask[S]) -> None:
        key = key_of(work.requests[0].prompt)
        self.rows[index] = key, work
        self.bytes += _size(work)
        insort(self._by_prompt, (key, index))

    def take(self, *, oldest: bool) -> tuple[int, RowTask[S]]:
        index = next(iter(self.rows))
        to_beat = common_length(self._last, self.rows[index][0]) + _WORTH_A_JUMP - 1
        # In sorted order, the prompt that shares most with another is its neighbour.
        place = bisect_left(self._by_prompt, (self._last, -1))
        for key, other in () if oldest else self._by_prompt[max(place - 1, 0) : place + 1]:
            if (shared := common_length(self._last, key)) > to_beat:
                index, to_beat = other, shared
        self._last, work = self.rows.pop(index)
        del self._by_prompt[bisect_left(self._by_prompt, (self._last, index))]
        self.bytes -= _size(work)
        return index, work


class OrderedRunner(Generic[S]):
    def __init__(self, engine: Engine, works: Iterable[RowTask[S]], limits: QueueLimits) -> None:
        self.finished = 0  # rows, whether or not their turn to be given has come
        self._engine, self._limits = engine, limits
        self._unread: Iterator[RowTask[S]] | None = iter(works)
        self._read = self._given = self._held_bytes = 0
        self._ahead: _PrefixQueue[S] = _PrefixQueue()
        self._flying: dict[int, tuple[RowTask[S], set[Request]]] = {}
        self._held: dict[int, S] = {}
        self._ends: queue.SimpleQueue[tuple[int, Request, BaseException | None]]
        self._ends = queue.SimpleQueue()

    def results(self) -> Generator[list[S], None, None]:
        """Yields the next results, perhaps none, several times a second. Closing it cancels."""
        try:
            while self._unread is not None or self._given < self._read:
                self._fill()
                self._collect()
                yield self._in_order()
        finally:
            self._engine.cancel([r for _, requests in self._flying.values() for r in requests])

    def _fill(self) -> None:
        starting: list[Request] = []
        self._read_ahead()
        while self._ahead.rows and len(self._flying) < self._limits.in_flight:
            # When results pile up behind a row, only that row may start.
            if (piled_up := self._holds_too_much()) and self._given not in self._ahead.rows:
                break
            index, work = self._ahead.take(oldest=piled_up)
            self._flying[index] = work, set(work.requests)
            for request in work.requests:
                request.on_end = partial(self._post_end, index, request)
            starting += work.requests
            self._read_ahead()
        if starting:  # together, so that recurrent state is saved where these prompts part
            self._engine.submit(starting)

    def _read_ahead(self) -> None:
        ahead, limits = self._ahead, self._limits
        while self._unread is not None and not self._holds_too_much():
            # Counting from the oldest that waits bounds how often a row can be passed.
            span = self._read - next(iter(ahead.rows), self._read)
            if span >= limits.ahead_rows or ahead.bytes >= limits.ahead_bytes:
                return
            if (work := next(self._unread, None)) is None:
                self._unread = None
                return
            if work.requests:
                ahead.add(self._read, work)
            else:
                self._hold(self._read, work.finish(None))
            self._read += 1

    def _post_end(self, index: int, request: Request, error: BaseException | None) -> None:
        request.on_end = None  # without the cycle, its memory is freed at once
        self._ends.put((index, request, error))

    def _collect(self) -> None:
        with suppress(queue.Empty):
            if self._flying and self._given not in self._held:
                self._note_end(*self._ends.get(timeout=_TICK_SECONDS))
            while True:
                self._note_end(*self._ends.get_nowait())

    def _note_end(self, index: int, request: Request, error: BaseException | None) -> None:
        if error and (not isinstance(error, UnpadError) or isinstance(error, EngineClosedError)):
            raise error  # no fault of the row's, so a later run must try it again
        if index not in self._flying:  # another of its requests has failed
            return
        work, open_requests = self._flying[index]
        open_requests.discard(request)
        if error and open_requests:
            self._engine.cancel(open_requests)
        if error or not open_requests:
            del self._flying[index]
            self._hold(index, work.finish(error if isinstance(error, UnpadError) else None))

    def _hold(self, index: int, result: S) -> None:
        self._held[index] = result
        self._held_bytes += len(result)
        self.finished += 1

    def _holds_too_much(self) -> bool:
        limits = self._limits
        return len(self._held) >= limits.held_rows or self._held_bytes >= limits.held_bytes

    def _in_order(self) -> list[S]:
        ready = []
        while self._given in self._held:
            ready.append(self._held.pop(self._given))
            self._given += 1
        self._held_bytes -= sum(map(len, ready))
        return ready


def _size(work: RowTask[S]) -> int:
    return work.extra_bytes + _BYTES_PER_TOKEN * sum(len(r.prompt) for r in work.requests)
