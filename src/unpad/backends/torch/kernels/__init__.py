"""The ops as Triton kernels, which importing this package registers."""

from unpad.backends.torch.kernels import attention, experts, recurrent, rowwise, sampler  # noqa: F401
from unpad.backends.torch.paged import ReferenceKernels


class TritonKernels(ReferenceKernels):
    kinds = ("triton", "torch")
    copy_pages = staticmethod(attention.copy_pages)
    sample = staticmethod(sampler.sample)
    top_p_threshold = staticmethod(sampler.top_p_threshold)

    def __init__(self, processors: int) -> None:
        self.processors = processors

    def attention_splits(self, programs: int, keys: int) -> int:
        return attention.count_splits(programs, keys, self.processors)
