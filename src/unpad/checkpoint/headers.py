"""A hub checkpoint's headers without its weights, to plan or refuse before a download.

Each weights file becomes a sparse local file of the true size that holds only its beginning, so
the ordinary readers and all their checks apply.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unpad.checkpoint import gguf
from unpad.errors import CheckpointError

# Returns bytes start to stop of a remote file, and the file's size.
FetchRange = Callable[[int, int], tuple[bytes, int]]

_FIRST_BYTES = 1 << 16
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class HeadersOnly:
    folder: Path
    # Called with config.json's path, before a safetensors file is requested at all.
    check_config: Callable[[Path], object] = lambda path: None
    caches_side_files: bool = False  # a download will follow, and would fetch them again


def write_header(path: Path, fetch: FetchRange) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        data, size = fetch(0, _FIRST_BYTES)
        file.write(data)
        file.truncate(size)

        def copy(start: int, stop: int) -> None:
            if start < min(stop, size):
                file.seek(start)
                file.write(fetch(start, min(stop, size))[0])

        fetched = len(data)
        if path.suffix.lower() not in (".gguf", ".safetensors"):
            return copy(fetched, _MAX_BYTES)
        if path.suffix.lower() == ".safetensors":
            return copy(fetched, min(8 + int.from_bytes(data[:8], "little"), _MAX_BYTES))
        # A GGUF header does not state its length, so fetch more until it parses.
        while fetched < min(size, _MAX_BYTES) and not _has_whole_header(path, fetched):
            copy(fetched, 3 * fetched)
            fetched *= 3
        for tensor in gguf.read_tensor_table(gguf.read_header(path)).values():
            if tensor.name.startswith("rope_"):  # settings that are stored as tensors
                copy(tensor.offset, tensor.offset + min(tensor.nbytes, _FIRST_BYTES))


def _has_whole_header(path: Path, fetched: int) -> bool:
    with contextlib.suppress(CheckpointError):
        tensors = gguf.read_tensor_table(gguf.read_header(path)).values()
        return min((tensor.offset for tensor in tensors), default=fetched + 1) <= fetched
    return False
