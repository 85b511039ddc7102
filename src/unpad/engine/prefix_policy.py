"""When to look up the prefix cache, where to take snapshots, and who waits for a shared prefix."""

import time
from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import islice

from unpad.engine.request import RequestState
from unpad.state import KVCacheManager, PrefixKey, SequenceState
from unpad.state.disk import Restore

# A shorter shared prefix is cheaper to recompute than to wait for, or to split a step at.
MIN_SHARED_TOKENS = 8
_MAX_QUEUE_SCAN = 256
# Between two steps, for reading from the disk.
_MIN_READ_SECONDS, _MAX_READ_SECONDS = 0.03, 0.5
_RETRIES = 3  # after damaged files


class PrefixPolicy:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._enabled = cache.caches_prefixes
        self._rewinds = cache.store.rewinds
        self._read_at = 0.0  # when the disk last had its turn

    def on_arrival(self, request: RequestState, running: Sequence[RequestState]) -> None:
        images = request.images
        if self._enabled and self._rewinds:
            # A prompt that shares only the text before a picture must not wait for the tower.
            request.snapshots = [*(images.starts if images else ()), request.prompt_length]
        elif self._enabled:
            # The last token must run again for its logits, so a repeated prompt resumes before it.
            lengths = {*request.spec.snapshot_hints, request.prompt_length - 1}
            # Another question about the same pictures resumes after them.
            for length in sorted(lengths | {images.stop} if images else lengths):
                _plan_snapshot(request, length)
            # A long prefill fills every step, and would pass the shared prefix before this request
            # is considered for admission.
            for other in running:
                self._follow(request, other)

    def should_wait(self, request: RequestState, running: Sequence[RequestState]) -> bool:
        """Whether a running request is about to prefill and cache much of this prompt."""
        if request.leader:
            leader, length = request.leader
            if leader.running and leader.computed < length:
                return True
            request.leader = None
        for other in running if self._enabled else ():
            self._follow(request, other)
        return request.leader is not None

    def lookup(self, request: RequestState) -> SequenceState:
        key = _reusable(request)
        match = self._cache.prefixes.match(key)
        if match.length + MIN_SHARED_TOKENS <= match.shared <= request.prompt_length:
            _plan_snapshot(request, match.shared)  # two prompts diverge here, so a third may too
        while request.images and (length := request.images.reusable(match.length)) < match.length:
            match = self._cache.prefixes.match(key := key.prefix(length))
        return self._cache.lookup(key)

    def start_restore(self, request: RequestState) -> None:
        """Sets `request.restore`, if the disk has more of an admitted request than its state."""
        cache, seq = self._cache, request.seqs[0]
        if not (cache.disk and seq.state) or sum(it.damaged for it in request.restored) > _RETRIES:
            return
        found = seq.state.length
        usable = request.images.reusable if request.images else int
        request.restore, shared = cache.start_restore(_reusable(request), seq.state, usable)
        if request.restore:
            found = request.restore.state.length
        elif seq.state.length < found:  # it was released, to no avail
            seq.state = self.lookup(request)
        if not self._rewinds and found + MIN_SHARED_TOKENS <= shared <= request.prompt_length:
            _plan_snapshot(request, shared)

    def read_from_disk(self, running: Sequence[RequestState]) -> list[RequestState]:
        """Between two steps: reads for a while, and returns the requests that can now prefill."""
        if not ((disk := self._cache.disk) and (reading := [it for it in running if it.restore])):
            self._read_at = time.monotonic()
            return []
        # As long as the last step took, so that neither holds the other up much.
        now = time.monotonic()
        deadline = now + min(max(now - self._read_at, _MIN_READ_SECONDS), _MAX_READ_SECONDS)
        ready = []
        for request in sorted(reading, key=lambda it: len(it.restore.unread) if it.restore else 0):
            assert request.restore
            disk.read(request.restore, deadline)
            if not request.restore.unread and self._end_restore(request, request.restore):
                ready.append(request)
            if time.monotonic() >= deadline:
                break
        self._read_at = time.monotonic()
        return ready

    def cancel_restore(self, request: RequestState) -> None:
        if request.restore:
            self._cache.store.release(request.restore.state)
            request.restore = None

    def on_not_finite(self, request: RequestState) -> None:
        """The request's snapshots may hold NaN, in pages that other prompts would share."""
        self._cache.prefixes.clear()
        if disk := self._cache.disk:
            read = [entry for it in request.restored for entry in it.entries]
            disk.discard(request.key.extended(request.seqs[0].tokens), read)

    def on_admission(self, request: RequestState, waiting: Iterable[RequestState]) -> None:
        # Keep the skipped snapshots fresh: a tool loop never resumes from the last user message,
        # but the turn after the loop does.
        for length in _take_passed_snapshots(request):
            self._cache.touch(request.key.prefix(length))
        self._cache.touch(request.key.prefix(request.computed))
        # Recurrent state cannot rewind, so plan snapshots where queued prompts diverge.
        if self._enabled and not self._rewinds:
            for other in islice(waiting, _MAX_QUEUE_SCAN):
                self._follow(other, request)

    def next_snapshot(self, request: RequestState) -> int | None:
        """Where a prefill chunk must end for a snapshot. State that rewinds needs no such split."""
        return None if self._rewinds else next(iter(request.snapshots), None)

    def on_prefill(self, request: RequestState) -> None:
        if _take_passed_snapshots(request):
            self._snapshot(request)
        elif (disk := self._cache.disk) and request.prefilling and (state := request.seqs[0].state):
            disk.save_progress(request.key, state)

    def on_unload(self, request: RequestState) -> None:
        # One of several outputs is unlikely to be continued, and recurrent state is large.
        if self._rewinds or len(request.seqs) == 1:
            self._snapshot(request)

    def _end_restore(self, request: RequestState, restore: Restore) -> bool:
        """False if a file was damaged, and another restore has begun without it."""
        request.restored.append(restore)
        if restore.damaged:
            self.cancel_restore(request)
            request.seqs[0].state = self.lookup(request)
            self.start_restore(request)
        else:
            request.seqs[0].state, request.restore = restore.state, None
            self._snapshot(request)
        return request.restore is None

    def _snapshot(self, request: RequestState) -> None:
        if self._enabled and (seq := request.seqs[0]).state:
            self._cache.cache_prefix(request.key.extended(seq.tokens), seq.state)

    def _follow(self, request: RequestState, leader: RequestState) -> None:
        """Makes the request wait for the leader's prefill, if that saves enough."""
        if not (leader.prefilling and request.key.startswith(leader.key.prefix(MIN_SHARED_TOKENS))):
            return
        if leader.rank and leader.caller is not request.caller:
            return  # the leader's prefill may wait long for its caller's older requests
        key = _reusable(request)
        shared = key.common_length(leader.key)
        passed = 0 if self._rewinds else leader.computed
        if shared <= max(passed, request.leader[1] if request.leader else 0):
            return
        if shared < self._cache.prefixes.match(key).length + MIN_SHARED_TOKENS:
            return
        if self._rewinds:
            insort(leader.snapshots, length := max(shared, leader.computed + 1))
            request.leader = leader, length
        elif planned := _plan_snapshot(leader, shared):
            request.leader = leader, planned


def _plan_snapshot(request: RequestState, length: int) -> int | None:
    """Returns the planned length. Each snapshot costs a step and a slot, so one that is planned
    under MIN_SHARED_TOKENS earlier is used instead."""
    index = bisect_right(request.snapshots, length)
    before = request.snapshots[index - 1] if index else 0
    if length - before < MIN_SHARED_TOKENS:
        return before or None
    request.snapshots.insert(index, length)
    return length


def _take_passed_snapshots(request: RequestState) -> list[int]:
    count = bisect_right(request.snapshots, request.computed)
    passed, request.snapshots = request.snapshots[:count], request.snapshots[count:]
    return passed


def _reusable(request: RequestState) -> PrefixKey:
    """The tokens that may come from the cache: all before the first whose logits are needed."""
    scorer, output = request.spec.scorer, request.seqs[0].tokens
    if scorer and not scorer.done:
        return request.key.prefix(len(scorer.samples))
    if (pooler := request.spec.pooler) and pooler.wanted:
        return request.key.prefix(pooler.wanted.start)
    if not output:
        return request.key.prefix(request.prompt_length - 1)
    # A preempted request. Several sequences have only the prompt in common.
    return request.key.extended(output[:-1]) if len(request.seqs) == 1 else request.key
