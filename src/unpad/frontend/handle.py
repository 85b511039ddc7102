"""Requests that one caller has submitted: their events and results, and cancelling them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, Self, TypeVar

from unpad.decoding.policy import Extension
from unpad.engine import Engine, EngineRequest, Outcome
from unpad.errors import UnpadError
from unpad.frontend.events import Delta, End, Event, EventQueue
from unpad.frontend.request import Request

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)


def for_prompt(error: E, index: int, count: int) -> E:
    """Names the prompt in the error's message, if the call has several."""
    if count == 1 or not isinstance(error, UnpadError):
        return error
    return type(error)(f"prompt {index}: {error}")


class Handle(Generic[T]):
    """A context manager for one thread or task. Requests are numbered in the order added."""

    def __init__(self, engine: Engine, requests: Sequence[Request[T]], owner: object) -> None:
        self._engine = engine
        self._owner = owner  # collecting it would close the engine
        self._initial = requests
        self._listener: _Listener[T] = _Listener()
        self._count = 0
        self._held: dict[int, EngineRequest] = {}  # running or paused
        self.pending: set[int] = set()  # requests whose End has not been returned yet

    def __enter__(self) -> Self:
        try:
            self.add(self._initial)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel(list(self._held))

    def add(self, requests: Sequence[Request[T]]) -> range:
        """Submits more requests, and returns their numbers."""
        numbers, specs = range(self._count, self._count + len(requests)), []
        self._count = numbers.stop
        self.pending.update(numbers)
        for index, request in zip(numbers, requests, strict=True):
            if spec := request.spec:
                self._held[index], self._listener.requests[spec] = spec, (index, request)
                specs.append(spec)
            else:
                self._listener.queue.put(End(index, request, Outcome()))
        if numbers:
            self._engine.submit(specs, self._listener)
        return numbers

    def resume(self, extensions: Mapping[int, list[Extension]]) -> None:
        """Continues paused requests with these tokens."""
        self.pending.update(extensions)
        self._engine.resume({self._held[at]: it for at, it in extensions.items()}, self._listener)

    def cancel(self, numbers: Iterable[int]) -> None:
        """No more events of these requests are returned."""
        numbers = list(numbers)
        self._engine.cancel([self._held[index] for index in numbers if index in self._held])
        for index in numbers:
            self.pending.discard(index)
            self._forget(index)

    def events(self, timeout: float | None = None) -> list[Event[T]]:
        """Waits for events, and returns all that have come; none if the timeout passes first."""
        return self._track(self._listener.queue.take(timeout))

    async def aevents(self, timeout: float | None = None) -> list[Event[T]]:
        return self._track(await self._listener.queue.atake(timeout))

    def results(self) -> list[T]:
        """Waits for every pending request. Raises as soon as one fails."""
        ends: list[End[T]] = []
        while self.pending:
            ends += self.ends(self.events())
        return [end.result() for end in sorted(ends, key=lambda end: end.index)]

    async def aresults(self) -> list[T]:
        ends: list[End[T]] = []
        while self.pending:
            ends += self.ends(await self.aevents())
        return [end.result() for end in sorted(ends, key=lambda end: end.index)]

    def ends(self, events: Iterable[Event[T]]) -> list[End[T]]:
        """The End events among these. Raises the error of any that failed."""
        ends = [event for event in events if isinstance(event, End)]
        for end in ends:
            if end.outcome.error:
                raise for_prompt(end.outcome.error, end.index, self._count)
        return ends

    def _track(self, events: list[Event[T]]) -> list[Event[T]]:
        """Drops the events of cancelled requests, and records which requests have ended."""
        events = [event for event in events if event.index in self.pending]
        for event in events:
            if isinstance(event, End):
                self.pending.discard(event.index)
                if not (event.request.spec and event.request.spec.resumable):
                    self._forget(event.index)
        return events

    def _forget(self, index: int) -> None:
        if spec := self._held.pop(index, None):
            self._listener.requests.pop(spec, None)


class _Listener(Generic[T]):
    """The part of a handle that the engine's thread calls."""

    def __init__(self) -> None:
        self.queue: EventQueue[Event[T]] = EventQueue()
        self.requests: dict[EngineRequest, tuple[int, Request[T]]] = {}

    def on_step(self, request: EngineRequest) -> None:
        index, own = self.requests.get(request, (0, None))
        while own and own.pieces:
            self.queue.put(Delta(index, own.pieces.popleft()))

    def on_end(self, request: EngineRequest, outcome: Outcome) -> None:
        self.on_step(request)
        if found := self.requests.get(request):
            self.queue.put(End(*found, outcome))
