"""Matrices of scaled integers, FP8 or FP4, and the block type that each is repacked as."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats
from unpad.checkpoint.dtypes import GROUPED, Grouped, byte_values, dequantize, row_bytes
from unpad.checkpoint.repacking import bits
from unpad.checkpoint.repacking.bits import BLOCK
from unpad.checkpoint.tensors import ColumnOrder, StoredTensor
from unpad.errors import CheckpointError

# A range of rows of a matrix, or of all the matrices of a stack.
Rows = Callable[[int, int], NDArray[Any]]

FP8_TYPES = ("f8_e4m3", "f8_e5m2")
SCALE_TYPES = ("f32", "f16", "bf16", "u8", "f8_e8m0", *FP8_TYPES)
ROUNDED = "which adds a rounding error of about 0.5%"

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def damaged(tensor: StoredTensor, cause: str) -> CheckpointError:
    return CheckpointError(f"{tensor.path}: the tensor {tensor.name:.200} {cause}")


def scale_values(tensor: StoredTensor, raw: Bytes) -> Floats:
    """Some rows of a tensor of scales, as floats."""
    is_byte = row_bytes(tensor.dtype, 1) == 1
    values = byte_values(tensor.dtype).take(raw) if is_byte else dequantize(raw, tensor.dtype)
    if not np.isfinite(values).all():
        raise damaged(tensor, "holds a scale that is not finite")
    return values


@dataclass(frozen=True)
class Matrix:
    """Values times scales. Here the values are floats, and subclasses keep their own types."""

    tensor: StoredTensor  # of the values, which errors name
    shape: tuple[int, ...]  # outputs by inputs, after any experts
    kind: str  # for messages
    values: Rows
    scales: Rows  # [rows, groups], in float32
    group: int  # inputs that share a scale; a row's last group may be shorter

    @property
    def dtype(self) -> str:
        return "f32" if self.shape[-1] % BLOCK else "q8_0"

    @property
    def loss(self) -> str | None:
        """What repacking does to the weights, if it changes them."""
        return None if self.dtype == "f32" else ROUNDED

    def floats(self, start: int, stop: int) -> Floats:
        return self._scaled(self.values(start, stop), start, stop)

    def blocks(self, start: int, stop: int) -> Bytes:
        """Rows of `dtype`."""
        values = self.floats(start, stop)
        if self.dtype == "f32":
            return values.view(np.uint8)
        steps = bits.block_maxima(np.abs(values)) / np.float32(127)
        scales = self._halves(steps)
        by_block = values.reshape(*steps.shape, BLOCK)
        by_block /= np.maximum(steps, np.float32(1e-30))[..., None]
        quants = np.rint(by_block, out=by_block).astype(np.int8).reshape(values.shape)
        return bits.integer_blocks("q8_0", scales, quants.view(np.uint8))

    def grouped_type(self, *, has_values: bool) -> str | None:
        """The smallest `Grouped` type that holds it exactly, if one does."""
        whole_row = self.group >= self.shape[-1]
        fitting = (
            dtype
            for dtype, form in GROUPED.items()
            if self._fits(form) and (whole_row or self.group % form.size == 0)
        )
        return min(fitting, key=lambda it: row_bytes(it, self.filled(it)), default=None)

    def filled(self, dtype: str) -> int:
        """The length of a row that is filled up to whole blocks of a `Grouped` type."""
        return self.shape[-1] + -self.shape[-1] % GROUPED[dtype].size

    def grouped_blocks(self, dtype: str, start: int, stop: int) -> Bytes:
        form, length = GROUPED[dtype], self.filled(dtype)
        quants, header = self._quants_and_header(start, stop)
        quants = bits.pack_fields(np.pad(quants, ((0, 0), (0, length - self.shape[-1]))), form.bits)
        header = bits.narrowed(header, form.scale)[:, np.arange(0, length, form.size) // self.group]
        return bits.join_blocks(stop - start, len(header) * header.shape[1], quants, header)

    def order(self, *, has_values: bool) -> ColumnOrder | None:
        """Of the columns of `grouped_blocks`."""
        return None

    def _fits(self, form: Grouped) -> bool:
        return False

    def _quants_and_header(self, start: int, stop: int) -> tuple[Bytes, Floats]:
        """A byte for each weight, and the header's numbers as [rows, groups, numbers]."""
        raise NotImplementedError

    @property
    def _has_whole_blocks(self) -> bool:
        return self.shape[-1] % BLOCK == 0 and self.group % BLOCK == 0

    def _spread(self, by_group: NDArray[Any], run: int) -> NDArray[Any]:
        """From a value for each group, one for each run of inputs."""
        return np.repeat(by_group, self.group // run, axis=1)[:, : self.shape[-1] // run]

    def _scaled(self, values: Floats, start: int, stop: int) -> Floats:
        run = gcd(self.group, self.shape[-1])
        scales = self._spread(self.scales(start, stop), run)
        scaled: Floats = values.reshape(*scales.shape, run) * scales[..., None]
        return scaled.reshape(values.shape)

    def _halves(self, scales: NDArray[Any]) -> bits.Halves:
        if not np.abs(scales).max() <= np.finfo(np.float16).max:
            raise damaged(self.tensor, "holds weights that are not finite, or far too large")
        return scales.astype(np.float16)


@dataclass(frozen=True)
class IntegerMatrix(Matrix):
    """(value - zero point) * scale, with both as unsigned bytes."""

    bits: int
    zeros: Rows  # [rows, groups]
    symmetric: bool  # every zero point is `middle`
    middle: int
    scale_type: str
    groups: Callable[[], NDArray[np.intp]] | None = None  # each input's group, with act-order

    @property
    def _exact_type(self) -> str | None:
        needed = self.bits + (not self.symmetric)  # to hold value - zero point
        if needed > 8 or self.groups or not self._has_whole_blocks:
            return None
        return "q4_0" if needed <= 4 else "q5_0" if needed == 5 else "q8_0"

    @property
    def dtype(self) -> str:
        return self._exact_type or super().dtype

    @property
    def loss(self) -> str | None:
        if not self._exact_type:
            return super().loss
        return "which rounds their float32 scales to float16" if self.scale_type == "f32" else None

    def floats(self, start: int, stop: int) -> Floats:
        values, zeros = self.values(start, stop), self.zeros(start, stop).astype(np.int16)
        if not self.groups:
            centred = values - self._spread(zeros, 1)
            return self._scaled(centred.astype(np.float32), start, stop)
        groups = self.groups()
        weights: Floats = self.scales(start, stop).take(groups, axis=1)
        is_uniform = (zeros == zeros[:, :1]).all()
        weights *= values - (zeros[:, :1] if is_uniform else zeros.take(groups, axis=1))
        return weights

    def blocks(self, start: int, stop: int) -> Bytes:
        if not (dtype := self._exact_type):
            return super().blocks(start, stop)
        quants, zeros, scales = self._parts(start, stop)
        own_zero = {"q4_0": 8, "q5_0": 16, "q8_0": 0}[dtype]
        shifts = np.uint8(own_zero) - (
            np.full_like(zeros, self.middle) if self.symmetric else zeros
        )
        if shifts.any():  # bytes wrap around, which gives Q8_0 its signs
            run = gcd(self.group, self.shape[-1])
            shifted = quants.reshape(len(quants), -1, run) + self._spread(shifts, run)[..., None]
            quants = shifted.reshape(quants.shape)
        if own_zero and quants.max() >= 2 * own_zero:
            raise damaged(self.tensor, f"holds values of more than {self.bits} bits")
        return bits.integer_blocks(dtype, self._spread(self._halves(scales), BLOCK), quants)

    def grouped_type(self, *, has_values: bool) -> str | None:
        if self.groups and has_values:  # sorting by group makes whole blocks of equal groups only
            in_order = np.arange(self.shape[-1]) // self.group
            if not np.array_equal(np.bincount(self.groups()), np.bincount(in_order)):
                return None
        return super().grouped_type(has_values=has_values)

    def order(self, *, has_values: bool) -> ColumnOrder | None:
        """Before a download all orders count as equal, as those of one input's projections are."""
        if not self.groups:
            return None
        return ColumnOrder(hash(self.groups().tobytes()) if has_values else 0, self._by_group)

    def _by_group(self) -> NDArray[np.intp]:
        assert self.groups
        return np.argsort(self.groups(), kind="stable")

    def _fits(self, form: Grouped) -> bool:
        scale = self.scale_type if self.scale_type in ("f16", "bf16") else "f32"
        return form.kind == "int" and form.bits >= self.bits and form.scale == scale

    def _quants_and_header(self, start: int, stop: int) -> tuple[Bytes, Floats]:
        quants, zeros, scales = self._parts(start, stop)
        if lowest := self.middle - (1 << self.bits - 1):  # fewer bits that are stored as bytes
            quants = quants - np.uint8(lowest)
            if quants.max() >> self.bits:
                raise damaged(self.tensor, f"holds values of more than {self.bits} bits")
        header = np.stack([scales, zeros.astype(np.float32) - lowest], 2)
        return quants.take(self._by_group(), 1) if self.groups else quants, header

    def _parts(self, start: int, stop: int) -> tuple[Bytes, Bytes, Floats]:
        quants, zeros, scales = (it(start, stop) for it in (self.values, self.zeros, self.scales))
        if self.symmetric and ((zeros != self.middle) & (scales != 0)).any():
            raise damaged(self.tensor, "has zero points, though the config calls it symmetric")
        return quants, zeros, scales


@cache
def _fp8_tables(dtype: str) -> tuple[Floats, Bytes]:
    """By the code of a block's largest magnitude: its step, and the Q8_0 quant of every code.

    The step is a power of two. That leaves up to half of Q8_0's range unused, but all weights
    above an eighth of the largest then fall on a step: for normal weights, a quarter less error.
    """
    values = byte_values(dtype)
    with np.errstate(invalid="ignore"):  # some codes are not finite, and nor are their steps
        steps = np.exp2(np.ceil(np.log2(np.maximum(values[:128], values[1]) / 127)))
        quants = np.nan_to_num(np.rint(values / steps[:, None])).clip(-127, 127)
    return steps, quants.astype(np.int8).view(np.uint8).ravel()


@dataclass(frozen=True)
class Fp8Matrix(Matrix):
    def floats(self, start: int, stop: int) -> Floats:
        values = byte_values(self.tensor.dtype).take(self.values(start, stop))
        return self._scaled(values, start, stop)

    def blocks(self, start: int, stop: int) -> Bytes:
        if not self._has_whole_blocks:
            return super().blocks(start, stop)
        steps, quants = _fp8_tables(self.tensor.dtype)
        codes = self.values(start, stop)
        largest = bits.block_maxima(codes & np.uint8(127)).astype(np.uint16)
        scales = self._halves(steps.take(largest) * self._spread(self.scales(start, stop), BLOCK))
        entries = np.repeat(largest << 8, BLOCK, axis=1)
        entries |= codes
        return bits.integer_blocks("q8_0", scales, quants.take(entries))

    def _fits(self, form: Grouped) -> bool:
        return self.tensor.dtype == f"f8_{form.kind}"

    def _quants_and_header(self, start: int, stop: int) -> tuple[Bytes, Floats]:
        codes = self.values(start, stop)
        if not np.isfinite(byte_values(self.tensor.dtype)[(codes & np.uint8(127)).max()]):
            raise damaged(self.tensor, "holds weights that are not finite")
        return codes, self.scales(start, stop)[..., None]


@dataclass(frozen=True)
class Fp4Matrix(Matrix):
    """E2M1 values, two to a byte: MXFP4 in groups of 32, or NVFP4 in groups of 16."""

    scale_tensor: StoredTensor
    scale_bytes: Rows
    factors: Rows | None  # NVFP4's second scale, as [rows, 1]

    @property
    def dtype(self) -> str:
        if not self.factors:
            return "mxfp4"
        return super().dtype if self.shape[-1] % 64 else "nvfp4_scaled"

    @property
    def loss(self) -> str | None:
        return ROUNDED if self.dtype == "q8_0" else None

    def floats(self, start: int, stop: int) -> Floats:
        values = _E2M1.take(bits.unpack_fields(self.values(start, stop), 4))
        values = self._scaled(values, start, stop)
        return values * self.factors(start, stop) if self.factors else values

    def blocks(self, start: int, stop: int) -> Bytes:
        if self.dtype in ("q8_0", "f32"):
            return super().blocks(start, stop)
        quants = bits.pack_nibbles(bits.unpack_fields(self.values(start, stop), 4), self.group)
        scales = self.scale_bytes(start, stop)
        if scales.max() >= (127 if self.factors else 255):
            raise damaged(self.scale_tensor, "holds a scale that is negative or not finite")
        if not self.factors:
            return bits.join_blocks(stop - start, scales.size, scales, quants)
        factors = np.repeat(self.factors(start, stop), self.shape[-1] // 64, axis=1)
        return bits.join_blocks(stop - start, factors.size, scales, quants, factors)
