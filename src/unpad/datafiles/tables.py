"""CSV and TSV as spreadsheets save them: any separator, perhaps a title above the header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice

from unpad.datafiles.rows import MAX_ROW_CHARACTERS, BadRow, Row, plain_name
from unpad.datafiles.source import Source, is_blank_or_fence

_SAMPLE_LINES = 200
_MAX_ROW_LINES = 1 << 20
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*+\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """How a table was saved, so that output can be written for the same spreadsheet program."""

    delimiter: str = ","
    encoding: str = "utf-8"
    spaced: bool = False  # a space follows each delimiter


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    columns: tuple[str, ...] = ()
    header_line: int = 0
    title_lines: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Record:
    line: int
    text: str
    cells: list[str] | None  # None if its quotes are broken

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())


def find_layout(source: Source, expected: Collection[str], default: str) -> Layout:
    """Picks the delimiter that gives a header with the expected names, and rows as wide as it."""
    lines = list(islice(source.lines(), _SAMPLE_LINES))
    delimiters = list(dict.fromkeys(default + ",;\t|"))
    if lines and (named := _SEPARATOR_LINE.fullmatch(lines[0][1])):
        delimiters, lines = [named.group(1)], lines[1:]
    names = {plain_name(name) for name in expected}
    candidates = []
    for delimiter in delimiters:
        # Spaces are skipped for now, so that `a, "b, c"` has its two cells.
        records = list(_records(lines, Dialect(delimiter, spaced=True)))
        if header := _find_header(records, names):
            candidates.append((_score(header, records, names), delimiter, header, records))
    if not candidates:
        if lines and not all(is_blank_or_fence(line.strip(",;\t\n")) for _, line in lines):
            raise source.location(lines[0][0]).error("the header has a quote that is never closed")
        return Layout(Dialect(default, source.encoding))

    _, delimiter, header, records = max(candidates, key=lambda candidate: candidate[0])
    if bad := source.check_decoded(header.line, header.text):
        raise bad.error()
    count = header.text.rstrip().count(delimiter)
    dialect = Dialect(delimiter, source.encoding, 0 < count == header.text.count(delimiter + " "))
    titles = tuple(record.line for record in records if record.line < header.line)
    return Layout(dialect, _columns(source, header), header.line, titles)


def read_table(source: Source, layout: Layout) -> Iterator[Row | BadRow]:
    if not layout.columns:
        return
    width = len(layout.columns)
    lines = dropwhile(lambda line: line[0] < layout.header_line, source.lines())
    records = _records(lines, layout.dialect)
    header = next(records, None)
    for record in records:
        if header and width > 1 and record.cells == header.cells:
            continue  # tables joined with `cat`
        location, cells = source.location(record.line), record.cells
        if bad := source.check_decoded(record.line, record.text):
            yield bad
        elif cells is None:
            cause = 'a quoted cell is not closed properly; inside quotes, write " as ""'
            yield BadRow(location, cause)
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            cause = f"the row has {len(cells)} cells, but the header has {width}"
            if len(cells) > width:
                cause += f"; put quotes around a cell that holds {layout.dialect.delimiter!r}"
            yield BadRow(location, cause)
        else:
            yield Row(location, dict(zip(layout.columns, cells, strict=False)))


def _records(lines: Iterable[tuple[int, str]], dialect: Dialect) -> Iterator[_Record]:
    """Records that are not blank. After broken quotes, reading goes on at the next line."""
    # csv's field size limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    unread = iter(lines)
    pushed_back: deque[tuple[int, str]] = deque()
    current: list[tuple[int, str]] = []
    # The last line of a failed record. Any quote left open before it fails too, so do not reread.
    failed_at = 0

    def feed() -> Iterator[str]:
        """Stops early if the record cannot be completed, which csv reports as an open quote."""
        size = 0
        while line := (pushed_back.popleft() if pushed_back else next(unread, None)):
            size = len(line[1]) + (size if current else 0)
            current.append(line)
            if size > MAX_ROW_CHARACTERS or len(current) > _MAX_ROW_LINES:
                return
            yield line[1]
            if current and line[0] < failed_at:
                return

    while True:
        reader = csv.reader(
            feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True
        )
        try:
            for cells in reader:
                record = _Record(current[0][0], "".join(text for _, text in current), cells)
                current.clear()
                if record.filled and not is_blank_or_fence(record.text):
                    yield record
            return
        except csv.Error:
            record, failed_at = _Record(*current[0], None), max(failed_at, current[-1][0])
            pushed_back.extendleft(reversed(current[1:]))
            current.clear()
            if dialect.delimiter == "\t":  # many TSV files never quote, so a quote is just text
                record = replace(record, cells=record.text.removesuffix("\n").split("\t"))
            yield record


def _find_header(records: list[_Record], names: Collection[str]) -> _Record | None:
    readable = [record for record in records if record.cells]
    if not readable:
        return None
    for index, record in enumerate(readable[:20]):
        if _count_names(record, names):
            later = readable[index + 1 : 20]
            if record.filled == 1 and any(r.filled > 1 and _count_names(r, names) for r in later):
                continue  # a title that is itself an expected name, such as "Conversations"
            # A data row may hold an expected name too, but then equally full rows precede it.
            above = readable[index - 1] if index else None
            after_gap = above and above.line + above.text.count("\n") < record.line
            if after_gap or all(other.filled < record.filled for other in readable[:index]):
                return record
    usual_width = Counter(record.filled for record in readable).most_common(1)[0][0]
    return next(record for record in readable if record.filled >= min(usual_width, 2))


def _score(header: _Record, records: list[_Record], names: Collection[str]) -> tuple[float, ...]:
    width = len(header.cells or ())
    body = [record for record in records if record.line >= header.line]
    share = sum(len(record.cells or ()) == width for record in body) / len(body)
    return _count_names(header, names), width > 1, share, -header.line


def _count_names(record: _Record, names: Collection[str]) -> int:
    return sum(plain_name(cell) in names for cell in record.cells or ())


def _columns(source: Source, header: _Record) -> tuple[str, ...]:
    names = [cell.strip() for cell in header.cells or ()]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise source.location(header.line).error(f"the header has {name!r} twice")
    return tuple(names)
