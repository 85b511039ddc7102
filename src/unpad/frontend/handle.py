"""Submits jobs and waits for them. However the wait ends, what is left of them is cancelled."""

import os
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from unpad.decoding.results import Piece, Result
from unpad.engine import Engine
from unpad.errors import EngineClosedError, UnpadError
from unpad.frontend.client import Job

T = TypeVar("T")

# A signal that lands on another thread does not wake a wait, so waits look up this often.
_SIGNAL_SECONDS = 0.1


@dataclass(frozen=True)
class End:
    index: int
    error: BaseException | None


class EventQueue:
    """Carries events from the engine's thread, which never waits for the reader."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Piece | End] = queue.SimpleQueue()
        self._wake: Callable[[], Any] | None = None
        self._process = os.getpid()

    def put(self, event: Piece | End) -> None:
        self._events.put(event)
        if wake := self._wake:
            self._wake = None
            wake()

    def get(self) -> Piece | End:
        while True:
            try:
                return self._events.get(timeout=_SIGNAL_SECONDS)
            except queue.Empty:
                if self._process != os.getpid():  # the engine's thread stayed in the parent
                    raise EngineClosedError("a stream does not survive a fork") from None

    async def aget(self) -> Piece | End:
        import asyncio  # 50 ms that other callers need not pay

        while self._events.empty():
            arrived = asyncio.Event()
            self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
            if self._events.empty():
                await arrived.wait()
        return self._events.get_nowait()

    def drain(self) -> list[Piece | End]:
        return [self._events.get_nowait() for _ in range(self._events.qsize())]


class _Submission:
    def __init__(self, engine: Engine, jobs: Sequence[Job[Any]], mailbox: EventQueue) -> None:
        self._engine = engine
        self._several = len(jobs) > 1
        self.open = {index: job.request for index, job in enumerate(jobs) if job.needs_engine}
        for index, request in self.open.items():
            request.on_end = partial(_post_end, mailbox, index)

    def __enter__(self) -> "_Submission":
        try:
            self._engine.submit(self.open.values())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.open:
            self._engine.cancel(self.open.values())

    def note(self, event: Piece | End) -> None:
        if isinstance(event, End):
            del self.open[event.index]
            if isinstance(event.error, UnpadError) and self._several:
                raise type(event.error)(f"prompt {event.index}: {event.error}")
            if event.error:
                raise event.error


def _post_end(mailbox: EventQueue, index: int, error: BaseException | None) -> None:
    mailbox.put(End(index, error))


def wait(engine: Engine, jobs: Sequence[Job[T]]) -> list[T]:
    mailbox = EventQueue()
    with _Submission(engine, jobs, mailbox) as submission:
        while submission.open:
            submission.note(mailbox.get())
    return [job.result() for job in jobs]


async def off_loop(work: Callable[..., T], *arguments: Any) -> T:
    """Tokenizing and compiling grammars can take seconds, in which other tasks must go on."""
    import asyncio

    return await asyncio.to_thread(work, *arguments)


async def await_all(engine: Engine, jobs: Sequence[Job[T]]) -> list[T]:
    mailbox = EventQueue()
    with _Submission(engine, jobs, mailbox) as submission:
        while submission.open:
            submission.note(await mailbox.aget())
    return [job.result() for job in jobs]


def stream(engine: Engine, job: Job[Result], mailbox: EventQueue) -> Generator[Piece, None, None]:
    pieces = _Pieces(job)
    with _Submission(engine, [job], mailbox) as submission:
        while submission.open:
            submission.note(event := mailbox.get())
            yield from pieces.after(event)
    yield from pieces.last()


async def astream(
    engine: Engine, job: Job[Result], mailbox: EventQueue
) -> AsyncGenerator[Piece, None]:
    pieces = _Pieces(job)
    with _Submission(engine, [job], mailbox) as submission:
        while submission.open:
            submission.note(event := await mailbox.aget())
            for piece in pieces.after(event):
                yield piece
    for piece in pieces.last():
        yield piece


async def abatches(
    engine: Engine, jobs: Sequence[Job[Any]], mailbox: EventQueue, patience: float
) -> AsyncGenerator[list[Piece | End], None]:
    """All the events that have come since the last batch; none, after `patience` seconds."""
    import asyncio

    with _Submission(engine, jobs, mailbox) as submission:
        if idle := [End(index, None) for index, job in enumerate(jobs) if not job.needs_engine]:
            yield [*idle]
        while submission.open:
            try:
                async with asyncio.timeout(patience):
                    events = [await mailbox.aget(), *mailbox.drain()]
            except TimeoutError:
                events = []
            for event in events:
                submission.note(event)
            yield events


class _Pieces:
    """Holds back the piece that finishes the last output, to give it the usage."""

    def __init__(self, job: Job[Result]) -> None:
        self._job = job
        self._unfinished = job.request.width
        self._held: list[Piece] = []

    def after(self, event: Piece | End) -> list[Piece]:
        if isinstance(event, End):
            return []
        self._unfinished -= event.finish_reason is not None
        if self._unfinished:
            return [event]
        self._held.append(event)
        return []

    def last(self) -> list[Piece]:
        result = self._job.result()
        # Beams are known only at the end, and come whole.
        *others, final = self._held or (
            out.as_piece(index) for index, out in enumerate(result.outputs)
        )
        return [*others, replace(final, usage=result.usage)]
