"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unpad.datafiles.rows import Location, Row
from unpad.errors import DataError
from unpad.extras import require_extra


def parquet_columns(path: Path) -> tuple[str, ...]:
    with _opened(path) as file:
        return tuple(file.schema_arrow.names)


def read_parquet(path: Path) -> Iterator[Row]:
    with _opened(path) as file:
        batches = file.iter_batches(batch_size=256, use_threads=False)
        rows = (fields for batch in batches for fields in batch.to_pylist())
        for number, fields in enumerate(rows, 1):
            yield Row(Location(str(path), number, "row"), fields)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_extra("parquet", f"{path}, which is Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once.
        with (
            path.open("rb") as raw,
            pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield file
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"{path} is damaged, cut off or not Parquet: {error}") from None
