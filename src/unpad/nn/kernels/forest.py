"""How the kernels follow a forest of shared prefixes. Their `forest` is None in plain packing.

It is otherwise a table with a row for each segment, which `describe` fills on the device. A scan's
program takes a whole tree, segment by segment, and hands states on through a tensor with an entry
for each segment: its final state, or in reverse the sum of the gradients that its children give it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.errors import OptionError
from unpad.nn.kernels import common
from unpad.nn.kernels.common import kernel, mask_if, span

_COLUMNS = tl.constexpr(3)  # parent, origin and the subtree's end


@triton.jit
def _earlier(parents, segment):
    """The parent, clamped so that bad parents can neither loop nor reach out of bounds."""
    return tl.maximum(tl.minimum(tl.load(parents + segment), segment - 1), -1)


@kernel
def _describe(offsets, sequences, tokens, parents, forest):
    segment = tl.program_id(0).to(tl.int64)
    row, ancestor = span(offsets, segment, tokens)[0], _earlier(parents, segment)
    forest += segment * _COLUMNS
    tl.store(forest, ancestor)
    while ancestor >= 0:
        start, end = span(offsets, ancestor, tokens)
        row -= end - start
        ancestor = _earlier(parents, ancestor)
    tl.store(forest + 1, row)
    after = segment + 1
    while tl.load(parents + after, after < sequences, -1) >= segment:
        after += 1
    tl.store(forest + 2, after)


def describe(offsets: Tensor, parents: Tensor | None, x: Tensor) -> Tensor | None:
    if parents is None:
        return None
    if parents.shape != (len(offsets) - 1,):
        raise OptionError(f"parents must have one entry for each of {len(offsets) - 1} segments")
    forest = x.new_empty(len(parents), _COLUMNS.value, dtype=torch.int64)
    _describe[len(parents),](*common.ragged(offsets, x), parents.contiguous(), forest, num_warps=1)
    return forest


def refuse_states(parents: Tensor | None, initial: Tensor | None, keep_state: bool) -> None:
    if parents is not None and (initial is not None or keep_state):
        raise OptionError("parents cannot be combined with states")


@triton.jit
def parent_of(forest, segment):
    return segment * 0 - 1 if forest is None else tl.load(forest + segment * _COLUMNS)


@triton.jit
def origin(forest, segment):
    """The row where the segment's sequence would start if its ancestors lay just before it.

    Rows of two segments on one path are as far apart as each row minus its origin.
    """
    return segment * 0 if forest is None else tl.load(forest + segment * _COLUMNS + 1)


@triton.jit
def subtree_size(forest, segment):
    """The segment and its descendants, which follow it."""
    return 1 if forest is None else tl.load(forest + segment * _COLUMNS + 2) - segment


@triton.jit
def tree_size(forest, segment):
    """The segments that a scan's program takes: none unless its own is a root."""
    size = subtree_size(forest, segment)
    if forest is not None:
        size = tl.where(parent_of(forest, segment) < 0, size, 0)
    return size


@triton.jit
def state_index(forest, segment):
    """Where a segment's first state is among the initial ones, or a forest's final ones, or -1."""
    return segment if forest is None else parent_of(forest, segment)


@triton.jit
def load_state(states, index, size, cells, real):
    """Zeros without `states`, or for the index -1."""
    if states is None:
        state = tl.zeros(cells.shape, tl.float32)
    else:
        state = tl.load(states + index * size + cells, mask_if(index >= 0, real), 0.0)
    return state


@triton.jit
def store_state(forest, states, index, size, cells, real, state):
    """In a forest it adds to what is there, for this program's next segments to read."""
    if forest is not None:
        state += load_state(states, index, size, cells, real)
        tl.debug_barrier()  # threads may hold copies of a cell, and all must have read it
    if states is not None:
        tl.store(states + index * size + cells, state, mask_if(index >= 0, real))
    if forest is not None:
        tl.debug_barrier()
