"""Runs each request's source through the encoder, before the scheduler sees the request.

A step takes whole sources, from each caller in turn. Their keys and values stay in pages of their
own until the request ends. All its sequences read the same pages, and preemption leaves them alone,
so the encoder runs once. With no decoder, the step's hidden states end the request.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from unpad.backends.base import Backend
from unpad.engine.request import EngineRequest, Listener, Source
from unpad.engine.step import run_encoder_step
from unpad.ragged import PageTable, pages_for
from unpad.state.pool import Pool

# A decode step waits for memory, and takes about as long as this many of the encoder's rows.
_ROWS_PER_DECODE_STEP = 16


class Queued(NamedTuple):
    request: EngineRequest
    listener: Listener
    source: Source


class EncoderQueue:
    def __init__(self, backend: Backend, source_pages: int, step_tokens: int) -> None:
        assert backend.footprint.encoder
        self._backend, self._limits = backend, backend.footprint.encoder
        self._step_tokens = step_tokens
        self._pool = Pool(source_pages, self._limits.source_page_bytes)
        self._queues: dict[Listener, dict[EngineRequest, Queued]] = {}  # served longest ago first
        self._pages: dict[EngineRequest, tuple[Queued, list[int]]] = {}  # of decoding requests
        self._widths: Counter[Listener] = Counter()  # each caller's decoding sequences
        self._decode_steps_owed = 0
        self.waiting: dict[EngineRequest, Queued] = {}

    @property
    def live_bytes(self) -> int:
        return len(self._pool.live) * self._pool.unit_bytes

    def add(self, request: EngineRequest, listener: Listener, source: Source) -> None:
        queued = self.waiting[request] = Queued(request, listener, source)
        self._queues.setdefault(listener, {})[request] = queued

    def remove(self, request: EngineRequest) -> None:
        """Forgets a request, wherever it is."""
        if queued := self.waiting.pop(request, None):
            queue = self._queues.pop(queued.listener)
            del queue[request]
            if queue:
                self._queues[queued.listener] = queue
        if held := self._pages.pop(request, None):
            self._pool.release(reversed(held[1]))
            self._widths -= {held[0].listener: request.width}

    def clear(self) -> list[EngineRequest]:
        for request in (requests := [*self.waiting, *self._pages]):
            self.remove(request)
        return requests

    def schedule(self) -> list[Queued]:
        """The sources of the next step. None if that should be a decode step."""
        self._decode_steps_owed = max(self._decode_steps_owed - 1, 0) if self._pages else 0
        if self._decode_steps_owed or not self.waiting:
            return []
        batch: list[Queued] = []
        rows, pages, width = 0, 0, self._widths.total()
        for queued in self._in_turns():
            length = len(queued.source.tokens)
            pages += pages_for(length)
            if batch and (rows + length > self._step_tokens or pages > self._limits.step_pages):
                break
            # More sequences would not make decode steps more efficient, and would take memory.
            enough = width >= self._step_tokens // 2 and queued.listener in self._widths
            if queued.request.prompt and (enough or pages > self._pool.free):
                # If each has others decoding, wait until the room that those leave fills a step.
                busy = all(it.listener in self._widths for it in batch)
                return [] if busy and 2 * rows < self._step_tokens else batch
            batch.append(queued)
            rows, width = rows + length, width + queued.request.width
        return batch

    def run(self, batch: Sequence[Queued]) -> bool:
        """False if the step was interrupted. Its sources are then still waiting."""
        sizes = (pages_for(len(it.source.tokens)) * bool(it.request.prompt) for it in batch)
        pages = [[self._pool.take() for _ in range(size)] for size in sizes]
        try:
            if not run_encoder_step(self._backend, [it.request for it in batch], pages):
                return False
            for queued, own in zip(batch, pages, strict=True):
                self.remove(queued.request)
                if own:
                    self._pool.hold(own)
                    self._pages[queued.request] = queued, own
                    self._widths[queued.listener] += queued.request.width
        finally:
            self._pool.release(reversed([*chain.from_iterable(pages)]))
        if self._widths.keys() - {it.listener for it in batch}:  # other callers have had to wait
            rows = sum(len(it.source.tokens) for it in batch)
            self._decode_steps_owed = rows // _ROWS_PER_DECODE_STEP + 2
        return True

    def table(self, requests: Sequence[EngineRequest]) -> PageTable:
        """For a decoder's step whose sequences belong to these requests."""
        held = [self._pages[request] for request in requests]
        return PageTable.of([it[1] for it in held], (len(it[0].source.tokens) for it in held))

    def _in_turns(self) -> Iterator[Queued]:
        callers = sorted(self._queues, key=self._widths.__getitem__)
        turns = zip_longest(*(self._queues[listener].values() for listener in callers))
        return filter(None, chain.from_iterable(turns))
