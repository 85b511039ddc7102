"""The ops as Triton kernels. Products of several rows are left to cuBLAS."""

from functools import partial

import torch
from torch import Tensor

from unpad.backends.torch.kernels import attention, experts, recurrent, rowwise
from unpad.backends.torch.plain import ReferenceKernels
from unpad.backends.torch.weights import Norm, Projection
from unpad.graph import ops


class TritonKernels(ReferenceKernels):
    copy_pages = staticmethod(attention.copy_pages)
    write_cache = staticmethod(attention.write_cache)
    convolve = staticmethod(recurrent.convolve)
    scan = staticmethod(recurrent.scan)  # type: ignore[assignment]
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)  # type: ignore[assignment]
    route = staticmethod(experts.route)
    experts = staticmethod(experts.experts)

    def __init__(self, processors: int) -> None:
        self.attend = partial(attention.attend, processors=processors)  # type: ignore[method-assign]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.norm(x, norm)

    def activate(self, function: ops.Function, gate: Tensor, x: Tensor | None = None) -> Tensor:
        return rowwise.activate(function, gate, x)

    def project(self, p: Projection, x: Tensor, residual: Tensor | None, reuse: bool) -> Tensor:
        if len(x) == 1:
            return rowwise.matvec(p, x, residual)
        return super().project(p, x, residual, reuse)

    def logits(self, x: Tensor, matrix: Tensor) -> Tensor:
        if x.is_cuda and x.dtype is not torch.float32:
            return torch.mm(x, matrix.T, out_dtype=torch.float32)
        return super().logits(x, matrix)
