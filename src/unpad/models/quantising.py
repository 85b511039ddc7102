"""Rounds weights to Q8_0 or Q4_0 for PyTorch, to the same values as the native back end's."""

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.checkpoint import dequantize
from unpad.errors import CheckpointError
from unpad.models.weights import BLOCK, WeightSource

_ELEMENTS = 1 << 17  # at once: quantising passes over them several times, in the cache


def converted(source: WeightSource, rows: Bytes, format: str) -> Bytes:
    """Some of a source's rows, or whole blocks of them, in `format`."""
    if format == source.dtype:
        return rows
    parts, count = [], max(1, _ELEMENTS // source.columns)
    for start in range(0, len(rows), count):
        values = dequantize(rows[start : start + count], source.dtype)
        if not np.isfinite(values).all():
            raise CheckpointError(f"the weight {source.weight.name} holds NaN or infinity")
        parts.append(quantise(values, format))
    return np.concatenate(parts)


def quantise(values: Floats, format: str) -> Bytes:
    """Rows as Q8_0 or Q4_0, rounded as by ggml's reference quantiser and kernels/quantise.cpp."""
    x = values.reshape(-1, BLOCK)
    largest = np.take_along_axis(x, np.abs(x).argmax(1, keepdims=True), 1)
    scales = largest / -8 if format == "q4_0" else np.abs(largest) / 127
    x = x * np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    if format == "q4_0":
        nibbles = np.minimum(x + 8.5, 15).astype(np.uint8).view(np.uint64)
        levels = (nibbles[:, :2] | nibbles[:, 2:] << 4).view(np.uint8)
    else:
        levels = (x + np.copysign(np.float32(0.49999997), x)).astype(np.int8).view(np.uint8)
    blocks = np.concatenate([scales.astype(np.float16).view(np.uint8), levels], 1)
    return blocks.reshape(len(values), -1)
