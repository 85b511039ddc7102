"""Chooses each step's rows, and follows the policies' forks. It holds no tensors.

Older requests come first for rows and for memory. When a pool runs dry, cached prefixes go, then
paused requests' state, then the youngest request. Those later compute their tokens again, to the
same bits. The oldest request fits by itself, so there is always progress.
"""

from collections import deque
from dataclasses import dataclass

from unpad.decoding.policy import Extension
from unpad.decoding.sampling import DraftOutput
from unpad.engine.prefix_policy import PrefixPolicy
from unpad.engine.request import Request, Seq
from unpad.state import SequenceState, StateStore
from unpad.state.budget import CacheSizer


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next `rows` tokens of one sequence."""

    request: Request
    index: int
    branch: Seq
    state: SequenceState
    rows: int
    foresight: DraftOutput | None = None  # if the rows after the first are a draft


class Scheduler:
    def __init__(self, store: StateStore, needs: CacheSizer, reuse: PrefixPolicy) -> None:
        self.store = store
        self.reuse = reuse
        self._needs = needs
        self.step_tokens = needs.step_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # in order of admission
        self.paused: list[Request] = []  # between rounds, and holding state
        self.preemptions = 0
        self.cached_tokens = 0

    def add(self, request: Request) -> None:
        if request.moves:
            self.follow(request, request.moves)
        else:
            self.reuse.prepare(request, self.running)
        if request in self.paused:
            self.paused.remove(request)
            self.running.append(request)
            request.running = True
        else:
            self.waiting.append(request)

    def schedule(self) -> list[Chunk]:
        """Reserves state for one step's chunks."""
        decoding = [request for request in self.running if request.computed >= len(request.prompt)]
        prompt_rows = self.step_tokens - sum(len(request.branches) for request in decoding)
        if any(request.streamed for request in decoding):
            # Short steps keep streams flowing while a long prompt is read.
            prompt_rows = min(prompt_rows, max(self.step_tokens // 4, 64))
        if self.running and self.running[0].computed < len(self.running[0].prompt):
            prompt_rows = max(prompt_rows, 1)  # younger requests may be waiting for its memory

        chunks: list[Chunk] = []
        rows, place, preemptions = self.step_tokens, 0, self.preemptions
        while rows:
            if place == len(self.running) and (
                prompt_rows <= 0 or self.preemptions > preemptions or not self._admit()
            ):
                break
            request = self.running[place]
            place += 1
            for index, branch in enumerate(request.branches):
                if branch.state is None or branch.reading is not None:
                    continue
                count = min(rows, self._stop(request, branch) - branch.state.length)
                if in_prompt := branch.state.length < len(request.prompt):
                    count = min(count, prompt_rows)
                if count <= 0:
                    continue
                if not self._make_room(branch.state, count, protected=place):
                    return chunks
                self.store.reserve(branch.state, count)
                chunks.append(Chunk(request, index, branch, branch.state, count))
                rows -= count
                prompt_rows -= count * in_prompt
        return chunks

    def commit(self, chunk: Chunk) -> None:
        request, state = chunk.request, chunk.state
        self.store.commit(state, chunk.rows)
        if state.length - chunk.rows < len(request.prompt):
            self.reuse.on_progress(request, state)
            self._share_prompt(request, state)

    def follow(self, request: Request, moves: list[Extension]) -> None:
        """Starts a request's next round."""
        parents, request.branches = request.branches, []
        last_child = {move.parent: index for index, move in enumerate(moves)}
        for index, (parent, token) in enumerate(moves):
            branch = parents[parent]
            if index != last_child[parent]:
                branch = Seq(branch.tokens.copy(), branch.state and self.store.fork(branch.state))
            branch.tokens.append(token)
            branch.reading = None
            request.branches.append(branch)
        for index, branch in enumerate(parents):
            if index not in last_child and branch.state:
                self.store.release(branch.state)

    def remove(self, request: Request, *, keep_work: bool = True) -> None:
        """Takes a running or paused request out, leaving what it computed in the prefix cache."""
        if keep_work:
            self.reuse.on_leaving(request)
        for branch in request.branches:
            if branch.state:
                self.store.release(branch.state)
            branch.state = branch.reading = None
        (self.running if request.running else self.paused).remove(request)
        request.running = False

    def pause(self, request: Request) -> None:
        self.running.remove(request)
        self.paused.append(request)
        request.running = False

    def drop_cancelled(self) -> None:
        for request in [request for request in self.running + self.paused if request.cancelled]:
            self.remove(request)
        self.waiting = deque(request for request in self.waiting if not request.cancelled)

    def _stop(self, request: Request, branch: Seq) -> int:
        """Where a chunk must end: at a checkpoint, at the prompt's fork, or with the tokens."""
        assert branch.state
        if branch.state.length < len(request.prompt):
            if checkpoint := self.reuse.next_cut(request, branch.state.length):
                return checkpoint
            if len(request.branches) > 1:
                return len(request.prompt)
        return len(request.prompt) + len(branch.tokens)

    def _share_prompt(self, request: Request, state: SequenceState) -> None:
        """After preemption, a request's sequences fork again from one pass over the prompt."""
        if state.length == len(request.prompt):
            for branch in request.branches[1:]:
                branch.state = self.store.fork(state)

    def _make_room(self, state: SequenceState, rows: int, protected: int) -> bool:
        while pool := self.store.shortfall(state, rows):
            if pool.cached and self.reuse.evict():
                continue
            if self.paused:
                self.remove(self.paused[-1], keep_work=False)
                self.preemptions += 1
                continue
            if len(self.running) == protected:
                return False
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        return True

    def _admit(self) -> bool:
        """Starts the oldest request that is not waiting for another's prefix, if it has room."""
        for place, request in enumerate(self.waiting):
            if place == self.step_tokens:
                break
            if self.reuse.should_wait(request, self.running):
                continue
            state = self.reuse.restore(request)
            if self.running and not self._has_room(request, state):
                self.store.release(state)
                break
            if request.cached_tokens is None:
                request.cached_tokens = state.length
                self.cached_tokens += state.length
            request.branches[0].state = state
            self._share_prompt(request, state)
            request.running = True
            del self.waiting[place]
            self.running.append(request)
            self.reuse.on_admission(request, self.waiting)
            return True
        return False

    def _has_room(self, request: Request, state: SequenceState) -> bool:
        """For all its tokens so far, with a little over for everyone else to go on."""
        written = len(request.branches[0].tokens)
        wanted = list(self._needs.of(len(request.prompt), written + 1, request.width))
        for group, table in enumerate(state.tables):
            wanted[group] += sum(other.width for other in self.running)
            wanted[group] -= 0 if self.store.windows[group] else max(len(table) - 1, 0)
        if self.store.slots:
            wanted[-1] += sum(2 * other.width for other in self.running if other.width > 1)
        return all(
            pool.obtainable >= count for pool, count in zip(self.store.pools, wanted, strict=True)
        )
