"""The thread that runs steps. It starts with the first request and ends with the last."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from unpad.backends.base import (
    ALL_BANNED,
    NOT_FINITE,
    AsyncBackend,
    Backend,
    SampleOutput,
    SampleParams,
)
from unpad.engine.overlap import PendingStep, is_steady, start_next
from unpad.engine.request import Request
from unpad.engine.scheduler import Chunk, Scheduler
from unpad.engine.speculative.speculator import Speculator
from unpad.engine.speculative.verify import replay_rows, verify
from unpad.errors import EngineClosedError, NumericalError, OptionError
from unpad.ragged import RaggedBatch


@dataclass(frozen=True)
class Stats:
    """Running totals, then the present moment."""

    steps: int
    tokens_computed: int
    logit_rows: int
    cached_tokens: int
    drafted: int  # guessed tokens that were run; they count in tokens_computed too
    accepted: int  # of those
    preemptions: int
    filler_rows: int  # computed for nothing: to fill a bucket, or ahead of a sequence's end
    backend_seconds: float
    running: int
    waiting: int
    live_bytes: int  # of the cache, held by requests
    cached_bytes: int  # held by the prefix cache; a page can count in both


class Engine:
    """Other threads call submit, cancel, stats and close. All else is the engine thread's."""

    def __init__(
        self, backend: Backend, scheduler: Scheduler, drafting: Speculator | None = None
    ) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._drafting = drafting
        self._drafted = self._accepted = 0
        self._process = os.getpid()
        self._steps = self._tokens_computed = self._logit_rows = self._unwanted_rows = 0
        self._device = backend if isinstance(backend, AsyncBackend) else None
        self._flight: PendingStep | None = None
        self._unscheduled = False  # requests have arrived since the scheduler last chose

        self._lock = threading.RLock()  # a collected stream may cancel from inside any call
        self._arrivals: list[Request] = []
        self._in_step: list[Chunk] = []
        self._any_cancelled = False
        self._closed = False
        self._thread: threading.Thread | None = None

    def submit(self, requests: Iterable[Request]) -> None:
        if self._process != os.getpid():
            raise EngineClosedError("an LLM does not survive a fork; make one in each process")
        with self._lock:
            if self._closed:
                raise EngineClosedError("the LLM is closed")
            self._arrivals += requests
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="unpad-engine", daemon=True)
                thread.start()
                self._thread = self._thread or thread

    def cancel(self, requests: Iterable[Request]) -> None:
        """Frees their state after the step under way, which stops early if it is theirs alone."""
        if self._process != os.getpid():
            return
        with self._lock:
            for request in requests:
                request.cancelled = self._any_cancelled = True
            if self._in_step and all(chunk.request.cancelled for chunk in self._in_step):
                self._backend.interrupt()
            if self._scheduler.paused and not self._closed:
                self.submit(())  # there may be no thread to free them

    def close(self) -> None:
        if self._process != os.getpid():
            return
        with self._lock:
            self._closed = True
            self._backend.interrupt()
            thread = self._thread
        if thread is None:
            self._close_backends()
        elif thread is not threading.current_thread():
            thread.join()

    def stats(self) -> Stats:
        scheduler, pools = self._scheduler, self._scheduler.store.pools
        return Stats(
            steps=self._steps,
            tokens_computed=self._tokens_computed,
            logit_rows=self._logit_rows,
            cached_tokens=scheduler.cached_tokens,
            drafted=self._drafted,
            accepted=self._accepted,
            preemptions=scheduler.preemptions,
            filler_rows=self._unwanted_rows + (self._device.filler_rows if self._device else 0),
            backend_seconds=self._backend.seconds,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrivals),
            live_bytes=sum(len(pool.live) * pool.unit_bytes for pool in pools),
            cached_bytes=sum(len(pool.cached) * pool.unit_bytes for pool in pools),
        )

    def _serve(self) -> None:
        with self._lock:
            # Ctrl-C can strike submit between starting a thread and recording it.
            self._thread = self._thread or threading.current_thread()
            if self._thread is not threading.current_thread():
                return
        while True:
            try:
                if not self._take_arrivals():
                    return
                self._step()
            except BaseException as error:  # callers would otherwise wait for ever
                self._fail_all(error)

    def _take_arrivals(self) -> bool:
        """False when there is nothing left to do, and the thread has signed off."""
        scheduler = self._scheduler
        with self._lock:
            arrivals, self._arrivals = self._arrivals, []
            for request in arrivals:
                scheduler.add(request)
                self._unscheduled = True
            if self._any_cancelled:
                self._any_cancelled = False
                scheduler.drop_cancelled()
            if self._closed:
                self._fail_all(EngineClosedError("the LLM was closed during the call"))
                self._close_backends()
            if scheduler.running or scheduler.waiting:
                return True
            if self._drafting:
                self._drafting.sweep()
            self._thread = None
            return False

    def _close_backends(self) -> None:
        if self._drafting and self._drafting.guesser:
            self._drafting.guesser.close()
        self._backend.close()

    def _step(self) -> None:
        scheduler = self._scheduler
        if self._flight:
            return self._land(self._flight)
        chunks, self._unscheduled = scheduler.schedule(), False
        assert chunks, "the oldest request always fits"
        drafting, store = self._drafting, scheduler.store
        drafted = drafting.extend(chunks) if drafting else 0
        batch, readouts, counts = _assemble(chunks)
        states = [chunk.state for chunk in chunks]
        state = (
            store.map(states, replay_rows(chunks)) if drafted and store.slots else store.map(states)
        )
        # Guessing needs each step's tokens, so it rules out running a step ahead.
        if not drafting and self._device and self._device.overlaps and is_steady(chunks, scheduler):
            return self._land(PendingStep(chunks, self._device.start(batch, state, readouts)))
        with self._lock:
            self._in_step = chunks
            self._backend.interrupt(self._closed or all(c.request.cancelled for c in chunks))
        readings = self._backend.run(batch, state, readouts)
        self._in_step = []
        if readings is None:
            for chunk in chunks:
                store.abandon(chunk.state)
                if chunk.foresight:
                    store.trim(chunk.state, chunk.state.length)
            return

        self._steps += 1
        self._tokens_computed += len(batch.tokens)
        self._logit_rows += len(readouts)
        start, unverified = 0, []
        for chunk, count in zip(chunks, counts, strict=True):
            if chunk.foresight:
                unverified.append((chunk, readings[start : start + count]))
            else:
                scheduler.commit(chunk)
                _deliver(chunk, readings[start : start + count])
            start += count
        if unverified:
            accepted, failures = verify(unverified, store, self._backend)
            self._drafted += drafted
            self._accepted += accepted
            for request, error in failures.items():
                self._end(request, error)
        self._advance_all(chunks)
        if drafting:
            drafting.learn()

    def _land(self, flight: PendingStep) -> None:
        """Ends a step that is under way, having first started the next if that can be done."""
        assert self._device
        self._flight = None
        # A sequence that has ended or been cancelled since the step began has no state left.
        wanted = {row: chunk for row, chunk in enumerate(flight.chunks) if chunk.state.length}
        for chunk in wanted.values():
            self._scheduler.commit(chunk)
        if len(wanted) == len(flight.chunks) and not (self._unscheduled or self._arrivals):
            self._flight = start_next(flight.chunks, self._scheduler, self._device)
        readings = flight.readings()
        self._steps += bool(wanted)
        self._tokens_computed += len(wanted)
        self._logit_rows += len(wanted)
        self._unwanted_rows += len(flight.chunks) - len(wanted)
        for row, chunk in wanted.items():
            chunk.branch.reading = readings[row]
        self._advance_all(wanted.values())

    def _advance_all(self, chunks: Iterable[Chunk]) -> None:
        for request in dict.fromkeys(chunk.request for chunk in chunks):
            try:
                self._advance(request)
            except Exception as error:
                self._end(request, error)

    def _advance(self, request: Request) -> None:
        unread = request.positions_to_read
        if request.prompt_readings and request.prompt_readings[-1].token == NOT_FINITE:
            raise _not_finite()
        if request.policy is None:
            return None if unread else self._end(request, None)
        readings = [branch.reading for branch in request.branches if branch.reading]
        if len(readings) < len(request.branches):
            return
        if any(reading.token == NOT_FINITE for reading in readings):
            raise _not_finite()
        if any(reading.token == ALL_BANNED and not reading.candidates for reading in readings):
            raise OptionError("the options ban every token that could come next")
        request.first_token_at = request.first_token_at or time.perf_counter()
        if moves := request.policy.advance(readings):
            self._scheduler.follow(request, moves)
        else:
            self._end(request, None)

    def _end(self, request: Request, error: BaseException | None) -> None:
        if request.pauses and error is None:
            self._scheduler.pause(request)
        elif request.running:
            self._scheduler.remove(request, keep_work=error is None)
        if isinstance(error, NumericalError):
            self._scheduler.reuse.forget()  # its checkpoints may hold NaN
        if request.on_end and not request.cancelled:
            with contextlib.suppress(Exception):  # such as an event loop that has closed
                request.on_end(error)

    def _fail_all(self, error: BaseException) -> None:
        scheduler = self._scheduler
        self._in_step, self._flight = [], None
        requests = [*scheduler.running, *scheduler.waiting]
        scheduler.waiting.clear()
        scheduler.reuse.forget()
        for request in requests:
            self._end(request, error)


def _assemble(chunks: list[Chunk]) -> tuple[RaggedBatch, list[SampleParams], list[int]]:
    """The batch, its readouts, and how many of those are each chunk's."""
    sequences, starts, counts = [], [], []
    output_rows: list[int] = []
    readouts: list[SampleParams] = []
    row = 0
    for chunk in chunks:
        request, start = chunk.request, chunk.state.length
        starts.append(start)
        if foresight := chunk.foresight:
            sequences.append([chunk.branch.tokens[-1], *foresight.tokens[: chunk.rows - 1]])
            output_rows += range(row, row + chunk.rows)
            readouts += foresight.readouts[: chunk.rows]
            counts.append(chunk.rows)
            row += chunk.rows
            continue
        stop, before = start + chunk.rows, len(readouts)
        if request.prompt_readout:
            unread = request.positions_to_read
            for position in range(max(start, unread.start), min(stop, unread.stop)):
                output_rows.append(row + position - start)
                readouts.append(request.prompt_readout(position))
        row += chunk.rows
        if request.policy and stop == len(request.prompt) + len(chunk.branch.tokens):
            output_rows.append(row - 1)
            readouts.append(request.policy.readout(chunk.index))
        sequences.append(request.tokens(chunk.branch, start, stop))
        counts.append(len(readouts) - before)
    return RaggedBatch.of(sequences, starts, output_rows), readouts, counts


def _deliver(chunk: Chunk, readings: list[SampleOutput]) -> None:
    request, branch = chunk.request, chunk.branch
    if request.policy and chunk.state.length == len(request.prompt) + len(branch.tokens):
        branch.reading = readings.pop()
    request.prompt_readings += readings
    if any(reading.token == NOT_FINITE for reading in readings):
        request.prompt_readings[-1] = SampleOutput(NOT_FINITE)


def _not_finite() -> NumericalError:
    return NumericalError(
        "the model's logits hold NaN or infinity: its weights are damaged, or its keys and values "
        'overflow 16 bits, which kv_dtype="float32" avoids'
    )
