"""Recognises a file's format and picks its reader."""

import os
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from unpad.datafiles.json_rows import looks_like_json, read_json
from unpad.datafiles.parquet import parquet_columns, read_parquet
from unpad.datafiles.rows import BadRow, Row
from unpad.datafiles.source import Source, read_lines
from unpad.datafiles.tables import Dialect, find_layout, read_table
from unpad.errors import DataError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}


@dataclass(frozen=True)
class DataFile:
    """Each call of `rows` or `items` reads the file from its start."""

    path: Path
    format: Literal["json", "csv", "parquet", "text"]
    _read: Callable[[], Iterator[Row | BadRow]]
    columns: tuple[str, ...] | None = None  # None for JSON, where each row has its own
    dialect: Dialect | None = None
    notes: tuple[str, ...] = ()  # warnings about skipped lines, for the caller to show

    def items(self) -> Iterator[Row | BadRow]:
        """Goes on after a bad row. Raises only where the rest of the file cannot be found."""
        with _as_data_errors(self.path):
            yield from self._read()

    def rows(self) -> Iterator[Row]:
        """Raises at the first bad row."""
        for item in self.items():
            if isinstance(item, BadRow):
                raise item.error()
            yield item


def open_data(
    path: str | os.PathLike[str], *, expect: Collection[str] = (), encoding: str | None = None
) -> DataFile:
    """`expect` holds names that the caller will look for, which help to find a table's header.

    A text file gives a row `{"text": line}` for each line that is not blank.
    """
    path = Path(path).expanduser()
    with _as_data_errors(path):
        source = Source.of(path, encoding)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".parquet" or source.first_bytes().startswith(b"PAR1\x15"):
            return DataFile(path, "parquet", partial(read_parquet, path), parquet_columns(path))
        head = source.head()
        if head.count("\0") > max(8, len(head) / 20):
            raise DataError(f"{path} is a binary file, not JSON, CSV, Parquet or text")
        if suffix in _JSON_SUFFIXES or looks_like_json(head):
            return DataFile(path, "json", partial(read_json, source))
        if suffix not in _TABLE_SUFFIXES:
            return DataFile(path, "text", partial(read_lines, source), ("text",))
        layout = find_layout(source, expect, _TABLE_SUFFIXES[suffix])
    notes = tuple(f"{source.location(n)}: skipped, above the header" for n in layout.title_lines)
    read = partial(read_table, source, layout)
    return DataFile(path, "csv", read, layout.columns, layout.dialect, notes)


@contextmanager
def _as_data_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{path} does not exist") from None
    except (EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged or cut off: {error}") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
