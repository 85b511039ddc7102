"""Block sizes of the stored tensor types, and their conversion to float32."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpad import _native
from unpad.arrays import Bytes, Floats
from unpad.errors import UnsupportedError

# Type: (elements in a block, bytes in a block).
BLOCKS: dict[str, tuple[int, int]] = {
    **dict.fromkeys(("bool", "u8", "i8", "f8_e4m3", "f8_e5m2", "f8_e8m0"), (1, 1)),
    **dict.fromkeys(("f8_e4m3fnuz", "f8_e5m2fnuz"), (1, 1)),
    **dict.fromkeys(("u16", "i16", "f16", "bf16"), (1, 2)),
    **dict.fromkeys(("u32", "i32", "f32"), (1, 4)),
    **dict.fromkeys(("u64", "i64", "f64", "c64"), (1, 8)),
    "f4": (2, 1),
    "f6_e2m3": (4, 3),
    "f6_e3m2": (4, 3),
    "q8_k": (256, 292),
}
QUANTISED: dict[str, tuple[int, int]] = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
    # No file has this one. A float32 follows each block, and multiplies its whole row.
    "nvfp4_scaled": (64, 40),
}
BLOCKS |= QUANTISED


class Grouped(NamedTuple):
    """A block type that no file has. In these the torch back end keeps FP8, GPTQ and AWQ exactly.

    A block is its quants, its scale and, for integers, its zero point in the scale's type. Each 16
    bytes of integers hold 16 consecutive weights in their lowest bits, and later ones above.
    """

    kind: str  # "e4m3", "e5m2", or "int" for unsigned integers
    bits: int
    scale: str
    size: int  # weights in a block

    @property
    def name(self) -> str:
        return f"int{self.bits}" if self.kind == "int" else self.kind

    @property
    def quant_bytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.quant_bytes + BLOCKS[self.scale][1] * (2 if self.kind == "int" else 1)


_KINDS = [("e4m3", 8, "f32"), ("e5m2", 8, "f32")]
_KINDS += [("int", bits, scale) for bits in (2, 4, 8) for scale in ("f16", "bf16", "f32")]
GROUPED = {
    f"{it.name}_{it.scale}_{it.size}": it
    for it in (Grouped(*kind, size) for kind in _KINDS for size in (128, 64, 32, 16))
    if it.quant_bytes >= 16
}
BLOCKS |= {dtype: (it.size, it.block_bytes) for dtype, it in GROUPED.items()}


def row_bytes(dtype: str, columns: int) -> int:
    """The bytes that `columns` elements of `dtype` take."""
    if dtype not in BLOCKS:
        raise UnsupportedError(f"unknown tensor type {dtype!r}")
    elements, size = BLOCKS[dtype]
    if columns % elements:
        raise UnsupportedError(f"{dtype} needs rows of a multiple of {elements}, not of {columns}")
    return columns // elements * size


@cache
def byte_values(dtype: str) -> Floats:
    """What each byte stands for in a float type of one byte. E8M0 is often stored as "u8"."""
    codes = np.arange(256)
    if dtype == "f8_e5m2":
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype == "f8_e4m3":
        exponents, fractions = codes >> 3 & 15, codes & 7
        values = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
        values = np.where(codes & 127 == 127, np.nan, np.where(codes > 127, -values, values))
    else:
        values = np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127))
    return values.astype(np.float32)


def _from_grouped(form: Grouped, blocks: Bytes) -> Floats:
    quants, header = np.split(blocks, [form.quant_bytes], 1)
    scales, zeros = np.split(dequantize(header, form.scale), [1], 1)
    values: Floats
    if form.kind == "int":
        shifts = np.arange(0, 8, form.bits, dtype=np.uint8)[:, None]
        fields = quants.reshape(len(blocks), -1, 1, 16) >> shifts & np.uint8((1 << form.bits) - 1)
        values = fields.reshape(len(blocks), form.size) - zeros
    else:
        values = byte_values(f"f8_{form.kind}").take(quants)
    values *= scales
    return values


def _from_bf16(blocks: Bytes) -> Floats:
    bits: NDArray[np.uint32] = np.left_shift(blocks.view("<u2"), 16, dtype=np.uint32)
    return bits.view(np.float32)


def _from_quantised(dtype: str, blocks: Bytes) -> Floats:
    values = np.empty((len(blocks), BLOCKS[dtype][0]), np.float32)
    _native.dequantise(_native.Format[dtype], blocks, values)
    return values


# Each takes [blocks, block bytes] and gives [blocks, block elements].
DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "f32": lambda blocks: blocks.view(np.float32),
    "f16": lambda blocks: blocks.view("<f2").astype(np.float32),
    "bf16": _from_bf16,
    **{dtype: partial(_from_quantised, dtype) for dtype in QUANTISED},
}
_ALL_DECODERS = DECODERS | {dtype: partial(_from_grouped, it) for dtype, it in GROUPED.items()}


def dequantize(raw: Bytes, dtype: str) -> Floats:
    """Turn [rows, row bytes] into [rows, columns]. For f32 the result shares `raw`'s memory."""
    if dtype not in _ALL_DECODERS:
        raise UnsupportedError(f"type {dtype} is not supported; these are: {', '.join(DECODERS)}")
    elements, size = BLOCKS[dtype]
    *rows, width = raw.shape
    if width % size:
        raise UnsupportedError(f"rows of {width} bytes do not hold whole {dtype} blocks")
    values = _ALL_DECODERS[dtype](np.ascontiguousarray(raw).reshape(-1, size))
    return values.reshape(*rows, width // size * elements)
