"""The interface between the engine, which holds no tensors, and a back end, which holds all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Floats
from unpad.backends.encoders import EncoderLimits
from unpad.graph import Graph, ops
from unpad.ragged import Indices, RaggedBatch, Replay, StateMap


@dataclass(frozen=True, slots=True)
class SampleParams:
    """What the sampler does with one row's logits. Its stages run in the order of the fields."""

    # These three see the model's own distribution, before penalties, temperature and filters.
    keep_logits: bool = False
    logprobs: int | None = None  # return the token's, and those of this many top tokens
    target: int | None = None  # score this token instead of choosing one, and stop here

    normalise: bool = False  # apply log-softmax first, as beam search does
    repeated: Indices | None = None  # the distinct ids that the repetition penalty applies to
    repetition_penalty: float = 1.0
    biased: Indices | None = None  # an id may come more than once
    biases: Floats | None = None  # added; -inf bans
    allowed: Indices | None = None  # ascending; every other id is banned
    # If the ids from this one on are together likelier than any other id, the others are banned.
    timestamps_from: int | None = None
    renormalise: bool = False  # apply log-softmax to what is left

    temperature: float = 0.0  # 0 is greedy: no filters, and ties go to the lowest id
    top_k: int = 0  # 0 keeps all; ties with the k-th stay
    top_p: float = 1.0
    min_p: float = 0.0
    keep_at_least: int = 1  # tokens that pass the three filters regardless
    draw: float = 0.0  # uniform in [0, 1): picks the token by inverse CDF, in order of id

    # Return this many top ids with their scores instead of one token. With a temperature they are
    # ranked with Gumbel noise seeded by `draw`, which samples without replacement.
    candidates: int = 0
    # Several draws instead of one: the candidates are then an independent sample for each.
    draws: NDArray[np.float64] | None = None


@dataclass(frozen=True, slots=True)
class TopK:
    """Ids, best first. Fewer than k if the rest are banned."""

    ids: Indices
    scores: Floats
    keys: Floats  # the sort keys: the scores, plus any noise

    def as_dict(self) -> dict[int, float]:
        return dict(zip(self.ids.tolist(), self.scores.tolist(), strict=True))


# Error codes in SampleOutput.token.
NOT_FINITE = -1  # the logits hold NaN or infinity
ALL_BANNED = -2


@dataclass(frozen=True, slots=True)
class SampleOutput:
    """The sampler's result for one row."""

    token: int
    logprob: float | None = None
    top_logprobs: TopK | None = None
    candidates: TopK | None = None
    candidate_logprobs: Floats | None = None  # if logprobs were asked for as well
    logits: Floats | None = None
    hidden: Floats | None = None  # in place of a sample: the rows that a chunk's pooler asked for


@dataclass(frozen=True, slots=True)
class StepOutput:
    samples: list[SampleOutput]  # one for each SampleParams
    interrupted: bool = False  # then there are no samples
    outputs: Mapping[str, Floats] = field(default_factory=dict)  # output rows x width each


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
    on_device: bool = False  # these are bytes of GPU memory; host memory is not counted
    replay_row_bytes: int = 0  # the inputs of all recurrent ops, for one row
    encoder: EncoderLimits | None = None
    row_bytes: int = 0  # of `compute`, for each token of a step; only a GPU's plan reads it

    def with_encoder(self, encoder: EncoderLimits | None) -> "Footprint":
        """Takes an encoder's cache groups, which are the last, out of the sequences' groups."""
        if encoder is None:
            return self
        *page_bytes, step_page_bytes = self.page_bytes
        if encoder.graph != "main":
            encoder = replace(encoder, source_page_bytes=page_bytes.pop())
        return replace(
            self,
            compute=self.compute + encoder.step_pages * step_page_bytes,
            page_bytes=tuple(page_bytes),
            windows=self.windows[: len(page_bytes)],
            encoder=encoder,
        )


Fill = Callable[[memoryview], None]


class StateAccess(Protocol):
    """Pages and slots as bytes. Pools are numbered as cache groups are, and slots come last.

    Any thread may read a unit that no step writes, or write one that no step uses. It keeps the
    pools' memory alive.
    """

    identity: str  # all about the back end and its graph that the bytes depend on

    def read(self, pool: int, unit: int) -> Iterator[memoryview]:
        """The unit's bytes, in pieces."""

    def write(self, pool: int, unit: int, fill: Fill) -> None:
        """Calls `fill` with a buffer for each of those pieces, in order."""


class Backend(Protocol):
    """Created from a model without reading its weights. One thread at a time runs its steps."""

    footprint: Footprint
    description: str  # one line
    batch_invariant: bool  # a row's logits are the same bits in any batch
    overlaps: bool  # `launch` returns before the step has run, and takes `overlapped`
    seconds: float  # spent running steps, so far
    padding_rows: int  # computed only to fill a CUDA graph's batch, so far

    @property
    def failure(self) -> str | None:
        """Why no more steps can run, if that is so. Any thread may ask."""

    def check_device(self) -> None:
        """Raises now what `load` would, if the device is missing or cannot be used."""

    def load(self, pages: Sequence[int], slots: int, context: int, replay_rows: int = 0) -> None:
        """Reads the weights, and reserves each cache group's pages, slots and the replay buffer.

        `pages` ends with those for sources, if the model is an encoder-decoder.
        """

    def launch(
        self,
        graph: str,
        batch: RaggedBatch,
        state: StateMap,
        params: Sequence[SampleParams],
        *,
        overlapped: bool = False,
    ) -> Callable[[], StepOutput]:
        """Starts a step of one of the model's graphs. Returns a function that waits for it.

        `state` has a page table for each entry of `load`'s pages, whichever graph uses it.
        `params` has an entry for each output row, or none if only named outputs are wanted. An
        `overlapped` step takes its input tokens from the graph's previous step, not from the batch.
        """

    def replay(self, replays: Sequence[Replay]) -> None:
        """Recomputes the main graph's recurrent state without rejected draft tokens."""

    def state_access(self) -> StateAccess:
        """After `load`, for a model with no encoder, on one device."""

    def interrupt(self, wanted: bool = True) -> None:
        """From any thread: ends main and encoder steps early, until called with False."""

    def close(self) -> None: ...


def batch_checker(graph: Graph) -> Callable[[RaggedBatch], None]:
    """The function raises ValueError if a batch does not fit the graph's inputs or attention."""
    widths = {name: value.width for name, value in graph.inputs.items()}
    full_attention = has_full_attention(graph)

    def check(batch: RaggedBatch) -> None:
        if batch.inputs.keys() != widths.keys():
            raise ValueError(f"the graph's inputs are {[*widths]}, not {[*batch.inputs]}")
        for name, x in batch.inputs.items():
            shape = len(batch.tokens), widths[name]
            if not isinstance(x, np.ndarray) or x.dtype != np.float32 or x.shape != shape:
                found = f"{x.dtype} {x.shape}" if isinstance(x, np.ndarray) else type(x).__name__
                raise ValueError(f"the input {name!r} must be a float32 {shape} array, not {found}")
        if full_attention and batch.positions[batch.offsets[:-1]].any():
            raise ValueError("full attention needs each sequence whole in one step")

    return check


def has_full_attention(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Attend) and node.op.kind == "full" for node in graph.nodes)
