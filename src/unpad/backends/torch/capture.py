"""Captures CUDA graphs, and puts PyTorch right again after a capture that fails."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from unpad.backends.torch.device import CAPTURE_LOCK, Device

logger = logging.getLogger("unpad")

# PyTorch's pinned-memory allocator keeps a pointer to a graph whose capture did not end.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class GraphCapturer:
    """Its graphs share one memory pool. After one capture has failed, it tries no other."""

    def __init__(self, device: Device) -> None:
        self.failed = False
        self._place = device.place
        self._pool = torch.cuda.graph_pool_handle() if device.is_gpu else None
        # Destroying a graph frees its stream's cuBLAS workspace, which other graphs still use. A
        # stream that only captures takes its workspace from the graphs' pool, where it survives.
        # PyTorch reuses streams round-robin; the priority keeps this one distinct from a Device's.
        self._stream = torch.cuda.Stream(device.place, -1) if device.is_gpu else None
        self._reservation: torch.cuda.CUDAGraph | None = None

    def reserve(self, size: int) -> None:
        """Gives the pool one block, which later graphs divide. Otherwise each larger graph would
        add its own, and a capture cannot take memory back from what eager steps have cached."""
        self._reservation = self.capture(
            lambda: torch.empty(size, dtype=torch.uint8, device=self._place)[:1].zero_()
        )

    def capture(self, launch: Callable[[], object]) -> torch.cuda.CUDAGraph | None:
        """Records `launch`, which does no work meanwhile. None on a CPU, and after a failure."""
        if self._pool is None or self.failed:
            return None
        graph = torch.cuda.CUDAGraph()
        try:
            self._record(graph, self._pool, launch)
        except Exception as error:
            self.failed = True
            _failed_graphs.append(graph)
            self._recover(self._pool)
            cause = str(error).partition("\n")[0] or repr(error)
            logger.warning(f"Decoding goes on without CUDA graphs, since a capture failed: {cause}")
            return None
        return graph

    def _record(self, graph: torch.cuda.CUDAGraph, pool: Any, launch: Callable[[], object]) -> None:
        with CAPTURE_LOCK, _gc_disabled(), torch.cuda.stream(self._stream):
            # The first capture in a process creates the random generator's tensors. They must not
            # be inference tensors, or the program's own captures could not write them.
            with torch.inference_mode(False):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                launch()
            except BaseException:
                with suppress(RuntimeError):  # it would only say that there was an earlier error
                    graph.capture_end()
                raise
            graph.capture_end()

    def _recover(self, pool: Any) -> None:
        """When `capture_end` raises, PyTorch 2.11 still takes the capture to be under way: its
        allocator returns no memory to CUDA, and its random generator refuses to draw."""
        with suppress(RuntimeError):  # it has been ended already
            torch._C._cuda_endAllocateToPool(self._place.index, pool)
        with suppress(RuntimeError):  # only a capture that succeeds resets the generator
            scratch = torch.empty(1, device=self._place)
            self._record(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), scratch.zero_)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Collecting another CUDA graph on the capturing thread would invalidate the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
