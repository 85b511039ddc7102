"""One device's share of a model: all of it, unless there is tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unpad.backends.base import Footprint, SampleParams
from unpad.backends.torch import pools, program
from unpad.backends.torch.communicator import Communicator
from unpad.backends.torch.cuda_graphs import MOST_ROWS, Buckets, CudaGraphRunner
from unpad.backends.torch.device import CONTEXT_BYTES, LIBRARY_BYTES, Device
from unpad.backends.torch.plain import ReferenceKernels
from unpad.backends.torch.sampler import BYTES_PER_LOGIT, Sampler
from unpad.backends.torch.steps import ragged_step, replay_step
from unpad.backends.torch.weights import DTYPES, Weights, stored_dtype
from unpad.errors import UnsupportedError
from unpad.graph import Graph, KVCache, mtp
from unpad.graph.sharding import shard
from unpad.models import Model
from unpad.ragged import RaggedBatch, Replay, StateMap

MAX_HEAD_SIZE = 512
_HEAD_TILE_ROWS = 64
_WORKSPACE_BYTES = 96 << 20  # cuBLAS's, and the allocator's rounding
_GRAPH_BYTES_PER_NODE = 4 << 10
_NCCL_BYTES = 1 << 30
_TORCH_HOST_BYTES = 256 << 20


@dataclass(frozen=True)
class TorchConfig:
    gpu: int | None = None  # rank 0's; None for the CPU
    dtype: str = "auto"
    kv_dtype: str = "float16"
    threads: int | None = None
    step_tokens: int = 512
    bucket_size: int = 128
    max_graphs: int = 64
    warm_up: bool = False
    ranks: int = 1
    random_weights: bool = False
    context: int | None = None  # as the user gave it: LongRoPE and windows depend on it
    mtp: bool = False  # the other ranks must load the MTP head too


class Rank:
    def __init__(self, model: Model, options: TorchConfig, rank: int) -> None:
        self._model, self._options = model, options
        on_gpu = options.gpu is not None
        default = stored_dtype(model.weights) if on_gpu else torch.float32
        self.dtype = DTYPES.get(options.dtype, default)
        # A cache of 16 bits takes the model's own 16-bit type, so that neither is converted.
        half = torch.bfloat16 if self.dtype is torch.bfloat16 else torch.float16
        self._kv_dtype = half if options.kv_dtype == "float16" else torch.float32
        ours = shard(model.graph, rank, options.ranks)
        self._parts, head = dict(ours.parts), None
        if model.mtp:
            its = shard(model.mtp, rank, options.ranks)
            self._parts, head = {**ours.parts, **its.parts}, its.graph
        self._graph, self._mtp = mtp.optimise(ours.graph, head, lambda weight: None)
        self._windows = tuple(caches[0].window for caches in self._graph.cache_groups())
        self._most_rows = min(options.step_tokens, MOST_ROWS)
        widest = max((cache.head_size for cache in self._graph.find(KVCache)), default=0)
        if on_gpu and widest > MAX_HEAD_SIZE:
            raise UnsupportedError(f"the head size is {widest}; the limit is {MAX_HEAD_SIZE}")

    def footprint(self, available: int) -> Footprint:
        options, graph = self._options, self._graph
        # Steps at their true size, and the graphs' pool.
        graphs = [graph, self._mtp] if self._mtp else [graph]
        row_bytes = max(program.row_bytes(each, self.dtype) for each in graphs)
        compute = row_bytes * (options.step_tokens + self._most_rows)
        tile = min(_HEAD_TILE_ROWS, options.step_tokens)
        compute += tile * self._model.vocab_size * BYTES_PER_LOGIT
        runtime = _TORCH_HOST_BYTES
        if options.gpu is not None:
            compute += _WORKSPACE_BYTES
            runtime = CONTEXT_BYTES + LIBRARY_BYTES + _NCCL_BYTES * (options.ranks > 1)
            runtime += options.max_graphs * len(graph.nodes) * _GRAPH_BYTES_PER_NODE
        return Footprint(
            weights=program.weight_bytes(
                Graph(tuple(node for each in graphs for node in each.nodes)), self.dtype
            ),
            compute=compute,
            page_bytes=pools.page_bytes(graph, self._kv_dtype),
            windows=self._windows,
            slot_bytes=pools.slot_bytes(graph),
            available=available,
            runtime=runtime,
            on_device=options.gpu is not None,
            replay_row_bytes=program.replay_row_bytes(graph, self.dtype),
        )

    def load(
        self,
        pages: Sequence[int],
        slots: int,
        context: int,
        device: Device,
        link: Communicator | None,
    ) -> "ModelRunner":
        options, graph = self._options, self._graph
        kernels = choose_kernels(device)
        with device.active():
            state = pools.Pools(graph, pages, slots, self._kv_dtype, device.place)
            weights = Weights(
                self._model.weights,
                self._parts,
                device,
                self.dtype,
                random=options.random_weights,
            )
            code = program.Program(graph, weights, state, kernels, link, device.place)
            head = None
            if self._mtp:
                head = program.Program(self._mtp, weights, state, kernels, link, device.place)
            width = graph.nodes[-1].inputs[0].width
            result = torch.empty(self._most_rows, width, dtype=self.dtype, device=device.place)
            buckets = Buckets(options.bucket_size, context, self._most_rows, self._windows)
            static = CudaGraphRunner(
                lambda step: code.run(step)[program.HEAD_INPUT],
                result,
                buckets,
                state.counts,
                options.max_graphs,
                device,
            )
        return ModelRunner(head, code, static, state, kernels, device, link, self._model.vocab_size)


def choose_kernels(device: Device) -> ReferenceKernels:
    if not device.is_gpu:
        return ReferenceKernels()
    from unpad.backends.torch.kernels import TritonKernels

    return TritonKernels(torch.cuda.get_device_properties(device.place).multi_processor_count)


@dataclass
class ModelRunner:
    """Launches a loaded rank's steps. Call it with its device active."""

    mtp: program.Program | None  # drafts
    program: program.Program
    static: CudaGraphRunner
    pools: pools.Pools
    kernels: ReferenceKernels
    device: Device
    link: Communicator | None
    vocab_size: int

    def launch(
        self,
        batch: RaggedBatch,
        state: StateMap,
        readouts: Sequence[SampleParams] | None,
        tokens: Tensor | None,
    ) -> tuple[list[Sampler], int]:
        """What rank 0 will read, and the filler rows. `tokens`, if given, replace the batch's."""
        if tokens is not None and self.link:
            self.link.share(tokens)
        self._copy_pages(state)
        if self.static.takes(batch):
            hidden = self.static.run(batch, state, tokens)
        else:
            step = ragged_step(batch, state, self.device)
            if tokens is not None:
                step.tokens.copy_(tokens)
            hidden = self.program.run(step)[program.HEAD_INPUT]
        rows = len(batch.output_rows)
        return self._read_out(hidden, rows, readouts), len(hidden) - rows

    def launch_mtp(
        self, batch: RaggedBatch, state: StateMap, readouts: Sequence[SampleParams] | None
    ) -> list[Sampler]:
        assert self.mtp
        self._copy_pages(state)
        hidden = self.mtp.run(ragged_step(batch, state, self.device))[program.HEAD_INPUT]
        return self._read_out(hidden, len(batch.output_rows), readouts)

    def _copy_pages(self, state: StateMap) -> None:
        for table, blocks in zip(state.tables, self.pools.blocks, strict=True):
            if len(table.copies):
                copies = self.device.upload(table.copies)
                for block in blocks:
                    self.kernels.copy_pages(block, copies)

    def _read_out(
        self, hidden: Tensor, rows: int, readouts: Sequence[SampleParams] | None
    ) -> list[Sampler]:
        reductions = []
        for start in range(0, rows, _HEAD_TILE_ROWS):
            tile = slice(start, min(start + _HEAD_TILE_ROWS, rows))
            logits = self.program.logits(hidden[tile])
            logits = self.link.join_logits(logits, self.vocab_size) if self.link else logits
            if readouts is not None:
                reductions.append(Sampler(logits, readouts[tile], self.device))
        return reductions

    def replay(self, replays: Sequence[Replay]) -> None:
        self.program.replay(replay_step(replays, self.device))
