"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from unpad.datafiles.arrow import arrow_rows
from unpad.datafiles.rows import Location, Row
from unpad.errors import DataError
from unpad.extras import require_extra


def parquet_columns(path: Path) -> tuple[str, ...]:
    with _opened(path) as file:
        return tuple(file.schema_arrow.names)


def read_parquet(path: Path) -> Iterator[Row]:
    with _opened(path) as file:
        places = (Location(str(path), number, "row") for number in count(1))
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            yield from arrow_rows(batch, places)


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
