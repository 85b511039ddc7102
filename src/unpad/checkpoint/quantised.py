"""GGUF's quantised blocks as float32. Each decoder maps [blocks, bytes] to [blocks, elements]."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats

Quants = NDArray[np.integer[Any]]

_IQ4_VALUES = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)


def _f16(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _unpack(data: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks `bits`-bit fields: of each `run` bytes, all the lowest fields, then the next up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    shifted = data.reshape(len(data), data.shape[1] // run, 1, run) >> shifts
    fields: Bytes = shifted & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), data.shape[1] * 8 // bits)


def _to_float(quants: Quants, zero_point: int) -> Floats:
    return quants.astype(np.float32) - np.float32(zero_point)


def _scaled(quants: Floats, scales: Floats, mins: Floats | None = None) -> Floats:
    """Applies a scale, and a minimum, to each sub-block of a block's quants."""
    groups = scales.shape[1]
    values = quants.reshape(len(quants), groups, quants.shape[1] // groups) * scales[:, :, None]
    if mins is not None:
        values += mins[:, :, None]
    return values.reshape(quants.shape)


def _unpack_5_bits(data: Bytes) -> Quants:
    return _unpack(data[:, 4:], 4, 16) | _unpack(data[:, :4], 1, 1) << 4


def _iq4_xs(blocks: Bytes) -> Floats:
    scales = _unpack(blocks[:, 4:8], 4, 1) | _unpack(blocks[:, 2:4], 2, 1) << 4
    quants = _IQ4_VALUES[_unpack(blocks[:, 8:], 4, 16)]
    return _scaled(quants, np.multiply(_f16(blocks, 0), _to_float(scales, 32)))


def _q2_k(blocks: Bytes) -> Floats:
    scales = _f16(blocks, 80) * (blocks[:, :16] & 15)
    mins = -_f16(blocks, 82) * (blocks[:, :16] >> 4)
    return _scaled(_to_float(_unpack(blocks[:, 16:80], 2, 32), 0), scales, mins)


def _q3_k(blocks: Bytes) -> Floats:
    quants = _unpack(blocks[:, 32:96], 2, 32) | _unpack(blocks[:, :32], 1, 32) << 2
    scales = _unpack(blocks[:, 96:104], 4, 8) | _unpack(blocks[:, 104:108], 2, 4) << 4
    return _scaled(_to_float(quants, 4), np.multiply(_f16(blocks, 108), _to_float(scales, 32)))


def _apply_6_bit_scales(blocks: Bytes, quants: Quants) -> Floats:
    scale_bits, min_bits, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scale_bits & 63, shared & 15 | scale_bits >> 6 << 4])
    mins = np.hstack([min_bits & 63, shared >> 4 | min_bits >> 6 << 4])
    return _scaled(_to_float(quants, 0), _f16(blocks, 0) * scales, -_f16(blocks, 2) * mins)


def _q5_k(blocks: Bytes) -> Floats:
    quants = _unpack(blocks[:, 48:], 4, 32) | _unpack(blocks[:, 16:48], 1, 32) << 4
    return _apply_6_bit_scales(blocks, quants)


def _q6_k(blocks: Bytes) -> Floats:
    quants = _unpack(blocks[:, :128], 4, 64) | _unpack(blocks[:, 128:192], 2, 32) << 4
    return _scaled(_to_float(quants, 32), _f16(blocks, 208) * blocks[:, 192:208].view(np.int8))


QUANTISED_DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "q8_0": lambda b: b[:, 2:].view(np.int8) * _f16(b, 0),
    "q4_0": lambda b: _to_float(_unpack(b[:, 2:], 4, 16), 8) * _f16(b, 0),
    "q4_1": lambda b: _unpack(b[:, 4:], 4, 16) * _f16(b, 0) + _f16(b, 2),
    "q5_0": lambda b: _to_float(_unpack_5_bits(b[:, 2:]), 16) * _f16(b, 0),
    "q5_1": lambda b: _unpack_5_bits(b[:, 4:]) * _f16(b, 0) + _f16(b, 2),
    "iq4_nl": lambda b: _IQ4_VALUES[_unpack(b[:, 2:], 4, 16)] * _f16(b, 0),
    "iq4_xs": _iq4_xs,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda b: _apply_6_bit_scales(b, _unpack(b[:, 16:], 4, 32)),
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
