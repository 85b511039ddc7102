"""A step's indices on the device. They are uploaded as one array, each part 16-byte aligned."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from unpad.backends.torch.device import Device
from unpad.graph import Rows
from unpad.ragged import Indices, RaggedBatch, StateMap, indices

TILE_ROWS = 64  # the most queries in one tile of prefill attention
_SHORTEST_TILED_RUN = 5


@dataclass(frozen=True)
class RowSet:
    """The rows of a value: all of the step's tokens, or its outputs."""

    positions: Tensor
    sequences: Tensor
    singles: Tensor  # the rows that use the decode attention kernel
    tiles: Tensor  # first row, length, first row, length... of the prefill attention tiles
    rotary: Tensor | None = None  # as in RaggedBatch
    images: tuple[Tensor, Tensor] | None = None  # the image rows among these, and their features
    visible: Tensor | None = None  # the last position that each row sees, within pictures
    adapters: Tensor | None = None  # each row's, or NOWHERE; None if no row has one


@dataclass(frozen=True)
class Table:
    """As ragged.PageTable. A padding row's page is NOWHERE, so it writes and reads nothing."""

    pages: Tensor
    offsets: Tensor
    lengths: Tensor | None = None


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    offsets: Tensor
    output_rows: Tensor | None  # None if every row is an output
    rows: dict[Rows, RowSet]
    tables: tuple[Table, ...]
    sources: Tensor
    targets: Tensor  # NOWHERE for a padding row
    context: int  # an upper bound on the lengths of the sequences and of their sources
    static: bool = False  # for a CUDA graph: its kernels and shapes depend only on its bucket
    unbucketed: bool = False  # the benchmarks' baseline: every row reads `context` keys
    replay_rows: Tensor | None = None  # as in ragged.StateMap; None for none
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # RaggedBatch.inputs, on the device

    @property
    def decodes(self) -> bool:
        """Only a hint for block sizes: a static step's sequences may have several rows, or none."""
        return len(self.tokens) == len(self.offsets) - 1


def aligned_spans(sizes: Iterable[int]) -> list[slice]:
    """Where parts of these sizes lie in the one array."""
    spans, start = [], 0
    for size in sizes:
        spans.append(slice(start, start + size))
        start += -(-size // 4) * 4
    return spans


def ragged_step(batch: RaggedBatch, state: StateMap, device: Device) -> Step:
    """An eager step, without padding."""
    lengths = np.diff(batch.offsets)
    sequences = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    outputs = batch.output_rows
    arrays = [
        *_row_set(batch.positions, sequences),
        *_row_set(batch.positions[outputs], sequences[outputs]),
        *(batch.tokens, batch.offsets, outputs, state.source_slots, state.target_slots),
        *(array for it in state.tables for array in (it.pages, it.offsets, it.lengths)),
    ]
    spans = aligned_spans(map(len, arrays))
    packed = np.zeros(spans[-1].stop, np.int32)
    for span, array in zip(spans, arrays, strict=True):
        packed[span] = array
    whole = device.upload(packed)
    parts = [whole[span] for span in spans]
    tokens, offsets, output_rows, sources, targets, *tables = parts[8:]
    rows = {
        kind: RowSet(parts[at], parts[at + 1], parts[at + 2], parts[at + 3])
        for kind, at in ((Rows.TOKENS, 0), (Rows.OUTPUTS, 4))
    }
    if batch.images or batch.rotary is not None:
        chosen = {Rows.TOKENS: indices(range(len(batch.tokens))), Rows.OUTPUTS: outputs}
        rows = {kind: _with_images(it, batch, chosen[kind], device) for kind, it in rows.items()}
    if (adapters := batch.adapters) is not None:
        owners = {Rows.TOKENS: sequences, Rows.OUTPUTS: sequences[outputs]}
        for kind, own in owners.items():
            rows[kind] = replace(rows[kind], adapters=device.upload(adapters[own]))
    sources_seen = (int(table.lengths.max(initial=0)) for table in state.tables)
    return Step(
        tokens,
        offsets,
        None if len(outputs) == len(tokens) else output_rows,
        rows,
        tuple(map(Table, tables[::3], tables[1::3], tables[2::3])),
        sources,
        targets,
        context=max([int(batch.positions.max()) + 1, *sources_seen]),
        replay_rows=device.upload(state.replay_rows) if len(state.replay_rows) else None,
        inputs={name: device.upload(x) for name, x in batch.inputs.items()},
    )


def _with_images(rows: RowSet, batch: RaggedBatch, chosen: Indices, device: Device) -> RowSet:
    """`chosen` has the number in the batch of each of the rows."""
    if batch.rotary is not None:
        rows = replace(rows, rotary=device.upload(batch.rotary[chosen]))
    if not (images := batch.images):
        return rows
    _, ours, theirs = np.intersect1d(chosen, images.rows, True, return_indices=True)
    features = device.upload(images.features[theirs])
    rows = replace(rows, images=(device.upload(indices(ours)), features))
    if images.visible is None:
        return rows
    visible = batch.positions[chosen]
    visible[ours] = images.visible[theirs]
    return replace(rows, visible=device.upload(visible))


def _row_set(positions: Indices, sequences: Indices) -> tuple[Indices, ...]:
    firsts = np.flatnonzero(np.diff(sequences, prepend=-1))
    lengths = np.diff(firsts, append=len(sequences))
    tiled = lengths >= _SHORTEST_TILED_RUN
    tiles = [
        (row, min(TILE_ROWS, first + length - row))
        for first, length in zip(firsts[tiled].tolist(), lengths[tiled].tolist(), strict=True)
        for row in range(first, first + length, TILE_ROWS)
    ]
    tiles.sort(key=lambda tile: -positions[tile[0]])  # the tiles with the most keys launch first
    singles = np.flatnonzero(np.repeat(~tiled, lengths)).astype(np.int32)
    return positions, sequences, singles, np.array(tiles, np.int32).ravel()
