"""Unpacks bit fields and packs GGUF's blocks, with numpy operations on whole words for speed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats

Halves = NDArray[np.float16]

BLOCK = 32  # weights that share a scale in Q4_0, Q5_0, Q8_0 and MXFP4


def unpack_fields(data: Bytes, bits: int) -> Bytes:
    """Each row's `bits`-bit fields, lowest first, as bytes."""
    rows, width = data.shape
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype("<u2", order="C")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    # Eight fields fill `bits` bytes. Put those in a word, and move its halves apart three times.
    runs = np.pad(data, ((0, 0), (0, -width % bits))).reshape(-1, bits)
    spread = np.zeros((len(runs), 8), np.uint8)
    for byte in range(bits):
        spread[:, byte] = runs[:, byte]
    words = spread.view("<u8")
    for fields in (4, 2, 1):
        mask = np.uint64(sum((1 << fields * bits) - 1 << at for at in range(0, 64, 16 * fields)))
        words = words & mask | (words >> np.uint64(fields * bits) & mask) << np.uint64(8 * fields)
    return words.view(np.uint8).reshape(rows, -1)[:, : width * 8 // bits]


def pack_nibbles(quants: Bytes, run: int = BLOCK) -> Bytes:
    """GGUF's order: a run's first half in the low bits of its bytes, and its second in the high."""
    words = np.ascontiguousarray(quants).reshape(-1, run).view("<u8")
    half = run // 16
    packed = np.empty((len(words), half), "<u8")
    for word in range(half):
        packed[:, word] = words[:, word] | words[:, half + word] << np.uint64(4)
    return packed.view(np.uint8)


def pack_fields(quants: Bytes, bits: int) -> Bytes:
    """In the order of a `Grouped` type."""
    words = np.ascontiguousarray(quants).view("<u8").reshape(-1, 8 // bits, 2)
    packed = words[:, 0].copy()
    for part in range(1, 8 // bits):
        packed |= words[:, part] << np.uint64(bits * part)
    return packed.view(np.uint8)


def narrowed(values: Floats, dtype: str) -> NDArray[Any]:
    """As "f16", "bf16" or "f32", which must hold them exactly."""
    if dtype == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16) if dtype == "f16" else values


def join_blocks(rows: int, count: int, *fields: NDArray[np.generic]) -> Bytes:
    """`count` blocks, each made of its share of every field in turn, as [rows, row bytes]."""
    layout = np.dtype([("", f"V{field.nbytes // count}") for field in fields])
    blocks = np.empty(count, layout)
    for name, field in zip(layout.names or (), fields, strict=True):
        blocks[name] = np.ascontiguousarray(field).reshape(-1).view(layout[name])
    return blocks.view(np.uint8).reshape(rows, -1)


def integer_blocks(dtype: str, scales: Halves, quants: Bytes) -> Bytes:
    """Q4_0, Q5_0 or Q8_0, from [rows, blocks] scales and [rows, columns] quants as each stores."""
    fields = [quants]
    if dtype == "q4_0":
        fields = [pack_nibbles(quants)]
    elif dtype == "q5_0":
        high = np.packbits(quants & np.uint8(16), bitorder="little")
        fields = [high, pack_nibbles(quants & np.uint8(15))]
    return join_blocks(len(quants), scales.size, scales, *fields)


def block_maxima(magnitudes: NDArray[Any]) -> NDArray[Any]:
    """The largest of each block, as [rows, blocks]. Several times faster than `max(axis=-1)`."""
    ordered = magnitudes.reshape(-1).view(f"u{magnitudes.itemsize}")  # as floats without signs are
    largest = np.maximum.reduceat(ordered, np.arange(0, len(ordered), BLOCK))
    return largest.view(magnitudes.dtype).reshape(len(magnitudes), -1)
