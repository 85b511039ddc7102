"""Lays out the matrices of all experts, or of all heads, as one in which each starts a panel."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from unpad.arrays import Bytes
from unpad.backends.cpu.matrices import PANEL
from unpad.checkpoint import dequantize, row_bytes
from unpad.checkpoint.dtypes import BLOCKS
from unpad.graph import Weight, ops
from unpad.models.weights import Order, Reader, WeightSource


@dataclass(frozen=True)
class Part:
    """The same rows of each matrix in a stack, padded to a multiple."""

    name: str
    matrices: int
    rows: range
    multiple: int = PANEL

    @property
    def padded(self) -> int:
        return -(-len(self.rows) // self.multiple) * self.multiple

    def stored_rows(self, wanted: Order, total: int) -> Order:
        # The padding repeats a matrix's first rows. Its outputs are dropped.
        matrix, row = np.divmod(wanted, self.padded)
        within = self.rows.start + row % len(self.rows) * self.rows.step
        found: Order = matrix * (total // self.matrices) + within
        return found

    def of(self, source: WeightSource) -> WeightSource:
        shape = self.matrices * self.padded, source.columns
        reordered = source.with_rows_at(lambda wanted: self.stored_rows(wanted, source.rows))
        return replace(reordered, weight=Weight(f"{source.weight.name}.{self.name}", shape))


def expert_parts(op: ops.Experts) -> tuple[list[Part], list[Part]]:
    """The parts of `gate_up`, and of `down`."""
    down, both = Part("down", op.count, range(op.width)), range(2 * op.hidden)
    if not op.gated:
        return [Part("up", op.count, range(op.hidden))], [down]
    gate, up = (both[::2], both[1::2]) if op.interleaved else (both[: op.hidden], both[op.hidden :])
    return [Part("gate", op.count, gate, PANEL // 2), Part("up", op.count, up, PANEL // 2)], [down]


def head_matrices(op: ops.HeadLinear, source: WeightSource) -> WeightSource:
    """Each head's matrix, as outputs x inputs."""
    name = f"rows_from_{op.start}"
    if not op.transposed:
        return Part(name, op.heads, range(op.start, op.stop)).of(source)
    # A block's scale runs along the wrong axis, so quantised weights are rounded again, to 8 bits.
    in_blocks = BLOCKS[source.dtype][0] > 1
    dtype, rows = "f32" if in_blocks else source.dtype, source.rows // op.heads

    def open_transposed() -> Reader:
        read = source.open()

        @lru_cache(1)
        def matrix(head: int) -> Bytes:
            raw = read(head * rows + op.start, head * rows + op.stop)
            values = dequantize(raw, source.dtype) if in_blocks else raw
            return values.view(f"u{row_bytes(dtype, 1)}").T.copy().view(np.uint8)

        def read_transposed(start: int, stop: int) -> Bytes:
            heads = range(start // op.outputs, -(-stop // op.outputs))
            skipped = heads.start * op.outputs
            return np.concatenate([matrix(it) for it in heads])[start - skipped : stop - skipped]

        return read_transposed

    weight = Weight(f"{source.weight.name}.transposed", (op.heads * op.outputs, op.inputs))
    quant = "q8_0" if in_blocks or source.quant else None
    transposed = WeightSource(weight, dtype, open_transposed, quant)
    return Part(name, op.heads, range(op.outputs)).of(transposed)
