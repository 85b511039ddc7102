"""Frozen weights that stay in GGUF's block types, and are dequantised a few rows at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from unpad import _native
from unpad.arrays import Bytes
from unpad.backends.cpu.matrices import choose_formats
from unpad.checkpoint import dequantize, row_bytes
from unpad.checkpoint.dtypes import QUANTISED
from unpad.graph import Graph, Weight, mtp, ops
from unpad.models import Model
from unpad.models.quantising import converted
from unpad.models.weights import Reader, WeightSource
from unpad.nn import cpu
from unpad.training.config import TrainConfig
from unpad.training.matmul import FrozenMatrix, linear

_LOADED_ELEMENTS = 1 << 18  # at once, for each thread
_PASS_TOKENS = 1024  # on a CPU, longer passes are no faster
_KEPT_BYTES = 3 << 29  # of activations; more are recomputed


def _scaled(blocks: Tensor, levels: Tensor) -> Tensor:
    return levels * blocks[:, :2].contiguous().view(torch.float16).float()


def _from_q4_0(blocks: Tensor) -> Tensor:
    pairs = blocks[:, 2:]
    return _scaled(blocks, torch.cat([pairs & 15, pairs >> 4], 1).view(torch.int8) - 8)


# From [blocks, block bytes] to float32, on any device.
TORCH_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "f16": lambda blocks: blocks.view(torch.float16).float(),
    "bf16": lambda blocks: blocks.view(torch.bfloat16).float(),
    "q8_0": lambda blocks: _scaled(blocks, blocks[:, 2:].view(torch.int8)),
    "q4_0": _from_q4_0,
}


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    data: Tensor  # [outputs, row bytes], laid out as in a GGUF file
    dtype: str
    shape: tuple[int, int]

    def rows(self, start: int, stop: int) -> Tensor:
        return self._decoded(self.data[start:stop])

    def gather(self, ids: Tensor) -> Tensor:
        return self._decoded(self.data[ids])

    def _decoded(self, rows: Tensor) -> Tensor:
        if self.dtype not in QUANTISED:
            return TORCH_DECODERS[self.dtype](rows)
        elements, size = QUANTISED[self.dtype]
        blocks = rows.view(-1, size)
        if not blocks.is_cpu:
            return TORCH_DECODERS[self.dtype](blocks).view(-1, self.shape[1])
        values = cpu.empty(len(blocks), elements)
        threads = min(torch.get_num_threads(), _native.MAX_THREADS)
        _native.dequantise(_native.Format[self.dtype], blocks.numpy(), values.numpy(), threads)
        return values.view(-1, self.shape[1])


@dataclass(frozen=True, eq=False)
class _RereadMatrix:
    """A quantised weight that has no block type in transformers' layout, read again for each use.

    Qwen3.5's files, for one, hold columns in an order that cuts through the blocks.
    """

    open: Callable[[], Reader]
    shape: tuple[int, int]

    def rows(self, start: int, stop: int) -> Tensor:
        return torch.tensor(dequantize(self.open()(start, stop), "f32"))

    def gather(self, ids: Tensor) -> Tensor:
        return self.rows(0, self.shape[0])[ids]


@dataclass(frozen=True, eq=False)
class Expert:
    """One matrix of a stacked weight."""

    stack: FrozenMatrix
    first: int
    shape: tuple[int, int]

    def rows(self, start: int, stop: int) -> Tensor:
        return self.stack.rows(self.first + start, self.first + stop)

    def gather(self, ids: Tensor) -> Tensor:
        return self.stack.gather(self.first + ids)

    @property
    def nbytes(self) -> int:
        return 0  # the stack owns them

    def matmul(self, x: Tensor) -> Tensor:
        return linear(x, self, None, None)


def experts_of(weight: Weight, stack: FrozenMatrix) -> list[Expert]:
    each = weight.outputs // weight.shape[0]
    return [Expert(stack, at, (each, weight.inputs)) for at in range(0, weight.outputs, each)]


class QuantisedWeights:
    """Those of a LoRA run's weights that are not held as floats. False if there are none.

    `quant` rounds the same weights to the same values as it does for inference.
    """

    def __init__(
        self, model: Model, config: TrainConfig, device: torch.device, *, legacy: bool = False
    ) -> None:
        self._sources, self._device = model.weights, device
        self._open_one = lru_cache(1)(lambda weight: model.weights[weight].open())
        formats = _formats(model, config.quant) if config.lora_rank and not legacy else {}
        on_cpu = device.type == "cpu"
        self._formats = {key: it for key, it in formats.items() if on_cpu or it in TORCH_DECODERS}

    def __bool__(self) -> bool:
        return bool(self._formats)

    def __contains__(self, weight: Weight) -> bool:
        return weight in self._formats

    @property
    def nbytes(self) -> int:
        held = ((weight, it) for weight, it in self._formats.items() if it != "f32")
        return sum(weight.outputs * row_bytes(it, weight.inputs) for weight, it in held)

    def load(self, weight: Weight) -> FrozenMatrix:
        format, shape = self._formats[weight], (weight.outputs, weight.inputs)
        if format == "f32":
            return _RereadMatrix(lambda: self._open_one(weight), shape)
        data = torch.from_numpy(_read_as(self._sources[weight], format))
        return QuantisedMatrix(data.to(self._device), format, shape)


def with_small_passes(
    config: TrainConfig, graph: Graph, device: torch.device, longest: int
) -> TrainConfig:
    """The defaults over quantised weights, whose saving the activations would otherwise dwarf."""
    limit = config.micro_batch_tokens or (_PASS_TOKENS if device.type == "cpu" else None)
    tokens = max(min(limit or config.batch_tokens, config.batch_tokens), longest)
    floats = sum(node.output.width for node in graph.nodes if node.output)
    for node in graph.nodes:
        if isinstance(op := node.op, ops.Experts):
            floats += node.inputs[1].width // 2 * (3 * op.hidden + 2 * op.width)
    recompute = 4 * floats * tokens > _KEPT_BYTES if config.recompute is None else config.recompute
    return replace(config, micro_batch_tokens=limit, recompute=recompute)


def _formats(model: Model, quant: str | None) -> dict[Weight, str]:
    """The type that each matrix is held in. One of type f32 is read again for each use."""
    sources = model.weights
    is_stored_quantised = any(source.dtype in QUANTISED for source in sources.values())
    if not (quant or is_stored_quantised):
        return {}
    nodes = mtp.for_training(model.graphs).nodes
    graph = Graph(tuple(n for n in nodes if all(it in sources for it in n.op.find(Weight))))
    formats = choose_formats(graph, sources, quant, "portable")
    if not quant:  # inference rounds a matrix to Q8_0 if its parts have several types
        formats = {weight: sources[weight].dtype for weight in formats}
    scores = {node.inputs[0] for node in nodes if isinstance(node.op, ops.Route)}
    kinds = ops.Linear, ops.HeadLinear, ops.Experts
    large = (node.op for node in nodes if isinstance(node.op, kinds) and node.output not in scores)
    reread = {weight for op in large for weight in op.find(Weight) if is_stored_quantised}
    return {weight: it for weight, it in formats.items() if it != "f32" or weight in reread}


def _read_as(source: WeightSource, format: str) -> Bytes:
    data = np.empty((source.rows, row_bytes(format, source.columns)), np.uint8)
    read, count = source.open(), max(1, _LOADED_ELEMENTS // source.columns)

    def fill(start: int) -> None:
        rows = read(start, min(start + count, source.rows))
        data[start : start + count] = converted(source, rows, format)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(0, source.rows, count)))
    return data
