"""Finds the function that computes a graph op: `kernel(op, ctx, *inputs) -> Tensor`.

A new op needs its class in graph/ops.py and a "reference" kernel in reference.py. With those it
runs on the torch back end and trains. The other kinds are optional, and replace the reference:

- "torch": the torch back end on any device, for ops that use its KV cache pages or its ranks.
- "triton": the torch back end on a GPU.
- "train": training. It may return a tuple: the outputs, then auxiliary losses.
- "fused": as "train", and preferred to it, except in a run that release 0.1.0 began.

A reference that reads tensor values on the host cannot be captured in a CUDA graph. On a GPU, such
an op needs a "triton" kernel or `max_graphs=0`.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from unpad.errors import UnsupportedError
from unpad.graph.ir import Op

Kind = Literal["reference", "torch", "triton", "train", "fused"]
Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

_KERNELS: dict[tuple[type[Op], Kind], Kernel] = {}


def kernel(op_type: type[Op], kind: Kind) -> Callable[[K], K]:
    def register(function: K) -> K:
        _KERNELS[op_type, kind] = function
        return function

    return register


def find_kernel(op: Op, *preferred: Kind) -> Kernel:
    """The first of the preferred kinds that the op has, or else its reference."""
    for kind in (*preferred, "reference"):
        if found := _KERNELS.get((type(op), kind)):
            return found
    raise UnsupportedError(f"the op {type(op).__name__} has no reference kernel")
