"""Importing this mends Triton's interpreter, so that a rehearsal computes what a GPU would.

The interpreter holds bfloat16 as integers, truncates to it, and multiplies those integers. Here
casts round to nearest, and matmuls widen their operands. Other arithmetic in bfloat16 stays wrong.
"""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
_patch_tensor = interpreter._patch_lang_tensor


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounding_cast(builder, x, target):
    if target.scalar != tl.bfloat16:
        return _cast(builder, _widened(x), target)
    values = _widened(x).data.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _widening_dot(builder, left, right, *rest):
    return _dot(builder, _widened(left), _widened(right), *rest)


def _patch_tensor_and_index(tensor, scope):
    """Triton 3.6 calls int() on an array of one element, which numpy refuses from 2.4."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = _rounding_cast, _widening_dot
interpreter._patch_lang_tensor = _patch_tensor_and_index
