"""The ops as Triton kernels, which importing this package registers."""

import torch
from torch import Tensor

from unpad.backends.torch.kernels import attention, experts, quantised, recurrent, rowwise, sampler  # noqa: F401
from unpad.backends.torch.packed import PackedMatrix
from unpad.backends.torch.paged import ReferenceKernels
from unpad.nn.context import Matrix


class TritonKernels(ReferenceKernels):
    kinds = ("triton", "torch")
    copy_pages = staticmethod(attention.copy_pages)
    sample = staticmethod(sampler.sample)
    top_p_threshold = staticmethod(sampler.top_p_threshold)

    def __init__(self, processors: int) -> None:
        self.processors = processors

    def attention_splits(self, programs: int, keys: int) -> int:
        return attention.count_splits(programs, keys, self.processors)

    def multiply(self, matrix: Matrix, x: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(matrix, PackedMatrix):
            return quantised.multiply(matrix, x, dtype, self.processors)
        return super().multiply(matrix, x, dtype)
