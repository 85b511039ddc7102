"""Writes records as JSON lines or CSV, and splits an existing output into records.

Both are UTF-8 without NUL bytes. A record's prefix depends only on its input row, so a resumed run
can check that the file holds the right rows in the right order.
"""

import codecs
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from unpad.datafiles import BadRow, Row
from unpad.datafiles.rows import plain_name
from unpad.errors import OptionError
from unpad.jobs.config import JobConfig
from unpad.jobs.validate import MAX_COLUMNS, Input
from unpad.jobs.values import as_json, as_text

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_UNSUPPORTED_SUFFIXES = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst")


def choose_format(out: Path, source: Input, config: JobConfig) -> "Format":
    suffix = out.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise OptionError(f"cannot write {suffix} files; name the output .jsonl, .csv or .tsv")
    if suffix not in _TABLE_SUFFIXES:
        return JsonLines()
    if source.is_openai:
        raise OptionError("OpenAI requests get OpenAI responses; name the output .jsonl")
    if len(source.columns) > MAX_COLUMNS:
        raise OptionError(f"the rows have over {MAX_COLUMNS:,} columns; name the output .jsonl")
    return Table(source, result_columns(config), tabs=suffix != ".csv")


def result_columns(config: JobConfig) -> tuple[str, ...]:
    if config.labels is not None:
        return "label", "confidence", "error"
    beams, returned = (config.options.get(n) or 1 for n in ("num_beams", "num_return_sequences"))
    extras = {"score": beams != 1, "outputs": returned != 1}
    extras["logprobs"] = config.options.get("logprobs") is not None
    return "text", "finish_reason", *(name for name in extras if extras[name]), "error"


def unused_name(name: str, taken: Iterable[str]) -> str:
    """An input column is never replaced: beside `label`, the result is named `unpad_label`."""
    names = set(map(plain_name, taken))
    while name in names:
        name = f"unpad_{name}"
    return name


class JsonLines:
    header = b""

    def prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        """The start of the row's record. `head` holds the record's id fields."""
        return f"{as_json(head)[:-1]}, ".encode()

    def suffix(self, record: Mapping[str, Any]) -> bytes:
        """The rest of the record: the result's fields."""
        return f"{as_json(record)[1:]}\n".encode()

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The complete records among a file's lines."""
        return (line for line in lines if line.endswith(b"\n"))

    def has_error(self, record: bytes) -> bool:
        """Raises ValueError if unpad did not write the record."""
        return json.loads(record).get("error") is not None


class Table:
    """CSV or TSV, with the methods of JsonLines."""

    def __init__(self, source: Input, results: Sequence[str], *, tabs: bool) -> None:
        dialect = source.data.dialect
        semicolons = dialect is not None and dialect.delimiter == ";"
        self._delimiter = "\t" if tabs else ";" if semicolons else ","
        self._input_columns, self._result_columns = source.columns, results
        # An input table's cells are copied unchanged. Other text must not become a formula.
        self._guards_input = dialect is None
        names = [*source.columns, *(unused_name(name, source.columns) for name in results)]
        # A table that was not plain UTF-8 came from Excel, which needs a BOM to read UTF-8.
        mark = codecs.BOM_UTF8 if dialect and dialect.encoding != "utf-8" else b""
        self.header = mark + self._cells(names, self._guards_input) + b"\r\n"

    def prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        given = item.fields if isinstance(item, Row) else {}
        return self._cells([*map(given.get, self._input_columns), ""], self._guards_input)

    def suffix(self, record: Mapping[str, Any]) -> bytes:
        return self._cells(map(record.get, self._result_columns), guard=True) + b"\r\n"

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        parts, quotes = [], 0
        for line in lines:
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(parts)
                parts = []

    def has_error(self, record: bytes) -> bool:
        return not record.endswith(f"{self._delimiter}\r\n".encode())  # `error` comes last

    def _cells(self, values: Iterable[Any], guard: bool) -> bytes:
        cells = []
        for value in values:
            text = as_text(value).replace("\0", "\ufffd")
            if guard and isinstance(value, str | bytes) and _could_be_formula(text):
                text = f"'{text}"
            # Quote every common separator: a spreadsheet may split at any of them.
            if any(character in text for character in '",;\t|\r\n') or text != text.strip():
                text = '"' + text.replace('"', '""') + '"'
            cells.append(text)
        return self._delimiter.join(cells).encode(errors="backslashreplace")


Format = JsonLines | Table


def _could_be_formula(text: str) -> bool:
    # Spreadsheets may trim a cell first, and some read full-width signs as the plain ones.
    first = next((c for c in text if c.isprintable() and not c.isspace()), "")
    return text.startswith(("\t", "\r")) or unicodedata.normalize("NFKC", first) in tuple("=+-@")
