"""Builds a prompt from a row's columns. Not `str.format`, which would read `{a.b}` as code."""

import re

from unpad.datafiles import Row
from unpad.errors import OptionError, PromptError
from unpad.jobs.values import as_text

_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


class Template:
    def __init__(self, source: str, may_be_fixed: bool = False) -> None:
        self._source = source
        parts = list(_PART.finditer(source))
        if lone := next((part for part in parts if len(part[0]) == 1), None):
            raise OptionError(
                f"the template has a lone {lone[0]} at character {lone.start() + 1}; "
                "write a column as {name}, and a brace itself as {{ or }}"
            )
        self.columns = tuple(dict.fromkeys(part[1] for part in parts if part[1]))
        if not self.columns and not may_be_fixed:
            raise OptionError("the template names no column; write one as {name}")

    def fill(self, row: Row) -> str:
        cells = {}
        for name in self.columns:
            if (key := row.key(name)) is None:
                raise PromptError(f"the row has no {name!r}, which the template needs")
            cells[name] = as_text(row.fields[key])
        if cells and not any(cell.strip() for cell in cells.values()):
            raise PromptError(f"the row has nothing under {' or '.join(map(repr, cells))}")
        return _PART.sub(lambda part: cells[part[1]] if part[1] else part[0][0], self._source)
