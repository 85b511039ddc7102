"""Reads weights to the device a few rows at a time. Quantised ones are dequantised."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import torch
from torch import Tensor

from unpad import machine
from unpad.backends.torch.adapters import HeadLoras, MergedLoras, RankAdapters
from unpad.backends.torch.device import Device
from unpad.checkpoint import dequantize
from unpad.graph import Weight, ops
from unpad.graph.ir import Op
from unpad.graph.sharding import WeightShard
from unpad.models import WeightSource
from unpad.nn.context import DenseMatrix, Matrix

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_STORED = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_READ_ELEMENTS = 1 << 22
_READERS = 8


def matrices_of(op: Op) -> tuple[Weight, ...]:
    match op:
        case ops.Embed():
            return (op.table,)
        case ops.LMHead() | ops.HeadLinear():
            return (op.weight,)
        case ops.Experts():
            return op.gate_up, op.down
    return op.weights if isinstance(op, ops.Projection) else ()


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
    ) -> None:
        self._sources, self._shards, self._device, self.dtype = sources, parts, device, dtype
        self._random, self._format = random and device.is_gpu, matrix_format
        self.tensors: dict[Weight, Tensor] = {}  # dense matrices; the rest in float32
        self.matrices: dict[tuple[Weight, ...], Matrix] = {}
        self.experts: dict[Weight, list[Matrix]] = {}
        self._adapters = adapters
        self.loras: dict[tuple[Weight, ...], MergedLoras] = {}
        self.head_loras: dict[ops.HeadLinear, HeadLoras] = {}

    def load(self, op: Op) -> None:
        """Reads those of the op's weights that are not held yet."""
        matrices = matrices_of(op)
        for weight in op.find(Weight):
            if weight not in matrices and weight not in self.tensors:
                self.tensors[weight] = self._floats(weight)
        if isinstance(op, ops.Embed):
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
                stacked = self._dense(weight).view(op.count, -1, weight.inputs)
                self.experts[weight] = [self._format(matrix) for matrix in stacked]
                if self._format is DenseMatrix:  # the Triton kernel takes all experts at once
                    self.tensors[weight] = stacked.mT if weight.transposed else stacked
        elif matrices and matrices not in self.matrices:
            self.matrices[matrices] = self._format(self._dense(*matrices))
            adapters = self._adapters if isinstance(op, ops.Projection) else None
            if loras := adapters and adapters.load(matrices, self.dtype, self._device.place):
                self.loras[matrices] = loras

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

    def _draw(self, weight: Weight, rows: Tensor) -> None:
        generator = torch.Generator(rows.device).manual_seed(zlib.crc32(weight.name.encode()))
        rows.normal_(0, self._shard(weight).whole.inputs ** -0.5, generator=generator)

    def _read(self, weight: Weight, into: Tensor) -> None:
        shard = self._shard(weight)
        source = self._sources[shard.whole]
        read = source.open()
        columns = None if shard.columns is None else torch.from_numpy(shard.columns)

        def copy(run: tuple[int, int, int]) -> None:
            place, start, stop = run
            raw = read(start, stop)
            if source.dtype in _STORED:
                raw = np.require(raw, requirements=["C", "W"])
                values = torch.from_numpy(raw).view(_STORED[source.dtype])
            else:
                values = torch.from_numpy(dequantize(raw, source.dtype))
            with self._device.active():
                values = values if columns is None else values[:, columns]
                into[place : place + stop - start].copy_(values)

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
