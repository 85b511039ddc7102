"""Keeps the engine's batch full from a stream of rows, and yields their results in input order.

A row is queued, then in flight, then held until the rows before it have ended. Each stage is
bounded, so memory does not depend on the number of rows.
"""

import math
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unpad.errors import DataError, EngineClosedError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.events import End
from unpad.frontend.request import Request
from unpad.state import PrefixKey

T = TypeVar("T")
S = TypeVar("S", bound=Sized)

_BYTES_PER_TOKEN = 44  # a Python integer, its pointer in a list, and its bytes in a PrefixKey
# A row overtakes older ones only if that saves this many tokens of prefill: it delays them.
_MIN_SAVING = 32
_TICK_SECONDS = 0.2  # also how soon Ctrl-C is noticed


@dataclass(frozen=True)
class QueueLimits:
    in_flight: int = 128
    queued_rows: int = 1024
    queued_bytes: int = 64 << 20
    held_rows: int = 32768
    held_bytes: int = 64 << 20

    @classmethod
    def for_step_tokens(cls, step_tokens: int) -> "QueueLimits":
        """Decode takes a quarter of a step, which leaves the rest to prefill and beams."""
        in_flight = min(max(step_tokens // 4, 16), 2048)
        return cls(in_flight, queued_rows=max(cls.queued_rows, 2 * in_flight))


@dataclass(frozen=True)
class RowTask(Generic[T]):
    """One row. With no requests, its result is known already."""

    requests: Sequence[Request[Any]]
    finish: Callable[[list[Any] | UnpadError], T]  # takes the requests' results, or an error
    extra_bytes: int = 0  # memory that the task holds, besides its prompts
    again: "Callable[[], RowTask[T]] | None" = None  # makes the task anew, for a second try


def row_error(error: BaseException) -> UnpadError:
    """Any failure as a row's own: or else every resumed run would stop at that row.

    A panic in a Rust library is no Exception. Raises what must end the job.
    """
    if isinstance(error, EngineClosedError | KeyboardInterrupt | SystemExit):
        raise error
    return error if isinstance(error, UnpadError) else DataError(f"the row failed: {error!r:.200}")


class _PrefixQueue(Generic[S]):
    """Pops the oldest row, unless another shares a longer prefix with the row popped last."""

    def __init__(self, by_prefix: bool) -> None:
        self._by_prefix = by_prefix
        self.rows: OrderedDict[int, tuple[PrefixKey, RowTask[S]]] = OrderedDict()
        self.bytes = 0
        self._by_prompt: list[tuple[PrefixKey, int]] = []
        self._last = PrefixKey.of(())

    def add(self, index: int, task: RowTask[S]) -> None:
        key = PrefixKey.of(task.requests[0].prompt.ids) if self._by_prefix else self._last
        self.rows[index] = key, task
        self.bytes += _size(task)
        insort(self._by_prompt, (key, index))

    def take(self, *, oldest: bool) -> tuple[int, RowTask[S]]:
        index = next(iter(self.rows))
        if self._by_prefix and not oldest:
            to_beat = self._last.common_length(self.rows[index][0]) + _MIN_SAVING - 1
            # In sorted order, the prompt that shares most with another is its neighbour.
            at = bisect_left(self._by_prompt, (self._last, -1))
            for key, other in self._by_prompt[max(at - 1, 0) : at + 1]:
                if (shared := self._last.common_length(key)) > to_beat:
                    index, to_beat = other, shared
        self._last, task = self.rows.pop(index)
        del self._by_prompt[bisect_left(self._by_prompt, (self._last, index))]
        self.bytes -= _size(task)
        return index, task


class OrderedRunner(Generic[S]):
    def __init__(
        self,
        client: Client,
        tasks: Iterable[RowTask[S]],
        limits: QueueLimits | None = None,
        *,
        by_prefix: bool = True,
    ) -> None:
        """Without `by_prefix`, rows start in order, whatever their prompts share."""
        self.finished = 0  # rows, including those whose results are still held
        self._limits = limits or QueueLimits.for_step_tokens(client.capacity.sizer.step_tokens)
        self._client = client
        self._handle = client.submit(list[Request[Any]]())
        self._tasks: Iterator[RowTask[S]] | None = iter(tasks)
        self._read = self._yielded = self._held_bytes = 0
        self._queue: _PrefixQueue[S] = _PrefixQueue(by_prefix)
        # Each row's request numbers, and the End events received so far.
        self._in_flight: dict[int, tuple[RowTask[S], range, dict[int, End[Any]]]] = {}
        self._row_of: dict[int, int] = {}  # by request number
        self._held: dict[int, S] = {}
        # A failed step fails every row in it, so each is tried once more, alone.
        self._suspects: deque[tuple[int, RowTask[S]]] = deque()
        self._alone: int | None = None

    def results(self) -> Generator[list[S], None, None]:
        """Yields the next results, perhaps none, several times a second. Closing it cancels."""
        with self._handle:
            while self._tasks is not None or self._yielded < self._read:
                self._fill()
                waits = self._in_flight and self._yielded not in self._held
                for event in self._handle.events(_TICK_SECONDS if waits else 0):
                    assert isinstance(event, End), "rows do not stream"
                    self._on_end(event)
                yield self._in_order()

    def _fill(self) -> None:
        starting: list[tuple[int, RowTask[S]]] = []
        room = self._limits.in_flight - len(self._in_flight)
        if self._suspects or self._alone in self._in_flight:
            room = 0
            if not self._in_flight:
                starting.append(self._suspects.popleft())
                self._alone = starting[0][0]
        self._read_ahead()
        while self._queue.rows and len(starting) < room:
            # When results pile up behind a row, only that row may start.
            if (piled_up := self._holds_too_much()) and self._yielded not in self._queue.rows:
                break
            starting.append(self._queue.take(oldest=piled_up))
            self._read_ahead()
        # Submitted together, so that recurrent state is snapshotted where these prompts diverge.
        numbers = self._handle.add([it for _, task in starting for it in task.requests])
        for index, task in starting:
            own, numbers = numbers[: len(task.requests)], numbers[len(task.requests) :]
            self._in_flight[index] = task, own, {}
            self._row_of |= dict.fromkeys(own, index)

    def _read_ahead(self) -> None:
        queue, limits = self._queue, self._limits
        while self._tasks is not None and not self._holds_too_much():
            # Counting from the oldest queued row bounds how often that row can be overtaken.
            span = self._read - next(iter(queue.rows), self._read)
            if span >= limits.queued_rows or queue.bytes >= limits.queued_bytes:
                return
            if (task := next(self._tasks, None)) is None:
                self._tasks = None
                return
            if task.requests:
                queue.add(self._read, task)
            else:
                self._hold(self._read, task.finish([]))
            self._read += 1

    def _on_end(self, end: End[Any]) -> None:
        error = end.outcome.error
        if error and (broken := self._client.failure):  # a later run must try the row again
            raise EngineClosedError(broken)
        failure = row_error(error) if error else None
        if (index := self._row_of.get(end.index)) is None:  # another of the row's requests failed
            return
        task, numbers, ends = self._in_flight[index]
        ends[end.index] = end
        if error or len(ends) == len(numbers):
            self._handle.cancel(set(numbers) - ends.keys())
            del self._in_flight[index]
            for number in numbers:
                del self._row_of[number]
            may_retry = failure is not error and index != self._alone
            if may_retry and task.again and (second := task.again()).requests:
                return self._suspects.append((index, second))
            try:
                result = task.finish(failure or [ends[it].result() for it in numbers])
            except BaseException as late:
                result = task.finish(row_error(late))
            self._hold(index, result)

    def _hold(self, index: int, result: S) -> None:
        self._held[index] = result
        self._held_bytes += len(result)
        self.finished += 1

    def _holds_too_much(self) -> bool:
        limits = self._limits
        return len(self._held) >= limits.held_rows or self._held_bytes >= limits.held_bytes

    def _in_order(self) -> list[S]:
        ready = []
        while self._yielded in self._held:
            ready.append(self._held.pop(self._yielded))
            self._yielded += 1
        self._held_bytes -= sum(map(len, ready))
        return ready


def _size(task: RowTask[S]) -> int:
    prompts = [request.prompt for request in task.requests]
    # A byte for each pixel bounds the files that rows hold, and the time spent decoding ahead.
    pixels = sum(math.prod(image.picture.size) for it in prompts for image in it.images)
    return task.extra_bytes + pixels + _BYTES_PER_TOKEN * sum(len(it.ids) for it in prompts)
