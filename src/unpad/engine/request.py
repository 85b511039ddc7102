"""A prompt, the policy that continues it, and how far its sequences have come."""

from collections.abc import Callable
from dataclasses import dataclass, field

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.policy import Extension, Policy
from unpad.engine.speculative.acceptance import AcceptanceRate
from unpad.engine.speculative.ngram import NgramProposer
from unpad.state import SequenceState


@dataclass(frozen=True, slots=True)
class DraftState:
    """What drafting has learned of one sequence."""

    lookup: NgramProposer | None
    lookup_odds: AcceptanceRate
    guess_odds: AcceptanceRate


@dataclass(eq=False, slots=True)
class Seq:
    """One sequence: the request's prompt, then tokens of its own."""

    tokens: list[int] = field(default_factory=list)
    state: SequenceState | None = None  # None until admitted, and after preemption
    reading: SampleOutput | None = None  # of its last token, while it waits for the round to end
    track: DraftState | None = None


@dataclass(eq=False)
class Request:
    prompt: list[int]
    policy: Policy | None  # None only reads the prompt
    # What to read at each position of the prompt. With a policy, the last position is the policy's.
    prompt_readout: Callable[[int], SampleParams] | None = None
    width: int = 1  # the most sequences that it will have at once
    streamed: bool = False  # someone watches each token arrive
    # Lengths at which a later prompt is likely to part from this one.
    checkpoints: list[int] = field(default_factory=list)
    # Where it would end, it pauses: its caller sets `moves` and submits it again, or cancels it.
    pauses: bool = False
    moves: list[Extension] = field(default_factory=list)
    # Called once for each submission, on the engine's thread, unless the request is cancelled.
    on_end: Callable[[BaseException | None], None] | None = None

    prompt_readings: list[SampleOutput] = field(default_factory=list)
    cached_tokens: int | None = None  # known once it is admitted
    first_token_at: float | None = None  # by time.perf_counter
    cancelled: bool = False

    # The scheduler's own.
    branches: list[Seq] = field(default_factory=lambda: [Seq()])
    key: bytes = b""  # the prompt, as the prefix cache knows it
    running: bool = False
    drafts: bool = True
    leader: "tuple[Request, int] | None" = None  # who is computing its prefix, and how much of it

    def tokens(self, branch: Seq, start: int, stop: int) -> list[int]:
        length = len(self.prompt)
        if start >= length:
            return branch.tokens[start - length : stop - length]
        return self.prompt[start:stop] + branch.tokens[: max(stop - length, 0)]

    @property
    def computed(self) -> int:
        """Tokens of the first sequence, which alone computes the prompt."""
        state = self.branches[0].state
        return state.length if state else 0

    @property
    def positions_to_read(self) -> range:
        """The prompt's positions that still lack their reading."""
        stop = len(self.prompt) - bool(self.policy) if self.prompt_readout else 0
        return range(len(self.prompt_readings), stop)
