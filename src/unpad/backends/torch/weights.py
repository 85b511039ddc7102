"""Reads weights to the device a few rows at a time. Quantised ones are expanded on the way."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from unpad import machine
from unpad.backends.torch.device import Device
from unpad.checkpoint import dequantize
from unpad.graph import Weight, ops
from unpad.graph.sharding import WeightShard
from unpad.models import WeightSource

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_STORED = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_READ_ELEMENTS = 1 << 22
_READERS = 8


@dataclass(frozen=True)
class Norm:
    """The offset is part of the weight. Both vectors are float32, and as wide as a row."""

    op: ops.Norm
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Projection:
    op: ops.Projection
    matrix: Tensor  # the maps' rows, one map after another
    bias: Tensor | None
    norm: Norm | None


def stored_dtype(sources: Mapping[Weight, WeightSource]) -> torch.dtype:
    """The type that most of the model is stored in, or bfloat16 if that is a quantised one."""
    elements: Counter[torch.dtype] = Counter()
    for weight, source in sources.items():
        elements[_STORED.get(source.dtype, torch.bfloat16)] += prod(weight.shape)
    return elements.most_common(1)[0][0]


class Weights:
    def __init__(
        self,
        sources: Mapping[Weight, WeightSource],
        parts: Mapping[Weight, WeightShard],
        device: Device,
        dtype: torch.dtype,
        *,
        random: bool,
    ) -> None:
        self._sources = sources
        self._parts = parts
        self._device = device
        self.dtype = dtype
        self._random = random and device.is_gpu
        self._matrices: dict[tuple[Weight, ...], Tensor] = {}  # a tied one is held once

    def matrix(self, *weights: Weight) -> Tensor:
        """Outputs by inputs, one weight after another."""
        if weights not in self._matrices:
            heights = [weight.outputs for weight in weights]
            matrix = torch.empty(
                sum(heights), weights[0].inputs, dtype=self.dtype, device=self._device.place
            )
            for weight, rows in zip(weights, matrix.split(heights), strict=True):
                (self._draw if self._random else self._read)(weight, rows)
            self._matrices[weights] = matrix
        return self._matrices[weights]

    def floats(self, weight: Weight) -> Tensor:
        """A small weight in float32, in transformers' shape."""
        part = self._part(weight)
        values = self._sources[part.whole].to_float32()
        values = values if part.rows is None else values[part.rows]
        return torch.tensor(values, device=self._device.place)

    def optional(self, weight: Weight | None) -> Tensor | None:
        return self.floats(weight) if weight else None

    def norm(self, op: ops.Norm, width: int) -> Norm:
        ones = torch.ones(1, device=self._device.place)
        weight, bias = self.floats(op.weight) + op.offset if op.weight else ones, None
        if op.bias:
            bias = self.floats(op.bias).repeat(width // op.bias.shape[0])
        return Norm(op, weight.repeat(width // len(weight)), bias)

    def projection(self, op: ops.Projection) -> Projection:
        matrix, bias = self.matrix(*(linear.weight for linear in op.linears)), None
        if any(linear.bias for linear in op.linears):
            biases = [
                self.floats(linear.bias) if linear.bias else matrix.new_zeros(linear.weight.outputs)
                for linear in op.linears
            ]
            bias = torch.cat(biases).to(self.dtype)
        norm = self.norm(op.norm, matrix.shape[1]) if op.norm else None
        return Projection(op, matrix, bias, norm)

    def _part(self, weight: Weight) -> WeightShard:
        return self._parts.get(weight) or WeightShard(weight)

    def _draw(self, weight: Weight, rows: Tensor) -> None:
        generator = torch.Generator(rows.device).manual_seed(zlib.crc32(weight.name.encode()))
        rows.normal_(0, self._part(weight).whole.inputs ** -0.5, generator=generator)

    def _read(self, weight: Weight, into: Tensor) -> None:
        part = self._part(weight)
        source = self._sources[part.whole]
        read = source.open()
        columns = None if part.columns is None else torch.from_numpy(part.columns)

        def copy(piece: tuple[int, int, int]) -> None:
            place, start, stop = piece
            raw = read(start, stop)
            if source.dtype in _STORED:
                raw = np.require(raw, requirements=["C", "W"])
                values = torch.from_numpy(raw).view(_STORED[source.dtype])
            else:
                values = torch.from_numpy(dequantize(raw, source.dtype))
            with self._device.active():
                values = values if columns is None else values[:, columns]
                into[place : place + stop - start].copy_(values)

        pieces = list(_pieces(part, max(1, _READ_ELEMENTS // source.columns)))
        readers = min(_READERS, machine.usable_cores()) if len(pieces) > 1 else 1
        pool = ThreadPoolExecutor(readers, "unpad-load")
        try:
            list(pool.map(copy, pieces))
        finally:
            pool.shutdown(cancel_futures=True)


def _pieces(part: WeightShard, most: int) -> Iterator[tuple[int, int, int]]:
    """Runs of stored rows: where each goes, its start and its stop."""
    rows = np.arange(part.whole.outputs) if part.rows is None else part.rows
    place = 0
    for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
        first, end = int(run[0]), int(run[-1]) + 1
        for start in range(first, end, most):
            yield place + start - first, start, min(start + most, end)
        place += len(run)
