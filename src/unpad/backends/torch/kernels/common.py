"""Parts that several kernels share. All arithmetic is in float32, whatever the storage."""

import triton
import triton.language as tl

from unpad import ragged

PAGE = tl.constexpr(ragged.PAGE_TOKENS)


def padded(size: int, least: int = 1) -> int:
    """Rounds up to a power of two, as Triton's block sizes must be."""
    return max(1 << (size - 1).bit_length(), least)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def as_block(index):
    """An index as a 1 x 1 block: the interpreter cannot make a mask of a scalar's comparison."""
    return tl.zeros((1, 1), tl.int64) + index


@triton.jit
def softplus(x):
    # log(1 + e) loses a small e to rounding, and a scan's time steps are often small.
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def apply(x, FUNCTION: tl.constexpr):
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@triton.jit
def load_heads(heads, angles, real, SIZE: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr):
    """[heads, BLOCK] from a column of pointers, rotated by HALF frequencies if there are any."""
    column = tl.arange(0, BLOCK)[None, :]
    x = tl.load(heads + column, real & (column < SIZE), 0).to(tl.float32)
    if HALF > 0:
        low, turns = column < HALF, real & (column < 2 * HALF)
        pair = tl.where(low, column, column - HALF)
        partner = tl.load(heads + tl.where(low, column + HALF, pair), turns, 0).to(tl.float32)
        cos, sin = tl.load(angles + pair, turns, 1), tl.load(angles + HALF + pair, turns, 0)
        x = x * cos + tl.where(low, -partner, partner) * sin
    return x
