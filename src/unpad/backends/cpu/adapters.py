"""Packs LoRA adapters for the kernels (csrc/kernels/lora.h)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from unpad import _native
from unpad.arrays import Bytes, Floats
from unpad.backends.cpu.matrices import PANEL, MergedWeight
from unpad.graph import Weight, ops
from unpad.graph.arena import aligned
from unpad.graph.sharding import WeightShard
from unpad.models.lora import Adapter, Lora
from unpad.ragged import Indices

_STRIP = PANEL // 2
_FLOAT_FORMATS = ("f32", "f16", "bf16", "bf12")


class _MergedLora:
    """One adapter's A and B for one projection. A's outputs are those of each weight in turn."""

    def __init__(self, merged: MergedWeight, loras: Sequence[Lora | None]) -> None:
        self._merged, self._loras = merged, loras
        self._edges = np.cumsum([0, *(it.rank if it else 0 for it in loras)])
        self.rank = -(-int(self._edges[-1]) // _STRIP) * _STRIP
        # Beside quantised weights and activations, rounding to 11 bits costs no accuracy.
        is_quantised = merged.format not in _FLOAT_FORMATS
        self._half = is_quantised or all(it.is_16_bit for it in loras if it)
        element = 2 if self._half else 4
        self.down_size = self.rank * merged.weights[0].inputs * element
        self.size = self.down_size + int(self._ranges[:, 1].sum()) * _STRIP * element

    @cached_property
    def _owners(self) -> Indices:
        """For each channel, the index of its weight, or -1 if that has no adapter."""
        pairs = enumerate(zip(self._merged.weights, self._loras, strict=True))
        numbers = [np.full(weight.outputs, bool(it) * (i + 1)) for i, (weight, it) in pairs]
        return np.asarray(self._merged.by_channel(numbers), np.int32) - 1

    @cached_property
    def _ranges(self) -> Indices:
        """For each strip of B, the first of A's outputs that it takes, and their count."""
        owners = self._owners.reshape(-1, _STRIP)
        stop = self._edges[owners.max(1) + 1]
        first = np.minimum(np.where(owners < 0, self.rank, self._edges[owners]).min(1), stop)
        return np.stack([first, stop - first], 1).astype(np.int32)

    def pack(self, into: Bytes, following: int) -> Any:
        """The kernel prefetches `following` bytes after `into`, for the next projection."""
        return self.pack_values((it.read() for it in self._loras if it), into, following)

    def pack_values(
        self, matrices: Iterator[tuple[Floats, Floats]], into: Bytes, following: int = 0
    ) -> Any:
        inputs = self._merged.weights[0].inputs
        down, scales = np.zeros((self.rank, inputs), np.float32), np.zeros(self.rank, np.float32)
        up = np.zeros((self.rank, len(self._owners)), np.float32)
        for index, lora in enumerate(self._loras):
            if lora:
                own, (a, b) = slice(*self._edges[index : index + 2]), next(matrices)
                down[own], up[own, self._owners == index], scales[own] = a, b.T, lora.scale
        if self._half:
            scales *= _normalise(down) * _normalise(up)
        values = into.view(np.float16 if self._half else np.float32).reshape(-1, _STRIP)
        a_strips, b_strips = np.split(values, [down.size // _STRIP])
        a_strips[:] = down.reshape(-1, _STRIP, inputs).swapaxes(1, 2).reshape(-1, _STRIP)
        offset = np.arange(self.rank) - self._ranges[:, :1]
        taken = (offset >= 0) & (offset < self._ranges[:, 1:])
        b_strips[:] = up.reshape(self.rank, -1, _STRIP).swapaxes(0, 1)[taken]
        return _native.Lora(inputs, self._half, into, scales, self._ranges, following)


class _HeadLoras:
    """One adapter's A and B for each head of a HeadLinear."""

    def __init__(self, op: ops.HeadLinear, weight_format: str, lora: Lora) -> None:
        head = Weight(op.weight.name, (op.outputs, op.inputs))
        self._op, self._lora = op, lora
        self._head = _MergedLora(MergedWeight((head,), weight_format), [lora])
        self.rank, self.size = self._head.rank, op.heads * self._head.size
        self.down_size = 0

    def pack(self, into: Bytes, following: int) -> list[Any]:
        heads = zip(*self._lora.read_heads(self._op, WeightShard(self._op.weight)), strict=True)
        return [self._head.pack_values(heads, it) for it in np.split(into, self._op.heads)]


def _normalise(rows: Floats) -> Floats:
    """Scales each row by a power of two, to the top of float16's range. Returns the inverses."""
    exponents = np.maximum(np.frexp(np.abs(rows).max(1))[1] - 15, -60)
    np.ldexp(rows, -exponents[:, None], out=rows)
    inverses: Floats = np.ldexp(np.float32(1), exponents)
    return inverses


@dataclass(eq=False)
class ProjectionLoras:
    by_adapter: Sequence[_MergedLora | _HeadLoras | None]
    packed: list[Any]  # once they are loaded

    @property
    def rank(self) -> int:
        return max(it.rank for it in self.by_adapter if it)


class Adapters:
    """All packed adapters. Each is contiguous, in the order of its use."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self._projections: dict[object, ProjectionLoras] = {}

    @property
    def size(self) -> int:
        projections = self._projections.values()
        return sum(aligned(it.size) for loras in projections for it in loras.by_adapter if it)

    def add(self, merged: MergedWeight) -> ProjectionLoras | None:
        """None if no adapter changes these weights."""
        by_adapter = tuple(tuple(map(it.loras.get, merged.weights)) for it in self._adapters)
        if not any(map(any, by_adapter)):
            return None
        key = by_adapter, merged.gated, merged.channels  # a draft's copy of weights shares them
        if key not in self._projections:
            own = [_MergedLora(merged, loras) if any(loras) else None for loras in by_adapter]
            self._projections[key] = ProjectionLoras(own, [None] * len(own))
        return self._projections[key]

    def add_heads(self, op: ops.HeadLinear, weight_format: str) -> ProjectionLoras | None:
        if not any(by_adapter := [it.loras.get(op.weight) for it in self._adapters]):
            return None
        own = [_HeadLoras(op, weight_format, lora) if lora else None for lora in by_adapter]
        return self._projections.setdefault(op, ProjectionLoras(own, [None] * len(own)))

    def load(self) -> None:
        memory = np.empty(self.size + aligned(1), np.uint8)
        offset = -memory.ctypes.data % aligned(1)
        for index in range(len(self._adapters)):
            own = [
                (it, lora) for it in self._projections.values() if (lora := it.by_adapter[index])
            ]
            following = [lora.down_size for _, lora in own[1:]] + [0]
            for (projection, lora), size in zip(own, following, strict=False):
                projection.packed[index] = lora.pack(memory[offset : offset + lora.size], size)
                offset += aligned(lora.size)
