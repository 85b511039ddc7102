"""When to look in the prefix cache, and where to leave checkpoints in it."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import islice

from unpad.engine.request import Request
from unpad.state import PrefixCache, SequenceState, StateStore, common_length, key_of
from unpad.state.prefixes import begin_alike

# Fewer shared tokens than this are cheaper to compute again than to wait for, or to cut a step at.
WORTHWHILE_TOKENS = 8
_LOOKAHEAD = 256


class PrefixPolicy:
    """With no cache, every prompt starts from nothing."""

    def __init__(self, store: StateStore, cache: PrefixCache | None) -> None:
        self._store = store
        self._cache = cache

    def prepare(self, request: Request, running: Sequence[Request]) -> None:
        wanted, request.checkpoints = request.checkpoints, []
        if self._cache is None:
            return
        request.key = key_of(request.prompt)
        if self._store.rewinds:
            request.checkpoints = [len(request.prompt)]
            return
        # The last token must run again for its logits, so a repeated prompt resumes before it.
        for length in sorted({*wanted, len(request.prompt) - 1}):
            self._add_checkpoint(request, length)
        # A long prompt under way fills every step, and would pass the parting before we are seen.
        for other in running:
            self._follow(request, other)

    def should_wait(self, request: Request, running: Sequence[Request]) -> bool:
        """Whether a running request is about to compute much of this prompt, and will cache it."""
        if self._cache is None:
            return False
        if request.leader:
            leader, length = request.leader
            if leader.running and leader.computed < length:
                return True
            request.leader = None
        for other in running:
            self._follow(request, other)
        return request.leader is not None

    def on_admission(self, request: Request, waiting: Iterable[Request]) -> None:
        if self._cache is None:
            return
        passed = bisect_right(request.checkpoints, request.computed)
        # No turn of a tool loop resumes from the user's last message, but the turn after it will.
        for length in request.checkpoints[:passed]:
            self._cache.refresh(request.key, length)
        del request.checkpoints[:passed]
        # State that cannot be cut back must learn where others part before it passes there.
        if not self._store.rewinds:
            for other in islice(waiting, _LOOKAHEAD):
                self._follow(other, request)

    def restore(self, request: Request) -> SequenceState:
        if self._cache is None:
            return self._store.new()
        match = self._cache.match(request.key, self._most_reusable(request))
        if match.seen >= match.length + WORTHWHILE_TOKENS:
            self._add_checkpoint(request, match.seen)  # two prompts part here; a third may too
        return self._cache.restore(match)

    def next_cut(self, request: Request, length: int) -> int | None:
        """Where a chunk must end for a checkpoint to be taken. State that rewinds needs no cut."""
        if self._store.rewinds:
            return None
        index = bisect_right(request.checkpoints, length)
        return request.checkpoints[index] if index < len(request.checkpoints) else None

    def on_progress(self, request: Request, state: SequenceState) -> None:
        if self._cache is not None and (passed := bisect_right(request.checkpoints, state.length)):
            del request.checkpoints[:passed]
            self._remember(request, state)

    def on_leaving(self, request: Request) -> None:
        # One of several sequences is unlikely to be continued, and recurrent state is large.
        worthwhile = self._store.rewinds or len(request.branches) == 1
        if self._cache is not None and worthwhile and (state := request.branches[0].state):
            self._remember(request, state)

    def evict(self) -> bool:
        return self._cache is not None and self._cache.evict()

    def forget(self) -> None:
        if self._cache is not None:
            self._cache.clear()

    def _remember(self, request: Request, state: SequenceState) -> None:
        assert self._cache is not None
        self._cache.remember(request.key + key_of(request.branches[0].tokens), state)

    def _follow(self, request: Request, leader: Request) -> None:
        assert self._cache is not None
        if leader.computed >= len(leader.prompt) or not begin_alike(
            request.key, leader.key, WORTHWHILE_TOKENS
        ):
            return
        most = self._most_reusable(request)
        shared = min(common_length(request.key, leader.key), most)
        too_late = 0 if self._store.rewinds else leader.computed
        if shared <= max(too_late, request.leader[1] if request.leader else 0):
            return
        worthwhile = shared >= self._cache.match(request.key, most).length + WORTHWHILE_TOKENS
        if worthwhile and (length := self._checkpoint_for(leader, shared)):
            request.leader = leader, length

    def _checkpoint_for(self, leader: Request, shared: int) -> int | None:
        """Has the leader leave a checkpoint that serves `shared` tokens, and says when it will."""
        if self._store.rewinds:
            insort(leader.checkpoints, length := max(shared, leader.computed + 1))
            return length
        return self._add_checkpoint(leader, shared)

    @staticmethod
    def _add_checkpoint(request: Request, length: int) -> int | None:
        """Each costs a step and a slot, so one that comes just before is made to do."""
        index = bisect_right(request.checkpoints, length)
        before = request.checkpoints[index - 1] if index else 0
        if length - before < WORTHWHILE_TOKENS:
            return before or None
        request.checkpoints.insert(index, length)
        return length

    @staticmethod
    def _most_reusable(request: Request) -> int:
        unread = request.positions_to_read
        if unread:
            return unread.start
        return len(request.prompt) - (not request.branches[0].tokens)
