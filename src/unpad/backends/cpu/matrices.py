"""Weights in the kernels' own layout: where each matrix goes, and reading it there."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from unpad import _native
from unpad.checkpoint import row_bytes
from unpad.graph import Graph, Weight, ops
from unpad.graph.arena import aligned
from unpad.models import WeightSource

BLOCK = 32  # inputs that share a scale
STRIP = 32  # channels that are stored together

_READ_BYTES = 1 << 19  # at a time, so that rows are repacked while they are in the cache
_TASK_BYTES = 1 << 23
_EAGER_BYTES = 1 << 30  # more would take long enough to delay a Ctrl-C
# What quant= converts. A file's other types are already small, and rounding twice costs accuracy.
_QUANTISABLE = ("f32", "f16", "bf16", "q8_0")


def choose_formats(
    graph: Graph, sources: Mapping[Weight, WeightSource], quant: str | None
) -> dict[Weight, str]:
    """The type that each matrix is kept in."""
    formats = {}
    scores = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Route)}
    for node in graph.nodes:
        match op := node.op:
            case ops.Embed(index="positions"):
                weight, wanted = op.table, None
            case ops.Embed(table=weight) | ops.LMHead(weight=weight):
                # Four bits here cost far more accuracy than anywhere else.
                wanted = quant and "q8_0"
            case ops.Linear():
                # A router is small, and its rounding errors would choose other experts.
                weight, wanted = op.weight, None if node.output in scores else quant
            case ops.Experts():
                formats[op.gate_up] = _format(sources[op.gate_up], quant)
                weight, wanted = op.down, quant
            case _:
                continue
        formats[weight] = _format(sources[weight], wanted)
    return formats


def _format(source: WeightSource, wanted: str | None) -> str:
    stored = source.dtype
    if wanted and source.weight.inputs % BLOCK == 0 and stored in _QUANTISABLE:
        return wanted
    return stored


@dataclass(frozen=True)
class MergedWeight:
    """Weights that are stored as one matrix: one after another, or interleaved if gated."""

    weights: tuple[Weight, ...]
    format: str
    gated: bool = False

    @property
    def channels(self) -> int:
        if self.gated:
            return -(-2 * self.weights[0].outputs // STRIP) * STRIP
        return sum(weight.outputs for weight in self.weights)

    @property
    def shape(self) -> tuple[Any, int, int]:
        return _native.Format[self.format], self.channels, self.weights[0].inputs

    def places(self) -> Iterator[tuple[Weight, int, int]]:
        """Each weight, its first row, and which half of the strips it takes, or -1."""
        first = 0
        for index, weight in enumerate(self.weights):
            yield (weight, 0, index) if self.gated else (weight, first, -1)
            first += weight.outputs

    def by_channel(self, vectors: list[Any]) -> Any:
        """One vector per weight, such as biases, in the order of the channels."""
        result = np.zeros(-(-self.channels // STRIP) * STRIP, np.float32)
        for (_, first, half), vector in zip(self.places(), vectors, strict=True):
            rows = first + np.arange(len(vector))
            size = STRIP // 2
            result[rows if half < 0 else rows // size * STRIP + half * size + rows % size] = vector
        return result


class Matrices:
    """One block of memory, in the order of first use, so that a step reads it as one stream."""

    def __init__(self, sources: Mapping[Weight, WeightSource]) -> None:
        self._sources = sources
        self._offsets: dict[MergedWeight, int] = {}
        self._loaded: dict[MergedWeight, Any] = {}
        self.size = 0

    def add(self, stack: MergedWeight) -> None:
        if stack not in self._offsets:
            self._offsets[stack] = self.size
            self.size += aligned(_native.matrix_sizes(*stack.shape)[0])

    def __getitem__(self, stack: MergedWeight) -> Any:
        return self._loaded[stack]

    def load(self, processor: Any) -> None:
        memory = _native.Memory(self.size)
        if self.size <= _EAGER_BYTES:
            memory.populate(processor)  # needs no GIL, so it goes on while the tokenizer holds that
        for stack, offset in self._offsets.items():
            self._loaded[stack] = _native.Matrix(memory, offset, *stack.shape)

        def fill(matrix: Any, source: WeightSource, first: int, half: int, rows: range) -> None:
            read, stored = source.open(), _native.Format[source.dtype]
            for start in rows:
                raw = read(start, min(start + rows.step, rows.stop))
                matrix.fill(processor, raw, stored, first + start, half)

        pool = ThreadPoolExecutor(min(processor.threads, 8), "unpad-load")
        try:
            tasks = [
                pool.submit(fill, matrix, self._sources[weight], first, half, rows)
                for stack, matrix in self._loaded.items()
                for weight, first, half in stack.places()
                for rows in _row_ranges(self._sources[weight])
            ]
            for task in tasks:
                task.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _row_ranges(source: WeightSource) -> Iterator[range]:
    step = max(1, _READ_BYTES // row_bytes(source.dtype, source.columns) // STRIP) * STRIP
    # A transposed weight is read whole by whoever opens it.
    span = source.rows if source.weight.transposed else step * (_TASK_BYTES // _READ_BYTES)
    for start in range(0, source.rows, span):
        yield range(start, min(start + span, source.rows), step)
