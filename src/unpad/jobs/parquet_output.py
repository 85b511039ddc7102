"""Embeddings as Parquet, which cannot be appended to, or read before it is closed.

Rows gather in FILE.partial, which resumes as any output does. FILE is made from it when a run ends,
and FILE.partial is deleted once FILE holds every row.
"""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unpad.arrays import Floats
from unpad.errors import DataError, OptionError
from unpad.extras import require_extra
from unpad.jobs.output import START_AGAIN, OutputFile, Status
from unpad.jobs.values import as_text
from unpad.jobs.vector_formats import FLOAT32, VectorLines

T = TypeVar("T")

_ROW_GROUP_ROWS = 8192  # packing holds one group in memory


class PartialLines(VectorLines):
    """JSON lines in which an embedding is the base64 of its float32 values."""

    header = b'{"format_version": 1}\n'

    def _as_json(self, vector: Floats) -> str:
        return f'"{b64encode(vector.astype(FLOAT32, copy=False).tobytes()).decode()}"'


def check_parquet_path(path: Path) -> None:
    require_extra("parquet", f"{path}, which is Parquet", "pyarrow")
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a regular file, which Parquet output needs")


class ParquetFile(OutputFile[PartialLines]):
    def __init__(self, path: Path, width: int, overwrite: bool) -> None:
        self._target = Path(os.path.realpath(path))
        super().__init__(Path(f"{self._target}.partial"), [PartialLines(width)], overwrite, path)
        self._is_packed = False  # the rows are in the Parquet file alone

    def begin(self, rows: int) -> None:
        if self._is_packed:
            raise DataError(
                f"{self._name} lacks rows, and {self._path.name} is gone; {START_AGAIN}"
            )
        if not self._size:  # or else the new FILE.resume would vouch for an older file
            with self._writing():
                self._target.unlink(missing_ok=True)
        super().begin(rows)

    def finish(self, rows: int, *, is_whole: bool) -> None:
        if self._is_packed:
            return
        unfinished = Path(f"{self._target}.tmp")
        try:
            with self._writing(), unfinished.open("wb") as file:
                self._pack(file, rows)
                file.flush()
                os.fsync(file.fileno())
                unfinished.replace(self._target)
                if is_whole:
                    self._path.unlink()
        finally:
            with suppress(OSError):
                unfinished.unlink()

    def _has_results(self) -> bool:
        return super()._has_results() or (self._target.exists() and self._target.stat().st_size > 0)

    def _finished(
        self, rows: Iterator[T], begins: Callable[[bytes, T], bool]
    ) -> Iterator[tuple[T, Status]]:
        if super()._has_results():
            yield from super()._finished(rows, begins)
            return
        import pyarrow
        import pyarrow.parquet

        self._is_packed = True
        try:
            with self._target.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as file:
                for batch in file.iter_batches(columns=["error", "truncated"], use_threads=False):
                    for fields in batch.to_pylist():
                        yield next(rows), Status(fields["error"] is not None, fields["truncated"])
        except (pyarrow.ArrowException, OSError, LookupError, StopIteration):
            raise self._edited("it") from None

    def _pack(self, file: Any, rows: int) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        def vector(record: dict[str, Any]) -> Floats | None:
            return (
                None
                if "error" in record
                else np.frombuffer(b64decode(record["embedding"]), FLOAT32)
            )

        ids = (record["id"] for record in self._records(rows))
        are_integers = all(type(it) is int and abs(it) < 1 << 63 for it in ids)
        schema = pa.schema(
            {
                "id": pa.int64() if are_integers else pa.string(),
                "embedding": pa.list_(pa.float32()),  # older Arrow writes no null of a fixed size
                "truncated": pa.bool_(),
                "error": pa.string(),
            }
        )
        records = self._records(rows)
        # A dictionary of floats that never repeat would only take time and space.
        with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
            while group := list(islice(records, _ROW_GROUP_ROWS)):
                columns = [
                    [it["id"] if are_integers else _as_utf8(it["id"]) for it in group],
                    list(map(vector, group)),
                    ["truncated" in it for it in group],
                    [_as_utf8(it["error"]) if "error" in it else None for it in group],
                ]
                writer.write_table(pa.table(columns, schema=schema))

    def _records(self, rows: int) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, 1 + rows))


def _as_utf8(value: Any) -> str:
    """Arrow refuses lone surrogates."""
    return as_text(value).encode(errors="backslashreplace").decode()
