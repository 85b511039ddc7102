"""Decode with CUDA graphs: one for each bucket of batch size and context length.

The bucket is chosen on the host. All graphs share one input buffer of indices, one result buffer
and one memory pool. Which rows form a sequence is an input too, so the same graphs verify drafts.
On a CPU the same static steps run without being captured.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, product
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from unpad.backends.torch.capture import GraphCapturer
from unpad.backends.torch.device import Device
from unpad.backends.torch.steps import RowSet, Step, Table, aligned_spans
from unpad.config import EngineConfig
from unpad.graph import Rows
from unpad.options import Default
from unpad.ragged import (
    NOWHERE,
    Indices,
    PageTable,
    RaggedBatch,
    Replay,
    StateMap,
    indices,
    pages_for,
)

MAX_ROWS = 512  # in a larger step, kernel launch overhead no longer matters
_LONGEST_DRAFT_RUN = 17  # a token and its draft, and one more where a draft model catches up

Key = TypeVar("Key", bound=Hashable)


class GraphCache(Generic[Key]):
    def __init__(self, capturer: GraphCapturer, limit: int) -> None:
        self.limit = limit
        # Least recently used first. On a CPU there is no graph.
        self.entries: OrderedDict[Key, torch.cuda.CUDAGraph | None] = OrderedDict()
        self._capturer = capturer

    def launch(self, key: Key, compute: Callable[[], None]) -> None:
        """For one key, `compute` must always launch the same kernels on the same buffers."""
        if self._capturer.failed:  # steps keep their buckets' shapes, as other ranks expect
            self.limit = 0
            self.entries.clear()
        if key in self.entries:
            self.entries.move_to_end(key)
            graph = self.entries[key]
            return graph.replay() if graph else compute()
        # The first run compiles the kernels, and keeps the device busy during the capture.
        compute()
        if self.limit:
            self.entries[key] = self._capturer.capture(compute)
        while len(self.entries) > self.limit:
            self.entries.popitem(last=False)


class Bucket(NamedTuple):
    rows: int
    context: int
    adapted: bool = False  # some row has an adapter
    saves: bool = False  # recurrent ops save draft rows in the replay buffer


def row_bucket(rows: int) -> int:
    """1, 2, 4, 8, then multiples of 8 up to 64, of 16 up to 128, and so on."""
    step = 1 << (rows - 1).bit_length()
    step = step if rows <= 8 else max(step // 8, 8)
    return -(-rows // step) * step


def row_buckets(max_rows: int) -> list[int]:
    return sorted({min(row_bucket(rows), max_rows) for rows in range(1, max_rows + 1)})


@dataclass(frozen=True)
class Buckets:
    size: int  # contexts are its multiples; or if it is the Default, they double from it
    context: int
    max_rows: int
    windows: tuple[int | None, ...]
    splits: Callable[[int, int], int]  # all that attention's launch takes from rows and context
    rotary: bool = False  # the model has M-RoPE
    adapters: bool = False  # the model has some
    replay_rows: int = 0  # of the replay buffer

    def of(self, rows: int, longest: int) -> Bucket:
        """`longest` is the length of the longest sequence, with its new token."""
        rows, context = min(row_bucket(rows), self.max_rows), self._round_up(longest)
        if not self.windows:  # without attention, the length of a sequence changes nothing
            return Bucket(rows, 0)
        same_launch = self.splits(rows, context) == self.splits(rows, self.context)
        return Bucket(rows, self.context if same_launch and self._doubles else context)

    def smallest_first(self) -> Iterator[Bucket]:
        seen, context, counts = set(), 0, row_buckets(self.max_rows)
        kinds = sorted({False, self.adapters}), sorted({False, self.replay_rows > 0})
        while context < (self.context if self.windows else 1):
            context = self._round_up(context + 1)
            for rows, adapted, saves in product(counts, kinds[0], kinds[1]):
                bucket = self.of(rows, context)._replace(adapted=adapted, saves=saves)
                if bucket not in seen and (rows > 1 or not saves):
                    seen.add(bucket)
                    yield bucket

    def spans(self, rows: int) -> list[slice]:
        """In the index buffer: tokens, positions, rotary positions, saved rows, each row's sequence
        and adapter, the sequences' offsets and slots, and each page table's offsets. The pages of
        all tables follow, so that only those in use are uploaded."""
        by_row = [rows, rows, 3 * rows * self.rotary, min(rows, self.replay_rows), rows, rows]
        by_sequence = [rows + 1, rows, rows, *[rows + 1] * len(self.windows)]
        return aligned_spans([*by_row, *by_sequence, 0])

    @property
    def _doubles(self) -> bool:
        return isinstance(self.size, Default)

    def _round_up(self, longest: int) -> int:
        multiple = -(-longest // self.size)
        multiple = 1 << (multiple - 1).bit_length() if self._doubles else multiple
        return min(multiple * self.size, self.context)


class CudaGraphRunner(GraphCache[Bucket]):
    def __init__(
        self,
        run: Callable[[Step], Tensor],
        result: Tensor,
        buckets: Buckets,
        pool_pages: tuple[int, ...],
        config: EngineConfig,
        device: Device,
        capturer: GraphCapturer,
    ) -> None:
        super().__init__(capturer, config.max_graphs)
        self.buckets = buckets
        self._run = run
        self._result = result
        self._pool_pages = pool_pages
        self._device = device
        self._unbucketed = config.unbucketed
        self._drafts = config.draft not in ("auto", None)
        pages = len(buckets.windows) * buckets.max_rows * (pages_for(buckets.context) + 1)
        size = buckets.spans(buckets.max_rows)[-1].stop + 1 + pages
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        self._arange = torch.arange(buckets.max_rows, dtype=torch.int32, device=device.place)

    def can_run(self, batch: RaggedBatch) -> bool:
        rows, sequences = len(batch.tokens), len(batch.offsets) - 1
        if batch.images or rows > self.buckets.max_rows or len(batch.output_rows) < sequences:
            return False
        if rows == sequences:
            return True
        continues = self._drafts and batch.positions.min() > 0
        return bool(continues and np.diff(batch.offsets).max() <= _LONGEST_DRAFT_RUN)

    def run(self, batch: RaggedBatch, state: StateMap, tokens: Tensor | None) -> tuple[Tensor, int]:
        """The output rows, and the count of padding rows. Any `tokens` replace the batch's."""
        rows = len(batch.tokens)
        longest = self.buckets.context if self._unbucketed else int(batch.positions.max()) + 1
        bucket = self.buckets.of(rows, longest)._replace(
            adapted=batch.adapters is not None,
            saves=bool(self.buckets.replay_rows and len(state.replay_rows)),
        )
        self._upload(bucket.rows, batch, state)
        if tokens is not None:
            self._buffer[: len(tokens)].copy_(tokens)
        self._launch(bucket)
        result = self._result[:rows]
        if len(batch.output_rows) < rows:
            result = result.index_select(0, self._device.upload(batch.output_rows))
        return result, bucket.rows - rows

    def warm_up(self) -> None:
        """Captures up to `max_graphs` graphs, on steps that are all padding."""
        tables = (PageTable.unused(0),) * len(self.buckets.windows)
        empty = RaggedBatch.of([])
        for bucket in islice(self.buckets.smallest_first(), self.limit):
            self._upload(bucket.rows, empty, StateMap(tables, empty.tokens, empty.tokens))
            self._launch(bucket)

    def _launch(self, bucket: Bucket) -> None:
        self.launch(bucket, lambda: self._compute(bucket))

    def _compute(self, bucket: Bucket) -> None:
        self._result[: bucket.rows].copy_(self._run(self._step(bucket)))

    def _step(self, bucket: Bucket) -> Step:
        *spans, end = self.buckets.spans(bucket.rows)
        tokens, positions, axes, saved, sequences, adapters, offsets, sources, targets, *tables = (
            self._buffer[span] for span in spans
        )
        rows, rotary = self._arange[: bucket.rows], axes.view(-1, 3) if len(axes) else None
        chosen = adapters if bucket.adapted else None
        pages = self._buffer[end.start :]
        return Step(
            tokens,
            offsets,
            None,
            dict.fromkeys(
                Rows, RowSet(positions, sequences, rows, rows[:0], rotary, adapters=chosen)
            ),
            tuple(Table(pages, table) for table in tables),
            sources,
            targets,
            bucket.context,
            static=True,
            unbucketed=self._unbucketed,
            replay_rows=saved if bucket.saves else None,
        )

    def _upload(self, bucket_rows: int, batch: RaggedBatch, state: StateMap) -> None:
        """Padding has no page and no slot."""
        *spans, end = self.buckets.spans(bucket_rows)
        packed = np.zeros(end.start, np.int32)
        tokens, positions, axes, saved, sequences, adapters, offsets, sources, targets, *tables = (
            packed[span] for span in spans
        )
        rows = len(batch.tokens)
        tokens[:rows], positions[:rows] = batch.tokens, batch.positions
        if len(axes):
            rotary = batch.positions[:, None] if batch.rotary is None else batch.rotary
            axes.reshape(-1, 3)[:rows] = rotary
        saved[: len(state.replay_rows)] = state.replay_rows[: len(saved)]
        _pad_offsets(offsets, batch.offsets)
        sequences[:] = np.repeat(np.arange(bucket_rows), np.diff(offsets))
        adapters[:] = sources[:] = targets[:] = NOWHERE
        if batch.adapters is not None:
            adapters[:rows] = batch.adapters[sequences[:rows]]
        sources[: len(state.source_slots)] = state.source_slots
        targets[: len(state.target_slots)] = state.target_slots
        pages = [np.full(1, NOWHERE, np.int32)]  # the padding's page table, at offset 0
        for group, (starts, table) in enumerate(zip(tables, state.tables, strict=True)):
            table = self._reserve_all(table, bucket_rows, group) if self._unbucketed else table
            starts[: len(table.offsets) - 1] = table.offsets[:-1] + sum(map(len, pages))
            pages.append(table.pages)
        packed = np.concatenate([packed, *pages])
        self._device.upload(packed, self._buffer[: len(packed)])

    def _reserve_all(self, used: PageTable, rows: int, group: int) -> PageTable:
        """Pads each row's page table with distinct pages, as if its context were preallocated."""
        count, width = len(used.offsets) - 1, pages_for(self.buckets.context)
        pages: Indices = np.full((rows, width), NOWHERE, np.int32)
        table = pages[:count]
        table[:] = (np.arange(table.size) % self._pool_pages[group]).reshape(width, count).T
        table[np.arange(width) < np.diff(used.offsets)[:, None]] = used.pages
        return PageTable(pages.ravel(), np.arange(rows + 1, dtype=np.int32) * width, used.copies)


class ReplayRunner(GraphCache[None]):
    """Reruns the recurrent ops over accepted draft tokens. One graph serves every such step."""

    def __init__(
        self,
        replay: Callable[[Step], None],
        rows: int,
        device: Device,
        capturer: GraphCapturer,
        max_graphs: int,
    ) -> None:
        super().__init__(capturer, max_graphs)
        self._replay, self._device = replay, device
        self._spans = aligned_spans([rows, rows + 1, rows, rows])
        self._buffer = torch.zeros(self._spans[-1].stop, dtype=torch.int32, device=device.place)

    def run(self, replays: Sequence[Replay]) -> None:
        packed = np.zeros(len(self._buffer), np.int32)
        rows, offsets, sources, targets = (packed[span] for span in self._spans)
        _pad_offsets(offsets, indices(accumulate((it.rows for it in replays), initial=0)))
        sources[:] = targets[:] = NOWHERE
        for index, it in enumerate(replays):
            rows[offsets[index] : offsets[index + 1]] = range(it.first, it.first + it.rows)
            sources[index], targets[index] = it.source, it.target
        self._device.upload(packed, self._buffer)
        self.launch(None, self._compute)

    def warm_up(self) -> None:
        self.run(())

    def _compute(self) -> None:
        rows, offsets, sources, targets = (self._buffer[span] for span in self._spans)
        self._replay(Step(rows, offsets, None, {}, (), sources, targets, context=0, static=True))


def _pad_offsets(padded: Indices, offsets: Indices) -> None:
    """There are as many sequences as rows: the real ones, one a padding row, then empty ones."""
    count = len(offsets) - 1
    padded[:count] = offsets[:-1]
    padded[count:] = np.minimum(np.arange(len(padded) - count) + offsets[-1], len(padded) - 1)
