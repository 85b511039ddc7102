"""One file: a header, a label that says what it holds, the data, and a CRC-32 of all three."""

import struct
import zlib
from collections.abc import Callable, Iterable
from typing import BinaryIO

from unpad.backends.base import Fill

VERSION = 1
_MAGIC = b"unpad-kv"
_HEADER = struct.Struct("<8sIIQ")  # magic, version, the label's size, the data's size
_CHECKSUM = struct.Struct("<I")
_MAX_LABEL_BYTES = 1024
_BLOCK_BYTES = 256 << 10  # summed while it is still in the processor's cache


class DamagedError(Exception):
    """The file is not what its name promises."""


def file_size(label: bytes, size: int) -> int:
    return _HEADER.size + len(label) + size + _CHECKSUM.size


def write(file: BinaryIO, label: bytes, size: int, pieces: Iterable[memoryview]) -> None:
    file.write(start := _HEADER.pack(_MAGIC, VERSION, len(label), size) + label)
    checksum = zlib.crc32(start)
    for piece in pieces:
        file.write(piece)
        checksum = zlib.crc32(piece, checksum)
    file.write(_CHECKSUM.pack(checksum))


def read(file: BinaryIO, label: bytes, size: int, receive: Callable[[Fill], None]) -> None:
    """`receive` fills its buffers, `size` bytes in all. The file's label must start with `label`.
    After DamagedError, the buffers may hold anything."""
    checksum = 0

    def fill(target: memoryview) -> None:
        nonlocal checksum
        for start in range(0, len(target), _BLOCK_BYTES):
            block = target[start : start + _BLOCK_BYTES]
            if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                raise DamagedError("it is cut off")
            checksum = zlib.crc32(block, checksum)

    def take(count: int) -> bytearray:
        fill(memoryview(data := bytearray(count)))
        return data

    magic, version, label_size, found_size = _HEADER.unpack(take(_HEADER.size))
    if (magic, version, found_size) != (_MAGIC, VERSION, size) or label_size > _MAX_LABEL_BYTES:
        raise DamagedError("its header is wrong, or of another version")
    if not take(label_size).startswith(label):
        raise DamagedError("it holds something else")
    receive(fill)
    if file.read(_CHECKSUM.size + 1) != _CHECKSUM.pack(checksum):
        raise DamagedError("its checksum is wrong")
