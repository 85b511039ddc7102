"""Writes embeddings as JSON lines or as a NumPy array, and splits such a file into records."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from unpad.arrays import Floats
from unpad.datafiles import BadRow, Row
from unpad.jobs.formats import JsonLines
from unpad.jobs.output import OutputFile, Status

FLOAT32 = np.dtype("<f4")
_LOST_BYTES = 256  # this many zeros in a row are taken for a block that never reached the disk


class VectorLines(JsonLines):
    """`id`, then `embedding` and perhaps `truncated`, or else `error`."""

    keeps_status = True  # a record says why it failed, and whether its text was cut

    def __init__(self, width: int) -> None:
        # Nine digits give back the same float32, in half the time and space of Python's repr.
        self._numbers = f"[{','.join(['%.9g'] * width)}]"

    def embedded(self, vector: Floats, was_cut: bool) -> bytes:
        """The rest of the record, after its prefix."""
        truncated = ', "truncated": true' * was_cut
        return f'"embedding": {self._as_json(vector)}{truncated}}}\n'.encode()

    def failed(self, message: str) -> bytes:
        return self.suffix({"error": message})

    def status(self, record: bytes) -> Status:
        fields = json.loads(record)
        if not isinstance(fields, dict) or ("error" in fields) == ("embedding" in fields):
            raise ValueError
        return Status("error" in fields, "truncated" in fields)

    def _as_json(self, vector: Floats) -> str:
        return self._numbers % tuple(vector.tolist())


class Npy:
    """float32 [rows, width], with the methods of VectorLines. A row that failed is NaN."""

    keeps_status = False

    def __init__(self, width: int) -> None:
        self._width = width
        self._nan = np.full(width, np.nan, FLOAT32).tobytes()
        self.header = self.header_for(0)

    def header_for(self, rows: int) -> bytes:
        """NumPy pads it to the same length for any number of rows."""
        header = io.BytesIO()
        fields = {"descr": FLOAT32.str, "fortran_order": False, "shape": (rows, self._width)}
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()

    def has_header(self, header: bytes) -> bool:
        rows = re.search(rb"\((\d+),", header)
        return rows is not None and header == self.header_for(int(rows[1]))

    def prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        return b""

    def embedded(self, vector: Floats, was_cut: bool) -> bytes:
        return vector.astype(FLOAT32, copy=False).tobytes()

    def failed(self, message: str) -> bytes:
        return self._nan

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        """Zeros from a power cut can start inside a row, so each waits for the next to be read."""
        header, size = file.read(len(self.header)), len(self._nan)
        if len(header) < len(self.header) or not header.strip(b"\0"):
            return
        yield header
        held, lost = b"", bytes(min(size, _LOST_BYTES))
        while len(row := file.read(size)) == size:
            if lost in held + row:
                return
            if held:
                yield held
            held = row
        if held and not held.endswith(bytes(FLOAT32.itemsize)):
            yield held

    def status(self, record: bytes) -> Status:
        return Status(record == self._nan, at_limit=False)


class NpyFile(OutputFile[Npy]):
    """The header counts the rows that the run will end with, so NumPy refuses an unfinished file.

    It is the only part that is ever rewritten, and a resumed run does not rely on its count.
    """

    def begin(self, rows: int) -> None:
        self.format.header = header = self.format.header_for(rows)
        super().begin(rows)
        if self.resumable:
            with self._writing(), self._path.open("r+b") as file:
                if file.read(len(header)) != header:
                    file.seek(0)
                    file.write(header)

    def finish(self, rows: int, *, is_whole: bool) -> None:
        if self.resumable:  # a stopped run may have meant to write more than this --limit
            self.begin(rows)
            self.sync()
