"""Records as JSON lines or as a table's rows, and how to find them again in a file.

Both are UTF-8 without a zero byte. A record begins with bytes that its input row alone decides, so
a later run can tell that the file holds the right rows in the right order.
"""

import codecs
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from unpad.datafiles import BadRow, Row
from unpad.datafiles.rows import plain_name
from unpad.errors import OptionError
from unpad.jobs.config import JobConfig
from unpad.jobs.validate import MAX_COLUMNS, Input
from unpad.jobs.values import as_json, as_text

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_UNWRITTEN_SUFFIXES = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst")


class Format(Protocol):
    header: bytes

    def opening(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        """How the row's record begins. `head` holds the record's first fields."""

    def closing(self, record: Mapping[str, Any]) -> bytes:
        """The rest of it, from the fields that follow the head."""

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole records among a file's lines."""

    def has_error(self, record: bytes) -> bool:
        """Raises ValueError if it is not one of ours."""


def choose_format(out: Path, source: Input, recipe: JobConfig) -> Format:
    suffix = out.suffix.lower()
    if suffix in _UNWRITTEN_SUFFIXES:
        raise OptionError(f"cannot write {suffix} files; name the output .jsonl, .csv or .tsv")
    if suffix not in _TABLE_SUFFIXES:
        return JsonLines()
    if source.has_requests:
        raise OptionError("OpenAI requests get OpenAI responses; name the output .jsonl")
    if len(source.columns) > MAX_COLUMNS:
        raise OptionError(f"the rows have over {MAX_COLUMNS:,} columns; name the output .jsonl")
    return Table(source, our_columns(recipe), tabs=suffix != ".csv")


def our_columns(recipe: JobConfig) -> tuple[str, ...]:
    if recipe.labels is not None:
        return "label", "confidence", "error"
    beams, returned = (recipe.options.get(n) or 1 for n in ("num_beams", "num_return_sequences"))
    extras = {"score": beams != 1, "outputs": returned != 1}
    extras["logprobs"] = recipe.options.get("logprobs") is not None
    return "text", "finish_reason", *(name for name in extras if extras[name]), "error"


def free_name(name: str, taken: Iterable[str]) -> str:
    """The user's own `label` column is never replaced: ours becomes `unpad_label`."""
    names = set(map(plain_name, taken))
    while name in names:
        name = f"unpad_{name}"
    return name


class JsonLines:
    header = b""

    def opening(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        return f"{as_json(head)[:-1]}, ".encode()

    def closing(self, record: Mapping[str, Any]) -> bytes:
        return f"{as_json(record)[1:]}\n".encode()

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    def has_error(self, record: bytes) -> bool:
        return json.loads(record).get("error") is not None


class Table:
    def __init__(self, source: Input, ours: Sequence[str], *, tabs: bool) -> None:
        dialect = source.data.dialect
        semicolons = dialect is not None and dialect.delimiter == ";"
        self._delimiter = "\t" if tabs else ";" if semicolons else ","
        self._theirs, self._ours = source.columns, ours
        # A spreadsheet's own cells go back as they came. Text from elsewhere must stay text.
        self._guards_input = dialect is None
        names = [*self._theirs, *(free_name(name, self._theirs) for name in ours)]
        # What did not come as plain UTF-8 is from Excel, which needs the mark to read that.
        mark = codecs.BOM_UTF8 if dialect and dialect.encoding != "utf-8" else b""
        self.header = mark + self._cells(names, self._guards_input) + b"\r\n"

    def opening(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        given = item.fields if isinstance(item, Row) else {}
        return self._cells([*map(given.get, self._theirs), ""], self._guards_input)

    def closing(self, record: Mapping[str, Any]) -> bytes:
        return self._cells(map(record.get, self._ours), guard=True) + b"\r\n"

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
            # Any separator, since the reader's spreadsheet may split at others as well as ours.
            if any(character in text for character in '",;\t|\r\n') or text != text.strip():
                text = '"' + text.replace('"', '""') + '"'
            cells.append(text)
        return self._delimiter.join(cells).encode(errors="backslashreplace")


def _could_be_formula(text: str) -> bool:
    # Spreadsheets may trim a cell first, and some read full-width signs as the plain ones.
    first = next((c for c in text if c.isprintable() and not c.isspace()), "")
    return text.startswith(("\t", "\r")) or unicodedata.normalize("NFKC", first) in tuple("=+-@")
