"""Calls the C++ kernels that need no sequence boundaries: the matmul, and ops on each row."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from unpad import machine
from unpad.nn import cpu

_DTYPES = torch.float32, torch.bfloat16


def takes(*tensors: Tensor) -> bool:
    return all(x.is_cpu and x.dtype in _DTYPES for x in tensors)


def call(kernel: str, *arguments: Any) -> Any:
    """Runs on as many threads as torch uses. csrc/bindings/training_dense.cpp has the arguments."""
    from unpad import _native  # not at the top: the other devices need no native module

    threads = min(torch.get_num_threads(), _native.MAX_THREADS)
    kernels = _native.training.DenseKernels(machine.instruction_set(), threads)
    views = [to_dlpack(x) if isinstance(x, Tensor) else x for x in arguments]
    return getattr(kernels, kernel)(*views)


def adjacent(x: Tensor) -> Tensor:
    """x, copied only if the elements of a row are not adjacent."""
    return x if x.stride(1) == 1 else x.contiguous()


def empty(like: Tensor, *shape: int) -> Tensor:
    """Of `like`'s dtype and device, and by default of its shape."""
    shape = shape or tuple(like.shape)
    if like.is_cpu and like.dtype == torch.float32:
        return cpu.empty(*shape)
    return like.new_empty(shape)
