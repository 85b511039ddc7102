"""The ops as Triton kernels, which importing this package registers."""

from unpad.backends.torch.kernels import attention, experts, recurrent, rowwise  # noqa: F401
from unpad.backends.torch.paged import ReferenceKernels


class TritonKernels(ReferenceKernels):
    kinds = ("triton", "torch")
    copy_pages = staticmethod(attention.copy_pages)

    def __init__(self, processors: int) -> None:
        self.processors = processors
