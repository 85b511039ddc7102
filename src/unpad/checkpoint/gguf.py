"""GGUF versions 2 and 3: typed metadata, a table of tensors, then their aligned bytes."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unpad.checkpoint.dtypes import BLOCKS
from unpad.checkpoint.files import OpenFile
from unpad.checkpoint.strings import StringArray, short_string_ends
from unpad.checkpoint.tensors import MAX_DIMENSIONS, StoredTensor, index_tensors, make_tensor
from unpad.errors import CheckpointError, UnsupportedError

# Real files stay far below these: the largest vocabularies make headers of about 16 MiB.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 17  # of metadata keys, of tensors, and of all nested arrays together
_MAX_STRINGS = 1 << 22  # in all arrays together
_MAX_DEPTH = 4
_WINDOW = 1 << 17

_QUANTISATION_VERSION = 2  # a later version may lay out the same types differently
_NOT_MODELS = {
    "adapter": "only an adapter: merge it into its base model, or use it in PEFT's format",
    "imatrix": "an importance matrix, not a model",
    "mmproj": "a model's vision or audio part, not its text model",
}

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
TENSOR_TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 10: "q2_k",
    11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs",
    18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s", 23: "iq4_xs", 24: "i8",
    25: "i16", 26: "i32", 27: "i64", 28: "f64", 29: "iq1_m", 30: "bf16", 34: "tq1_0", 35: "tq2_0",
    39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0", 43: "f8_e4m3",
}  # fmt: skip

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class _Reader:
    """Reads a header from front to back. `subject` names the current item, for errors."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self.position = 0
        self.subject = "the header"
        self._buffer = b""
        self._buffer_start = 0
        self._strings_left = _MAX_STRINGS
        self._arrays_left = _MAX_ENTRIES

    def skip(self, count: int) -> None:
        self.position += count
        if self.position > _MAX_HEADER_BYTES:
            raise self.file.damaged(f"{self.subject} claims an absurd size")
        if self.position > self.file.size:
            raise self.file.truncated(self.subject)

    def read(self, count: int) -> bytes:
        start = self.position
        self.skip(count)
        return self._bytes(start, count)

    def _bytes(self, start: int, count: int) -> bytes:
        offset = start - self._buffer_start
        if offset < 0 or offset + count > len(self._buffer):
            size = min(max(count, 4 * _WINDOW), self.file.size - start)
            self._buffer = bytes(self.file.read(start, size, self.subject))
            self._buffer_start, offset = start, 0
        return self._buffer[offset : offset + count]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.read(struct.calcsize("<" + code)))[0]

    def count(self, limit: int, of: str) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise self.file.damaged(f"{self.subject} claims {count:,} {of}")
        return count

    def string(self, limit: int = _MAX_HEADER_BYTES) -> str:
        return self.read(self.count(limit, "bytes of text")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        return self._array(1) if kind == _ARRAY else self.number(self._scalar_code(kind))

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.file.damaged(f"{self.subject} has the unknown value type {kind}")
        return _SCALARS[kind]

    def _array(self, depth: int) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            count = self.count(self._strings_left, "strings")
            self._strings_left -= count
            return self._strings(count)
        if kind == _ARRAY:
            if depth == _MAX_DEPTH:
                raise self.file.damaged(f"{self.subject} nests arrays too deeply")
            count = self.count(self._arrays_left, "arrays")
            self._arrays_left -= count
            return [self._array(depth + 1) for _ in range(count)]
        dtype = np.dtype("<" + self._scalar_code(kind))
        size = self.count(_MAX_HEADER_BYTES, "numbers") * dtype.itemsize
        return np.frombuffer(self.read(size), dtype)

    def _strings(self, count: int) -> StringArray:
        start = self.position
        bounds = [np.array([start])]
        while count:
            # Find the ends of short strings in bulk.
            window = self._bytes(self.position, _WINDOW) if count > 256 else b""
            ends = short_string_ends(window, count) + self.position
            if len(ends):
                self.skip(int(ends[-1]) - self.position)
                count -= len(ends)
            # Step one by one past what stopped that: an empty or long string, or the window's end.
            stepped = []
            for _ in range(min(count, 4 if len(ends) > 256 else 256)):
                self.skip(int.from_bytes(self.read(8), "little"))
                stepped.append(self.position)
            count -= len(stepped)
            bounds += [ends, np.array(stepped, np.int64)]
        data = self._bytes(start, self.position - start)
        return StringArray(data, np.concatenate(bounds) - start)


@dataclass(frozen=True)
class Header:
    """A file's metadata, and where its table of tensors starts."""

    file: OpenFile
    metadata: dict[str, Any]
    tensor_count: int
    table_start: int

    def integer(self, key: str, default: int) -> int:
        value = self.metadata.get(key, default)
        if type(value) is not int:
            raise self.file.damaged(f"{key} is {value!r:.40}, not a whole number")
        return value


def read_header(path: Path) -> Header:
    file = OpenFile(path)
    file.refuse_placeholder()
    reader = _Reader(file)
    if reader.read(4) != b"GGUF":
        raise CheckpointError(f"{path} is not a GGUF file")
    version = reader.number("I")
    if version in (2 << 24, 3 << 24):
        raise UnsupportedError(f"{path} is big-endian; only little-endian GGUF files are read")
    if version not in (2, 3):
        raise UnsupportedError(f"{path} has GGUF version {version}; versions 2 and 3 are read")
    tensor_count = reader.count(_MAX_ENTRIES, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(reader.count(_MAX_ENTRIES, "metadata keys")):
        reader.subject = "the header"
        key = reader.string(limit=65535)
        reader.subject = f"metadata {key!r:.200}"
        if key in metadata:
            raise file.damaged(f"{reader.subject} appears twice")
        metadata[key] = reader.value()
    return Header(file, metadata, tensor_count, reader.position)


def split_names(name: str) -> list[str]:
    """The names of all the parts of the split file that `name` belongs to, or just `name`."""
    if not (match := SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, _, total, suffix = match.groups()
    return [f"{stem}-{n:05}-of-{total}{suffix}" for n in range(1, int(total) + 1)] or [name]


def read_tensors(first: Header) -> dict[str, StoredTensor]:
    """The tensors of a file and, if it is split, of its later parts."""
    if what := _NOT_MODELS.get(str(first.metadata.get("general.type"))):
        raise UnsupportedError(f"{first.file.path} holds {what}")
    tensors = _read_splits(first)
    version = first.integer("general.quantization_version", _QUANTISATION_VERSION)
    if version > _QUANTISATION_VERSION and any(BLOCKS[t.dtype][0] > 1 for t in tensors.values()):
        raise UnsupportedError(
            f"{first.file.path} has quantization version {version}, and the newest that is read "
            f"is {_QUANTISATION_VERSION}"
        )
    return tensors


def _read_splits(first: Header) -> dict[str, StoredTensor]:
    tensors = read_tensor_table(first)
    parts = first.integer("split.count", 1)
    if parts <= 1:
        return tensors
    path = first.file.path
    names = split_names(path.name)
    if len(names) != parts or first.integer("split.no", 0) != 0:
        raise CheckpointError(
            f"{path} is one of {parts} parts, whose names must end in "
            f"-00001-of-{parts:05}.gguf and so on, in their order"
        )
    for number, name in enumerate(names[1:], 1):
        part = read_header(path.with_name(name))
        if (part.integer("split.no", -1), part.integer("split.count", -1)) != (number, parts):
            raise CheckpointError(f"{part.file.path} is not part {number + 1} of {parts}")
        more = read_tensor_table(part)
        if repeated := more.keys() & tensors.keys():
            raise part.file.damaged(f"tensor {min(repeated)!r} is in an earlier part too")
        tensors |= more
    if (expected := first.integer("split.tensors.count", len(tensors))) != len(tensors):
        raise CheckpointError(f"the parts of {path} hold {len(tensors)} tensors, not {expected}")
    return tensors


def read_tensor_table(header: Header) -> dict[str, StoredTensor]:
    return index_tensors(header.file, list_tensors(header))


def list_tensors(header: Header) -> list[StoredTensor]:
    """The table's entries, whether or not their data is in the file."""
    file = header.file
    alignment = header.integer("general.alignment", 32)
    if alignment <= 0 or alignment & (alignment - 1):
        raise file.damaged(f"general.alignment is {alignment}, not a power of two")
    reader = _Reader(file)
    reader.skip(header.table_start)
    entries = []
    for _ in range(header.tensor_count):
        reader.subject = "the table of tensors"
        name = reader.string(limit=1024)
        reader.subject = f"tensor {name!r:.200}"
        ndim = reader.number("I")
        if ndim > MAX_DIMENSIONS:
            raise file.damaged(f"{reader.subject} claims {ndim:,} dimensions")
        *axes, kind, offset = struct.unpack(f"<{ndim}QIQ", reader.read(8 * ndim + 12))
        if kind not in TENSOR_TYPES:
            raise UnsupportedError(f"{reader.subject} of {file.path} has the unknown type {kind}")
        if offset % alignment:
            raise file.damaged(f"{reader.subject} is not aligned to {alignment} bytes")
        entries.append(((name, TENSOR_TYPES[kind], tuple(reversed(axes))), offset))
    data_start = reader.position + -reader.position % alignment
    return [make_tensor(file, *entry, data_start + offset) for entry, offset in entries]
