"""The engine's thread: schedule, launch, commit. It runs only while there are requests."""

import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unpad.backends.base import ALL_BANNED, NOT_FINITE, Backend, SampleOutput
from unpad.decoding.policy import Extension
from unpad.engine.encoder import EncoderQueue, Queued
from unpad.engine.request import EngineRequest, Listener, Outcome, RequestState
from unpad.engine.scheduler import ScheduledChunk, Scheduler
from unpad.engine.speculative.speculator import Speculator
from unpad.engine.speculative.verify import verify
from unpad.engine.step import Wait, launch_step
from unpad.engine.tower import Tower
from unpad.engine.turns import Turn, Turns
from unpad.errors import EngineClosedError, NumericalError, OptionError
from unpad.state.disk import DiskThread

_MAX_FAILED_STEPS = 3
_POLL_SECONDS = 0.1
_CLOSED = "the LLM was closed"


@dataclass(frozen=True)
class Stats:
    """Totals since the model was loaded, up to `backend_seconds`; the rest describe this moment."""

    steps: int
    tokens_computed: int
    logit_rows: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    drafted: int  # draft tokens that were verified; they count in tokens_computed too
    accepted: int  # draft tokens that were right
    preemptions: int
    filler_rows: int  # padding in CUDA graphs, and overlapped rows past a sequence's end
    backend_seconds: float
    running: int  # requests
    waiting: int
    live_bytes: int  # of the KV cache, held by requests
    cached_bytes: int  # held by the prefix cache; a page can count in both
    patches_computed: int = 0  # of pictures, by the vision tower; a total too


@dataclass(frozen=True, slots=True)
class PendingStep:
    chunks: list[ScheduledChunk]
    wait: Wait


class _Arrival(NamedTuple):
    request: EngineRequest
    listener: Listener
    extensions: list[Extension] | None = None  # if it resumes


class Engine:
    """Any thread may call the public methods. The private ones run on the engine's thread."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        encoder: EncoderQueue | None = None,
        tower: Tower | None = None,
    ) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._speculator = speculator
        self._encoder = encoder
        self._tower = tower
        self._turn = Turn(Turns(), lambda: None)
        self._process = os.getpid()
        counted = "steps", "tokens_computed", "logit_rows", "drafted", "accepted"
        self._totals = dict.fromkeys((*counted, "patches_computed"), 0)  # fields of Stats
        self._tower_seconds = 0.0  # of its finished steps, less the following
        self._seconds_in_tower = 0.0  # of the language model's steps, in the middle of the tower's
        self._wasted_rows = 0  # overlapped rows past a sequence's end
        self._in_flight: deque[PendingStep] = deque()

        # Reentrant: collecting a stream cancels its request, and that can happen inside any call.
        self._lock = threading.RLock()
        self._thread_ended = threading.Condition(self._lock)
        self._listeners: dict[EngineRequest, Listener] = {}  # until it ends or is cancelled
        self._arrivals: list[_Arrival] = []
        self._cancelled: list[EngineRequest] = []
        self._launching: list[ScheduledChunk] = []
        self._encoding: list[Queued] = []
        self._in_tower: list[EngineRequest] = []  # those that its step is for
        self._may_interrupt = False  # the step that is launching, for another caller
        self._failed_steps = 0  # in a row
        self._step_error = ""
        self._closed: str | None = None  # the reason
        self._thread: threading.Thread | None = None
        self._thread_closes_backends = False

    @property
    def failure(self) -> str | None:
        """Why no request can run, if that is so."""
        thread = self._thread
        if thread and not thread.is_alive() and thread is self._thread:
            self._closed = self._closed or "the engine's thread has died"
        return self._closed or self._backend.failure

    @property
    def repeated_error(self) -> str | None:
        """Why the latest steps have failed, if several in a row have. The next may yet succeed."""
        if self._failed_steps < _MAX_FAILED_STEPS:
            return None
        return f"the last {self._failed_steps} steps failed with {self._step_error}"

    def take_turns(self, turn: Turn) -> None:
        """Before the first request: shares the cores with other models' engines."""
        self._turn = turn
        if self._speculator:
            self._speculator.clock = turn.clock
        if self._tower:
            self._tower.clock = turn.clock

    def require_same_process(self) -> None:
        if self._process != os.getpid():
            raise EngineClosedError("an LLM does not survive a fork; make one in each process")

    def submit(self, requests: Iterable[EngineRequest], listener: Listener) -> None:
        """Requests of one call arrive in the same step, so they can share a prefill. Those of one
        listener get one share of the steps between them."""
        self._enqueue([_Arrival(request, listener) for request in requests])

    def resume(self, requests: dict[EngineRequest, list[Extension]], listener: Listener) -> None:
        """Continues paused requests with these tokens."""
        self._enqueue([_Arrival(request, listener, it) for request, it in requests.items()])

    def cancel(self, requests: Iterable[EngineRequest]) -> None:
        """Frees their state after the current step, which is interrupted if only they need it."""
        if self._process != os.getpid():
            return
        with self._lock:
            for request in requests:
                if self._listeners.pop(request, None):
                    self._cancelled.append(request)
            self._interrupt_if_unwanted()
            if self._cancelled and not self._closed:
                self._start_thread()  # there is none while every request is paused

    def close(self) -> None:
        if self._process != os.getpid():
            return
        with self._lock:
            self._closed = _CLOSED
            self._turn.waive()
            self._backend.interrupt()
            self._interrupt_if_unwanted()
            current = threading.current_thread()
            if self._thread and (current is self._thread or isinstance(current, DiskThread)):
                # A finaliser, in the middle of a step or of work that a step may be waiting for.
                self._thread_closes_backends = True
                return
            # A signal handler or finaliser may have interrupted a holder of the lock, which the
            # thread needs in order to end. Unlike `join`, this wait releases it at every level.
            while (thread := self._thread) and thread.is_alive():
                self._thread_ended.wait(_POLL_SECONDS)
        self._close_backends()

    def stats(self) -> Stats:
        scheduler, encoder = self._scheduler, self._encoder
        sources, source_bytes = (len(encoder.waiting), encoder.live_bytes) if encoder else (0, 0)
        return Stats(
            **self._totals,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
            filler_rows=self._wasted_rows + self._backend.padding_rows,
            backend_seconds=self._backend.seconds + self._tower_seconds - self._turn.paused_seconds,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrivals) + sources,
            live_bytes=scheduler.store.live_bytes + source_bytes,
            cached_bytes=scheduler.store.cached_bytes,
        )

    def _enqueue(self, arrivals: list[_Arrival]) -> None:
        self.require_same_process()
        with self._lock:
            if failure := self.failure:
                raise EngineClosedError(failure)
            self._listeners |= {it.request: it.listener for it in arrivals}
            self._arrivals += arrivals
            if arrivals and not self._encoder:
                self._scheduler.on_submit(arrivals[0].listener)
            self._interrupt_if_unwanted()
            self._start_thread()

    def _interrupt_if_unwanted(self) -> None:
        """Ends the step if its requests are cancelled, or if it would hold up another caller."""
        if self._encoding and not any(it.request in self._listeners for it in self._encoding):
            self._backend.interrupt()
        if self._tower and (waiting := self._in_tower):
            self._tower.interrupt(bool(self._closed) or self._listeners.keys().isdisjoint(waiting))
            if self._arrivals:
                self._turn.pause()
        if not (chunks := self._launching):
            return
        own = chunks[0].request.caller.listener
        if not any(chunk.request.spec in self._listeners for chunk in chunks) or (
            self._may_interrupt and any(it.listener is not own for it in self._arrivals)
        ):
            self._backend.interrupt()

    def _start_thread(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="unpad-engine", daemon=True)
            thread.start()
            self._thread = self._thread or thread

    def _run(self) -> None:
        with self._lock:
            # Ctrl-C can interrupt _start_thread between starting a thread and recording it.
            self._thread = self._thread or threading.current_thread()
            if self._thread is not threading.current_thread():
                return
        try:
            with self._turn:
                self._run_steps()
        except BaseException as error:  # the scheduler's own state can no longer be trusted
            # Without the message, which could quote a prompt.
            self._closed = self._closed or f"the engine failed with {type(error).__name__}"
        if self._thread is threading.current_thread():
            self._shut_down()

    def _run_steps(self) -> None:
        while self._take_arrivals():
            try:
                self._step()
                self._failed_steps = 0
            except (SystemExit, KeyboardInterrupt):
                raise
            except BaseException as error:  # callers would otherwise wait for ever
                self._step_error = type(error).__name__
                self._failed_steps += 1
                self._fail_all(_as_exception(error))
            self._turn.give_way()

    def _take_arrivals(self) -> bool:
        """False if the engine is closed, or is idle and has given up its thread."""
        scheduler, encoder = self._scheduler, self._encoder
        with self._lock:
            if self._closed:
                return False
            self._update_queues()
            busy = bool(scheduler.running or scheduler.waiting or (encoder and encoder.waiting))
            if disk := scheduler.cache.disk:
                disk.writer.set_busy(busy)
            if busy:
                return True
            if self._speculator:
                self._speculator.on_idle()
            if self._tower:
                self._tower.on_idle()
            self._thread = None
            return False

    def _update_queues(self) -> None:
        scheduler, encoder = self._scheduler, self._encoder
        with self._lock:
            arrivals, self._arrivals = self._arrivals, []
            for arrival in arrivals:
                if encoder and arrival.request.source:
                    encoder.add(arrival.request, arrival.listener, arrival.request.source)
                else:
                    scheduler.add(*arrival)
            while self._cancelled:
                cancelled, self._cancelled = self._cancelled, []
                known = (scheduler.requests.get(request) for request in cancelled)
                scheduler.finish([request for request in known if request])
                self._release_sources(cancelled)

    def _step(self) -> None:
        scheduler, encoder = self._scheduler, self._encoder
        if not self._in_flight:
            if encoder and (sources := encoder.schedule()):
                return self._encode(encoder, sources)
            if self._tower and self._tower.is_due(scheduler.running) and self._run_tower():
                return
        ran = self._run_decoder() or self._run_tower()
        assert ran or any(it.restore for it in scheduler.running), "the oldest request always fits"

    def _run_decoder(self) -> bool:
        """False if no request can run. With overlap, two steps are in flight: the device runs one
        while the host commits one."""
        scheduler, speculator, encoder = self._scheduler, self._speculator, self._encoder
        if not self._in_flight:
            if not (chunks := scheduler.schedule()):
                return False
            if speculator:
                speculator.add_drafts(chunks)
            self._launch(chunks)
        # Drafting needs each step's tokens on the host, so it rules out overlap.
        overlaps = self._backend.overlaps and not speculator and not (encoder and encoder.waiting)
        if overlaps and (chunks := scheduler.schedule_overlapped(self._in_flight[-1].chunks)):
            self._launch(chunks, overlapped=True)
        self._commit(self._in_flight.popleft())
        return True

    def _encode(self, encoder: EncoderQueue, sources: list[Queued]) -> None:
        with self._lock:
            self._encoding = sources
            self._backend.interrupt(bool(self._closed))
            self._interrupt_if_unwanted()
        finished = encoder.run(sources)
        self._encoding = []
        self._totals["steps"] += finished
        for request, listener, source in sources if finished else ():
            self._totals["tokens_computed"] += len(source.tokens)
            if request.prompt:
                self._scheduler.add(request, listener)
            else:
                self._report([request], None)

    def _run_tower(self) -> bool:
        """False if no request waits for it."""
        scheduler, tower = self._scheduler, self._tower
        if not (tower and (tiles := tower.schedule(scheduler.running))):
            return False
        with self._lock:
            self._in_tower = [request.spec for it in tiles for request in it.requests]
            self._interrupt_if_unwanted()
        raised: list[BaseException] = []
        self._let_tower_pause(tower, raised)
        try:
            patches, errors = tower.run(tiles)
        finally:
            self._in_tower, self._turn.on_pause = [], None
        if tower.backend:
            self._tower_seconds = tower.backend.seconds - self._seconds_in_tower
        if raised:
            raise raised[0]
        self._totals["steps"] += bool(patches)
        self._totals["patches_computed"] += patches
        for request, error in errors.items():
            if request.spec in scheduler.requests:
                self._end(request, error)
        return True

    def _let_tower_pause(self, tower: Tower, raised: list[BaseException]) -> None:
        self._turn.on_pause = partial(self._on_tower_pause, tower, raised)
        if self._arrivals or tower.holds_up(self._scheduler.requests.values()):
            self._turn.pause()

    def _on_tower_pause(self, tower: Tower, raised: list[BaseException]) -> None:
        """Runs the decoder between two of the tower's instructions. The two share no memory."""
        if not tower.slice_is_over:
            return self._turn.pause()
        self._turn.on_pause, scheduler = None, self._scheduler
        started = tower.clock()
        tower.end_slice()
        try:
            self._update_queues()
            while (scheduler.running or scheduler.waiting) and not self._closed:
                if tower.is_due(scheduler.running) or not self._run_decoder():
                    break
                self._update_queues()
        except BaseException as error:  # which is not the tower's, and must not pass through it
            self._in_tower = []
            raised.append(error)
            return tower.interrupt()
        self._seconds_in_tower += tower.clock() - started
        tower.start_slice()
        self._let_tower_pause(tower, raised)

    def _release_sources(self, requests: list[EngineRequest]) -> None:
        if self._encoder:
            for request in requests:
                self._encoder.remove(request)

    def _launch(self, chunks: list[ScheduledChunk], *, overlapped: bool = False) -> None:
        may_interrupt = not self._backend.overlaps and self._scheduler.may_interrupt(chunks)
        with self._lock:
            self._launching, self._may_interrupt = chunks, may_interrupt
            self._backend.interrupt(bool(self._closed))
            self._interrupt_if_unwanted()
        store, encoder = self._scheduler.store, self._encoder
        sources = encoder.table([it.request.spec for it in chunks]) if encoder else None
        images = self._tower.features.image_rows(chunks) if self._tower else None
        wait = launch_step(
            self._backend, store, chunks, overlapped=overlapped, sources=sources, images=images
        )
        self._launching = []
        self._in_flight.append(PendingStep(chunks, wait))

    def _commit(self, step: PendingStep) -> None:
        scheduler, totals = self._scheduler, self._totals
        if (outputs := step.wait()) is None:
            return scheduler.abandon(step.chunks)
        live = [pair for pair in zip(step.chunks, outputs, strict=True) if pair[0].is_live]
        totals["steps"] += bool(live)
        self._wasted_rows += len(step.chunks) - len(live)
        errors: dict[RequestState, Exception] = {}
        if self._speculator:
            live, errors = verify(live, self._backend)
        for chunk, samples in live:
            totals["tokens_computed"] += len(chunk.tokens)
            totals["logit_rows"] += len(chunk.params)
            if chunk.draft:
                totals["drafted"] += chunk.draft_tokens
                totals["accepted"] += max(len(samples) - 1, 0)
            if any(sample.token == NOT_FINITE for sample in samples):
                errors[chunk.request] = _not_finite()
            scheduler.commit(chunk, samples)
        for request in dict.fromkeys(chunk.request for chunk, _ in live):
            try:
                if error := request.error or errors.get(request):
                    raise error
                self._advance(request)
            except BaseException as raised:
                if isinstance(raised, NumericalError):
                    scheduler.on_not_finite(request)
                self._end(request, _as_exception(raised))
        if self._speculator:
            self._speculator.on_step_end()

    def _advance(self, request: RequestState) -> None:
        """Asks the policy for the next tokens, once every sequence has its sample."""
        spec = request.spec
        if spec.policy is None:
            return None if request.prefilling else self._end(request)
        samples = [seq.sample for seq in request.seqs if seq.sample]
        if len(samples) < len(request.seqs):
            return
        if any(map(_all_banned, samples)):
            raise OptionError("the options ban every token that could come next")
        if not (extensions := spec.policy.advance(samples)):
            return self._end(request)
        self._scheduler.extend(request, extensions)
        if spec.streamed and (listener := self._listeners.get(spec)):
            listener.on_step(spec)

    def _end(self, request: RequestState, error: BaseException | None = None) -> None:
        spec = request.spec
        if pauses := spec.resumable and error is None:
            self._scheduler.pause(request)
        else:
            self._scheduler.finish([request], cache_prefix=error is None)
            self._release_sources([spec])
        if listener := self._listeners.get(spec) if pauses else self._listeners.pop(spec, None):
            cached_tokens = spec.admission.cached_tokens or 0
            listener.on_end(spec, Outcome(error, cached_tokens, request.first_token_at))

    def _fail_all(self, error: BaseException) -> None:
        scheduler = self._scheduler
        self._launching, self._encoding = [], []
        self._in_flight.clear()
        scheduler.cache.prefixes.clear()
        scheduler.finish(failed := [*scheduler.running, *scheduler.waiting], cache_prefix=False)
        encoding = self._encoder.clear() if self._encoder else []
        self._report([request.spec for request in failed] + encoding, error)

    def _shut_down(self) -> None:
        error = EngineClosedError(self._closed)
        with suppress(BaseException):  # the scheduler may be what failed
            if self._closed == _CLOSED and not self._in_flight:
                self._scheduler.finish([*self._scheduler.running])  # for the prefix cache on disk
                if self._speculator:
                    self._speculator.on_idle()
            self._fail_all(error)
        with self._lock:
            self._report(list(self._listeners), error)
            self._arrivals, self._thread = [], None
            self._thread_ended.notify_all()
        if self._thread_closes_backends:
            self._close_backends()

    def _report(self, requests: list[EngineRequest], error: BaseException | None) -> None:
        for request in requests:
            if listener := self._listeners.pop(request, None):
                listener.on_end(request, Outcome(error))

    def _close_backends(self) -> None:
        try:
            self._scheduler.cache.close()
            if self._speculator and self._speculator.proposer:
                self._speculator.proposer.close()
            if self._tower:
                self._tower.close()
        finally:
            self._backend.close()


def _as_exception(error: BaseException) -> Exception:
    """A library in Rust panics with a BaseException, which would end the caller's event loop."""
    return error if isinstance(error, Exception) else RuntimeError(type(error).__name__)


def _all_banned(sample: SampleOutput) -> bool:
    return sample.token == ALL_BANNED and not sample.candidates


def _not_finite() -> NumericalError:
    return NumericalError(
        "the model's logits hold NaN or infinity: its weights are damaged, or its keys and values "
        'overflow 16 bits, which kv_dtype="float32" avoids'
    )
