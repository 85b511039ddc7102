"""A weight as back ends read it: a few rows at a time, in its stored type."""

import math
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats
from unpad.checkpoint import StoredTensor, dequantize, row_bytes
from unpad.checkpoint.dtypes import QUANTISED
from unpad.checkpoint.tensors import ColumnOrder
from unpad.graph import Weight

Order = NDArray[np.intp]
Reader = Callable[[int, int], Bytes]

BLOCK = 32  # inputs that share a scale
QUANTISABLE = ("f32", "f16", "bf16", "q8_0")

_MIN_RUN_ROWS = 16  # runs of consecutive rows that average this long are read one by one
# Random rows are shifted windows on one noise vector: drawing billions of numbers takes minutes.
_NOISE_SHIFTS = 1 << 18


@dataclass(frozen=True)
class WeightSource:
    """Rows are a matrix's output features, however it is stored. Any other weight is one row."""

    weight: Weight
    dtype: str
    # Returns a function from a range of rows to their bytes, [rows, bytes]. It may hold the whole
    # weight, so drop it when done.
    open: Callable[[], Reader]
    quant: str | None = None  # keep this weight in that type, in place of what quant= says
    # The rest is for the torch back end, which holds these in place of float32 rows if it can.
    packed: "WeightSource | None" = None  # as `StoredTensor.packed`
    orders: tuple[ColumnOrder, ...] = ()  # of a packed matrix's columns, or of each expert's
    halves: "tuple[WeightSource, ...]" = ()  # experts' gate and up, if no one type holds both

    @property
    def is_quantisable(self) -> bool:
        """A file's other types are already small, and rounding twice costs accuracy."""
        whole_blocks = self.weight.is_matrix and self.weight.inputs % BLOCK == 0
        return whole_blocks and self.dtype in QUANTISABLE

    @property
    def rows(self) -> int:
        return self.weight.outputs if self.weight.is_matrix else 1

    @property
    def columns(self) -> int:
        return math.prod(self.weight.shape) // self.rows

    def to_float32(self) -> Floats:
        """The whole weight, in transformers' shape."""
        values = dequantize(self.open()(0, self.rows), self.dtype)
        if self.weight.transposed:
            return values.reshape(by_output(self.weight)).swapaxes(-1, -2)
        return values.reshape(self.weight.shape)

    def permuted(self, order: Order) -> "WeightSource":
        """Row i is read from stored row order[i]. A vector has its elements permuted."""
        if self.rows == 1:
            return self.with_values(lambda values: values[order])
        return self.with_rows_at(order.take)

    def with_rows_at(self, stored_rows: Callable[[Order], Order]) -> "WeightSource":
        """As `permuted` for a matrix, with a function in place of a long table."""

        def open_reordered() -> Reader:
            read = self.open()

            def read_reordered(start: int, stop: int) -> Bytes:
                wanted = stored_rows(np.arange(start, stop))
                runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
                if len(runs) * _MIN_RUN_ROWS <= len(wanted):
                    return np.concatenate([read(int(run[0]), int(run[-1]) + 1) for run in runs])
                first = int(wanted.min())
                return read(first, int(wanted.max()) + 1)[wanted - first]

            return read_reordered

        packed = self.packed and self.packed.with_rows_at(stored_rows)
        return replace(self, open=open_reordered, packed=packed, halves=())

    def with_values(self, change: Callable[[Floats], Floats]) -> "WeightSource":
        return computed(self.weight, lambda: change(self.to_float32()))


def by_output(weight: Weight) -> tuple[int, ...]:
    """The weight's shape with outputs before inputs, as GGUF and quantised formats store it."""
    shape = weight.shape
    return (*shape[:-2], shape[-1], shape[-2]) if weight.transposed else shape


def computed(weight: Weight, compute: Callable[[], Floats]) -> WeightSource:
    """`compute` returns the whole weight, in transformers' shape."""

    def open_computed() -> Reader:
        values = compute().swapaxes(-1, -2) if weight.transposed else compute()
        return _in_memory(values.astype(np.float32).reshape(source.rows, -1))

    source = WeightSource(weight, "f32", open_computed)
    return source


def stored(weight: Weight, tensor: StoredTensor, *, transposed: bool) -> WeightSource:
    def open_stored() -> Reader:
        if transposed and weight.stacked:
            return _each_transposed(tensor)
        if transposed:
            return _in_memory(_elements(tensor).T)
        if weight.is_matrix and tensor.shape[-1:] == (weight.inputs,) and len(tensor.shape) > 1:
            return rows_of(tensor, 0, weight.outputs).read
        return _in_memory(tensor.read().reshape(source.rows, -1))

    source = WeightSource(weight, tensor.dtype, open_stored)
    if tensor.packed and weight.is_matrix and not transposed and tensor.shape[-1] == weight.inputs:
        return replace(source, packed=_packed(weight, [rows_of(tensor, 0, weight.outputs)]))
    return source


def _packed(weight: Weight, tensors: Sequence[StoredTensor]) -> WeightSource | None:
    """The tensors' packed forms as one, if they have one type, and each expert's one order."""
    forms = [it.packed for it in tensors if it.packed]
    if len(forms) < len(tensors) or len({it.dtype for it in forms}) > 1:
        return None
    count = weight.shape[0] if weight.stacked else 1
    orders = [it.order for it in forms] * (count if len(forms) == 1 else 1)
    each = len(orders) // count
    if any(order != orders[at - at % each] for at, order in enumerate(orders)):
        return None
    in_order = ColumnOrder(1, partial(np.arange, weight.inputs))
    by_expert = tuple(it or in_order for it in orders[::each]) if any(orders) else ()
    return replace(concatenated(weight, forms), orders=by_expert)


def _each_transposed(tensor: StoredTensor) -> Reader:
    """Reads [experts, inputs, outputs] by output, and holds one expert at a time."""
    _, inputs, outputs = tensor.shape

    @lru_cache(1)
    def expert(index: int) -> Reader:
        return _in_memory(_elements(tensor, index, index + 1).reshape(inputs, outputs).T)

    def read(start: int, stop: int) -> Bytes:
        wanted = range(start // outputs, (stop - 1) // outputs + 1)
        parts = [expert(n)(max(start - n * outputs, 0), stop - n * outputs) for n in wanted]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    return read


def _elements(tensor: StoredTensor, start: int = 0, stop: int | None = None) -> NDArray[np.generic]:
    """As `tensor.read`, with one unsigned integer for each element."""
    return tensor.read(start, stop).view(f"u{row_bytes(tensor.dtype, 1)}")


def by_tap(weight: Weight, tensor: StoredTensor) -> WeightSource:
    """A Conv1d's kernel as a matrix, with all the channels of one tap together."""

    def open_by_tap() -> Reader:
        elements = _elements(tensor).reshape(tensor.shape)
        return _in_memory(elements.swapaxes(1, 2).reshape(weight.shape))

    return WeightSource(weight, tensor.dtype, open_by_tap)


def concatenated(weight: Weight, tensors: Sequence[StoredTensor]) -> WeightSource:
    """A matrix whose rows are those of several tensors.

    If their types differ, it is read as float32, and kept in Q8_0 if any of them is quantised.
    """
    edges = list(accumulate((tensor.shape[0] for tensor in tensors), initial=0))
    dtypes = {tensor.dtype for tensor in tensors}

    def rows(tensor: StoredTensor, start: int, stop: int) -> Bytes:
        raw = tensor.read(start, stop)
        return dequantize(raw, tensor.dtype).view(np.uint8) if len(dtypes) > 1 else raw

    def read(start: int, stop: int) -> Bytes:
        wanted = range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1))
        parts = [rows(tensors[n], max(start - edges[n], 0), stop - edges[n]) for n in wanted]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    if len(dtypes) == 1:
        return WeightSource(weight, tensors[0].dtype, lambda: read, packed=_packed(weight, tensors))
    return WeightSource(weight, "f32", lambda: read, "q8_0" if dtypes & QUANTISED.keys() else None)


def gate_and_up(weight: Weight, tensors: Sequence[StoredTensor]) -> tuple[WeightSource, ...]:
    """From each expert's gate and up in turn, a stack of the gates and one of the ups."""
    count, rows, columns = weight.shape
    half = replace(weight, shape=(count, rows // 2, columns))
    return tuple(
        concatenated(replace(half, name=f"{weight.name}.{name}"), tensors[first::2])
        for first, name in enumerate(("gate", "up"))
    )


def rows_of(tensor: StoredTensor, start: int, stop: int) -> StoredTensor:
    """A slice of a vector's elements, or of a tensor's rows with its leading axes flattened."""
    row = tensor.shape[-1:] if len(tensor.shape) > 1 else ()
    size = row_bytes(tensor.dtype, math.prod(row))
    count, offset = stop - start, tensor.offset + start * size
    packed = tensor.packed and rows_of(tensor.packed, start, stop)
    return replace(tensor, shape=(count, *row), offset=offset, nbytes=count * size, packed=packed)


def random(weight: Weight) -> WeightSource:
    """bfloat16 noise of a size that keeps activations finite, for benchmarks."""

    def open_random() -> Reader:
        if len(weight.shape) == 1:
            level = 0.0 if weight.name.endswith("bias") else 1.0
            return _in_memory(_bfloat16(np.full((1, source.columns), level, np.float32)))
        pool = _bfloat16(_noise(source.columns + _NOISE_SHIFTS) * weight.shape[-1] ** -0.5)
        windows = np.lib.stride_tricks.sliding_window_view(pool, source.columns)
        generator = np.random.default_rng(zlib.crc32(weight.name.encode()))
        shifts = generator.integers(_NOISE_SHIFTS, size=source.rows)
        return lambda start, stop: windows[shifts[start:stop]].view(np.uint8)

    source = WeightSource(weight, "bf16", open_random)
    return source


@cache
def _noise(count: int) -> Floats:
    return np.random.default_rng(0).standard_normal(count, np.float32)


def _bfloat16(values: Floats) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _in_memory(rows: NDArray[np.generic]) -> Reader:
    return lambda start, stop: np.ascontiguousarray(rows[start:stop]).view(np.uint8)
