"""One device's shard of a model, which is all of it without tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unpad.backends.base import Footprint, SampleParams, StepOutput, has_full_attention
from unpad.backends.encoders import EncoderLimits
from unpad.backends.torch import pools, program
from unpad.backends.torch.adapters import RankAdapters
from unpad.backends.torch.communicator import Communicator
from unpad.backends.torch.cuda_graphs import MAX_ROWS, Buckets, CudaGraphRunner
from unpad.backends.torch.device import CONTEXT_BYTES, LIBRARY_BYTES, Device
from unpad.backends.torch.paged import ReferenceKernels
from unpad.backends.torch.sampler import BYTES_PER_LOGIT, Sampler
from unpad.backends.torch.steps import ragged_step, replay_step
from unpad.backends.torch.weights import DTYPES, Weights, stored_dtype
from unpad.config import EngineConfig
from unpad.errors import UnsupportedError
from unpad.graph import Graph, KVCache, ops, passes
from unpad.graph.ir import Lifetime
from unpad.graph.sharding import shard
from unpad.models import Model
from unpad.ragged import RaggedBatch, Replay, StateMap

MAX_HEAD_SIZE = 512
MAX_ROTARY_KEY_SIZE = 64  # the columns of a latent cache that follow its latent
_HEAD_TILE_ROWS = 64
_WORKSPACE_BYTES = 96 << 20  # cuBLAS's, and the allocator's rounding
_GRAPH_BYTES_PER_NODE = 4 << 10
_BYTES_PER_LORA_RANK = 12  # x A', its scaled copies and their mask
_NCCL_BYTES = 1 << 30
_TORCH_HOST_BYTES = 256 << 20


class Rank:
    """Plans the shard's memory from shapes alone, then loads it."""

    def __init__(self, model: Model, config: EngineConfig, rank: int, *, on_gpu: bool) -> None:
        self.model, self.config, self._on_gpu = model, config, on_gpu
        self._encoder = EncoderLimits.of(model, config)
        stored = torch.bfloat16 if model.conversions else stored_dtype(model.weights)
        default = stored if on_gpu else torch.float32
        self.dtype = DTYPES.get(config.dtype, default)
        # A 16-bit KV cache has the model's own 16-bit type, which saves a conversion.
        half = torch.bfloat16 if self.dtype is torch.bfloat16 else torch.float16
        kept = half if config.kv_dtype == "float16" else torch.float32
        self._kv_dtypes: dict[Lifetime, torch.dtype] = {
            "sequence": kept,
            "source": kept,
            "step": self.dtype,
        }
        shards = {
            name: shard(graph, rank, config.tensor_parallel) for name, graph in model.graphs.items()
        }
        self._parts = {weight: part for it in shards.values() for weight, part in it.parts.items()}
        self._adapters = RankAdapters(model.adapters, self._parts)
        graphs = {name: it.graph for name, it in shards.items()}
        self._graphs = passes.optimise(graphs, lambda weight: None)
        self._union = Graph.union(self._graphs.values())
        self._windows = tuple(caches[0].window for caches in self._union.cache_groups())
        self._max_captured_rows = min(config.step_tokens, MAX_ROWS)
        for cache in self._union.find(KVCache) if on_gpu else ():
            _check_head_size(cache)

    def footprint(self, available: int) -> Footprint:
        config, main = self.config, self._graphs["main"]
        # Activations of an eager step, plus the CUDA graphs' memory pool.
        row_bytes = max(program.row_bytes(graph, self.dtype) for graph in self._graphs.values())
        row_bytes += self._adapters.widest(self._union) * _BYTES_PER_LORA_RANK
        rows = self._encoder.rows if self._encoder else config.step_tokens
        compute = row_bytes * (rows + self._max_captured_rows)
        tile = min(_HEAD_TILE_ROWS, config.step_tokens)
        compute += tile * self.model.vocab_size * BYTES_PER_LOGIT
        runtime = _TORCH_HOST_BYTES
        if self._on_gpu:
            compute += _WORKSPACE_BYTES
            runtime = CONTEXT_BYTES + LIBRARY_BYTES + _NCCL_BYTES * (config.tensor_parallel > 1)
            runtime += config.max_graphs * len(main.nodes) * _GRAPH_BYTES_PER_NODE
        adapters = self._adapters.elements(self._union) * self.dtype.itemsize
        return Footprint(
            weights=program.weight_bytes(self._union, self.dtype) + adapters,
            compute=compute,
            page_bytes=pools.page_bytes(self._union, self._kv_dtypes),
            windows=self._windows,
            slot_bytes=pools.slot_bytes(self._union),
            available=available,
            runtime=runtime,
            on_device=self._on_gpu,
            replay_row_bytes=program.replay_row_bytes(main, self.dtype),
        ).with_encoder(self._encoder)

    def load(
        self,
        pages: Sequence[int],
        slots: int,
        context: int,
        device: Device,
        comm: Communicator | None,
    ) -> "ModelRunner":
        config, main, kernels = self.config, self._graphs["main"], choose_kernels(device)
        pages = [*pages, self._encoder.step_pages] if self._encoder else pages
        with device.active():
            state = pools.Pools(self._union, pages, slots, self._kv_dtypes, device.place)
            weights = Weights(
                self.model.weights,
                self._parts,
                device,
                self.dtype,
                random=config.random_weights,
                adapters=self._adapters,
            )
            programs = {
                name: program.Program(graph, weights, state, kernels, comm, device.place)
                for name, graph in self._graphs.items()
            }
            cuda_graphs = {}
            # CUDA graphs have no buffers for named values or sources; full attention never decodes.
            if not (main.inputs or main.outputs or self._encoder or has_full_attention(main)):
                rows, width = self._max_captured_rows, main.nodes[-1].inputs[0].width
                rotary = any(isinstance(n.op, ops.RotaryAngles) and n.op.axes for n in main.nodes)
                cuda_graphs["main"] = CudaGraphRunner(
                    lambda step: programs["main"].run(step)[program.HEAD_INPUT],
                    torch.empty(rows, width, dtype=self.dtype, device=device.place),
                    Buckets(
                        config.bucket_size,
                        context,
                        rows,
                        self._windows,
                        rotary,
                        bool(self.model.adapters),
                    ),
                    state.counts,
                    config,
                    device,
                )
        vocab_size = self.model.vocab_size
        return ModelRunner(programs, cuda_graphs, state, kernels, device, comm, vocab_size)


def choose_kernels(device: Device) -> ReferenceKernels:
    if not device.is_gpu:
        return ReferenceKernels()
    from unpad.backends.torch.kernels import TritonKernels

    return TritonKernels(torch.cuda.get_device_properties(device.place).multi_processor_count)


@dataclass(frozen=True)
class LaunchedStep:
    samplers: list[Sampler]  # one for each tile of output rows
    outputs: dict[str, Tensor]  # being copied to the host
    padding_rows: int

    def result(self) -> StepOutput:
        """Call it once the device has finished the step."""
        samples = [sample for sampler in self.samplers for sample in sampler.outputs()]
        return StepOutput(samples, outputs={name: x.numpy() for name, x in self.outputs.items()})


@dataclass
class ModelRunner:
    """Launches a loaded rank's steps. Call it with its device active."""

    programs: dict[str, program.Program]
    cuda_graphs: dict[str, CudaGraphRunner]
    pools: pools.Pools
    kernels: ReferenceKernels
    device: Device
    comm: Communicator | None
    vocab_size: int

    def launch(
        self,
        graph: str,
        batch: RaggedBatch,
        state: StateMap,
        params: Sequence[SampleParams] | None,
        tokens: Tensor | None,
    ) -> LaunchedStep:
        """`params` is None on workers, which do not sample. Any `tokens` replace the batch's."""
        if tokens is not None and self.comm:
            self.comm.broadcast(tokens)
        self._copy_pages(state)
        if (captured := self.cuda_graphs.get(graph)) and captured.can_run(batch):
            outputs = {program.HEAD_INPUT: captured.run(batch, state, tokens)}
        else:
            step = ragged_step(batch, state, self.device)
            if tokens is not None:
                step.tokens.copy_(tokens)
            outputs = self.programs[graph].run(step)
        samplers, padding_rows = [], 0
        if (hidden := outputs.pop(program.HEAD_INPUT, None)) is not None:
            # Workers cannot tell that no logits are wanted, so with them rank 0 gathers some too.
            rows = len(batch.output_rows) if params or self.comm else 0
            samplers = self._sample(graph, hidden, rows, params)
            padding_rows = len(hidden) - len(batch.output_rows)
        outputs = {name: self.device.download(x.float()) for name, x in outputs.items()}
        return LaunchedStep(samplers, outputs, padding_rows)

    def replay(self, replays: Sequence[Replay]) -> None:
        self.programs["main"].replay(replay_step(replays, self.device))

    def warm_up(self) -> None:
        for captured in self.cuda_graphs.values():
            captured.warm_up()

    def _copy_pages(self, state: StateMap) -> None:
        for table, blocks in zip(state.tables, self.pools.blocks, strict=True):
            if len(table.copies):
                copies = self.device.upload(table.copies)
                for block in blocks:
                    self.kernels.copy_pages(block, copies)

    def _sample(
        self, graph: str, hidden: Tensor, rows: int, params: Sequence[SampleParams] | None
    ) -> list[Sampler]:
        samplers = []
        for start in range(0, rows, _HEAD_TILE_ROWS):
            tile = slice(start, min(start + _HEAD_TILE_ROWS, rows))
            logits = self.programs[graph].logits(hidden[tile])
            logits = self.comm.gather_logits(logits, self.vocab_size) if self.comm else logits
            if params:
                samplers.append(Sampler(logits, params[tile], self.device))
        return samplers


def _check_head_size(cache: KVCache) -> None:
    for what, size, limit in (
        ("latent" if cache.latent else "head", cache.value_size, MAX_HEAD_SIZE),
        ("rotary key", cache.head_size - cache.value_size, MAX_ROTARY_KEY_SIZE),
    ):
        if size > limit:
            raise UnsupportedError(f"the {what} size is {size}; the limit on a GPU is {limit}")
