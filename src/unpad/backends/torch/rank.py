"""One device's shard of a model, which is all of it without tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from unpad.backends.base import Footprint, SampleParams, StepOutput, has_full_attention
from unpad.backends.encoders import EncoderLimits
from unpad.backends.torch import head, pools, program, storage
from unpad.backends.torch.adapters import RankAdapters
from unpad.backends.torch.capture import GraphCapturer
from unpad.backends.torch.communicator import Communicator
from unpad.backends.torch.cuda_graphs import (
    MAX_ROWS,
    Buckets,
    CudaGraphRunner,
    GraphCache,
    ReplayRunner,
)
from unpad.backends.torch.device import CONTEXT_BYTES, LIBRARY_BYTES, Device
from unpad.backends.torch.paged import ReferenceKernels
from unpad.backends.torch.steps import Step, ragged_step
from unpad.backends.torch.weights import DTYPES, Weights, stored_dtype
from unpad.config import EngineConfig
from unpad.errors import UnsupportedError
from unpad.graph import Graph, KVCache, Weight, ops, passes
from unpad.graph.ir import Lifetime
from unpad.graph.sharding import shard
from unpad.models import Model
from unpad.ragged import RaggedBatch, Replay, StateMap

MAX_HEAD_SIZE = 512
MAX_ROTARY_KEY_SIZE = 64  # the columns of a latent cache that follow its latent
_CUBLAS_BYTES = 32 << 20  # its workspace on Hopper, for each stream
_WORKSPACE_BYTES = 3 * _CUBLAS_BYTES  # for eager steps, for captures, and the allocator's rounding
_GRAPH_BYTES_PER_NODE = 4 << 10
_BYTES_PER_LORA_RANK = 12  # x A', its scaled copies and their mask
_NCCL_BYTES = 1 << 30
_TORCH_HOST_BYTES = 256 << 20
_PAST_FLOAT16 = ("gemma", "t5", "mt5")  # families whose activations pass its largest value


class Rank:
    """Plans the shard's memory from shapes alone, then loads it."""

    def __init__(self, model: Model, config: EngineConfig, rank: int, *, on_gpu: bool) -> None:
        model = storage.with_gates_apart(model)
        self.model, self.config, self._on_gpu = model, config, on_gpu
        self._encoder = EncoderLimits.of(model, config)
        stored = torch.bfloat16 if model.conversions else stored_dtype(model.weights)
        overflows = str(model.config.get("model_type")).startswith(_PAST_FLOAT16)
        stored = torch.bfloat16 if stored is torch.float16 and overflows else stored
        default = stored if on_gpu else torch.float32
        self.dtype = DTYPES.get(config.dtype, default)
        # A 16-bit KV cache has the model's own 16-bit type, which saves a conversion.
        half = torch.bfloat16 if self.dtype is torch.bfloat16 else torch.float16
        kept = {"float16": half, "float32": torch.float32, "q8_0": torch.int8}[config.kv_dtype]
        self._kv_dtypes: dict[Lifetime, torch.dtype] = {
            "sequence": kept,
            "source": kept,
            "step": self.dtype,
        }
        ranks, reordered = config.tensor_parallel, storage.reordered_weights(model)
        shards = {
            name: shard(graph, rank, ranks, reordered) for name, graph in model.graphs.items()
        }
        self._parts = {weight: part for it in shards.values() for weight, part in it.parts.items()}
        self._adapters = RankAdapters(model.adapters, self._parts)
        graphs = {name: it.graph for name, it in shards.items()}
        self._packings = storage.choose_packings(model, self._parts, config.quant)
        self.graphs = passes.optimise(graphs, self._packings.get)
        self._union = Graph.union(self.graphs.values())
        self._windows = tuple(caches[0].window for caches in self._union.cache_groups())
        self._max_captured_rows = min(config.step_tokens, MAX_ROWS)
        self._head_rows = min(config.step_tokens, head.TILE_ROWS)
        # CUDA graphs have no buffers for named values or sources; full attention never decodes.
        self._captured = {
            name: graph
            for name, graph in self.graphs.items()
            if not (graph.inputs or graph.outputs or self._encoder or has_full_attention(graph))
        }
        for cache in self._union.find(KVCache) if on_gpu else ():
            _check_head_size(cache)

    @property
    def step_rows(self) -> int:
        return self._encoder.rows if self._encoder else self.config.step_tokens

    def stored_type(self, weight: Weight) -> str:
        if weight in self._packings:
            return self._packings[weight].dtype
        whole = self._parts[weight].whole if weight in self._parts else weight
        return self.model.weights[whole].dtype

    def footprint(self, available: int) -> Footprint:
        config, main = self.config, self.graphs["main"]
        # Activations of an eager step, plus the CUDA graphs' memory pool.
        row_bytes = self._row_bytes()
        compute = row_bytes * (self.step_rows + self._max_captured_rows)
        compute += self._head_rows * self.model.vocab_size * head.BYTES_PER_LOGIT
        compute += storage.scratch_bytes(self._union, self._packings, self.dtype)
        runtime = _TORCH_HOST_BYTES
        if self._on_gpu:
            compute += _WORKSPACE_BYTES
            runtime = CONTEXT_BYTES + LIBRARY_BYTES + _NCCL_BYTES * (config.tensor_parallel > 1)
            nodes = sum(len(graph.nodes) for graph in self._captured.values())
            runtime += config.max_graphs * nodes * _GRAPH_BYTES_PER_NODE
        adapters = self._adapters.elements(self._union) * self.dtype.itemsize
        return Footprint(
            weights=storage.weight_bytes(self._union, self._packings, self.dtype) + adapters,
            compute=compute,
            page_bytes=pools.page_bytes(self._union, self._kv_dtypes),
            windows=self._windows,
            slot_bytes=pools.slot_bytes(self._union),
            available=available,
            runtime=runtime,
            on_device=self._on_gpu,
            row_bytes=row_bytes,
            replay_row_bytes=program.replay_row_bytes(main, self.dtype),
        ).with_encoder(self._encoder)

    def load(
        self,
        pages: Sequence[int],
        slots: int,
        context: int,
        replay_rows: int,
        device: Device,
        comm: Communicator | None,
    ) -> "ModelRunner":
        config, kernels = self.config, choose_kernels(device)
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
                packings=self._packings,
            )
            programs = {
                name: program.Program(graph, weights, state, kernels, comm, device.place)
                for name, graph in self.graphs.items()
            }
            runner = ModelRunner(programs, state, kernels, device, comm)
            self._add_cuda_graphs(runner, context, replay_rows)
        return runner

    def _row_bytes(self) -> int:
        widest = max(program.row_bytes(graph, self.dtype) for graph in self.graphs.values())
        widest += self._adapters.widest(self._union) * _BYTES_PER_LORA_RANK
        return widest + storage.reordering_row_bytes(self._union, self._packings, self.dtype)

    def _pool_bytes(self) -> int:
        """The part of the footprint's `compute` that is in the CUDA graphs' pool."""
        size = self._max_captured_rows * self._row_bytes() + _CUBLAS_BYTES
        size += self._head_rows * self.model.vocab_size * head.POOL_BYTES_PER_LOGIT
        return size + storage.scratch_bytes(self._union, self._packings, self.dtype) // 2

    def _add_cuda_graphs(self, runner: "ModelRunner", context: int, replay_rows: int) -> None:
        config, device, kernels = self.config, runner.device, runner.kernels
        capturer, vocab_size = GraphCapturer(device), self.model.vocab_size
        empty = partial(torch.empty, dtype=self.dtype, device=device.place)
        widths = {name: _head_width(graph) for name, graph in self.graphs.items()}
        if any(widths.values()):
            buffers = head.HeadBuffers(self._head_rows, vocab_size, device.place)
            if config.max_graphs and device.is_gpu:
                capturer.reserve(self._pool_bytes())
        for name, width in widths.items():
            if width:
                logits = partial(_logits, runner.programs[name], runner.comm, vocab_size)
                hidden = empty(self._head_rows, width).zero_()
                graphs = GraphCache[int](capturer, config.max_graphs)
                runner.heads[name] = head.HeadRunner(
                    logits, hidden, buffers, graphs, kernels, device
                )
        for name, graph in self._captured.items():
            runner.cuda_graphs[name] = CudaGraphRunner(
                partial(_head_input, runner.programs[name]),
                empty(self._max_captured_rows, widths[name]),
                self._buckets(graph, kernels, context, replay_rows * (name == "main")),
                runner.pools.counts,
                config,
                device,
                capturer,
            )
        main = runner.programs["main"]
        main.reserve_replay_buffer(replay_rows)
        if replay_rows:
            runner.replays = ReplayRunner(
                main.replay, replay_rows, device, capturer, config.max_graphs
            )

    def _buckets(
        self, graph: Graph, kernels: ReferenceKernels, context: int, replay_rows: int
    ) -> Buckets:
        found = [node.op for node in graph.nodes]
        kv_heads = min((op.cache.heads for op in found if isinstance(op, ops.Attend)), default=1)
        return Buckets(
            self.config.bucket_size,
            context,
            self._max_captured_rows,
            self._windows,
            lambda rows, keys: kernels.attention_splits(rows * kv_heads, keys),
            any(isinstance(op, ops.RotaryAngles) and op.axes for op in found),
            bool(self.model.adapters),
            replay_rows,
        )


def _head_width(graph: Graph) -> int:
    """0 without an LM head."""
    return next((it.inputs[0].width for it in graph.nodes if isinstance(it.op, ops.LMHead)), 0)


def _head_input(body: program.Program, step: Step) -> Tensor:
    return body.run(step)[program.HEAD_INPUT]


def _logits(body: program.Program, comm: Communicator | None, vocab_size: int, x: Tensor) -> Tensor:
    return comm.all_gather(body.logits(x), vocab_size) if comm else body.logits(x)


def choose_kernels(device: Device) -> ReferenceKernels:
    if not device.is_gpu:
        return ReferenceKernels()
    from unpad.backends.torch.kernels import TritonKernels

    return TritonKernels(torch.cuda.get_device_properties(device.place).multi_processor_count)


@dataclass(frozen=True)
class LaunchedStep:
    samplers: list[head.Samples]  # in the order of the output rows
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
    pools: pools.Pools
    kernels: ReferenceKernels
    device: Device
    comm: Communicator | None
    cuda_graphs: dict[str, CudaGraphRunner] = field(default_factory=dict)
    heads: dict[str, head.HeadRunner] = field(default_factory=dict)
    replays: ReplayRunner | None = None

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
        samplers, padding_rows = [], 0
        if (captured := self.cuda_graphs.get(graph)) and captured.can_run(batch):
            result, padding_rows = captured.run(batch, state, tokens)
            outputs = {program.HEAD_INPUT: result}
        else:
            step = ragged_step(batch, state, self.device)
            if tokens is not None:
                step.tokens.copy_(tokens)
            outputs = self.programs[graph].run(step)
        # Workers cannot tell that no logits are wanted, so with them rank 0 gathers some too.
        if (hidden := outputs.pop(program.HEAD_INPUT, None)) is not None and (params or self.comm):
            samplers = self.heads[graph].run(hidden, params)
        outputs = {name: self.device.download(x.float()) for name, x in outputs.items()}
        return LaunchedStep(samplers, outputs, padding_rows)

    def replay(self, replays: Sequence[Replay]) -> None:
        assert self.replays
        self.replays.run(replays)

    def warm_up(self) -> None:
        for captured in self.cuda_graphs.values():
            captured.warm_up()
        for lm_head in self.heads.values():
            lm_head.warm_up()
        if self.replays:
            self.replays.warm_up()

    def _copy_pages(self, state: StateMap) -> None:
        for table, blocks in zip(state.tables, self.pools.blocks, strict=True):
            if len(table.copies):
                copies = self.device.upload(table.copies)
                for block in blocks:
                    self.kernels.copy_pages(block, copies)


def _check_head_size(cache: KVCache) -> None:
    for what, size, limit in (
        ("latent" if cache.latent else "head", cache.value_size, MAX_HEAD_SIZE),
        ("rotary key", cache.head_size - cache.value_size, MAX_ROTARY_KEY_SIZE),
    ):
        if size > limit:
            raise UnsupportedError(f"the {what} size is {size}; the limit on a GPU is {limit}")
