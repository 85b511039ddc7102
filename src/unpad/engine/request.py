"""A request as the engine receives it, and the scheduler's record of its progress."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from unpad.arrays import Floats
from unpad.backends.base import SampleOutput
from unpad.decoding.policy import Policy
from unpad.decoding.pooler import Pooler
from unpad.decoding.prompt_scorer import PromptScorer
from unpad.engine.images import PromptImage, PromptImages
from unpad.ragged import NOWHERE
from unpad.state import PrefixKey, SequenceState
from unpad.state.disk import Restore


@dataclass(frozen=True)
class Source:
    """What an encoder reads."""

    tokens: list[int]
    inputs: Mapping[str, Floats] = field(default_factory=dict)  # the graph's, a row for each token


@dataclass(eq=False)
class Admission:
    """What any thread may read of a request that has started."""

    cached_tokens: int | None = None


@dataclass(frozen=True, eq=False)
class EngineRequest:
    prompt: list[int]  # the decoder's; empty for a model that has none
    policy: Policy | None  # chooses the output tokens; None to prefill only
    scorer: PromptScorer | None = None  # receives logits or logprobs of the prompt's tokens
    width: int = 1  # the most sequences that it has at once
    streamed: bool = False  # the listener hears of each step
    snapshot_hints: tuple[int, ...] = ()  # lengths at which a later prompt may diverge from this
    resumable: bool = False  # when the policy ends it, it pauses until Engine.resume or cancel
    namespace: bytes = b""  # see PrefixKey
    source: Source | None = None  # for a model with an encoder
    pooler: Pooler | None = None  # receives the hidden states of the prompt, or else of the source
    images: tuple[PromptImage, ...] = ()  # in the prompt's order
    adapter: int = NOWHERE  # its place in Model.adapters; the namespace must tell adapters apart
    admission: Admission = field(default_factory=Admission, init=False)


@dataclass(frozen=True)
class Outcome:
    error: BaseException | None = None
    cached_tokens: int = 0  # of the prompt
    first_token_at: float | None = None  # by time.perf_counter


class Listener(Protocol):
    """Called on the engine's thread, so it must not block. Cancelled requests are not reported."""

    def on_step(self, request: EngineRequest) -> None:
        """A streamed request has new tokens."""

    def on_end(self, request: EngineRequest, outcome: Outcome) -> None:
        """The request has finished, failed or paused."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Seq:
    """One of a request's sequences: the prompt, then output tokens of its own."""

    tokens: list[int] = field(default_factory=list)  # the output
    state: SequenceState | None = None  # None while waiting, and after the sequence ends
    sample: SampleOutput | None = None  # of its last row, until every sequence has one


@dataclass(eq=False, slots=True)
class Caller:
    """The requests of one listener, which get one share of steps and memory between them."""

    listener: Listener
    requests: int = 0  # that the scheduler knows
    queued_at: int = 0  # its arrival, or its latest admission, by the scheduler's count of both
    steps: int = 0  # in which it has decoded
    # When it last had a turn beside other callers, by FairShare's count.
    decoded_at: int = 0
    prefilled_at: int = 0
    encoded_at: int = 0  # its last turn in a step of the vision tower, by the Tower's count
    brief_steps: int = 0  # after an interruption: how many more steps must not be long


@dataclass(eq=False)
class RequestState:
    """Only the scheduler and its prefix policy write this."""

    spec: EngineRequest
    key: PrefixKey  # of the prompt
    caller: Caller
    images: PromptImages | None = None
    seqs: list[Seq] = field(default_factory=lambda: [Seq()])
    running: bool = False
    admitted_at: int = 0  # as Caller.queued_at
    rank: int = 0  # how many of its caller's running requests are older
    overtook: bool = False  # it was admitted past a request that was waiting for memory
    lent_at: int = 0  # `progress`, when it last gave way to another caller's request
    first_token_at: float | None = None
    may_draft: bool = True
    error: Exception | None = None  # of its policy, in the step that is being run
    snapshots: list[int] = field(default_factory=list)  # planned lengths, ascending
    restore: Restore | None = None  # from the disk; until it is read, the request's state is empty
    restored: list[Restore] = field(default_factory=list)  # those that have ended
    # A running request that is prefilling a prefix of this one, and the length to wait for.
    leader: "tuple[RequestState, int] | None" = None

    @property
    def prompt_length(self) -> int:
        return len(self.spec.prompt)

    @property
    def computed(self) -> int:
        """Tokens in the KV cache of the first sequence, which prefills for all of them."""
        state = self.seqs[0].state
        return state.length if state else 0

    @property
    def prefilling(self) -> bool:
        return self.computed < len(self.spec.prompt)

    @property
    def progress(self) -> int:
        """In tokens. Recomputing an output does not count."""
        return self.computed if self.prefilling else self.length(self.seqs[0])

    def length(self, seq: Seq) -> int:
        return len(self.spec.prompt) + len(seq.tokens)

    def tokens(self, seq: Seq, start: int, stop: int) -> list[int]:
        prompt = self.spec.prompt
        if start >= len(prompt):
            return seq.tokens[start - len(prompt) : stop - len(prompt)]
        return prompt[start:stop] + seq.tokens[: max(stop - len(prompt), 0)]
