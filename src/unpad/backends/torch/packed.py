"""Matrices that stay in block types on the device.

A block's bytes are kept as the file has them, but in two arrays: its quants, in whole 16-byte
vectors that a kernel can load aligned, and its header, which is the rest. So a matrix takes exactly
its size in the file. kernels/block_types.py decodes them.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unpad.arrays import Bytes
from unpad.checkpoint.dtypes import BLOCKS, GROUPED, dequantize

RUN = 16  # consecutive weights, which share a scale in every type
FUSED_ROWS = 128  # a matmul of more rows unpacks the matrix, a tile at a time
TILE_ELEMENTS = 1 << 24  # 32 MiB in 16 bits, which an H100's L2 cache holds
MOST_SPLITS = 8  # of a fused matmul's inputs, each with float32 sums of its own
MOST_SUMS = 1 << 16  # for each row, over all splits

_HOST_TILE_ELEMENTS = 1 << 20


class Layout(NamedTuple):
    """A unit is the `parts` runs whose quants share 16 bytes. They lie `apart` runs apart."""

    quants: slice  # of a block's bytes
    parts: int = 1
    apart: int = 1


LAYOUTS = {
    "q8_0": Layout(slice(2, 34)),
    "q4_0": Layout(slice(2, 18), 2),
    "q4_1": Layout(slice(4, 20), 2),
    "q5_0": Layout(slice(6, 22), 2),
    "q5_1": Layout(slice(8, 24), 2),
    "q2_k": Layout(slice(16, 80), 4, 2),
    "q3_k": Layout(slice(0, 96), 4, 2),
    "q4_k": Layout(slice(16, 144), 2, 2),
    "q5_k": Layout(slice(16, 176), 2, 2),
    "q6_k": Layout(slice(0, 192), 2, 4),
    "mxfp4": Layout(slice(1, 17), 2),
    "nvfp4": Layout(slice(4, 36)),
    "nvfp4_scaled": Layout(slice(4, 36)),
    "iq4_nl": Layout(slice(2, 18), 2),
    "iq4_xs": Layout(slice(8, 136), 2),
    "iq3_s": Layout(slice(2, 66)),
    "iq3_xxs": Layout(slice(2, 98)),
    "iq2_s": Layout(slice(2, 66)),
    "iq2_xs": Layout(slice(2, 66)),
    "iq2_xxs": Layout(slice(2, 66)),
    "iq1_s": Layout(slice(2, 50)),
    "iq1_m": Layout(slice(0, 48)),
    "tq2_0": Layout(slice(0, 64), 4, 2),
    "tq1_0": Layout(slice(0, 48)),
    "q2_0": Layout(slice(2, 18)),
    "q1_0": Layout(slice(2, 18)),
    **{dtype: Layout(slice(0, it.quant_bytes), 8 // it.bits) for dtype, it in GROUPED.items()},
}


class _Codebook(NamedTuple):
    dtype: str  # a type whose byte 2 is the low byte of its first index
    entries: int
    weights: int  # in an entry
    high_byte: int  # where the rest of that index is
    unit: float  # of an entry's levels, in a block whose scale is 1 and whose sub-scales are 0


_CODEBOOKS = {
    **dict.fromkeys(("iq4_nl", "iq4_xs"), _Codebook("iq4_nl", 16, 1, 3, 1)),
    **dict.fromkeys(("iq1_s", "iq1_m"), _Codebook("iq1_s", 2048, 8, 34, 1 / 8)),
    "iq2_xxs": _Codebook("iq2_xxs", 256, 8, 3, 1 / 8),
    "iq2_xs": _Codebook("iq2_xs", 512, 8, 3, 1 / 8),
    "iq2_s": _Codebook("iq2_s", 1024, 8, 66, 1 / 8),
    "iq3_xxs": _Codebook("iq3_xxs", 256, 4, 3, 1 / 4),
    "iq3_s": _Codebook("iq3_s", 512, 4, 66, 1),
}


@cache
def codebook(dtype: str) -> Bytes:
    """The levels that a type's quants index, plus 128. Empty if its quants are levels already."""
    if not (book := _CODEBOOKS.get(dtype)):
        return np.empty(0, np.uint8)
    # Decoding one block for each entry saves keeping a second copy of the tables.
    blocks = np.zeros((book.entries, BLOCKS[book.dtype][1]), np.uint8)
    blocks[:, :2].view(np.float16)[:] = 1
    blocks[:, book.high_byte], blocks[:, 2] = np.divmod(np.arange(book.entries), 256)
    levels = dequantize(blocks, book.dtype)[:, : book.weights] / book.unit
    return (levels + 128).astype(np.uint8).ravel()


def blocks_covering(dtype: str, columns: range) -> range:
    size = BLOCKS[dtype][0]
    return range(columns.start // size, -(-columns.stop // size))


def packed_bytes(dtype: str, outputs: int, columns: range) -> int:
    return outputs * len(blocks_covering(dtype, columns)) * BLOCKS[dtype][1]


def scratch_bytes(outputs: int, inputs: int, dtype: torch.dtype) -> int:
    """What one matmul may hold besides its result: a tile, or the sums of its splits."""
    tile = min(outputs * inputs, max(TILE_ELEMENTS, inputs)) * dtype.itemsize
    return max(tile, FUSED_ROWS * min(MOST_SPLITS * outputs, MOST_SUMS) * 4)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """`matmul` and `gather` are the reference for the kernels, and decode on the host.

    A rank's columns may start or end inside a block. It holds those blocks whole.
    """

    dtype: str
    quants: Tensor  # [outputs, blocks, bytes]
    headers: Tensor  # [outputs, blocks, bytes]
    codebook: Tensor  # shared by the matrices of a type
    skipped: int  # columns of the first block that are another rank's
    inputs: int
    order: Tensor | None = None  # [1 or experts, inputs]: the input that each column multiplies

    @staticmethod
    def empty(dtype: str, outputs: int, columns: range, codebook: Tensor) -> "PackedMatrix":
        (elements, size), quants = BLOCKS[dtype], LAYOUTS[dtype].quants
        shape, width = (outputs, len(blocks_covering(dtype, columns))), quants.stop - quants.start
        arrays = codebook.new_empty(*shape, width), codebook.new_empty(*shape, size - width)
        return PackedMatrix(dtype, *arrays, codebook, columns.start % elements, len(columns))

    def __len__(self) -> int:
        return len(self.quants)

    def __getitem__(self, rows: slice | Tensor) -> "PackedMatrix":
        return replace(self, quants=self.quants[rows], headers=self.headers[rows])

    def split(self, count: int) -> list["PackedMatrix"]:
        """A stack's experts."""
        each, orders = (
            len(self) // count,
            [None] * count if self.order is None else self.order[:, None],
        )
        return [replace(self[n * each : (n + 1) * each], order=orders[n]) for n in range(count)]

    @property
    def nbytes(self) -> int:
        order = 0 if self.order is None else self.order.nbytes
        return self.quants.nbytes + self.headers.nbytes + order

    def write(self, blocks: Bytes) -> None:
        """Fills the matrix from blocks as a file has them."""
        blocks, quants = blocks.reshape(*self.quants.shape[:2], -1), LAYOUTS[self.dtype].quants
        self.quants.copy_(torch.from_numpy(blocks[..., quants].copy()))
        self.headers.copy_(torch.from_numpy(np.delete(blocks, quants, 2)))

    def matmul(self, x: Tensor) -> Tensor:
        x = x if self.order is None else x.index_select(1, self.order[0])
        tiles = self.tiles(_HOST_TILE_ELEMENTS)
        return torch.cat([functional.linear(x, self[it]._values().to(x.dtype)) for it in tiles], 1)

    def gather(self, ids: Tensor) -> Tensor:
        """These rows, in float32."""
        return self[ids]._values()

    def tiles(self, elements: int) -> list[slice]:
        """Ranges of rows of about equal size, which start at multiples of 64 if they can."""
        most = max(elements // self.inputs // 64 * 64, min(elements // self.inputs, 64), 1)
        count = -(-len(self) // most)
        step = min(-(-len(self) // (64 * count)) * 64, most)
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _values(self) -> Tensor:
        headers, edge = self.headers.cpu().numpy(), LAYOUTS[self.dtype].quants.start
        parts = headers[..., :edge], self.quants.cpu().numpy(), headers[..., edge:]
        values = torch.from_numpy(dequantize(np.concatenate(parts, 2), self.dtype)).flatten(1)
        return values[:, self.skipped : self.skipped + self.inputs].to(self.quants.device)
