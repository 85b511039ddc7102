"""Writes records as JSON lines or CSV, and splits an existing output into records.

Both are UTF-8 without NUL bytes. A record's prefix depends only on its input row, so a resumed run
can check that the file holds the right rows in the right order.
"""

import codecs
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from unpad.datafiles import BadRow, Row
from unpad.datafiles.rows import plain_name
from unpad.decoding.json_forms import Node, declared_keys
from unpad.decoding.json_integers import with_plain_integers
from unpad.decoding.options import schema_text
from unpad.errors import OptionError
from unpad.jobs.config import JobConfig
from unpad.jobs.formulas import guard_inside, guard_start
from unpad.jobs.output import Status
from unpad.jobs.validate import MAX_COLUMNS, Input
from unpad.jobs.values import as_json, as_text

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_UNSUPPORTED_SUFFIXES = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst")

logger = logging.getLogger("unpad")


def choose_formats(out: Path, source: Input, config: JobConfig) -> "list[Format]":
    """The format to write, then any earlier one that a resumed output may be in."""
    suffix = out.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise OptionError(f"cannot write {suffix} files; name the output .jsonl, .csv or .tsv")
    warn_of_json_lines(out)
    if suffix not in _TABLE_SUFFIXES:
        return [JsonLines()]
    if source.is_openai:
        raise OptionError("OpenAI requests get OpenAI responses; name the output .jsonl")
    results, schemas = result_columns(config), _schemas(source, config)
    if len(source.columns) + len(declared_keys(schemas)) > MAX_COLUMNS:
        raise OptionError(f"the rows have over {MAX_COLUMNS:,} columns; name the output .jsonl")
    tabs = suffix != ".csv"
    return [Table(source, results, it, tabs=tabs) for it in (schemas, [])]


def warn_of_json_lines(out: Path) -> None:
    if out.suffix.lower() == ".json":
        logger.warning(
            f"{out} will hold JSON lines, one object a line, which json.load does not read; "
            "parse each line, or name it .jsonl"
        )


def _schemas(source: Input, config: JobConfig) -> list[Node]:
    """The job's schema, then the rows' own."""
    given = config.options.get("json_schema")
    if config.labels is not None or (given is None and not source.schemas):
        return []
    from unpad.decoding.json_schema import read_schema

    found = [] if given is None else [read_schema(schema_text("json_schema", given))]
    for schema in source.schemas:
        with suppress(OptionError):  # its rows will fail
            found.append(read_schema(schema_text("json_schema", schema)))
    return found


def result_columns(config: JobConfig) -> tuple[str, ...]:
    if config.labels is not None:
        return "label", "confidence", "error"
    beams, returned = (config.options.get(n) or 1 for n in ("num_beams", "num_return_sequences"))
    extras = {"score": beams != 1, "outputs": returned != 1}
    extras["logprobs"] = config.options.get("logprobs") is not None
    return "text", "finish_reason", *(name for name in extras if extras[name]), "error"


def unused_name(name: str, taken: Iterable[str]) -> str:
    """An input column is never replaced: beside `label`, the result is named `unpad_label`."""
    return _unused(name, set(map(plain_name, taken)))


def _unused(name: str, plain_names: set[str]) -> str:
    while plain_name(name) in plain_names:
        name = f"unpad_{name}"
    return name


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """After a power cut, blocks that never reached the disk read as zeros."""
    return takewhile(lambda line: b"\0" not in line, file)


class JsonLines:
    header = b""

    def has_header(self, header: bytes) -> bool:
        return header == self.header

    def prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        """The start of the row's record. `head` holds the record's id fields."""
        return f"{as_json(head)[:-1]}, ".encode()

    def released_prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        """The prefix as release 0.1.0 wrote it."""
        return self.prefix(item, head)

    def suffix(self, record: Mapping[str, Any]) -> bytes:
        """The rest of the record: the result's fields."""
        return f"{as_json(record)[1:]}\n".encode()

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        return (line for line in _lines(file) if line.endswith(b"\n"))

    def status(self, record: bytes) -> Status:
        fields = json.loads(record)
        try:
            outputs = (
                fields["response"]["body"].get("choices", []) if fields.get("response") else []
            )
            cut = [it for it in outputs or [fields] if it.get("finish_reason") == "length"]
            has_calls = any(it.get("message", it).get("tool_calls") for it in cut)
        except (LookupError, TypeError, AttributeError):
            raise ValueError from None
        return Status(fields.get("error") is not None, bool(cut), has_calls)


class Table:
    """CSV or TSV, with the methods of JsonLines."""

    def __init__(
        self, source: Input, results: Sequence[str], schemas: Sequence[Node], *, tabs: bool
    ) -> None:
        dialect = source.data.dialect
        semicolons = dialect is not None and dialect.delimiter == ";"
        self._delimiter = "\t" if tabs else ";" if semicolons else ","
        self._cell = re.compile(f'((?:"[^"]*")+|[^"{self._delimiter}]*)(?:{self._delimiter}|\r\n)')
        self._input_columns, self._result_columns = source.columns, results
        self._schemas, self._properties = schemas, declared_keys(schemas)
        # An input table's cells are copied unchanged. Other text must not become a formula.
        self._guards_input = dialect is None
        added = [unused_name(name, source.columns) for name in results]
        taken = set(map(plain_name, [*source.columns, *added]))
        for name in self._properties:
            added.append(_unused(name, taken))
            taken.add(plain_name(added[-1]))
        # A table that was not plain UTF-8 came from Excel, which needs a BOM to read UTF-8.
        mark = codecs.BOM_UTF8 if dialect and dialect.encoding != "utf-8" else b""
        ours = self._cells(added, guard=True) + b"\r\n"
        # The header, and the one that an earlier release wrote for the same columns.
        self._headers = tuple(
            mark + self._cells([*source.columns, ""], self._guards_input, inside) + ours
            for inside in (True, False)
        )
        self.header = self._headers[0]

    def has_header(self, header: bytes) -> bool:
        return header in self._headers

    def prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        return self._cells(self._input_of(item), self._guards_input)

    def released_prefix(self, item: Row | BadRow, head: Mapping[str, Any]) -> bytes:
        stored = item.as_stored() if isinstance(item, Row) else item
        return self._cells(self._input_of(stored), self._guards_input, inside=False)

    def suffix(self, record: Mapping[str, Any]) -> bytes:
        answer = None
        if self._properties:
            with suppress(KeyError, ValueError, RecursionError):  # it failed, or was cut short
                answer = json.loads(with_plain_integers(record["text"], self._schemas))
        members = map((answer if isinstance(answer, dict) else {}).get, self._properties)
        return self._cells([*map(record.get, self._result_columns), *members], guard=True) + b"\r\n"

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        parts, quotes = [], 0
        for line in _lines(file):
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(parts)
                parts = []

    def status(self, record: bytes) -> Status:
        cells = self._cell.findall(record.decode(errors="replace"))[len(self._input_columns) :]
        results = dict(zip(self._result_columns, cells, strict=False))
        if "error" not in results:
            raise ValueError
        return Status(bool(results["error"]), results.get("finish_reason") == "length")

    def _input_of(self, item: Row | BadRow) -> list[Any]:
        given = item.fields if isinstance(item, Row) else {}
        return [*map(given.get, self._input_columns), ""]

    def _cells(self, values: Iterable[Any], guard: bool, inside: bool = True) -> bytes:
        cells = []
        for value in values:
            text = as_text(value).replace("\0", "\ufffd")
            if guard and isinstance(value, str | bytes):
                text = guard_start(text)
            if guard and inside:
                text = guard_inside(text, self._delimiter)
            # Quote every common separator: a spreadsheet may split at any of them.
            if any(character in text for character in '",;\t|\r\n') or text != text.strip():
                text = '"' + text.replace('"', '""') + '"'
            cells.append(text)
        return self._delimiter.join(cells).encode(errors="backslashreplace")


Format = JsonLines | Table
