"""Runs chunks of sequences as one ragged batch. Every graph of every model steps here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from unpad.arrays import Floats
from unpad.backends.base import Backend, SampleOutput, SampleParams
from unpad.decoding.prompt_scorer import NO_SAMPLE
from unpad.engine.images import PromptImages
from unpad.engine.request import EngineRequest
from unpad.models.pooling import HIDDEN
from unpad.ragged import NOWHERE, ImageRows, Indices, PageTable, RaggedBatch, StateMap, indices
from unpad.state import SequenceState, StateStore

# Waits for a step, and returns each chunk's samples; None if the step was interrupted.
Wait = Callable[[], list[list[SampleOutput]] | None]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, for which the KV cache is allocated."""

    state: SequenceState
    start: int  # the position of the first token
    tokens: list[int]
    params: Sequence[SampleParams]  # for the last rows; the others get no logits
    images: PromptImages | None = field(default=None, kw_only=True)  # of the prompt
    adapter: int = field(default=NOWHERE, kw_only=True)

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft_tokens(self) -> int:
        """How many of the last tokens may be rejected."""
        return 0

    @property
    def pooled(self) -> range:
        """The positions whose hidden states are wanted. A chunk that has some has no params."""
        return range(0)


def launch_step(
    backend: Backend,
    store: StateStore,
    chunks: Sequence[Chunk],
    graph: str = "main",
    *,
    overlapped: bool = False,
    sources: PageTable | None = None,
    images: ImageRows | None = None,
) -> Wait:
    """`sources` has the encoder's keys and values for each chunk."""
    output_rows: list[int] = []
    replay_rows: list[int] = []
    params: list[SampleParams] = []
    stop = 0
    for chunk in chunks:
        stop += len(chunk.tokens)
        output_rows += range(stop - len(chunk.params), stop)
        params += chunk.params
        if pooled := chunk.pooled:
            output_rows += range(stop - chunk.stop + pooled.start, stop - chunk.stop + pooled.stop)
            params += [NO_SAMPLE] * len(pooled)
        # The last row is never replayed: if it is accepted, the step's own state is right.
        replay_rows += range(stop - 1 - chunk.draft_tokens, stop - 1)
    batch = RaggedBatch.of([it.tokens for it in chunks], [it.start for it in chunks], output_rows)
    if (rotary := _rotary(chunks, batch)) is not None or images:
        batch = replace(batch, images=images, rotary=rotary)
    batch = _with_adapters(batch, [it.adapter for it in chunks])
    state = store.map([it.state for it in chunks], replay_rows)
    if sources:
        state = replace(state, tables=(*state.tables, sources))
    if not any(it.params for it in chunks):
        params = []  # the LM head runs on all the output rows, or on none
    wait = backend.launch(graph, batch, state, params, overlapped=overlapped)

    def samples_by_chunk() -> list[list[SampleOutput]] | None:
        if (output := wait()).interrupted:
            return None
        by_chunk, row = [], 0
        for chunk in chunks:
            pooled = len(chunk.pooled)
            rows = slice(row, row := row + len(chunk.params) + pooled)
            hidden = [SampleOutput(0, hidden=output.outputs[HIDDEN][rows])] if pooled else None
            by_chunk.append(hidden or output.samples[rows])
        return by_chunk

    return samples_by_chunk


def _with_adapters(batch: RaggedBatch, adapters: list[int]) -> RaggedBatch:
    return replace(batch, adapters=indices(adapters)) if max(adapters) != NOWHERE else batch


def _rotary(chunks: Sequence[Chunk], batch: RaggedBatch) -> Indices | None:
    rotary = None
    for index, chunk in enumerate(chunks):
        if chunk.images and chunk.images.has_rotary:
            rotary = np.repeat(batch.positions[:, None], 3, 1) if rotary is None else rotary
            own = rotary[batch.offsets[index] : batch.offsets[index + 1]]
            chunk.images.to_rotary(own, chunk.start)
    return rotary


def run_tower_step(backend: Backend, graph: str, batch: RaggedBatch) -> Mapping[str, Floats] | None:
    """The outputs of a graph that keeps no state. None if the step was interrupted."""
    output = backend.launch(graph, batch, StateMap((), indices(()), indices(())), ())()
    return None if output.interrupted else output.outputs


def run_encoder_step(
    backend: Backend, requests: Sequence[EngineRequest], pages: Sequence[Sequence[int]]
) -> bool:
    """Writes each source's keys and values to its pages, or else pools its hidden states. False if
    the step was interrupted."""
    footprint, sources = backend.footprint, [it.source for it in requests if it.source]
    assert footprint.encoder
    output_rows: list[int] = []
    start = 0
    for request, source in zip(requests, sources, strict=True):
        wanted = request.pooler.wanted if request.pooler else range(0)
        output_rows += range(start + wanted.start, start + wanted.stop)
        start += len(source.tokens)
    inputs = {
        name: np.concatenate([it.inputs[name] for it in sources]) for name in sources[0].inputs
    }
    batch = RaggedBatch.of([it.tokens for it in sources], None, output_rows, inputs)
    batch = _with_adapters(batch, [it.adapter for it in requests])
    tables = [PageTable.unused(len(sources)) for _ in footprint.windows]
    tables += [PageTable.of(pages)] if footprint.encoder.source_page_bytes else []
    state = StateMap(tuple(tables), indices(()), indices(()))
    if (output := backend.launch(footprint.encoder.graph, batch, state, ())()).interrupted:
        return False
    start = 0
    for pooler in filter(None, (it.pooler for it in requests)):
        pooler.add(output.outputs[HIDDEN][start : (start := start + len(pooler.wanted))])
    return True
