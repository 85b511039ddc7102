"""Proposes draft tokens with a smaller model, which has its own KV cache and prefills lazily.

Draft tokens run on a fork of the sequence's state, so rejecting them is a release, for any
architecture.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unpad.backends.base import ALL_BANNED, Backend, SampleOutput, SampleParams
from unpad.engine.request import RequestState, Seq
from unpad.engine.speculative.proposer import Proposal
from unpad.engine.step import Chunk, launch_step
from unpad.state import KVCacheManager, SequenceState


@dataclass(eq=False, slots=True)
class _DraftSequence:
    request: RequestState
    state: SequenceState  # of verified tokens only
    fork: SequenceState | None = None  # continues `state` with `fork_tokens`
    fork_tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class DraftLimits:
    step_tokens: int
    context: int
    # The two vocabularies may differ in their padding.
    vocab_size: int
    target_vocab_size: int


class DraftModelProposer:
    def __init__(
        self, backend: Backend, cache: KVCacheManager, limits: DraftLimits, cost: float
    ) -> None:
        self.cost = cost
        self.store = cache.store
        self._backend = backend
        self._cache = cache
        self._limits = limits
        self._sequences: dict[Seq, _DraftSequence] = {}

    def backlog(self, proposal: Proposal) -> int:
        if proposal.chunk.start >= self._limits.context:
            return 0
        return max(proposal.chunk.start - self._sequence(proposal).state.length, 0)

    def propose(
        self, proposals: Sequence[Proposal], params: Sequence[SampleParams]
    ) -> list[SampleOutput | None]:
        limits, budget = self._limits, self._limits.step_tokens
        chunks: dict[int, Chunk] = {}
        for index, proposal in enumerate(proposals):
            stop = proposal.chunk.stop + len(proposal.tokens)
            if stop > limits.context or not budget:
                continue
            state, tokens = self._next_input(proposal, budget)
            if not tokens or not self._cache.allocate(state, len(tokens)):
                continue
            if proposal.tokens:
                self._sequences[proposal.chunk.seq].fork_tokens += tokens
            budget -= len(tokens)
            caught_up = state.length + len(tokens) == stop
            own = [_within(params[index], limits.vocab_size)] if caught_up else []
            known = [min(token, limits.vocab_size - 1) for token in tokens]
            chunks[index] = Chunk(state, state.length, known, own)
        proposed: list[SampleOutput | None] = [None] * len(proposals)
        outputs = launch_step(self._backend, self.store, [*chunks.values()])() if chunks else []
        assert outputs is not None, "a draft model is never interrupted"
        for (index, chunk), samples in zip(chunks.items(), outputs, strict=True):
            self.store.commit(chunk.state, len(chunk.tokens))
            for sample in samples:
                valid = sample.token < limits.target_vocab_size
                proposed[index] = sample if valid else SampleOutput(ALL_BANNED)
        return proposed

    def release_finished(self) -> None:
        for seq in [it for it in self._sequences if not (it.state and it.state.length)]:
            sequence = self._sequences.pop(seq)
            if sequence.fork:
                self.store.release(sequence.fork)
            self._cache.cache_prefix(sequence.request.key.extended(seq.tokens), sequence.state)
            self.store.release(sequence.state)

    def close(self) -> None:
        self._cache.close()
        self._backend.close()

    def _sequence(self, proposal: Proposal) -> _DraftSequence:
        """The draft model's sequence, advanced over the last step's accepted tokens."""
        request, seq, length = proposal.chunk.request, proposal.chunk.seq, proposal.chunk.start
        if (sequence := self._sequences.get(seq)) is None:
            self.release_finished()
            state = self._cache.lookup_or_read(request.key.extended(seq.tokens).prefix(length))
            sequence = self._sequences[seq] = _DraftSequence(request, state)
        if fork := sequence.fork:
            agreed = start = sequence.state.length
            actual = request.tokens(seq, start, length)
            for token, drafted in zip(actual, sequence.fork_tokens, strict=False):
                if token != drafted:
                    break
                agreed += 1
            if agreed > start and self.store.can_rewind(fork, agreed):
                self.store.release(sequence.state)
                sequence.state = self.store.fork(fork, agreed)
            self.store.release(fork)
            sequence.fork, sequence.fork_tokens = None, []
        return sequence

    def _next_input(self, proposal: Proposal, budget: int) -> tuple[SequenceState, list[int]]:
        chunk = proposal.chunk
        if proposal.tokens:
            sequence = self._sequences[chunk.seq]
            sequence.fork = sequence.fork or self.store.fork(sequence.state)
            return sequence.fork, proposal.tokens[-1:]
        state = self._sequence(proposal).state
        stop = min(chunk.stop, state.length + budget)
        return state, chunk.request.tokens(chunk.seq, state.length, stop)


def _within(params: SampleParams, vocab_size: int) -> SampleParams:
    """Without the ids that the draft model's vocabulary lacks."""
    changes: dict[str, Any] = {}
    for name in ("repeated", "biased", "allowed"):
        if (ids := getattr(params, name)) is not None and not (known := ids < vocab_size).all():
            changes[name] = ids[known]
            if name == "biased" and params.biases is not None:
                changes["biases"] = params.biases[known]
    return replace(params, **changes) if changes else params
