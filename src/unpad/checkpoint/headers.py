"""A hub checkpoint's headers without its weights, for planning.

Each weights file becomes a sparse local file of the true size that holds only its beginning, so
the ordinary readers and all their checks apply.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from unpad.checkpoint import gguf
from unpad.errors import CheckpointError

# Returns bytes start to stop of a remote file, and the file's size.
Fetch = Callable[[int, int], tuple[bytes, int]]

_FIRST_BYTES = 1 << 20
_MOST_BYTES = 256 << 20


def write_preview(path: Path, fetch: Fetch) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        data, size = fetch(0, _FIRST_BYTES)
        file.write(data)
        file.truncate(size)

        def copy(start: int, stop: int) -> None:
            if start < min(stop, size):
                file.seek(start)
                file.write(fetch(start, min(stop, size))[0])

        held = len(data)
        if path.suffix.lower() not in (".gguf", ".safetensors"):
            return copy(held, _MOST_BYTES)
        if path.suffix.lower() == ".safetensors":
            return copy(held, min(8 + int.from_bytes(data[:8], "little"), _MOST_BYTES))
        # A GGUF header does not state its length. It is whole once it parses within what is held.
        while held < min(size, _MOST_BYTES) and not _holds_header(path, held):
            copy(held, 3 * held)
            held *= 3
        for tensor in gguf.read_own_tensors(gguf.read_header(path)).values():
            if tensor.name.startswith("rope_"):  # settings that are stored as tensors
                copy(tensor.offset, tensor.offset + min(tensor.nbytes, _FIRST_BYTES))


def _holds_header(path: Path, held: int) -> bool:
    with contextlib.suppress(CheckpointError):
        tensors = gguf.read_own_tensors(gguf.read_header(path)).values()
        return min((tensor.offset for tensor in tensors), default=held + 1) <= held
    return False
