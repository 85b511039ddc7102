"""One device, its stream, and copies to and from it that never block the host."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpad import machine
from unpad.errors import OptionError, UnpadError, UnsupportedError
from unpad.nn.gpu_errors import gpu_error

OLDEST_CAPABILITY = (8, 0)
# What CUDA takes outside PyTorch's allocator: the context, then kernels and library handles.
CONTEXT_BYTES = 528 << 20
LIBRARY_BYTES = 256 << 20
# PyTorch allows one capture at a time in a process, and freeing memory meanwhile can spoil it.
CAPTURE_LOCK = threading.RLock()


def check_gpus(first: int, count: int) -> None:
    if not torch.cuda.is_available():
        cause = (
            "it finds no NVIDIA GPU with a working driver"
            if torch.version.cuda
            else f"this build of it ({torch.__version__}) has no CUDA; install one that has"
        )
        raise UnsupportedError(f'PyTorch cannot use a GPU: {cause}. device="cpu" needs none')
    if first + count > (found := torch.cuda.device_count()):
        raise OptionError(
            f"the GPU cuda:{first + count - 1} is needed, but the last one here is "
            f"cuda:{found - 1}; change device= or tensor_parallel="
        )
    for index in range(first, first + count):
        if torch.cuda.get_device_capability(index) < OLDEST_CAPABILITY:
            raise UnsupportedError(
                f"the {torch.cuda.get_device_name(index)} is too old: the kernels need compute "
                'capability 8.0 (Ampere) or later. device="cpu" needs no GPU'
            )


@contextlib.contextmanager
def gpu_errors() -> Iterator[None]:
    """Turns whatever CUDA or Triton raises while a model is set up into unpad's own errors."""
    try:
        yield
    except UnpadError:
        raise
    except Exception as error:
        raise gpu_error(error) from error


class Device:
    def __init__(self, gpu: int | None, threads: int | None = None) -> None:
        self.is_gpu = gpu is not None
        self.place = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.name = "cpu" if gpu is None else torch.cuda.get_device_name(gpu)
        # A stream of our own, so that a step never queues behind the program's other work.
        self._stream = None if gpu is None else torch.cuda.Stream(gpu)
        self._threads = threads

    def available_bytes(self) -> int:
        """On a GPU, our CUDA context counts as free, since the memory plan includes it."""
        if not self.is_gpu:
            return machine.free_memory()
        idle = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        free, total = torch.cuda.mem_get_info(self.place)
        return min(free + idle + CONTEXT_BYTES, total)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._threads and self._threads != torch.get_num_threads():
            torch.set_num_threads(self._threads)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.place))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        host = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        host = host.pin_memory() if self.is_gpu else host
        if into is None:
            return host.to(self.place, non_blocking=True)
        return into.copy_(host, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        """The result is valid once an event recorded after this call has completed."""
        return values.to("cpu", non_blocking=True)

    def record_event(self) -> torch.cuda.Event | None:
        """An event that completes when all the work launched so far has."""
        return None if self._stream is None else self._stream.record_event()

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def empty_cache(self) -> None:
        if self.is_gpu:
            gc.collect()  # tensors and graphs may be in reference cycles
            # After a kernel's fault, every call to CUDA raises.
            with CAPTURE_LOCK, contextlib.suppress(RuntimeError), torch.cuda.device(self.place):
                torch.cuda.empty_cache()
