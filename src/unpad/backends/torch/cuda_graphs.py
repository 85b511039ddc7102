"""Decode with CUDA graphs: one for each bucket of batch size and context length.

The bucket is chosen on the host. All graphs share one input buffer of indices, one result buffer
and one memory pool. On a CPU the same static steps run without being captured.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpad.backends.torch.capture import GraphCapturer
from unpad.backends.torch.device import Device
from unpad.backends.torch.steps import RowSet, Step, Table, aligned_spans
from unpad.config import EngineConfig
from unpad.graph import Rows
from unpad.ragged import NOWHERE, Indices, RaggedBatch, StateMap, pages_for

MAX_ROWS = 512  # in a larger step, kernel launch overhead no longer matters


class Bucket(NamedTuple):
    rows: int
    context: int
    adapted: bool = False  # some row has an adapter


def row_bucket(rows: int) -> int:
    """1, 2, 4, 8, then multiples of 8 up to 64, of 16 up to 128, and so on."""
    step = 1 << (rows - 1).bit_length()
    step = step if rows <= 8 else max(step // 8, 8)
    return -(-rows // step) * step


@dataclass(frozen=True)
class Buckets:
    size: int
    context: int
    max_rows: int
    windows: tuple[int | None, ...]
    rotary: bool = False  # the model has M-RoPE
    adapters: bool = False  # the model has some

    def of(self, rows: int, longest: int) -> Bucket:
        """`longest` is the length of the longest sequence, with its new token."""
        context = min(-(-longest // self.size) * self.size, self.context)
        # Without attention, the length of a sequence changes nothing.
        return Bucket(min(row_bucket(rows), self.max_rows), context if self.windows else 0)

    def smallest_first(self) -> Iterator[Bucket]:
        counts = sorted({self.of(rows, 1).rows for rows in range(1, self.max_rows + 1)})
        for longest in range(1, self.context + 1 if self.windows else 2, self.size):
            for rows, adapted in product(counts, (False, True)[: 1 + self.adapters]):
                yield self.of(rows, longest)._replace(adapted=adapted)

    def spans(self, bucket: Bucket) -> list[slice]:
        """In the index buffer: tokens, positions, rotary positions, source and target slots,
        adapters, and each page table."""
        table = [bucket.rows + 1, bucket.rows * pages_for(bucket.context)]
        by_row = [bucket.rows * width for width in (1, 1, 3 * self.rotary, 1, 1, bucket.adapted)]
        return aligned_spans(by_row + table * len(self.windows))


class CudaGraphRunner:
    def __init__(
        self,
        run: Callable[[Step], Tensor],
        result: Tensor,
        buckets: Buckets,
        pool_pages: tuple[int, ...],
        config: EngineConfig,
        device: Device,
    ) -> None:
        self.buckets = buckets
        # Least recently used first. On a CPU there is no graph.
        self.entries: OrderedDict[Bucket, tuple[Step, torch.cuda.CUDAGraph | None]] = OrderedDict()
        self._run = run
        self._result = result
        self._pool_pages = pool_pages
        self._max_graphs = config.max_graphs
        self._device = device
        self._unbucketed = config.unbucketed
        largest = buckets.of(buckets.max_rows, buckets.context)._replace(adapted=True)
        size = buckets.spans(largest)[-1].stop
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        self._arange = torch.arange(buckets.max_rows + 1, dtype=torch.int32, device=device.place)
        self._capturer = GraphCapturer(device)

    def can_run(self, batch: RaggedBatch) -> bool:
        rows = len(batch.tokens)
        decodes = len(batch.offsets) - 1 == len(batch.output_rows) == rows and not batch.images
        return decodes and rows <= self.buckets.max_rows

    def run(self, batch: RaggedBatch, state: StateMap, tokens: Tensor | None) -> Tensor:
        """Returns the result's rows, with padding. `tokens`, if given, replace the batch's."""
        longest = self.buckets.context if self._unbucketed else int(batch.positions.max()) + 1
        bucket = self.buckets.of(len(batch.tokens), longest)
        bucket = bucket._replace(adapted=batch.adapters is not None)
        self._upload(bucket, batch, state)
        if tokens is not None:
            self._buffer[: len(tokens)].copy_(tokens)
        self._launch(bucket)
        return self._result[: bucket.rows]

    def warm_up(self) -> None:
        """Captures up to `max_graphs` graphs, on steps that are all padding."""
        for _, bucket in zip(range(self._max_graphs), self.buckets.smallest_first(), strict=False):
            self._upload(bucket, RaggedBatch.of([]), None)
            self._launch(bucket)

    def _launch(self, bucket: Bucket) -> None:
        if bucket in self.entries:
            self.entries.move_to_end(bucket)
            step, graph = self.entries[bucket]
            return graph.replay() if graph else self._compute(step)
        # The first run compiles the kernels, and keeps the device busy during the capture.
        step = self._step(bucket)
        self._compute(step)
        if self._max_graphs:
            self.entries[bucket] = step, self._capturer.capture(lambda: self._compute(step))
        if self._capturer.failed:  # steps keep their buckets' shapes, as other ranks expect
            self._max_graphs = 0
        while len(self.entries) > self._max_graphs:
            self.entries.popitem(last=False)

    def _compute(self, step: Step) -> None:
        self._result[: len(step.tokens)].copy_(self._run(step))

    def _step(self, bucket: Bucket) -> Step:
        spans = self.buckets.spans(bucket)
        tokens, positions, axes, sources, targets, adapters, *tables = (
            self._buffer[span] for span in spans
        )
        rows, rotary = self._arange[: bucket.rows], axes.view(-1, 3) if len(axes) else None
        row_set = RowSet(
            positions, rows, rows, rows[:0], rotary, adapters=adapters if bucket.adapted else None
        )
        return Step(
            tokens,
            self._arange[: bucket.rows + 1],
            None,
            dict.fromkeys(Rows, row_set),
            tuple(map(Table, tables[1::2], tables[::2])),
            sources,
            targets,
            bucket.context,
            static=True,
            unbucketed=self._unbucketed,
        )

    def _upload(self, bucket: Bucket, batch: RaggedBatch, state: StateMap | None) -> None:
        rows, spans = len(batch.tokens), self.buckets.spans(bucket)
        packed = np.full(spans[-1].stop, NOWHERE, np.int32)
        tokens, positions, axes, sources, targets, adapters, *tables = (
            packed[span] for span in spans
        )
        packed[: spans[2].stop] = 0
        tokens[:rows], positions[:rows] = batch.tokens, batch.positions
        if len(axes):
            rotary = batch.positions[:, None] if batch.rotary is None else batch.rotary
            axes.reshape(-1, 3)[:rows] = rotary
        if batch.adapters is not None:
            adapters[:rows] = batch.adapters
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
        self, offsets: Indices, pages: Indices, used_offsets: Indices, used: Indices, group: int
    ) -> None:
        """Pads each row's page table with distinct pages, as if its context were preallocated."""
        rows, width = len(used_offsets) - 1, len(pages) // (len(offsets) - 1)
        offsets[:] = np.arange(len(offsets)) * width
        table = pages[: rows * width].reshape(rows, width)
        table[:] = (np.arange(table.size) % self._pool_pages[group]).reshape(width, rows).T
        table[np.arange(width) < np.diff(used_offsets)[:, None]] = used
