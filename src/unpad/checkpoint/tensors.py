"""A tensor's location in a checkpoint file, and reading it from there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats
from unpad.checkpoint.dtypes import BLOCKS, DECODERS, dequantize
from unpad.checkpoint.files import OpenFile
from unpad.errors import UnsupportedError

MAX_DIMENSIONS = 8


class ByteSource(Protocol):
    """A file, or rows that are computed as they are read (see `repacking`)."""

    def read_into(self, target: memoryview, offset: int, what: str) -> None: ...


@dataclass(frozen=True)
class ColumnOrder:
    """The input that each column of a matrix multiplies. Orders with equal keys are the same."""

    key: int
    read: Callable[[], NDArray[np.intp]] = field(repr=False, compare=False)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]  # row-major, for GGUF too
    path: Path
    offset: int
    nbytes: int
    _file: ByteSource = field(repr=False, compare=False)
    repacked: bool = False  # from a quantised weight, and so outputs by inputs, whatever its type
    # The same values in a `Grouped` type. Its rows are filled up to whole blocks.
    packed: "StoredTensor | None" = None
    order: ColumnOrder | None = None  # of a packed tensor whose columns are sorted by group

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        """The slice `start:stop` of the first axis, as [rows, row bytes]. Thread-safe.

        A tensor of fewer than two dimensions is one row.
        """
        total = self.shape[0] if len(self.shape) > 1 else 1
        rows = range(total)[start:stop]
        width = self.nbytes // max(total, 1)
        raw = np.empty(len(rows) * width, np.uint8)
        self._file.read_into(raw.data, self.offset + rows.start * width, f"tensor {self.name!r}")
        return raw.reshape(len(rows), width)

    def read_into(self, target: memoryview) -> None:
        self._file.read_into(target[: self.nbytes], self.offset, f"tensor {self.name!r}")

    def read_from(self, source: ByteSource, path: Path) -> "StoredTensor":
        """The same tensor in another copy of its file."""
        return replace(self, path=path, _file=source)

    def as_matrix(self) -> "StoredTensor":
        """With all axes but the last as one."""
        return replace(self, shape=(prod(self.shape[:-1]), *self.shape[-1:]))

    def to_float32(self) -> Floats:
        if self.dtype not in DECODERS:
            raise UnsupportedError(
                f"tensor {self.name!r} of {self.path} has type {self.dtype}; "
                f"the supported types are {', '.join(DECODERS)}"
            )
        return dequantize(self.read(), self.dtype).reshape(self.shape)


def make_tensor(
    file: OpenFile, name: str, dtype: str, shape: tuple[int, ...], offset: int
) -> StoredTensor:
    """The tensor that a header describes, if its shape makes sense."""
    elements, size = BLOCKS[dtype]
    # Zeros are left out, so that an empty tensor cannot hide an absurd axis.
    if prod(filter(None, shape)) > 1 << 48 or prod(shape[-1:]) % elements:
        raise file.damaged(f"tensor {name!r:.200} of type {dtype} cannot have the shape {shape}")
    return StoredTensor(name, dtype, shape, file.path, offset, prod(shape) // elements * size, file)


def files_of(tensors: Iterable[StoredTensor]) -> list[OpenFile]:
    """The files that hold these tensors, in order of first use."""
    return list(dict.fromkeys(it._file for it in tensors if isinstance(it._file, OpenFile)))


def index_tensors(file: OpenFile, tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    """One file's tensors by name. Refuses duplicates, overlaps and data past the file's end."""
    by_name: dict[str, StoredTensor] = {}
    previous, end = "", 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.name in by_name:
            raise file.damaged(f"tensor {tensor.name!r:.200} appears twice")
        if tensor.offset < end:
            raise file.damaged(f"tensors {previous!r:.200} and {tensor.name!r:.200} overlap")
        previous, end = tensor.name, tensor.offset + tensor.nbytes
        if end > file.size:
            raise file.truncated(f"tensor {tensor.name!r:.200}")
        by_name[tensor.name] = tensor
    return by_name
