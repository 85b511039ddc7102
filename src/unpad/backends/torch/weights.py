"""Reads weights to the device a few rows at a time. Quantised ones stay quantised."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from unpad import machine
from unpad.arrays import Bytes
from unpad.backends.torch.adapters import HeadLoras, MergedLoras, RankAdapters
from unpad.backends.torch.device import Device
from unpad.backends.torch.packed import PackedMatrix, blocks_covering, codebook
from unpad.backends.torch.storage import Packing, matrices_of
from unpad.checkpoint import dequantize, row_bytes
from unpad.checkpoint.dtypes import BLOCKS
from unpad.graph import Weight, ops
from unpad.graph.ir import Op
from unpad.graph.sharding import WeightShard
from unpad.models import WeightSource
from unpad.models.quantising import converted
from unpad.nn.context import DenseMatrix, Matrix

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_STORED = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_READ_ELEMENTS = 1 << 22
_READERS = 8


def stored_dtype(sources: Mapping[Weight, WeightSource]) -> torch.dtype:
    """The type that most of the model is stored in, or bfloat16 if that is a quantised one."""
    elements: Counter[torch.dtype] = Counter()
    for weight, source in sources.items():
        elements[_STORED.get(source.dtype, torch.bfloat16)] += prod(weight.shape)
    return elements.most_common(1)[0][0]


class Weights:
    """One rank's weights. `matrix_format` converts each dense matrix as soon as it is read."""

    def __init__(
        self,
        sources: Mapping[Weight, WeightSource],
        parts: Mapping[Weight, WeightShard],
        device: Device,
        dtype: torch.dtype,
        *,
        random: bool,
        matrix_format: Callable[[Tensor], Matrix] = DenseMatrix,
        adapters: RankAdapters | None = None,
        packings: Mapping[Weight, Packing] | None = None,
    ) -> None:
        self._packings = packings or {}
        self.codebooks: dict[str, Tensor] = {}
        self._sources, self._shards, self._device, self.dtype = sources, parts, device, dtype
        self._random, self._format = random and device.is_gpu, matrix_format
        self.tensors: dict[Weight, Tensor] = {}  # dense matrices; the rest in float32
        self.matrices: dict[tuple[Weight, ...], Matrix] = {}
        self.experts: dict[Weight, list[Matrix]] = {}
        # All of a weight's experts as one matrix, outputs by inputs, for the Triton kernels.
        self.stacks: dict[Weight, Tensor | PackedMatrix] = {}
        self._adapters = adapters
        self.loras: dict[tuple[Weight, ...], MergedLoras] = {}
        self.head_loras: dict[ops.HeadLinear, HeadLoras] = {}

    def load(self, op: Op) -> None:
        """Reads those of the op's weights that are not held yet."""
        matrices = matrices_of(op)
        for weight in op.find(Weight):
            if weight not in matrices and weight not in self.tensors:
                self.tensors[weight] = self._floats(weight)
        if isinstance(op, ops.Embed) and op.table not in self._packings:
            if op.table not in self.tensors:
                table = self.tensors[op.table] = self._dense(op.table)
                self.matrices[matrices] = DenseMatrix(table)  # for a tied LM head
        elif isinstance(op, ops.HeadLinear):
            if op.weight not in self.tensors:
                self.tensors[op.weight] = self._dense(op.weight).view(op.weight.shape)
            place = self._device.place
            if heads := self._adapters and self._adapters.load_heads(op, self.dtype, place):
                self.head_loras[op] = heads
        elif isinstance(op, ops.Experts):
            for weight in (weight for weight in matrices if weight not in self.experts):
                self._load_experts(weight, op.count)
        elif matrices and matrices not in self.matrices:
            if matrices[0] in self._packings:
                self.matrices[matrices] = self._packed(*matrices)
            else:
                self.matrices[matrices] = self._format(self._dense(*matrices))
            adapters = self._adapters if isinstance(op, ops.Projection) else None
            if loras := adapters and adapters.load(matrices, self.dtype, self._device.place):
                self.loras[matrices] = loras

    def _load_experts(self, weight: Weight, count: int) -> None:
        if weight in self._packings:
            packed = self.stacks[weight] = self._packed(weight)
            self.experts[weight] = [*packed.split(count)]
            return
        dense = self._dense(weight)
        self.experts[weight] = [self._format(matrix) for matrix in dense.chunk(count)]
        if self._format is DenseMatrix:
            self.stacks[weight] = dense

    def _packed(self, *weights: Weight) -> PackedMatrix:
        """As `_dense`, for weights of one packing."""
        dtype, columns, orders = self._packings[weights[0]]
        if dtype not in self.codebooks:
            self.codebooks[dtype] = torch.tensor(codebook(dtype), device=self._device.place)
        outputs, start = sum(weight.outputs for weight in weights), 0
        matrix = PackedMatrix.empty(dtype, outputs, columns, self.codebooks[dtype])
        for weight in weights:
            rows = matrix[start : (start := start + weight.outputs)]
            (self._draw_packed if self._random else self._read_packed)(weight, rows)
        if not orders:
            return matrix
        order = np.stack([it.read() for it in orders], dtype=np.int32)
        return replace(matrix, order=torch.from_numpy(order).to(self._device.place))

    def _dense(self, *weights: Weight) -> Tensor:
        """Outputs by inputs, one weight after another."""
        heights, place = [weight.outputs for weight in weights], self._device.place
        matrix = torch.empty(sum(heights), weights[0].inputs, dtype=self.dtype, device=place)
        for weight, rows in zip(weights, matrix.split(heights), strict=True):
            (self._draw if self._random else self._read)(weight, rows)
        return matrix

    def _floats(self, weight: Weight) -> Tensor:
        shard = self._shard(weight)
        values = self._sources[shard.whole].to_float32()
        values = values if shard.rows is None else values[shard.rows]
        values = values if shard.columns is None else values[:, shard.columns]
        return torch.tensor(values, device=self._device.place).contiguous()

    def _shard(self, weight: Weight) -> WeightShard:
        return self._shards.get(weight) or WeightShard(weight)

    def _generator(self, weight: Weight) -> torch.Generator:
        return torch.Generator(self._device.place).manual_seed(zlib.crc32(weight.name.encode()))

    def _draw(self, weight: Weight, rows: Tensor) -> None:
        generator = self._generator(weight)
        rows.normal_(0, self._shard(weight).whole.inputs ** -0.5, generator=generator)

    def _draw_packed(self, weight: Weight, rows: PackedMatrix) -> None:
        """Random weights are floats in their source, so only `quant` packs them."""
        generator = self._generator(weight)
        levels = 16 if rows.dtype == "q4_0" else 256
        spread = (12 / self._shard(weight).whole.inputs) ** 0.5 / levels
        rows.quants.random_(256, generator=generator)
        rows.headers.view(torch.float16).normal_(0, spread, generator=generator)

    def _read_packed(self, weight: Weight, into: PackedMatrix) -> None:
        shard, (dtype, columns, _) = self._shard(weight), self._packings[weight]
        source = self._sources[shard.whole]
        source = source.packed if source.packed and source.packed.dtype == dtype else source
        held, size = blocks_covering(dtype, columns), BLOCKS[dtype][0]
        first, last = (row_bytes(source.dtype, block * size) for block in (held.start, held.stop))

        def write(rows: slice, raw: Bytes) -> None:
            into[rows].write(converted(source, raw[:, first:last], dtype))

        self._each_run(source, shard, write)

    def _read(self, weight: Weight, into: Tensor) -> None:
        shard = self._shard(weight)
        source = self._sources[shard.whole]
        columns = None if shard.columns is None else torch.from_numpy(shard.columns)

        def write(rows: slice, raw: Bytes) -> None:
            if source.dtype in _STORED:
                raw = np.require(raw, requirements=["C", "W"])
                values = torch.from_numpy(raw).view(_STORED[source.dtype])
            else:
                values = torch.from_numpy(dequantize(raw, source.dtype))
            into[rows].copy_(values if columns is None else values[:, columns])

        self._each_run(source, shard, write)

    def _each_run(
        self, source: WeightSource, shard: WeightShard, write: Callable[[slice, Bytes], None]
    ) -> None:
        """Reads a shard's rows on several threads, and gives each run its place among them."""
        read = source.open()

        def copy(run: tuple[int, int, int]) -> None:
            place, start, stop = run
            with self._device.active():
                write(slice(place, place + stop - start), read(start, stop))

        runs = list(_row_runs(shard, max(1, _READ_ELEMENTS // source.columns)))
        readers = min(_READERS, machine.usable_cores()) if len(runs) > 1 else 1
        pool = ThreadPoolExecutor(readers, "unpad-load")
        try:
            list(pool.map(copy, runs))
        finally:
            pool.shutdown(cancel_futures=True)


def _row_runs(shard: WeightShard, most: int) -> Iterator[tuple[int, int, int]]:
    """Runs of consecutive stored rows, as (destination row, start, stop)."""
    rows = np.arange(shard.whole.outputs) if shard.rows is None else shard.rows
    place = 0
    for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
        first, end = int(run[0]), int(run[-1]) + 1
        for start in range(first, end, most):
            yield place + start - first, start, min(start + most, end)
        place += len(run)
