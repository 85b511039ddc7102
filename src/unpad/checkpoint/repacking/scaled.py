"""Weights that are stored by output rows, beside their scales.

That is FP8, MXFP4, ModelOpt and compressed-tensors. The tensors' names and types tell them apart.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes
from unpad.checkpoint.repacking.bits import unpack_fields
from unpad.checkpoint.repacking.matrices import (
    FP8_TYPES,
    SCALE_TYPES,
    Fp4Matrix,
    Fp8Matrix,
    IntegerMatrix,
    Matrix,
    Rows,
    damaged,
    scale_values,
)
from unpad.checkpoint.repacking.parts import Parts, check, read_groups
from unpad.checkpoint.repacking.settings import Scheme, Settings
from unpad.checkpoint.tensors import StoredTensor

_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
_FLOAT_TYPES = ("f32", "f16", "bf16")


def scaled_matrices(parts: Parts, settings: Settings) -> Iterator[tuple[str, Matrix]]:
    for name, tensor in parts.all.items():
        if name.endswith("_blocks") and tensor.dtype == "u8":
            plain = name.removesuffix("_blocks")
            yield plain, _mxfp4_blocks(parts.take(name), parts.need(tensor, f"{plain}_scales"))
        elif name.endswith(".weight_packed") or _is_quantised(tensor):
            plain = name.removesuffix("_packed")
            yield plain, _matrix(parts, settings, plain, parts.take(name))
        elif tensor.dtype in _FLOAT_TYPES and name.endswith(".weight"):
            _check_float_weight(parts, settings, tensor)


def _is_quantised(tensor: StoredTensor) -> bool:
    if tensor.dtype in FP8_TYPES:
        return not tensor.name.endswith((*_SCALE_SUFFIXES, "_zero_point"))
    return tensor.dtype in ("i8", "u8") and tensor.name.endswith((".weight", "_proj"))


def _check_float_weight(parts: Parts, settings: Settings, weight: StoredTensor) -> None:
    # compressed-tensors keeps the scales of weights that it has not compressed yet, or any more.
    if settings.method == "compressed-tensors":
        return
    for suffix in _SCALE_SUFFIXES:
        if scale := parts.all.get(weight.name + suffix):
            raise damaged(weight, f"is not quantised, but has the scale {scale.name}")


def _matrix(parts: Parts, settings: Settings, name: str, weight: StoredTensor) -> Matrix:
    if len(weight.shape) not in (2, 3) or not weight.nbytes:
        raise damaged(weight, f"has shape {list(weight.shape)}, but only matrices are quantised")
    suffixes = sorted(_SCALE_SUFFIXES, key=lambda it: it != settings.scale_suffix)
    scale = parts.need(weight, *(name + suffix for suffix in suffixes))
    check(scale, SCALE_TYPES)
    parts.take_if_present(f"{name}_zero_point")  # always 0 for floats
    if weight.dtype == "u8" or (weight.dtype == "i8" and scale.dtype in ("u8", "f8_e8m0")):
        return _fp4(parts, name, weight, scale)
    check(weight, ("i32",) if weight.name != name else ("i8", *FP8_TYPES))
    scheme, shape, block = _fitting_scheme(settings.schemes_for(name), weight, scale)
    values, scales = weight.as_matrix().read, grid_floats(scale, shape, block)
    if weight.dtype in FP8_TYPES:
        return Fp8Matrix(weight, shape, "FP8", values, scales, block[1])

    bits, is_packed = scheme.bits, weight.dtype == "i32"
    middle = 1 << bits - 1 if is_packed else 128

    def unsigned(start: int, stop: int) -> Bytes:
        raw = values(start, stop)
        return unpack_fields(raw, bits)[:, : shape[-1]] if is_packed else raw ^ np.uint8(128)

    def middles(start: int, stop: int) -> Bytes:
        return np.full((stop - start, -(-shape[-1] // block[1])), middle, np.uint8)

    zeros: Rows = middles
    if not scheme.symmetric or f"{name}_zero_point" in parts.all:
        zeros = _zero_points(parts.need(weight, f"{name}_zero_point"), shape, block, bits, middle)
    parts.take_if_present(f"{name}_shape")  # not read, since a plan has only the headers
    groups = None
    if scheme.act_order or f"{name}_g_idx" in parts.all:
        order = parts.need(weight, f"{name}_g_idx")
        groups = read_groups(parts, order, shape[-1], block[1], scheme.act_order)
    kind = integer_kind(bits, scheme.symmetric, groups is not None)
    common = weight, shape, kind, unsigned, scales, block[1]
    return IntegerMatrix(*common, bits, zeros, scheme.symmetric, middle, scale.dtype, groups)


def integer_kind(bits: int, symmetric: bool, act_order: bool) -> str:
    return f"{'act-order' if act_order else 'symmetric' if symmetric else 'asymmetric'} {bits}-bit"


def _fitting_scheme(
    schemes: list[Scheme], weight: StoredTensor, scale: StoredTensor
) -> tuple[Scheme, tuple[int, ...], tuple[int, int]]:
    """The first scheme that the scales' shape fits, the weight's shape, and a scale's extent."""
    expected = []
    for scheme in schemes:
        if scheme.is_float != (weight.dtype in FP8_TYPES):
            continue
        *experts, outputs, width = weight.shape
        inputs = width * 32 // scheme.bits if weight.dtype == "i32" else width
        shape = (*experts, outputs, inputs)
        block = min(scheme.block[0] or outputs, outputs), min(scheme.block[1] or inputs, inputs)
        if _is_grid(scale, shape, block):
            return scheme, shape, block
        expected.append(list(_grid(shape, block)))
    if not expected:
        raise damaged(weight, f"has type {weight.dtype.upper()}, which the config does not give it")
    raise damaged(scale, f"has shape {list(scale.shape)}, but the config implies {expected[0]}")


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def _is_grid(tensor: StoredTensor, shape: tuple[int, ...], block: tuple[int, int]) -> bool:
    """Whether it has a value for each block. Writers differ in the axes of size 1 that they add."""
    found, wanted = ([n for n in it if n != 1] for it in (tensor.shape, _grid(shape, block)))
    return found == wanted or (not found and block == shape[-2:])


def _grid_bytes(tensor: StoredTensor, shape: tuple[int, ...], block: tuple[int, int]) -> Rows:
    """For each row of a weight, the row of a tensor that has a value for each of its blocks."""
    *_, height, width = _grid(shape, block)
    table = replace(tensor, shape=(prod(tensor.shape) // width, width))
    if block[0] == 1 and table.shape[0] == prod(shape[:-1]):
        return table.read

    def read(start: int, stop: int) -> Bytes:
        experts, rows = np.divmod(np.arange(start, stop), shape[-2])
        wanted = (experts * height + rows // block[0]) % table.shape[0]  # experts may share one
        first = int(wanted[0])
        raw: Bytes = table.read(first, int(wanted[-1]) + 1)[wanted - first]
        return raw

    return read


def grid_floats(scale: StoredTensor, shape: tuple[int, ...], block: tuple[int, int]) -> Rows:
    read = _grid_bytes(scale, shape, block)
    return lambda start, stop: scale_values(scale, read(start, stop))


def matrix_factors(factor: StoredTensor, shape: tuple[int, ...]) -> Rows:
    """From one scale for a matrix, or for each of a stack, one for each row."""
    check(factor, _FLOAT_TYPES)
    block = shape[-2], shape[-1]
    if not _is_grid(factor, shape, block):
        raise damaged(factor, f"has shape {list(factor.shape)}, not one value for each matrix")
    return grid_floats(factor, shape, block)


def _zero_points(
    tensor: StoredTensor, shape: tuple[int, ...], block: tuple[int, int], bits: int, middle: int
) -> Rows:
    grid = _grid(shape, block)
    if tensor.dtype == "i8" and _is_grid(tensor, shape, block):
        signed = _grid_bytes(tensor, shape, block)
        return lambda start, stop: signed(start, stop) + np.uint8(middle)
    check(tensor, ("i32",), (-(-prod(shape[:-1]) * bits // 32), grid[-1]))

    def read(start: int, stop: int) -> Bytes:
        first = start // 32  # each column is packed, 32 rows to `bits` words
        words = tensor.read(first * bits, -(-stop // 32) * bits).view("<u4")
        fields = unpack_fields(np.ascontiguousarray(words.T).view(np.uint8), bits)
        return fields.T[start - 32 * first : stop - 32 * first]

    return read


def _mxfp4_blocks(blocks: StoredTensor, scale: StoredTensor) -> Matrix:
    if len(blocks.shape) not in (3, 4) or blocks.shape[-1] != 16 or not blocks.nbytes:
        raise damaged(blocks, f"has shape {list(blocks.shape)}, not rows of blocks of 16 bytes")
    check(scale, ("u8", "f8_e8m0"), blocks.shape[:-1])
    packed = replace(blocks, shape=(*blocks.shape[:-2], blocks.shape[-2] * 16))
    return _fp4_matrix(packed, scale, None)


def _fp4(parts: Parts, name: str, weight: StoredTensor, scale: StoredTensor) -> Matrix:
    check(scale, ("f8_e4m3", "u8", "f8_e8m0"))
    if scale.dtype != "f8_e4m3":
        return _fp4_matrix(weight, scale, None)
    second = parts.need(
        weight, f"{name}_global_scale" if weight.name != name else f"{name}_scale_2",
        f"{name}_weight_scale_2",
    )  # fmt: skip
    stored = matrix_factors(second, weight.shape)

    def inverses(start: int, stop: int) -> NDArray[np.float32]:
        divisors = stored(start, stop)
        if np.abs(divisors).min() < 1e-37:
            raise damaged(second, "is zero")
        return np.reciprocal(divisors)

    return _fp4_matrix(weight, scale, inverses if weight.name != name else stored)


def _fp4_matrix(weight: StoredTensor, scale: StoredTensor, factors: Rows | None) -> Matrix:
    kind, group = ("NVFP4", 16) if factors else ("MXFP4", 32)
    shape = (*weight.shape[:-1], weight.shape[-1] * 2)
    if shape[-1] % group:
        raise damaged(weight, f"has rows of {shape[-1]}, which are not whole groups of {group}")
    check(scale, (scale.dtype,), (*shape[:-1], shape[-1] // group))
    scales = grid_floats(scale, shape, (1, group))
    common = weight, shape, kind, weight.as_matrix().read, scales, group
    return Fp4Matrix(*common, scale, scale.as_matrix().read, factors)
