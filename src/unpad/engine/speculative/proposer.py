"""A sequence's guesses for one step, and what is asked of a drafter that computes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.sampling import DraftOutput, Sampling
from unpad.engine.scheduler import Chunk
from unpad.engine.speculative.acceptance import AcceptanceRate


@dataclass(eq=False, slots=True)
class Proposal:
    chunk: Chunk  # of one row: the sequence's last token, at position chunk.state.length
    policy: Sampling
    written: int  # tokens of output before this step
    odds: AcceptanceRate
    computed: bool = False  # by a guesser, and not looked up
    guessed: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)  # of each guess, for its odds
    chances: list[float] = field(default_factory=list)  # that it and all before it are right
    foresight: DraftOutput | None = None

    @property
    def last(self) -> int:
        return self.chunk.branch.tokens[self.written - 1]

    def chance_with(self, kind: int) -> float:
        return self.odds.rates[kind] * (self.chances[-1] if self.chances else 1)

    def add(self, token: int, kind: int) -> None:
        self.chances.append(self.chance_with(kind))
        self.guessed.append(token)
        self.kinds.append(kind)

    def look_ahead(self) -> DraftOutput:
        self.foresight = self.foresight or self.policy.look_ahead(self.chunk.index)
        return self.foresight


class Proposer(Protocol):
    """A network that guesses one token at a time. Only the engine's thread calls it."""

    cost: float  # of one round of guesses, in plain steps of the model, until that is measured

    def backlog(self, proposal: Proposal) -> int:
        """Earlier tokens that it would have to compute before it could guess."""

    def guess(
        self, proposals: Sequence[Proposal], readouts: Sequence[SampleParams]
    ) -> Sequence[SampleOutput | None]:
        """The token after each one's `last` and `guessed`; None where it has no guess this step.

        Within a step, each call has some of the last call's proposals. The model's pages are
        reserved, and the sequence's own, for `last` and `guessed`.
        """

    def sweep(self) -> None:
        """Lets go of what it holds for sequences that have ended."""

    def close(self) -> None: ...
