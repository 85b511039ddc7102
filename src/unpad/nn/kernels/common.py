"""What the kernels share: finding a tile of tokens, loads, matmuls and decays.

A tile is up to CHUNK tokens of one sequence, so no kernel masks a boundary inside one. Sequence s
owns the tiles from offsets[s] // CHUNK + s on. That leaves a few unused, but the host can size the
grid without reading the offsets, and a program finds its tile by bisection. The state between two
tiles of a sequence lies in slot row // CHUNK, where `row` starts the later one. In a forest, each
segment has its tiles as if it were a sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Without this, a batch whose counts are 1 or multiples of 16 would compile each kernel again.
kernel = triton.jit(do_not_specialize=["sequences", "tokens"])


def ragged(offsets: Tensor, x: Tensor) -> tuple[Tensor, int, int]:
    """The first three arguments of every kernel: offsets, sequences and tokens."""
    return offsets.contiguous(), len(offsets) - 1, len(x)


def tiles(offsets: Tensor, x: Tensor, chunk: int) -> int:
    return len(x) // chunk + len(offsets) - 1


def strided(*matrices: Tensor | None) -> list[Tensor | int | None]:
    """Each matrix with adjacent columns, followed by its row stride."""
    arguments: list[Tensor | int | None] = []
    for x in matrices:
        if x is not None:
            x = (x if x.stride(1) == 1 else x.contiguous()).resolve_neg()
        arguments += x, 0 if x is None else x.stride(0)
    return arguments


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous().resolve_neg()


def dense_floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense(x.float())


def like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def floats(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def zeros(x: Tensor, *shape: int) -> Tensor:
    return x.new_zeros(shape, dtype=torch.float32)


def operand(x: Tensor, *shape: int) -> Tensor:
    """A buffer that one kernel writes and the next uses as a matmul operand."""
    return x.new_empty(shape) if x.dtype == torch.bfloat16 else floats(x, *shape)


def gradients(*pairs: tuple[Tensor | None, Tensor | None]) -> list[Tensor]:
    """From (argument, gradient): those of the arguments that were given, in their dtypes."""
    given = ((x, grad) for x, grad in pairs if x is not None and grad is not None)
    return [grad.to(x.dtype).contiguous() for x, grad in given]


def block(size: int, least: int = 16, most: int = 1 << 20) -> int:
    """A power of two that holds `size`, within limits. A matmul's dimensions are at least 16."""
    return min(max(int(triton.next_power_of_2(size)), least), most)


def precision(x: Tensor) -> str:
    """For matmuls. tf32 has f16's precision and f32's range; tf32x3 has f32's precision."""
    return {torch.bfloat16: "bf16", torch.float16: "tf32"}.get(x.dtype, "tf32x3")


def on_hopper(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9


def scan_chunk(x: Tensor, chunk: int) -> int:
    """The tile of a scan whose backward transposes one matmul's result for the next.

    On Hopper, a matmul of 64 rows becomes wgmma instructions, with which Triton from 3.4 has given
    such kernels wrong gradients (fla-org/flash-linear-attention#640 and #984).
    """
    return min(chunk, 32) if on_hopper(x) else chunk


@triton.jit
def span(offsets, sequence, tokens):
    """A sequence's start and end, clamped so that bad offsets cannot reach out of bounds."""
    start = tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1), start), tokens)
    return start.to(tl.int64), end.to(tl.int64)


@triton.jit
def locate(offsets, sequences, tokens, CHUNK: tl.constexpr):
    """This program's sequence, its span, and the tile's first row: at or past `end` if unused."""
    tile = tl.program_id(0)
    low = tile * 0
    high = low + sequences
    while high - low > 1:
        middle = (low + high) // 2
        below = tl.load(offsets + middle) // CHUNK + middle <= tile
        low = tl.where(below, middle, low)
        high = tl.where(below, high, middle)
    start, end = span(offsets, low, tokens)
    first = start + tl.maximum(tile - low - start // CHUNK, 0) * CHUNK
    return low.to(tl.int64), start, end, first


@triton.jit
def state_at(inner, outer, slot, index, inside, size):
    """A pointer to the state at a tile's boundary, and whether there is such a state.

    It is in `inner` if the boundary is inside the sequence, and otherwise in the optional `outer`,
    unless `index` is -1.
    """
    place = inner + slot * size
    if outer is not None:
        place = tl.where(inside, place, outer + index * size)
        inside = inside | (index >= 0)
    return place, inside


@triton.jit
def mask_if(condition, mask):
    """`mask & condition` for a scalar, which the interpreter would turn into integers."""
    return tl.where(condition, mask, mask ^ mask)


@triton.jit
def read(x, stride, rows, live, columns, width):
    """A tile in f32, with zeros in rows that are not live and in columns from `width` on."""
    mask = live[:, None] & (columns < width)[None, :]
    return tl.load(x + rows[:, None] * stride + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def write(x, stride, rows, live, columns, width, values):
    mask = live[:, None] & (columns < width)[None, :]
    tl.store(x + rows[:, None] * stride + columns[None, :], values, mask)


@triton.jit
def dot(left, right, PRECISION: tl.constexpr):
    if PRECISION == "bf16":
        product = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16))
    else:
        product = tl.dot(left, right, input_precision=PRECISION)
    return product


@triton.jit
def row_dots(
    a, a_stride, a_rows, a_end, b, b_stride, b_rows, b_end,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """[i, j]: the dot product of a's row i and b's row j, and 0 for rows from their ends on."""
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    for column in range(0, SIZE, BLOCK):
        columns = column + tl.arange(0, BLOCK)
        left = read(a, a_stride, a_rows, a_rows < a_end, columns, SIZE)
        right = read(b, b_stride, b_rows, b_rows < b_end, columns, SIZE)
        total += dot(left, tl.trans(right), PRECISION)
    return total


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 88.0, propagate_nan=tl.PropagateNan.ALL)))


@triton.jit
def silu_grad(x, sig):
    """The derivative of silu at x, given sigmoid(x)."""
    return sig + x * sig * (1 - sig)


@triton.jit
def softplus(x):
    """Through log(1 + t) = 2 atanh(t / (2 + t)), which is accurate for small results."""
    t = tl.exp(-tl.abs(x))
    s = t / (2 + t)
    square = s * s
    series = ((square * (2 / 13) + 2 / 11) * square + 2 / 9) * square + 2 / 7
    return (((series * square + 2 / 5) * square + 2 / 3) * square + 2) * s + tl.maximum(x, 0.0)


@triton.jit
def edge_decays(logs):
    """From a tile's log decays: each token's decay from its start and to its end, and the total.

    Sums are in f64, because a difference of two large ones must keep its low bits.
    """
    sums = tl.cumsum(logs.to(tl.float64), 0)
    total = tl.sum(logs.to(tl.float64), 0)
    to_end = tl.exp((total - sums).to(tl.float32))
    return tl.exp(sums.to(tl.float32)), to_end, tl.exp(total.to(tl.float32))


@triton.jit
def pair_decays(logs, CHUNK: tl.constexpr):
    """[t, s]: the decay from token s to token t, and 0 where s is the later."""
    sums = tl.cumsum(logs.to(tl.float64), 0)
    high = sums.to(tl.float32)
    low = (sums - high.to(tl.float64)).to(tl.float32)
    gaps = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    order = tl.arange(0, CHUNK)
    return tl.exp(tl.where(order[:, None] >= order[None, :], gaps, -float("inf")))


@triton.jit
def log_decay_gradients(pairs, from_start, to_end, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """The gradient of each token's log decay, from those of the logs of pair and edge decays.

    A token's decay is in every path from before it to it or later. Adding just those paths, rather
    than subtracting running sums, leaves no rounding error where the decay is steep.
    """
    order = tl.arange(0, CHUNK)
    later = order[None, :] >= order[:, None]
    paths = dot(tl.where(later, 1.0, 0.0), pairs, PRECISION)
    return tl.sum(tl.where(later, from_start[None, :], paths + to_end[None, :]), 1)
