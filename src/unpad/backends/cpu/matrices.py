"""Chooses each weight matrix's format, and packs it for the kernels (csrc/kernels/matrix.h)."""

from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from unpad import _native
from unpad.checkpoint import row_bytes
from unpad.graph import Graph, Weight, ops
from unpad.graph.arena import aligned
from unpad.models import WeightSource

PANEL = 32  # output channels that are stored together

_READ_BYTES = 1 << 19  # at a time, so that rows are repacked while they are in the cache
_TASK_BYTES = 1 << 23
_EAGER_BYTES = 1 << 30  # more would take long enough to delay a Ctrl-C
_EXCEPTION_SHARE = 0.01  # of a trained bf12 matrix's size; any weights need at most a third


def choose_formats(
    graph: Graph, sources: Mapping[Weight, WeightSource], quant: str | None, isa: str
) -> dict[Weight, str]:
    """The format that each matrix is kept in."""
    wanted: dict[Weight, str | None] = {}
    scores = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Route)}
    for node in graph.nodes:
        match op := node.op:
            case ops.Embed(index="positions"):
                wanted[op.table] = None
            case ops.Embed(table=weight) | ops.LMHead(weight=weight):
                # Four bits here cost far more accuracy than anywhere else.
                wanted[weight] = quant and "q8_0"
            case ops.Linear():
                # A router is small, and its rounding errors would choose other experts.
                wanted[op.weight] = None if node.output in scores else quant
            case ops.HeadLinear():
                wanted[op.weight] = quant and "q8_0"
            case ops.Experts():
                wanted |= dict.fromkeys(op.matrices, quant)
    formats = {weight: format_of(sources[weight], quant, isa) for weight, quant in wanted.items()}
    # Encoders are compute-bound, and there a scale for each channel is a quarter faster on AVX2.
    if isa == "avx2" and graph.has_lifetime("step"):
        for op in (node.op for node in graph.nodes if isinstance(node.op, ops.Linear)):
            if formats[op.weight] == "q8_0" and op.weight.inputs <= _native.INT8_MAX_INPUTS:
                formats[op.weight] = "int8"
    return formats


def format_of(source: WeightSource, quant: str | None, isa: str) -> str:
    if not source.is_quantisable:
        return source.dtype
    # Decoding bf12 takes arithmetic, which only x86 has been measured to have to spare.
    stored = "bf12" if source.dtype == "bf16" and isa.startswith("avx") else source.dtype
    return source.quant or quant or stored


@dataclass(frozen=True)
class MergedWeight:
    """Weights that are stored as one matrix: one after another, or interleaved if gated."""

    weights: tuple[Weight, ...]
    format: str
    gated: bool = False

    @property
    def channels(self) -> int:
        if self.gated:
            return -(-2 * self.weights[0].outputs // PANEL) * PANEL
        return sum(weight.outputs for weight in self.weights)

    @property
    def panels(self) -> int:
        return -(-self.channels // PANEL)

    @property
    def shape(self) -> tuple[Any, int, int]:
        return _native.Format[self.format], self.channels, self.weights[0].inputs

    @property
    def size(self) -> int:
        return aligned(_native.matrix_sizes(*self.shape)[0])

    def rows_in(self, panels: range) -> Iterator[tuple[Weight, range, int, int]]:
        """Each weight's rows in these panels, the index of the first there, and its half or -1."""
        size = PANEL // 2 if self.gated else PANEL
        start, stop = panels.start * size, panels.stop * size
        for index, weight in enumerate(self.weights):
            if rows := range(max(start, 0), min(stop, weight.outputs)):
                yield weight, rows, rows.start - start, index if self.gated else -1
            if not self.gated:
                start, stop = start - weight.outputs, stop - weight.outputs

    def by_channel(self, vectors: list[Any]) -> Any:
        """One vector per weight, such as biases, in the order of the channels."""
        result = np.zeros(self.panels * PANEL, np.float32)
        everywhere = self.rows_in(range(self.panels))
        for (_, _, first, half), vector in zip(everywhere, vectors, strict=True):
            rows, size = first + np.arange(len(vector)), PANEL // 2
            result[rows if half < 0 else rows // size * PANEL + half * size + rows % size] = vector
        return result


class Matrices:
    """All packed matrices, in one block of memory and in the order of first use."""

    def __init__(self, sources: Mapping[Weight, WeightSource]) -> None:
        self._sources = sources
        self._sizes: dict[MergedWeight, int] = {}
        self._loaded: dict[MergedWeight, Any] = {}

    @property
    def size(self) -> int:
        return sum(self._sizes.values()) + int(self._bf12_bytes * _EXCEPTION_SHARE)

    @property
    def _bf12_bytes(self) -> int:
        return sum(size for merged, size in self._sizes.items() if merged.format == "bf12")

    def add(self, merged: MergedWeight) -> None:
        self._sizes[merged] = merged.size

    def without(self, left_out: Container[MergedWeight]) -> "Matrices":
        rest = Matrices(self._sources)
        rest._sizes = {
            merged: size for merged, size in self._sizes.items() if merged not in left_out
        }
        return rest

    def __getitem__(self, merged: MergedWeight) -> Any:
        return self._loaded[merged]

    def load(self, cpu: Any) -> None:
        memory = self.reserve()
        if self.size <= _EAGER_BYTES:
            memory.populate(cpu)  # needs no GIL, so it goes on while the tokenizer holds that
        self.fill(cpu, [(merged, range(merged.panels)) for merged in self._loaded])

    def reserve(self, *, huge_pages: bool = True) -> Any:
        """Gives each matrix its addresses, and returns their memory, of which none is in use."""
        memory, offset = _native.Memory(sum(self._sizes.values()), huge_pages), 0
        exceptions = _native.Memory(self._bf12_bytes // 3 + 128)  # only what is written is resident
        for merged, size in self._sizes.items():
            self._loaded[merged] = _native.Matrix(memory, offset, *merged.shape, exceptions)
            offset += size
        return memory

    def fill(self, cpu: Any, parts: Iterable[tuple[MergedWeight, range]]) -> None:
        """Reads and packs these panels."""
        pool = ThreadPoolExecutor(min(cpu.threads, 8), "unpad-load")
        try:
            tasks = [
                pool.submit(self._pack, cpu, merged, task)
                for merged, panels in parts
                for task in self._tasks(merged, panels)
            ]
            for task in tasks:
                task.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _tasks(self, merged: MergedWeight, panels: range) -> Iterator[range]:
        """Ranges of panels, whose step is the number to read at a time."""
        source = self._sources[merged.weights[0]]
        step = max(1, _READ_BYTES // row_bytes(source.dtype, source.columns) // PANEL)
        # A transposed weight is read whole by whoever opens it.
        span = merged.panels if source.weight.transposed else step * (_TASK_BYTES // _READ_BYTES)
        for start in panels[::span]:
            yield range(start, min(start + span, panels.stop), step)

    def _pack(self, cpu: Any, merged: MergedWeight, panels: range) -> None:
        matrix, reader = self._loaded[merged], cache(lambda weight: self._sources[weight].open())
        stored, staging = _native.Format[self._sources[merged.weights[0]].dtype], None
        if stored != merged.shape[0]:  # whole panels are packed as they are, and then converted
            shape = stored, min(panels.step, merged.panels) * PANEL, merged.shape[2]
            staging = _native.Matrix(_native.Memory(_native.matrix_sizes(*shape)[0]), 0, *shape)
        for start in panels:
            part = range(start, min(start + panels.step, panels.stop))
            offset = 0 if staging else start * (PANEL // 2 if merged.gated else PANEL)
            for weight, rows, first, half in merged.rows_in(part):
                raw = reader(weight)(rows.start, rows.stop)
                (staging or matrix).fill(cpu, raw, stored, offset + first, half)
            if staging:
                matrix.convert(cpu, staging, start, len(part))
