"""GGUF's quantised blocks as float32. Each decoder maps [blocks, bytes] to [blocks, elements]."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats

Levels = NDArray[np.integer[Any]]

_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _plane(data: Bytes, bits: int, run: int) -> Bytes:
    """Fields of `bits` bits. Runs of `run` lie one over another in the same bytes, low first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    layers = data.reshape(len(data), data.shape[1] // run, 1, run) >> shifts
    fields: Bytes = layers & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), data.shape[1] * 8 // bits)


def _centred(levels: Levels, zero_point: int) -> Floats:
    return levels.astype(np.float32) - np.float32(zero_point)


def _grouped(levels: Floats, scales: Floats, minima: Floats | None = None) -> Floats:
    """Applies a scale, and a minimum, to each equal group of a block's levels."""
    groups = scales.shape[1]
    values = levels.reshape(len(levels), groups, levels.shape[1] // groups) * scales[:, :, None]
    if minima is not None:
        values += minima[:, :, None]
    return values.reshape(levels.shape)


def _five_bits(data: Bytes) -> Levels:
    return _plane(data[:, 4:], 4, 16) | _plane(data[:, :4], 1, 1) << 4


def _iq4_xs(blocks: Bytes) -> Floats:
    multipliers = _plane(blocks[:, 4:8], 4, 1) | _plane(blocks[:, 2:4], 2, 1) << 4
    levels = _IQ4_LEVELS[_plane(blocks[:, 8:], 4, 16)]
    return _grouped(levels, np.multiply(_half(blocks, 0), _centred(multipliers, 32)))


def _q2_k(blocks: Bytes) -> Floats:
    scales = _half(blocks, 80) * (blocks[:, :16] & 15)
    minima = -_half(blocks, 82) * (blocks[:, :16] >> 4)
    return _grouped(_centred(_plane(blocks[:, 16:80], 2, 32), 0), scales, minima)


def _q3_k(blocks: Bytes) -> Floats:
    levels = _plane(blocks[:, 32:96], 2, 32) | _plane(blocks[:, :32], 1, 32) << 2
    multipliers = _plane(blocks[:, 96:104], 4, 8) | _plane(blocks[:, 104:108], 2, 4) << 4
    return _grouped(_centred(levels, 4), np.multiply(_half(blocks, 108), _centred(multipliers, 32)))


def _with_six_bit_multipliers(blocks: Bytes, levels: Levels) -> Floats:
    scale_bits, minimum_bits, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scale_bits & 63, shared & 15 | scale_bits >> 6 << 4])
    minima = np.hstack([minimum_bits & 63, shared >> 4 | minimum_bits >> 6 << 4])
    return _grouped(_centred(levels, 0), _half(blocks, 0) * scales, -_half(blocks, 2) * minima)


def _q5_k(blocks: Bytes) -> Floats:
    levels = _plane(blocks[:, 48:], 4, 32) | _plane(blocks[:, 16:48], 1, 32) << 4
    return _with_six_bit_multipliers(blocks, levels)


def _q6_k(blocks: Bytes) -> Floats:
    levels = _plane(blocks[:, :128], 4, 64) | _plane(blocks[:, 128:192], 2, 32) << 4
    return _grouped(_centred(levels, 32), _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


QUANTISED_DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "q8_0": lambda b: b[:, 2:].view(np.int8) * _half(b, 0),
    "q4_0": lambda b: _centred(_plane(b[:, 2:], 4, 16), 8) * _half(b, 0),
    "q4_1": lambda b: _plane(b[:, 4:], 4, 16) * _half(b, 0) + _half(b, 2),
    "q5_0": lambda b: _centred(_five_bits(b[:, 2:]), 16) * _half(b, 0),
    "q5_1": lambda b: _five_bits(b[:, 4:]) * _half(b, 0) + _half(b, 2),
    "iq4_nl": lambda b: _IQ4_LEVELS[_plane(b[:, 2:], 4, 16)] * _half(b, 0),
    "iq4_xs": _iq4_xs,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda b: _with_six_bit_multipliers(b, _plane(b[:, 16:], 4, 32)),
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
