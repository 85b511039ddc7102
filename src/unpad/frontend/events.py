"""What the engine's thread reports to a caller, and the queue that carries it."""

import math
import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from unpad.decoding.results import Piece
from unpad.engine import Outcome
from unpad.errors import EngineClosedError
from unpad.frontend.request import Request

T = TypeVar("T")
E = TypeVar("E")

# A signal that is delivered to another thread does not end a wait, so waits wake this often.
_SIGNAL_SECONDS = 0.1
# A task that is waiting when its process forks is never woken in the child.
FORK_CHECK_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Delta:
    index: int  # of the request in its handle
    piece: Piece


@dataclass(frozen=True, slots=True)
class End(Generic[T]):
    index: int
    request: Request[T]
    outcome: Outcome

    def result(self) -> T:
        """Call it once, if the outcome has no error. Detokenizing a long output takes time."""
        return self.request.result(self.outcome)


Event = Delta | End[T]


class EventQueue(Generic[E]):
    """One reader, sync or async. Writers never wait for it."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[E] = queue.SimpleQueue()
        self._wake: Callable[[], object] | None = None  # only the reader sets and clears this
        self._process = os.getpid()

    def put(self, event: E) -> None:
        self._events.put(event)
        if wake := self._wake:
            with suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    def take(self, timeout: float | None) -> list[E]:
        """All queued events. Waits for the first, and returns none if the timeout passes."""
        start = time.monotonic()
        while True:
            self._require_same_process()
            left = _SIGNAL_SECONDS if timeout is None else timeout - (time.monotonic() - start)
            with suppress(queue.Empty):
                first = self._events.get(timeout=min(max(left, 0), _SIGNAL_SECONDS))
                return [first, *self._drain()]
            if left < _SIGNAL_SECONDS:
                return []

    async def atake(self, timeout: float | None) -> list[E]:
        import asyncio  # its import takes 50 ms, which sync callers need not pay

        self._require_same_process()
        arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        end = loop.time() + (math.inf if timeout is None else timeout)
        self._wake = partial(loop.call_soon_threadsafe, arrived.set)
        try:
            while self._events.empty() and (left := end - loop.time()) > 0:
                timer = loop.call_later(min(left, FORK_CHECK_SECONDS), arrived.set)
                await arrived.wait()
                timer.cancel()
                arrived.clear()
                self._require_same_process()
        finally:
            self._wake = None
        return self._drain()

    def _drain(self) -> list[E]:
        return [self._events.get_nowait() for _ in range(self._events.qsize())]

    def _require_same_process(self) -> None:
        if self._process != os.getpid():  # the engine's thread stayed in the parent
            raise EngineClosedError("a stream does not survive a fork")
