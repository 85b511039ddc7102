"""Chooses each step's tokens, and keeps every request's state. It holds no tensors.

Older requests have priority for tokens and for memory. When the KV cache is full and eviction has
not helped, paused requests are preempted, then the newest running one. A preempted request later
recomputes what the prefix cache has lost, to the same bits. The oldest request always fits.
"""

import time
from collections import deque
from dataclasses import dataclass

from unpad.backends.base import SampleOutput
from unpad.decoding.policy import Extension
from unpad.decoding.sampling import DraftOutput, Sampling
from unpad.engine.prefix_policy import PrefixPolicy
from unpad.engine.request import EngineRequest, RequestState, Seq
from unpad.engine.step import Chunk
from unpad.state import KVCacheManager, PrefixKey, SequenceState
from unpad.state.budget import CacheSizer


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
    def is_live(self) -> bool:
        """False if the sequence has ended or been cancelled since it was scheduled."""
        return self.seq.state is self.state

    @property
    def decode_policy(self) -> Sampling | None:
        """The policy, if the chunk is the newest token of a greedy or sampled output."""
        policy = self.request.spec.policy
        decodes = self.seq.tokens and self.start + 1 == self.request.length(self.seq)
        return policy if decodes and isinstance(policy, Sampling) else None


class Scheduler:
    def __init__(self, cache: KVCacheManager, sizer: CacheSizer) -> None:
        self.cache = cache
        self.store = cache.store
        self.step_tokens = sizer.step_tokens
        self.requests: dict[EngineRequest, RequestState] = {}
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []  # in order of admission
        self.paused: list[RequestState] = []  # holding state until they are resumed
        self.preemptions = 0
        self.cached_tokens = 0
        self._sizer = sizer
        self._prefixes = PrefixPolicy(cache)
        self._has_arrivals = False  # since `schedule` last ran

    def add(self, spec: EngineRequest, extensions: list[Extension] | None = None) -> None:
        """Queues a new request, or with `extensions` resumes a paused one."""
        self._has_arrivals = True
        if extensions is None:
            request = RequestState(spec, PrefixKey.of(spec.prompt, spec.namespace))
            self.requests[spec] = request
            self._prefixes.on_arrival(request, self.running)
        else:
            self.extend(request := self.requests[spec], extensions)
        if request in self.paused:
            self.paused.remove(request)
            self.running.append(request)
            request.running = True
        else:
            self.waiting.append(request)

    def schedule(self) -> list[ScheduledChunk]:
        """One step: a token for each decoding sequence, and prefill chunks in what is left."""
        self._has_arrivals = False
        chunks: list[ScheduledChunk] = []
        budget, prefill_budget = self.step_tokens, self._prefill_budget()
        visited, preemptions = 0, self.preemptions
        while budget:
            if visited == len(self.running) and (
                prefill_budget <= 0 or self.preemptions > preemptions or not self._admit()
            ):
                break
            request = self.running[visited]
            visited += 1
            for index, seq in enumerate(request.seqs):
                if seq.state is None or seq.sample is not None:
                    continue
                count = min(budget, self._chunk_end(request, seq) - seq.state.length)
                if prefill := seq.state.length < request.prompt_length:
                    count = min(count, prefill_budget)
                if count <= 0:
                    continue
                if not self._allocate(seq.state, count, protected=visited):
                    return chunks
                chunks.append(_chunk(request, index, seq.state, count))
                budget -= count
                prefill_budget -= count * prefill
        return chunks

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
            chunks.append(
                ScheduledChunk(it.state, it.stop, [0], [params], it.request, it.index, it.seq)
            )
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

    def pause(self, request: RequestState) -> None:
        self.running.remove(request)
        self.paused.append(request)
        request.running = False

    def finish(self, requests: list[RequestState], *, cache_prefix: bool = True) -> None:
        """Removes requests wherever they are."""
        for request in requests:
            del self.requests[request.spec]
        if any(not request.running for request in requests):
            self.waiting = deque(it for it in self.waiting if it.spec in self.requests)
        for request in requests:
            if request.running or request in self.paused:
                self._unload(request, cache_prefix=cache_prefix)

    def _unload(self, request: RequestState, *, cache_prefix: bool) -> None:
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

    def _prefill_budget(self) -> int:
        decoding = [request for request in self.running if not request.prefilling]
        budget = self.step_tokens - sum(len(request.seqs) for request in decoding)
        if any(request.spec.streamed for request in decoding):
            # Short steps keep streams flowing during a long prefill.
            budget = min(budget, max(self.step_tokens // 4, 64))
        if self.running and self.running[0].prefilling:
            budget = max(budget, 1)  # newer requests may be waiting for its memory
        return budget

    def _chunk_end(self, request: RequestState, seq: Seq) -> int:
        """A chunk ends at a planned snapshot, where the request forks, or at the last token."""
        assert seq.state
        if seq.state.length < request.prompt_length:
            if snapshot := self._prefixes.next_snapshot(request):
                return snapshot
            if len(request.seqs) > 1:
                return request.prompt_length
        return request.length(seq)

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
            elif len(self.running) > protected:
                self._unload(newest := self.running[-1], cache_prefix=True)
                self.waiting.appendleft(newest)
            else:
                return False
            self.preemptions += 1
        return True

    def _admit(self) -> bool:
        """Starts the oldest request that is not waiting for a shared prefix, if it fits."""
        for index, request in enumerate(self.waiting):
            if index == self.step_tokens:
                break
            if self._prefixes.should_wait(request, self.running):
                continue
            state = self._prefixes.lookup(request)
            if self.running and not self._has_room(request, state):
                self.store.release(state)
                break
            if request.cached_tokens is None:
                request.cached_tokens = state.length
                self.cached_tokens += state.length
            request.seqs[0].state = state
            self._fork_after_prefill(request, state)
            request.running = True
            del self.waiting[index]
            self.running.append(request)
            self._prefixes.on_admission(request, self.waiting)
            return True
        return False

    def _has_room(self, request: RequestState, state: SequenceState) -> bool:
        """Whether all its tokens so far fit, with a page to spare for each running sequence."""
        generated, widths = len(request.seqs[0].tokens), [it.spec.width for it in self.running]
        wanted = list(self._sizer.of(request.prompt_length, generated + 1, request.spec.width))
        for group, table in enumerate(state.tables):
            wanted[group] += sum(widths)
            wanted[group] -= 0 if self.store.windows[group] else max(len(table) - 1, 0)
        if self.store.slots:
            wanted[-1] += sum(2 * width for width in widths if width > 1)
        return all(
            pool.obtainable >= count for pool, count in zip(self.store.pools, wanted, strict=True)
        )


def _chunk(request: RequestState, index: int, state: SequenceState, count: int) -> ScheduledChunk:
    seq, start, stop = request.seqs[index], state.length, state.length + count
    scorer, policy = request.spec.scorer, request.spec.policy
    params = scorer.params(stop) if scorer else []
    if policy and stop == request.length(seq):
        params.append(policy.params(index))
    return ScheduledChunk(
        state, start, request.tokens(seq, start, stop), params, request, index, seq
    )
