"""Reading a checkpoint's files, with errors that name them."""

import json
import os
import stat
import weakref
from pathlib import Path
from typing import Any, NoReturn

from unpad.errors import CheckpointError
from unpad.parsing import decode_text

_MAX_TEXT_BYTES = 256 << 20


class CutOffError(CheckpointError):
    """A file ends before what it describes."""


class OpenFile:
    """A file that stays open, whatever happens to its path, until it is garbage-collected.

    It is read, not memory-mapped: touching a mapping of a truncated file raises SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise CheckpointError(f"cannot open {path}: {error.strerror}") from error
        # Not closed at exit, when a background thread may still be reading.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        self.size = status.st_size

    def __reduce__(self) -> NoReturn:
        raise TypeError("an open checkpoint cannot be copied or pickled; open it again")

    def status(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def stamp(self) -> tuple[int, int]:
        """Changes when the file is written."""
        return (status := self.status()).st_size, status.st_mtime_ns

    def read_into(self, target: memoryview, offset: int, what: str) -> None:
        while target.nbytes:
            try:
                count = os.preadv(self._descriptor, [target[: 1 << 30]], offset)
            except OSError as error:
                raise CheckpointError(f"cannot read {what} of {self.path}: {error}") from error
            if not count:
                raise self.truncated(what)
            target, offset = target[count:], offset + count

    def read(self, offset: int, count: int, what: str) -> bytearray:
        data = bytearray(count)
        self.read_into(memoryview(data), offset, what)
        return data

    def truncated(self, what: str) -> CheckpointError:
        size = self.status().st_size
        return CutOffError(
            f"{self.path} is cut off: {what} runs past its {size:,} bytes. "
            "Download or copy it again"
        )

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {cause}")

    def refuse_placeholder(self) -> None:
        """Raises for what a failed download or clone leaves in place of the file."""
        start = bytes(self.read(0, min(self.size, 64), "the header"))
        if not start:
            raise CheckpointError(f"{self.path} is empty")
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{self.path} is only a Git LFS pointer: run `git lfs pull`")
        if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise CheckpointError(f"{self.path} is a web page, not the file: download it again")


def read_text(path: Path) -> str:
    file = OpenFile(path)
    if file.size > _MAX_TEXT_BYTES:
        raise file.damaged(f"{file.size:,} bytes are too many for a text file")
    try:
        return decode_text(file.read(0, file.size, "the text"))
    except UnicodeError as error:
        raise CheckpointError(f"{path}, {error}; save it as UTF-8") from error


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        OpenFile(path).refuse_placeholder()
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json_value(path), dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {value!r:.40}")
    return value
