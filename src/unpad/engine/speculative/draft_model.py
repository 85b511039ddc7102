"""A smaller model as the guesser. It has its own state, and reads a sequence only when asked to.

Guesses are computed on a fork, so that taking them back is a release, for any architecture.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unpad.backends.base import ALL_BANNED, Backend, SampleOutput, SampleParams
from unpad.engine.request import Request, Seq
from unpad.engine.speculative.proposer import Proposal
from unpad.ragged import RaggedBatch
from unpad.state import PrefixCache, SequenceState, StateStore, key_of


@dataclass(eq=False, slots=True)
class _DraftSequence:
    request: Request
    state: SequenceState  # of tokens that the sequence really has
    trial: SequenceState | None = None  # and then of `tried`
    tried: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class DraftLimits:
    rows: int  # of one step
    context: int
    # The two may differ by ids that spell nothing.
    vocab_size: int
    target_vocab_size: int


class DraftModel:
    def __init__(
        self,
        backend: Backend,
        store: StateStore,
        cache: PrefixCache | None,
        limits: DraftLimits,
        cost: float,
    ) -> None:
        self.cost = cost
        self.store = store
        self._backend = backend
        self._cache = cache
        self._limits = limits
        self._followers: dict[Seq, _DraftSequence] = {}

    def backlog(self, proposal: Proposal) -> int:
        length = proposal.chunk.state.length
        if length >= self._limits.context:
            return 0
        return max(length - self._follower(proposal).state.length, 0)

    def guess(
        self, proposals: Sequence[Proposal], readouts: Sequence[SampleParams]
    ) -> list[SampleOutput | None]:
        states, sequences, output_rows, answered = [], [], [], []
        rows, highest = 0, self._limits.vocab_size - 1
        for index, proposal in enumerate(proposals):
            stop = proposal.chunk.state.length + 1 + len(proposal.guessed)
            if stop > self._limits.context or rows == self._limits.rows:
                continue
            state, tokens = self._unread(proposal, self._limits.rows - rows)
            if not tokens or not self._reserve(state, len(tokens)):
                continue
            if proposal.guessed:
                self._followers[proposal.chunk.branch].tried += tokens
            states.append(state)
            sequences.append([min(token, highest) for token in tokens])
            rows += len(tokens)
            if state.length + len(tokens) == stop:
                output_rows.append(rows - 1)
                answered.append(index)
        if not states:
            return [None] * len(proposals)

        batch = RaggedBatch.of(sequences, [state.length for state in states], output_rows)
        wanted = [_within(readouts[index], self._limits.vocab_size) for index in answered]
        readings = self._backend.run(batch, self.store.map(states), wanted)
        assert readings is not None, "nobody interrupts it"
        for state, tokens in zip(states, sequences, strict=True):
            self.store.commit(state, len(tokens))
        guesses: list[SampleOutput | None] = [None] * len(proposals)
        for index, reading in zip(answered, readings, strict=True):
            known = reading.token < self._limits.target_vocab_size
            guesses[index] = reading if known else SampleOutput(ALL_BANNED)
        return guesses

    def sweep(self) -> None:
        for branch in [it for it in self._followers if not (it.state and it.state.length)]:
            follower = self._followers.pop(branch)
            if follower.trial:
                self.store.release(follower.trial)
            if self._cache is not None:
                self._cache.remember(_key(follower.request, branch), follower.state)
            self.store.release(follower.state)

    def close(self) -> None:
        self._backend.close()

    def _follower(self, proposal: Proposal) -> _DraftSequence:
        """Brought as far as it can be without computing anything."""
        request, branch = proposal.chunk.request, proposal.chunk.branch
        length = proposal.chunk.state.length
        if (follower := self._followers.get(branch)) is None:
            self.sweep()
            cache = self._cache
            state = cache and cache.restore(cache.match(_key(request, branch), length))
            follower = self._followers[branch] = _DraftSequence(request, state or self.store.new())
        if trial := follower.trial:
            agreed = start = follower.state.length
            for token, tried in zip(
                request.tokens(branch, start, length), follower.tried, strict=False
            ):
                if token != tried:
                    break
                agreed += 1
            if agreed > start and self.store.can_rewind(trial, agreed):
                self.store.release(follower.state)
                follower.state = self.store.fork(trial, agreed)
            self.store.release(trial)
            follower.trial, follower.tried = None, []
        return follower

    def _unread(self, proposal: Proposal, most: int) -> tuple[SequenceState, list[int]]:
        chunk = proposal.chunk
        if proposal.guessed:
            follower = self._followers[chunk.branch]
            follower.trial = follower.trial or self.store.fork(follower.state)
            return follower.trial, proposal.guessed[-1:]
        state = self._follower(proposal).state
        stop = min(chunk.state.length + 1, state.length + most)
        return state, chunk.request.tokens(chunk.branch, state.length, stop)

    def _reserve(self, state: SequenceState, rows: int) -> bool:
        while pool := self.store.shortfall(state, rows):
            if not (pool.cached and self._cache and self._cache.evict()):
                return False
        self.store.reserve(state, rows)
        return True


def _key(request: Request, branch: Seq) -> bytes:
    return key_of(request.prompt) + key_of(branch.tokens)


def _within(readout: SampleParams, vocab_size: int) -> SampleParams:
    changes: dict[str, Any] = {}
    for name in ("repeated", "biased", "allowed"):
        if (ids := getattr(readout, name)) is not None and not (known := ids < vocab_size).all():
            changes[name] = ids[known]
            if name == "biased" and readout.biases is not None:
                changes["biases"] = readout.biases[known]
    return replace(readout, **changes) if changes else readout
