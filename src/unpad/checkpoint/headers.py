"""A hub checkpoint's headers without its weights, to plan or refuse before a download.

Each weights file becomes a sparse local file of the true size that holds only its beginning, so
the ordinary readers and all their checks apply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unpad.checkpoint import gguf
from unpad.checkpoint.files import CutOffError
from unpad.checkpoint.tensors import StoredTensor
from unpad.errors import CheckpointError

# Returns bytes start to stop of a remote file, and the file's size.
FetchRange = Callable[[int, int], tuple[bytes, int]]

_FIRST_BYTES = 1 << 16
_MAX_BYTES = 256 << 20


class NoHeadersError(CheckpointError):
    """A header could not be fetched or stored, though the whole file perhaps can."""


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

        def copy(start: int, stop: int) -> None:
            if start < min(stop, size):
                file.seek(start)
                file.write(fetch(start, min(stop, size))[0])

        fetched = len(data)
        if path.suffix.lower() == ".gguf":
            # A GGUF header does not state its length, so fetch more until it parses.
            while (tensors := _gguf_tensors(path)) is None and 0 < fetched < min(size, _MAX_BYTES):
                copy(fetched, 3 * fetched)
                fetched *= 3
            for tensor in tensors or ():
                if tensor.name.startswith("rope_"):  # settings that are stored as tensors
                    copy(tensor.offset, tensor.offset + min(tensor.nbytes, _FIRST_BYTES))
        elif path.suffix.lower() != ".safetensors":
            copy(fetched, _MAX_BYTES)
        elif (length := int.from_bytes(data[:8], "little")) < _MAX_BYTES:  # or else it is refused
            copy(fetched, 8 + length)
        file.truncate(size)


def _gguf_tensors(path: Path) -> list[StoredTensor] | None:
    try:
        return gguf.list_tensors(gguf.read_header(path))
    except CutOffError:
        return None
