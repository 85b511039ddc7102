"""GGUF tensors with a `.scale` beside them.

llama.cpp's converter writes one for NVFP4 and FP8, and llama-quantize keeps it for any other type.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.checkpoint.dtypes import BLOCKS, DECODERS, dequantize
from unpad.checkpoint.repacking.bits import join_blocks
from unpad.checkpoint.repacking.matrices import Fp8Matrix, Matrix, Rows, damaged
from unpad.checkpoint.repacking.parts import Parts
from unpad.checkpoint.repacking.scaled import matrix_factors
from unpad.checkpoint.tensors import StoredTensor

# Where a block has the float16 numbers that all its weights are proportional to.
_BLOCK_SCALES = {
    **dict.fromkeys(("q1_0", "q2_0", "q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs"), slice(0, 2)),
    **dict.fromkeys(("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), slice(0, 2)),
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), slice(0, 4)),
    **dict.fromkeys(("q3_k", "q6_k", "tq1_0", "tq2_0"), slice(-2, None)),
    "q2_k": slice(-4, None),
}


@dataclass(frozen=True)
class _ScaledBlocks(Matrix):
    """Blocks that keep their quants, and take the scale in."""

    @property
    def dtype(self) -> str:
        return "nvfp4_scaled" if self.tensor.dtype == "nvfp4" else self.tensor.dtype

    @property
    def loss(self) -> str | None:
        return None if self.tensor.dtype == "nvfp4" else "which rounds their scales to float16"

    def blocks(self, start: int, stop: int) -> Bytes:
        raw, factors = self.tensor.as_matrix().read(start, stop), self.scales(start, stop)
        blocks = raw.reshape(len(raw), -1, BLOCKS[self.tensor.dtype][1])
        if self.tensor.dtype == "nvfp4":
            factors = np.repeat(factors, blocks.shape[1], axis=1)
            return join_blocks(len(raw), factors.size, raw, factors)
        scales = blocks[..., _BLOCK_SCALES[self.dtype]].view("<f2")
        scales[...] = self._halves(scales * factors[..., None])
        return raw


def gguf_matrices(parts: Parts, own: Collection[str]) -> Iterator[tuple[str, Matrix]]:
    """`own` has the names, with {} for the layer, of scales that the architecture applies."""
    scales = {
        name.removesuffix("scale") + "weight": tensor
        for name, tensor in parts.all.items()
        if name.endswith(".scale") and re.sub(r"\.\d+\.", ".{}.", name) not in own
    }
    for name, tensor in parts.all.items():
        if name.endswith((".input_scale", ".k_scale", ".v_scale")):  # of quantised activations
            parts.take(name)
        # A scale of 1 is left out, but matrices that are joined must have one type.
        elif name in scales or tensor.dtype == "f8_e4m3" or (tensor.dtype == "nvfp4" and scales):
            if len(tensor.shape) < 2 or not tensor.nbytes:
                raise damaged(tensor, f"has shape {list(tensor.shape)}, not that of a matrix")
            factors: Rows = _ones
            if scale := scales.get(name):
                factors = matrix_factors(parts.take(scale.name), tensor.shape)
            yield name, _matrix(parts.take(name), factors)


def _ones(start: int, stop: int) -> Floats:
    return np.ones((stop - start, 1), np.float32)


def _matrix(tensor: StoredTensor, factors: Rows) -> Matrix:
    read, shape, dtype = tensor.as_matrix().read, tensor.shape, tensor.dtype
    if dtype == "f8_e4m3":
        return Fp8Matrix(tensor, shape, "FP8", read, factors, shape[-1])
    if dtype not in DECODERS:
        raise damaged(tensor, f"has type {dtype.upper()}, which cannot have a scale")

    def values(start: int, stop: int) -> Floats:
        return dequantize(read(start, stop), dtype)

    form = _ScaledBlocks if dtype == "nvfp4" or dtype in _BLOCK_SCALES else Matrix
    return form(
        tensor,
        shape,
        "NVFP4" if dtype == "nvfp4" else "separately scaled",
        values,
        factors,
        shape[-1],
    )
