"""Static decode: one CUDA graph for each bucket of rows and of context.

The bucket comes from integers on the host. Every graph reads its indices from one buffer, writes
its result to another, and works in one shared pool. On a CPU the same buffers are run uncaptured.
"""

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpad.backends.torch.device import Device
from unpad.backends.torch.steps import RowSet, Step, Table, starts_of
from unpad.graph import Rows
from unpad.ragged import NOWHERE, Indices, RaggedBatch, StateMap, pages_for

MOST_ROWS = 512  # a larger step is long enough to hide its launches


class Bucket(NamedTuple):
    rows: int
    context: int


def row_bucket(rows: int) -> int:
    """1, 2, 4, 8, then multiples of 8 up to 64, of 16 up to 128, and so on."""
    step = 1 << (rows - 1).bit_length()
    step = step if rows <= 8 else max(step // 8, 8)
    return -(-rows // step) * step


@dataclass(frozen=True)
class Buckets:
    size: int
    context: int
    most_rows: int
    windows: tuple[int | None, ...]

    def of(self, rows: int, longest: int) -> Bucket:
        """For sequences of which the longest has this many tokens, its new one included."""
        context = min(-(-longest // self.size) * self.size, self.context)
        # Without attention, the length of a sequence changes nothing.
        return Bucket(min(row_bucket(rows), self.most_rows), context if self.windows else 0)

    def smallest_first(self) -> Iterator[Bucket]:
        counts = sorted({self.of(rows, 1).rows for rows in range(1, self.most_rows + 1)})
        for longest in range(1, self.context + 1 if self.windows else 2, self.size):
            yield from (self.of(rows, longest) for rows in counts)

    def sizes(self, bucket: Bucket) -> list[int]:
        """Of the tokens, positions, source and target slots, then each table's two arrays."""
        table = [bucket.rows + 1, bucket.rows * pages_for(bucket.context)]
        return [bucket.rows] * 4 + table * len(self.windows)

    @property
    def buffer_size(self) -> int:
        return starts_of(self.sizes(self.of(self.most_rows, self.context)))[-1]


@dataclass(frozen=True)
class _Entry:
    step: Step
    graph: torch.cuda.CUDAGraph | None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold another graph, and freeing one on the capturing thread voids the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class CudaGraphRunner:
    def __init__(
        self,
        run: Callable[[Step], Tensor],
        result: Tensor,
        buckets: Buckets,
        pool_pages: tuple[int, ...],
        max_graphs: int,
        device: Device,
    ) -> None:
        self.buckets = buckets
        self.entries: OrderedDict[Bucket, _Entry] = OrderedDict()  # least recently used first
        self._run = run
        self._result = result
        self._pool_pages = pool_pages
        self._max_graphs = max_graphs
        self._device = device
        self._unbucketed = False
        self._buffer = torch.zeros(buckets.buffer_size, dtype=torch.int32, device=device.place)
        self._count = torch.arange(buckets.most_rows + 1, dtype=torch.int32, device=device.place)
        self._graph_pool = torch.cuda.graph_pool_handle() if device.is_gpu else None
        # Dropping a graph frees its stream's cuBLAS workspace, which the other graphs still use. On
        # a stream that only captures, it comes from their pool, and so stays theirs. PyTorch deals
        # out a few streams in turn, and the priority keeps this one from being a Device's.
        self._capture_stream = torch.cuda.Stream(device.place, -1) if device.is_gpu else None

    def takes(self, batch: RaggedBatch) -> bool:
        rows = len(batch.tokens)
        return len(batch.offsets) - 1 == len(batch.output_rows) == rows <= self.buckets.most_rows

    def run(self, batch: RaggedBatch, state: StateMap, tokens: Tensor | None) -> Tensor:
        """The result's rows, the filler's too. `tokens`, if given, replace the batch's."""
        longest = self.buckets.context if self._unbucketed else int(batch.positions.max()) + 1
        bucket = self.buckets.of(len(batch.tokens), longest)
        self._upload(bucket, batch, state)
        if tokens is not None:
            self._buffer[: len(tokens)].copy_(tokens)
        self._launch(bucket)
        return self._result[: bucket.rows]

    def warm_up(self) -> None:
        """Captures as many graphs as may be kept, on steps of filler alone."""
        for _, bucket in zip(range(self._max_graphs), self.buckets.smallest_first(), strict=False):
            self._upload(bucket, RaggedBatch.of([]), None)
            self._launch(bucket)

    def set_unbucketed(self, wanted: bool) -> None:
        """For benchmarks: attend over the whole reserved context, as one static graph must."""
        self._device.finish()
        self.entries.clear()
        self._graph_pool = torch.cuda.graph_pool_handle() if self._device.is_gpu else None
        self._unbucketed = wanted

    def _launch(self, bucket: Bucket) -> None:
        if entry := self.entries.get(bucket):
            self.entries.move_to_end(bucket)
            return entry.graph.replay() if entry.graph else self._compute(entry.step)
        # The first run compiles the kernels, and keeps the device busy during the capture.
        step = self._step(bucket)
        self._compute(step)
        if self._max_graphs:
            self.entries[bucket] = _Entry(step, self._capture(step))
        while len(self.entries) > self._max_graphs:
            self.entries.popitem(last=False)

    def _compute(self, step: Step) -> None:
        self._result[: len(step.tokens)].copy_(self._run(step))

    def _capture(self, step: Step) -> torch.cuda.CUDAGraph | None:
        if not self._device.is_gpu:
            return None
        graph = torch.cuda.CUDAGraph()
        with _collector_paused(), torch.cuda.stream(self._capture_stream):
            # Other threads may go on using CUDA meanwhile. A process's first capture makes tensors
            # for the random generator, which a program's own captures must be able to write.
            with torch.inference_mode(False):
                graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                self._compute(step)
            finally:
                graph.capture_end()
        return graph

    def _step(self, bucket: Bucket) -> Step:
        sizes = self.buckets.sizes(bucket)
        tokens, positions, sources, targets, *tables = (
            self._buffer[start : start + size]
            for start, size in zip(starts_of(sizes), sizes, strict=False)
        )
        each = self._count[: bucket.rows]
        return Step(
            tokens,
            self._count[: bucket.rows + 1],
            None,
            dict.fromkeys(Rows, RowSet(positions, each, each, each[:0])),
            tuple(map(Table, tables[1::2], tables[::2])),
            sources,
            targets,
            bucket.context,
            static=True,
            unbucketed=self._unbucketed,
        )

    def _upload(self, bucket: Bucket, batch: RaggedBatch, state: StateMap | None) -> None:
        rows, sizes = len(batch.tokens), self.buckets.sizes(bucket)
        starts = starts_of(sizes)
        packed = np.full(starts[-1], NOWHERE, np.int32)
        tokens, positions, sources, targets, *tables = (
            packed[start : start + size] for start, size in zip(starts, sizes, strict=False)
        )
        packed[: starts[2]] = 0
        tokens[:rows], positions[:rows] = batch.tokens, batch.positions
        for offsets in tables[::2]:
            offsets[:] = 0
        if state:
            sources[: len(state.source_slots)] = state.source_slots
            targets[: len(state.target_slots)] = state.target_slots
            for group, table in enumerate(state.tables):
                offsets, pages = tables[2 * group : 2 * group + 2]
                if self._unbucketed:
                    self._reserve_all(offsets, pages, table.offsets, table.pages, group)
                    continue
                offsets[:rows], offsets[rows:] = table.offsets[:-1], len(table.pages)
                pages[: len(table.pages)] = table.pages
        self._device.upload(packed, self._buffer[: len(packed)])

    def _reserve_all(
        self, offsets: Indices, pages: Indices, true_offsets: Indices, true: Indices, group: int
    ) -> None:
        """Completes each row's table with distinct pages, which cost what reserved ones would."""
        rows, width = len(true_offsets) - 1, len(pages) // (len(offsets) - 1)
        offsets[:] = np.arange(len(offsets)) * width
        table = pages[: rows * width].reshape(rows, width)
        table[:] = (np.arange(table.size) % self._pool_pages[group]).reshape(width, rows).T
        table[np.arange(width) < np.diff(true_offsets)[:, None]] = true
