"""A weight as back ends read it: a few rows at a time, in its stored type."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from unpad.checkpoint import StoredTensor, dequantize, row_bytes
from unpad.graph import Weight

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Reader = Callable[[int, int], Bytes]


@dataclass(frozen=True)
class WeightSource:
    """Rows are a matrix's outputs, however it is stored. A weight that is no matrix is one row."""

    weight: Weight
    dtype: str
    # Returns a function from a range of rows to their bytes, [rows, bytes]. It may hold the whole
    # weight, so drop it when done.
    open: Callable[[], Reader]

    @property
    def rows(self) -> int:
        return self.weight.outputs if self.weight.is_matrix else 1

    @property
    def columns(self) -> int:
        return math.prod(self.weight.shape) // self.rows

    def to_float32(self) -> Floats:
        """The whole weight, in transformers' shape."""
        values = dequantize(self.open()(0, self.rows), self.dtype)
        return (values.T if self.weight.transposed else values).reshape(self.weight.shape)

    def with_rows_from(self, order: NDArray[np.intp]) -> "WeightSource":
        """Row i becomes stored row order[i]. For a vector, that goes for its elements."""
        if self.rows == 1:
            return self.with_values(lambda values: values[order])

        def open_reordered() -> Reader:
            read = self.open()

            def read_reordered(start: int, stop: int) -> Bytes:
                wanted = order[start:stop]
                first = int(wanted.min())
                return read(first, int(wanted.max()) + 1)[wanted - first]

            return read_reordered

        return replace(self, open=open_reordered)

    def with_values(self, change: Callable[[Floats], Floats]) -> "WeightSource":
        def open_changed() -> Reader:
            values = change(self.to_float32())
            values = values.T if self.weight.transposed else values
            return _held(values.astype(np.float32).reshape(self.rows, -1))

        return WeightSource(self.weight, "f32", open_changed)


def stored(weight: Weight, tensor: StoredTensor, *, transposed: bool) -> WeightSource:
    def open_stored() -> Reader:
        if transposed:
            element = f"u{row_bytes(tensor.dtype, 1)}"
            return _held(tensor.read().view(element).T)
        if len(weight.shape) == 2 and tensor.shape == (weight.outputs, weight.inputs):
            return tensor.read
        return _held(tensor.read().reshape(source.rows, -1))

    source = WeightSource(weight, tensor.dtype, open_stored)
    return source


def random(weight: Weight) -> WeightSource:
    """bfloat16 noise of a size that keeps activations finite, for benchmarks."""

    def open_random() -> Reader:
        if len(weight.shape) == 1:
            level = 0.0 if weight.name.endswith("bias") else 1.0
            return _held(_bfloat16(np.full((1, source.columns), level, np.float32)))
        pool = _bfloat16(_noise(source.columns + _NOISE_SHIFTS) * weight.shape[-1] ** -0.5)
        windows = np.lib.stride_tricks.sliding_window_view(pool, source.columns)
        generator = np.random.default_rng(zlib.crc32(weight.name.encode()))
        shifts = generator.integers(_NOISE_SHIFTS, size=source.rows)
        return lambda start, stop: windows[shifts[start:stop]].view(np.uint8)

    source = WeightSource(weight, "bf16", open_random)
    return source


# Each random row is a window on one run of noise: drawing billions of numbers takes minutes.
_NOISE_SHIFTS = 1 << 18


@cache
def _noise(count: int) -> Floats:
    return np.random.default_rng(0).standard_normal(count, np.float32)


def _bfloat16(values: Floats) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _held(rows: NDArray[np.generic]) -> Reader:
    return lambda start, stop: np.ascontiguousarray(rows[start:stop]).view(np.uint8)
