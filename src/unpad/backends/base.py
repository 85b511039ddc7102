"""The seam between the engine, which holds no tensors, and a back end, which holds them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Floats
from unpad.ragged import Indices, RaggedBatch, Replay, StateMap


@dataclass(frozen=True, slots=True)
class SampleParams:
    """What to make of one row's logits. The stages run in the order of the fields."""

    # Logits and log-probabilities under the model itself, before any of the changes below.
    keep_logits: bool = False
    logprobs: int | None = None  # that of the token, and this many of the likeliest
    target: int | None = None  # the token is given, and nothing below applies

    normalise: bool = False  # go on with log-probabilities, not logits, as beam search does
    repeated: Indices | None = None  # distinct ids; divided by the penalty, or times it if below 0
    repetition_penalty: float = 1.0
    biased: Indices | None = None  # an id may come more than once
    biases: Floats | None = None  # added; -inf bans
    allowed: Indices | None = None  # ascending; every other id is banned

    temperature: float = 0.0  # 0 takes the highest score, the lowest id of equals, unfiltered
    top_k: int = 0  # 0 keeps all; ties with the k-th stay
    top_p: float = 1.0
    min_p: float = 0.0
    keep_at_least: int = 1  # whatever the three filters say
    draw: float = 0.0  # in [0, 1): takes the id at this share of the mass, in order of id

    # Returns this many best ids with their scores in place of one token. With a temperature, best
    # means by score plus Gumbel noise seeded by `draw`: a sample without replacement.
    candidates: int = 0
    # Or, in place of `draw`, several: the candidates are then one independent sample for each.
    draws: NDArray[np.float64] | None = None


@dataclass(frozen=True, slots=True)
class TopK:
    """Ids, best first. There are fewer than were asked for if the rest are banned."""

    ids: Indices
    scores: Floats
    keys: Floats  # what they are ranked by: the scores, plus any noise


# In place of a token.
NOT_FINITE = -1  # the logits hold NaN or infinity
ALL_BANNED = -2


@dataclass(frozen=True, slots=True)
class SampleOutput:
    """The answer to a Readout."""

    token: int
    logprob: float | None = None
    likeliest: TopK | None = None
    candidates: TopK | None = None
    candidate_logprobs: Floats | None = None  # if logprobs were asked for as well
    logits: Floats | None = None


@dataclass(frozen=True)
class Footprint:
    """What a back end needs, in bytes, known before any weight is read."""

    weights: int
    compute: int
    page_bytes: tuple[int, ...]  # per cache group
    windows: tuple[int | None, ...]  # per cache group
    slot_bytes: int  # 0 without recurrent state
    available: int  # free memory where the back end runs
    runtime: int = 0  # what its libraries take
    on_device: bool = False  # all of this is a GPU's memory, so the host's use does not count
    replay_row_bytes: int = 0  # the inputs of all recurrent ops, for one row


class Backend(Protocol):
    """Made from a model without reading its weights. One thread at a time calls run."""

    footprint: Footprint
    description: str  # one line
    seconds: float  # spent running steps, so far

    def load(self, pages: Sequence[int], slots: int, context: int, replay_rows: int = 0) -> None:
        """Reads the weights, and reserves pages for each cache group, slots, and the ring."""

    def run(
        self, batch: RaggedBatch, state: StateMap, readouts: Sequence[SampleParams]
    ) -> list[SampleOutput] | None:
        """One step, with a readout for each output row. None if it was interrupted."""

    def replay(self, replays: Sequence[Replay]) -> None:
        """Takes rejected drafts out of recurrent state. It cannot be interrupted."""

    def interrupt(self, wanted: bool = True) -> None:
        """From any thread: makes steps end as soon as they can, until called with False."""

    def close(self) -> None: ...


@runtime_checkable
class AsyncBackend(Protocol):
    """A back end whose steps can run while the host works on."""

    overlaps: bool
    filler_rows: int  # added to fill buckets, so far

    def start(
        self,
        batch: RaggedBatch,
        state: StateMap,
        readouts: Sequence[SampleParams],
        *,
        fed: bool = False,
    ) -> Callable[[], list[SampleOutput]]:
        """Queues a step, and returns what waits for its readings.

        With `fed`, its tokens are not the batch's but those that the step before it chooses.
        """
