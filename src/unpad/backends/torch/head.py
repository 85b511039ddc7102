"""The LM head and sampling, as one CUDA graph for each bucket of rows, a tile of rows at a time.

The graphs do not depend on what is sampled, which only rank 0 knows. Options that the sampling
kernel lacks go to the general sampler, which reads the graph's logits.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpad.backends.base import SampleOutput, SampleParams
from unpad.backends.torch import sample_table
from unpad.backends.torch.cuda_graphs import GraphCache, row_bucket, row_buckets
from unpad.backends.torch.device import Device
from unpad.backends.torch.paged import ReferenceKernels
from unpad.backends.torch.sampler import Sampler

TILE_ROWS = 64
# For each logit of a tile: 8 for the static logits and scores, 8 in the graphs' pool, 1 for the
# sample table's lists, and 15 for the general sampler, which takes 30 but half a tile at a time.
BYTES_PER_LOGIT, POOL_BYTES_PER_LOGIT = 32, 8


class HeadBuffers:
    """Shared by the heads of all of a model's graphs."""

    def __init__(self, rows: int, vocab_size: int, place: torch.device) -> None:
        table_size = rows * (sample_table.FIELDS + vocab_size // 8)
        self.logits = torch.empty(2, rows, vocab_size, dtype=torch.float32, device=place)
        self.table = torch.zeros(table_size, dtype=torch.float64, device=place)
        self.samples = torch.zeros(rows, 2, dtype=torch.int64, device=place)


class KernelSamples:
    """The sampling kernel's results, with the interface of a Sampler."""

    def __init__(self, samples: Tensor, params: Sequence[SampleParams], device: Device) -> None:
        self.tokens = samples[:, 0]
        self._params, self._on_host = params, device.download(samples)

    def outputs(self) -> list[SampleOutput]:
        """Call it once the device has finished the step."""
        tokens, bits = self._on_host.numpy().T
        rows = zip(self._params, tokens.tolist(), bits.view(np.float64).tolist(), strict=True)
        return [
            SampleOutput(token, None if params.logprobs is None else logprob)
            for params, token, logprob in rows
        ]


Samples = Sampler | KernelSamples


class HeadRunner:
    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        hidden: Tensor,
        buffers: HeadBuffers,
        graphs: GraphCache[int],
        kernels: ReferenceKernels,
        device: Device,
    ) -> None:
        """`hidden` is the static input, with as many rows as the buffers."""
        self.graphs = graphs
        self._logits, self._hidden, self._buffers = logits, hidden, buffers
        self._kernels, self._device = kernels, device

    def run(self, hidden: Tensor, params: Sequence[SampleParams] | None) -> list[Samples]:
        """In the order of the rows. Without `params`, it only takes part in gathering logits."""
        results = []
        for start in range(0, len(hidden), size := len(self._hidden)):
            tile = slice(start, start + size)
            results += self._run_tile(hidden[tile], params[tile] if params else ())
        return results

    def warm_up(self) -> None:
        for rows in row_buckets(len(self._hidden))[: self.graphs.limit]:
            self._launch(rows)

    def _run_tile(self, hidden: Tensor, params: Sequence[SampleParams]) -> list[Samples]:
        buffers, count = self._buffers, len(hidden)
        rows, table = min(row_bucket(count), len(self._hidden)), None
        self._hidden[:count].copy_(hidden)
        if params and self._kernels.sample:
            table = sample_table.pack(params, rows, len(buffers.table))
        self._launch(rows, table)
        if table is not None:  # a copy, since the next tile or step overwrites the buffer
            return [KernelSamples(buffers.samples[:count].clone(), params, self._device)]
        logits, half = buffers.logits[0, :count], -(-len(self._hidden) // 2)
        parts = (slice(start, start + half) for start in range(0, len(params), half))
        top_p = self._kernels.top_p_threshold
        return [Sampler(logits[part], params[part], self._device, top_p) for part in parts]

    def _launch(self, rows: int, table: NDArray[np.float64] | None = None) -> None:
        """Without a table the kernel must skip every row, not read an earlier step's lists."""
        table = np.zeros(rows * sample_table.FIELDS) if table is None else table
        self._device.upload(table, self._buffers.table[: len(table)])
        self.graphs.launch(rows, lambda: self._compute(rows))

    def _compute(self, rows: int) -> None:
        buffers = self._buffers
        buffers.logits[0, :rows].copy_(self._logits(self._hidden[:rows]))
        if self._kernels.sample:
            self._kernels.sample(buffers.logits, buffers.table, buffers.samples[:rows])
