"""CSV and TSV as spreadsheets save them: any separator, perhaps a title above the header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice

from unpad.datafiles.rows import MAX_ROW_CHARACTERS, BadRow, Row, plain_name
from unpad.datafiles.source import Source, is_decoration

_SAMPLE_LINES = 200
_MAX_ROW_LINES = 1 << 20
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*+\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """What it takes to write a table that opens where this one came from."""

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


def find_layout(source: Source, expected: Collection[str], likely: str) -> Layout:
    """Takes the delimiter under which the header has the expected names and the rows fit it."""
    lines = list(islice(source.lines(), _SAMPLE_LINES))
    delimiters = list(dict.fromkeys(likely + ",;\t|"))
    if lines and (named := _SEPARATOR_LINE.fullmatch(lines[0][1])):
        delimiters, lines = [named.group(1)], lines[1:]
    names = {plain_name(name) for name in expected}
    trials = []
    for delimiter in delimiters:
        # Spaces are skipped for now, so that `a, "b, c"` has its two cells.
        records = list(_records(lines, Dialect(delimiter, spaced=True)))
        if header := _find_header(records, names):
            trials.append((_fit(header, records, names), delimiter, header, records))
    if not trials:
        if lines and not all(is_decoration(line.strip(",;\t\n")) for _, line in lines):
            raise source.place(lines[0][0]).error("the header has a quote that is never closed")
        return Layout(Dialect(likely, source.encoding))

    _, delimiter, header, records = max(trials, key=lambda trial: trial[0])
    if bad := source.undecodable(header.line, header.text):
        raise bad.error()
    gaps = header.text.rstrip().count(delimiter)
    dialect = Dialect(delimiter, source.encoding, 0 < gaps == header.text.count(delimiter + " "))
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
        place, cells = source.place(record.line), record.cells
        if bad := source.undecodable(record.line, record.text):
            yield bad
        elif cells is None:
            cause = 'a quoted cell is not closed properly; inside quotes, write " as ""'
            yield BadRow(place, cause)
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            cause = f"the row has {len(cells)} cells, but the header has {width}"
            if len(cells) > width:
                cause += f"; put quotes around a cell that holds {layout.dialect.delimiter!r}"
            yield BadRow(place, cause)
        else:
            yield Row(place, dict(zip(layout.columns, cells, strict=False)))


def _records(lines: Iterable[tuple[int, str]], dialect: Dialect) -> Iterator[_Record]:
    """Records that are not blank. After broken quotes, reading goes on at the next line."""
    # The limit is the csv module's own, for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    fresh = iter(lines)
    returned: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    # A quote that is open at the end of a line before this one is known to end badly.
    failed_at = 0

    def feed() -> Iterator[str]:
        """Ends early, which the reader takes for an unclosed quote, if the record cannot end."""
        held = 0
        while line := (returned.popleft() if returned else next(fresh, None)):
            held = len(line[1]) + (held if taken else 0)
            taken.append(line)
            if held > MAX_ROW_CHARACTERS or len(taken) > _MAX_ROW_LINES:
                return
            yield line[1]
            if taken and line[0] < failed_at:
                return

    while True:
        reader = csv.reader(
            feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True
        )
        try:
            for cells in reader:
                record = _Record(taken[0][0], "".join(text for _, text in taken), cells)
                taken.clear()
                if record.filled and not is_decoration(record.text):
                    yield record
            return
        except csv.Error:
            record, failed_at = _Record(*taken[0], None), max(failed_at, taken[-1][0])
            returned.extendleft(reversed(taken[1:]))
            taken.clear()
            if dialect.delimiter == "\t":  # many TSV files never quote, so a quote is just text
                record = replace(record, cells=record.text.removesuffix("\n").split("\t"))
            yield record


def _find_header(records: list[_Record], names: Collection[str]) -> _Record | None:
    readable = [record for record in records if record.cells]
    if not readable:
        return None
    for index, record in enumerate(readable[:20]):
        if _hits(record, names):
            # A data row can hold such a name too, but then full rows come right before it.
            above = readable[index - 1] if index else None
            after_gap = above and above.line + above.text.count("\n") < record.line
            if after_gap or all(other.filled < record.filled for other in readable[:index]):
                return record
    usual = Counter(record.filled for record in readable).most_common(1)[0][0]
    return next(record for record in readable if record.filled >= min(usual, 2))


def _fit(header: _Record, records: list[_Record], names: Collection[str]) -> tuple[float, ...]:
    width = len(header.cells or ())
    body = [record for record in records if record.line >= header.line]
    share = sum(len(record.cells or ()) == width for record in body) / len(body)
    return _hits(header, names), width > 1, share, -header.line


def _hits(record: _Record, names: Collection[str]) -> int:
    return sum(plain_name(cell) in names for cell in record.cells or ())


def _columns(source: Source, header: _Record) -> tuple[str, ...]:
    names = [cell.strip() for cell in header.cells or ()]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise source.place(header.line).error(f"the header has {name!r} twice")
    return tuple(names)
