"""What follows a matmul within its kernel: biases, an activation and a gate."""

from typing import NamedTuple

import triton
import triton.language as tl

from unpad.backends.torch.kernels.common import apply
from unpad.graph import ops


class Stage(NamedTuple):
    """The activation. The default has none, as in an expert's down projection."""

    function: ops.ActivationName | None = None
    up: int = 0  # from a gate's row to its up row: 1 if they alternate, and 0 if there is no gate
    alpha: float | None = None
    limit: float | None = None


@triton.jit
def finish(
    y,
    up,
    bias,
    rows,
    FUNCTION: tl.constexpr,
    UP: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Adds the biases of these rows of the stacked matrices, and applies any activation."""
    if bias is not None:
        y += tl.load(bias + rows)
        if UP > 0:
            up += tl.load(bias + rows + UP)
    if LIMIT is not None:
        y = tl.where(y > LIMIT, LIMIT, y)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        y = y * tl.sigmoid(ALPHA * y) * (up + 1)
    elif FUNCTION is not None:
        y = apply(y, FUNCTION)
        if UP > 0:
            y *= up
    return y


@triton.jit
def rows_of(expert, output, OUTPUTS: tl.constexpr, UP: tl.constexpr):
    """The row of the stacked matrices that gives each output, or its gate. UP is as in `Stage`."""
    row = tl.minimum(output, OUTPUTS - 1) * (2 if UP == 1 else 1)
    return expert.to(tl.int64) * (2 if UP > 0 else 1) * OUTPUTS + row
