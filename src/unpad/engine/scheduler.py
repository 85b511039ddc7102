"""Chooses each step's tokens, and keeps every request's state. It holds no tensors.

A lone caller fills each step, oldest request first. Several callers each get a share of it
(fair_share.py). For memory, every caller's oldest request comes before any caller's second, and so
on. When the KV cache is full and eviction has not helped, paused requests are preempted, then the
last in that order. A preempted request later recomputes what the prefix cache has lost, to the same
bits. The first in that order always fits. One that fills the cache by itself lends pages to small
requests, and goes behind them.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.policy import Extension
from unpad.decoding.sampling import DraftOutput, Sampling
from unpad.engine.admission import has_room, is_small, lends, prioritise, underserved, victim_for
from unpad.engine.fair_share import LONG_STEP, FairShare, Queues, Share, by_caller
from unpad.engine.feature_cache import FeatureCache
from unpad.engine.images import PromptImages
from unpad.engine.prefix_policy import PrefixPolicy
from unpad.engine.request import Caller, EngineRequest, Listener, RequestState, Seq
from unpad.engine.step import Chunk
from unpad.ragged import PAGE_TOKENS, pages_for
from unpad.state import KVCacheManager, PrefixKey, SequenceState
from unpad.state.budget import CacheSizer

_STEPS_AFTER_INTERRUPTION = 64


@dataclass(frozen=True, slots=True)
class ScheduledChunk(Chunk):
    request: RequestState
    index: int  # of the sequence in the request
    seq: Seq
    draft: DraftOutput | None = None  # if the tokens after the first are a draft

    @property
    def draft_tokens(self) -> int:
        return len(self.tokens) - 1 if self.draft else 0

    @property
    def pooled(self) -> range:
        if (pooler := self.request.spec.pooler) is None:
            return range(0)
        return range(pooler.wanted.start, min(pooler.wanted.stop, self.stop))

    @property
    def is_live(self) -> bool:
        """False if the sequence has ended or been cancelled since it was scheduled."""
        return self.seq.state is self.state

    @property
    def decode_policy(self) -> Sampling | None:
        """The policy, if the chunk is the newest token of a greedy or sampled output."""
        policy = self.request.spec.policy
        decodes = self.seq.tokens and self.start + 1 == self.request.length(self.seq)
        return (
            policy if decodes and isinstance(policy, Sampling) and not self.request.error else None
        )


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        sizer: CacheSizer,
        step_tokens: int,
        features: FeatureCache | None = None,
    ) -> None:
        """A step has more than `step_tokens`, up to the sizer's, only to keep a tile whole."""
        self.cache = cache
        self.store = cache.store
        self.step_tokens = step_tokens
        self.row_limit = step_tokens  # of the latest step, with its draft tokens
        self.fair_share = FairShare(sizer.footprint, step_tokens, features)
        self.requests: dict[EngineRequest, RequestState] = {}
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []  # in order of priority
        self.paused: list[RequestState] = []  # holding state until they are resumed
        self.preemptions = 0
        self.cached_tokens = 0
        self._sizer = sizer
        self._features = features
        self._prefixes = PrefixPolicy(cache)
        self._callers: dict[Listener, Caller] = {}
        self._clock = itertools.count()
        self._has_arrivals = False  # since `schedule` last ran
        self._newcomer_waits = False  # another caller has submitted a request, not yet added
        self._shares_step = False  # the latest step was divided between callers

    def on_submit(self, listener: Listener) -> None:
        """From any thread: `add` will be called. A lone caller's step is then filled no further."""
        if listener not in self._callers:
            self._newcomer_waits = True

    def add(
        self, spec: EngineRequest, listener: Listener, extensions: list[Extension] | None = None
    ) -> None:
        """Queues a new request, or with `extensions` resumes a paused one."""
        self._has_arrivals, self._newcomer_waits = True, False
        if extensions is None:
            if (caller := self._callers.get(listener)) is None:
                caller = self._callers[listener] = Caller(listener, queued_at=next(self._clock))
            caller.requests += 1
            request = RequestState(spec, PrefixKey.of(spec.prompt, spec.namespace), caller)
            if spec.images:
                assert self._features
                bidirectional = self._features.vision.bidirectional
                request.images = PromptImages(spec.images, bidirectional=bidirectional)
                request.key = request.images.keyed(request.key)
            self.requests[spec] = request
            self._prefixes.on_arrival(request, self.running)
        else:
            self.extend(request := self.requests[spec], extensions)
        if request in self.paused:
            self.paused.remove(request)
            self._start(request)
        else:
            self.waiting.append(request)

    def schedule(self) -> list[ScheduledChunk]:
        """One step: a token for each decoding sequence, and prefill chunks in what is left.
        It is empty if they all wait for the vision tower or the disk."""
        for request in self._prefixes.read_from_disk(self.running):
            self._on_prefix_found(request)
        self._has_arrivals = False
        self.row_limit = self.step_tokens
        callers = by_caller(self.running, self.waiting) if len(self._callers) > 1 else {}
        self._shares_step = len(callers) > 1
        if self._shares_step:
            chunks = self._schedule_shared(callers)
        else:
            chunks = self._schedule_alone((self.running or self.waiting)[0].caller)
        for caller in {chunk.request.caller for chunk in chunks if chunk.seq.tokens}:
            caller.steps += 1
        return chunks

    def may_interrupt(self, chunks: list[ScheduledChunk]) -> bool:
        """Whether a caller that arrives should not wait for this step, which can run again."""
        if self._shares_step or chunks[0].request.caller.brief_steps:
            return False
        if self.store.slots and any(it.state.slot == it.state.next_slot for it in chunks):
            return False  # it overwrites recurrent state
        return self.fair_share.is_long(chunks)

    def abandon(self, chunks: list[ScheduledChunk]) -> None:
        """Forgets an interrupted step. Its callers' next steps are too short to interrupt, so that
        a series of arrivals cannot keep them from making progress."""
        for chunk in chunks:
            self.store.abandon(chunk.state)
            chunk.request.caller.brief_steps = _STEPS_AFTER_INTERRUPTION

    def schedule_overlapped(self, in_flight: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """The decode step after one whose tokens are still on the device; empty if there is none.

        This needs every running sequence to sample by rules that do not depend on that token. If
        the token ends a sequence, the extra row is written past its length and to a spare slot, so
        no result changes.
        """
        if self._has_arrivals or len(in_flight) != sum(len(it.seqs) for it in self.running):
            return []
        chunks = []
        for it in in_flight:
            policy = it.decode_policy if it.is_live else None
            if not (params := policy and policy.params_after_next(it.index)):
                return []
            chunks.append(replace(it, start=it.stop, tokens=[0], params=[params], draft=None))
        for chunk in in_flight:
            self.store.commit(chunk.state, 1)
        fits = all(self.cache.allocate(chunk.state, 1, keep_slot=True) for chunk in chunks)
        return chunks if fits else []

    def commit(self, chunk: ScheduledChunk, samples: list[SampleOutput]) -> None:
        """Records a chunk that has run. For a draft, `samples` stop at the first rejected token."""
        request, seq, state = chunk.request, chunk.seq, chunk.state
        if chunk.draft:
            if not samples:
                request.may_draft = False
                return self.store.abandon(state)
            seq.tokens += chunk.tokens[1 : len(samples)]
            self.store.commit(state, len(samples))
            self.store.trim(state, state.length)
        elif state.length == chunk.start:  # or else schedule_overlapped has committed it
            self.store.commit(state, len(chunk.tokens))
        if request.spec.policy and state.length == request.length(seq):
            seq.sample = samples.pop()
            request.first_token_at = request.first_token_at or time.perf_counter()
        if chunk.start < request.prompt_length:
            if request.spec.scorer:
                request.spec.scorer.samples += samples
            if request.spec.pooler and samples and samples[0].hidden is not None:
                request.spec.pooler.add(samples[0].hidden)
            self._prefixes.on_prefill(request)
            self._fork_after_prefill(request, state)

    def extend(self, request: RequestState, extensions: list[Extension]) -> None:
        """Appends the policy's tokens. A sequence with several forks, and one with none ends."""
        parents, request.seqs = request.seqs, []
        last_child = {parent: index for index, (parent, _) in enumerate(extensions)}
        for index, (parent, token) in enumerate(extensions):
            seq = parents[parent]
            if index != last_child[parent]:
                seq = Seq(seq.tokens.copy(), seq.state and self.store.fork(seq.state))
            seq.tokens.append(token)
            seq.sample = None
            request.seqs.append(seq)
        self._release([seq for index, seq in enumerate(parents) if index not in last_child])

    def on_not_finite(self, request: RequestState) -> None:
        self._prefixes.on_not_finite(request)

    def pause(self, request: RequestState) -> None:
        self.running.remove(request)
        self.paused.append(request)
        request.running = False

    def finish(self, requests: list[RequestState], *, cache_prefix: bool = True) -> None:
        """Removes requests wherever they are."""
        for request in requests:
            del self.requests[request.spec]
            request.caller.requests -= 1
            if not request.caller.requests:
                del self._callers[request.caller.listener]
        if any(not request.running for request in requests):
            self.waiting = deque(it for it in self.waiting if it.spec in self.requests)
        for request in requests:
            if request.running or request in self.paused:
                self._unload(request, cache_prefix=cache_prefix)

    def _schedule_alone(self, caller: Caller) -> list[ScheduledChunk]:
        share = None
        if caller.brief_steps:
            caller.brief_steps -= 1
            decode = self.fair_share.wanted(Queues(self.running, []), LONG_STEP).decode
            share = Share(decode, LONG_STEP - decode)
            depth = max((it.computed for it in self.running), default=0)
            self.row_limit = min(self.row_limit, LONG_STEP // self.fair_share.token_cost(depth))
        decoding = sum(len(it.seqs) for it in self.running if not it.prefilling)
        prefill = min(self.step_tokens - decoding, self._prefill_limit())
        if self.running and self.running[0].prefilling:
            prefill = max(prefill, 1)  # newer requests may be waiting for its memory

        def admit() -> bool:
            request = self._next_of(self.waiting) if not share or share.prefill > 0 else None
            return request is not None and self._admit(request, len(self.running))

        return self._fill({caller: share} if share else {}, prefill, admit)

    def _schedule_shared(self, callers: dict[Caller, Queues]) -> list[ScheduledChunk]:
        prioritise(self.running)
        all_fit = True
        if self.waiting:
            all_fit = self._admit_for_each(callers)
            prioritise(self.running)
            callers = by_caller(self.running, self.waiting)
        shares = self.fair_share.divide(callers, self._prefill_limit())
        # Drafts may double a step, or else fill a short one.
        cost = sum(it.total for it in shares.values())
        self.row_limit = min(self.row_limit, max(2 * cost, self.fair_share.short_step))
        wanting = [it for it, queues in callers.items() if all_fit and queues.waiting]

        def admit() -> bool:
            while wanting:
                running, waiting = callers[wanting[-1]]
                if shares[wanting[-1]].prefill > 0 and (request := self._next_of(waiting)):
                    waiting.remove(request)
                    running.append(request)
                    return self._admit(request, len(running) - 1)
                wanting.pop()
            return False

        chunks = self._fill(shares, self.step_tokens, admit)
        # Those whose turn it was may be waiting for the first request's memory. That one runs, or
        # gives way to a small one, which then does.
        return chunks or self._run_first(callers) or self._run_first(callers)

    def _run_first(self, callers: Iterable[Caller]) -> list[ScheduledChunk]:
        shares = {it: Share(0, 0) for it in callers} | {self.running[0].caller: Share(1, 1)}
        return self._fill(shares, self.step_tokens, lambda: False)

    def _fill(
        self, shares: dict[Caller, Share], prefill_budget: int, admit: Callable[[], bool]
    ) -> list[ScheduledChunk]:
        """Takes chunks of the running requests in order, and then of those that `admit` starts.
        A caller with no entry in `shares` may have the whole step."""
        chunks: list[ScheduledChunk] = []
        budget, token_cost = self.step_tokens, self.fair_share.token_cost
        visited, preemptions = 0, self.preemptions
        while budget > 0:
            if visited == len(self.running) and (
                prefill_budget <= 0 or self.preemptions > preemptions or not admit()
            ):
                break
            request = self.running[visited]
            share = shares.get(request.caller)
            visited += 1
            if request.restore:  # it counts towards the step, which limits how many start
                prefill_budget -= max(request.prompt_length - request.restore.state.length, 1)
                continue
            for index, seq in enumerate(request.seqs):
                if seq.state is None or seq.sample is not None:
                    continue
                done = seq.state.length
                count = min(budget, self._chunk_end(request, seq) - done)
                if prefill := done < request.prompt_length:
                    count = min(count, prefill_budget)
                if share:
                    cost = token_cost(done)
                    count = min(count, -(-(share.prefill if prefill else share.decode) // cost))
                if count > 0 and prefill and request.images:
                    count = self._stop_among_images(request, done + count, budget) - done
                if count <= 0:
                    continue
                if not self._allocate(seq.state, count, protected=visited):
                    self._on_full_cache(request, chunks)
                    return chunks
                started = time.perf_counter() if share else 0.0
                chunks.append(_chunk(request, index, seq.state, count))
                if self._newcomer_waits and not self._shares_step:
                    return chunks
                budget -= count
                if prefill:
                    prefill_budget -= count
                if share:
                    host_cost = self.fair_share.host_cost(time.perf_counter() - started)
                    share.spend(max(count * cost, host_cost), prefill=prefill)
        return chunks

    def _on_full_cache(self, request: RequestState, chunks: list[ScheduledChunk]) -> None:
        """A caller's first request, if small, does not wait for larger ones to end."""
        may_borrow = self._shares_step and is_small(request) and not request.rank
        in_step = chunks and chunks[-1].request is request
        if may_borrow and not self._first_gives_way() and not in_step:
            self._preempt(request)  # admission can make room for it

    def _start(self, request: RequestState) -> None:
        request.admitted_at = request.caller.queued_at = next(self._clock)
        request.running = True
        self.running.append(request)

    def _unload(self, request: RequestState, *, cache_prefix: bool) -> None:
        self._prefixes.cancel_restore(request)
        if cache_prefix:
            self._prefixes.on_unload(request)
        self._release(request.seqs)
        (self.running if request.running else self.paused).remove(request)
        request.running = False

    def _release(self, seqs: list[Seq]) -> None:
        for seq in seqs:
            if seq.state:
                self.store.release(seq.state)
            seq.state = seq.sample = None

    def _prefill_limit(self) -> int:
        """Short steps keep streams flowing during a long prefill."""
        streams = any(it.spec.streamed and not it.prefilling for it in self.running)
        return max(self.step_tokens // 4, 64) if streams else self.step_tokens

    def _chunk_end(self, request: RequestState, seq: Seq) -> int:
        """A chunk ends at a planned snapshot, where the request forks, or at the last token."""
        assert seq.state
        if seq.state.length < request.prompt_length:
            if snapshot := self._prefixes.next_snapshot(request):
                return snapshot
            if len(request.seqs) > 1:
                return request.prompt_length
        return request.length(seq)

    def _stop_among_images(self, request: RequestState, stop: int, budget: int) -> int:
        """A chunk ends before features that are missing, and never inside a bidirectional tile. If
        it starts with such a tile, it takes all of it or none, whatever its share."""
        assert self._features and request.images
        if (ready := self._features.ready_until(request)) < request.prompt_length:
            stop = min(stop, ready)
        if not (tile := request.images.split_by(stop)):
            return stop
        room = budget + self._sizer.step_tokens - self.step_tokens
        whole = tile.start == request.computed and tile.stop - tile.start <= room
        return tile.stop if whole else tile.start

    def _waits_for_tower(self, caller: Caller) -> bool:
        """Whether a step's worth of its running prompts does. More would only hold memory."""
        own = (it for it in self.running if it.caller is caller)
        return self._features is not None and self._features.backlog(own) >= self.step_tokens

    def _fork_after_prefill(self, request: RequestState, state: SequenceState) -> None:
        """After preemption, a request's sequences share one prefill again."""
        if state.length == request.prompt_length:
            for seq in request.seqs[1:]:
                seq.state = self.store.fork(state)

    def _allocate(self, state: SequenceState, rows: int, protected: int) -> bool:
        """Preempts as needed, but not the first `protected` running requests."""
        while not self.cache.allocate(state, rows):
            if self.paused:
                self._unload(self.paused[-1], cache_prefix=False)
                self.preemptions += 1
            elif len(self.running) <= protected or (protected == 1 and self._first_gives_way()):
                return False
            elif not ((last := self.running[-1]).lent_at and self._rewind_a_page(last)):
                self._preempt(last)
        return True

    def _first_gives_way(self) -> bool:
        first, *others = self.running
        if gives_way := lends(first, others, self.cache):
            self._give_way(first)
        return gives_way

    def _give_way(self, request: RequestState) -> None:
        """Puts it last in the order for memory, or it would take back the pages that it lends."""
        request.lent_at, request.admitted_at = request.progress, next(self._clock)
        self.running.remove(request)
        self.running.append(request)

    def _rewind_a_page(self, request: RequestState) -> bool:
        """Takes the last page of one of several sequences, which will recompute it. False if only
        the first sequence has output left. Preempting would lose the output of them all."""
        first, prompt = request.seqs[0].state, request.prompt_length
        seq = max(request.seqs[1:], key=lambda it: it.state.length if it.state else 0, default=None)
        if not (self.store.rewinds and first and seq and seq.state and seq.state.length > prompt):
            return False
        kept = (pages_for(seq.state.length) - 1) * PAGE_TOKENS
        state = self.store.fork(seq.state if kept > prompt else first, max(kept, prompt))
        self._release([seq])
        seq.state = state
        return True

    def _preempt(self, request: RequestState) -> None:
        self._unload(request, cache_prefix=True)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _next_of(self, waiting: Iterable[RequestState]) -> RequestState | None:
        """The oldest of a caller's requests that is not waiting for a shared prefix."""
        oldest = itertools.islice(waiting, self.step_tokens)
        free = (it for it in oldest if not self._prefixes.should_wait(it, self.running))
        request = next(free, None)
        return None if request and self._waits_for_tower(request.caller) else request

    def _admit_for_each(self, callers: dict[Caller, Queues]) -> bool:
        """Starts a request of each caller that has too little running to use a share of the step.
        False if one is left waiting for memory, which callers with more running must not take."""
        enough = min(self.fair_share.short_step, self.step_tokens)
        blocked, left = False, -(-self.step_tokens // 8)
        for running, waiting in underserved(callers, enough):
            # Small requests pass a blocked one, until they alone are what it waits for.
            if not left or (blocked and (running or all(it.overtook for it in self.running))):
                break
            if request := self._next_of(filter(is_small, waiting[:1]) if blocked else waiting):
                if self._admit_by_preempting(request, len(running)):
                    request.overtook, left = blocked, left - 1
                elif is_small(request):
                    return False
                else:
                    blocked = True
        return not blocked

    def _admit_by_preempting(self, request: RequestState, rank: int) -> bool:
        while not self._admit(request, rank):
            if not (victim := victim_for(request, self.running, self.cache)):
                return False
            victim.lent_at = victim.progress
            while not victim.rank and self._rewind_a_page(victim):
                if self._admit(request, rank):
                    self._give_way(victim)
                    return True
            self._preempt(victim)
        return True

    def _admit(self, request: RequestState, rank: int) -> bool:
        """Starts a waiting request, if it fits."""
        request.rank, request.overtook = rank, False
        state = self._prefixes.lookup(request)
        if self.running and not self._has_room(request, state):
            self.store.release(state)
            return False
        request.seqs[0].state = state
        self.waiting.remove(request)
        self._start(request)
        self._prefixes.start_restore(request)
        if not request.restore:
            self._on_prefix_found(request)
        return True

    def _on_prefix_found(self, request: RequestState) -> None:
        """The admitted request's state holds all that the prefix cache has of it."""
        state = request.seqs[0].state
        assert state
        if (admission := request.spec.admission).cached_tokens is None:
            admission.cached_tokens = state.length
            self.cached_tokens += state.length
        self._fork_after_prefill(request, state)
        self._prefixes.on_admission(request, self.waiting)

    def _has_room(self, request: RequestState, state: SequenceState) -> bool:
        others = self.running
        if self._shares_step and is_small(request) and not request.rank:
            others = list(filter(is_small, others))  # it may well end before large ones have grown
        return has_room(self.store, self._sizer, request, state, others)


def _chunk(request: RequestState, index: int, state: SequenceState, count: int) -> ScheduledChunk:
    seq, start, stop = request.seqs[index], state.length, state.length + count
    scorer, policy = request.spec.scorer, request.spec.policy
    params = scorer.params(stop) if scorer else []
    if policy and stop == request.length(seq):
        try:
            params.append(policy.params(index))
        except Exception as error:
            # The row has its pages, so it runs, and this request alone fails.
            request.error = error
            params.append(SampleParams())
    tokens = request.tokens(seq, start, stop)
    return ScheduledChunk(
        state,
        start,
        tokens,
        params,
        request,
        index,
        seq,
        images=request.images,
        adapter=request.spec.adapter,
    )
