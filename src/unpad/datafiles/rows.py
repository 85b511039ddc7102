"""A row and where it came from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unpad.errors import DataError

# One row is held in memory at a time, so this bounds the readers' memory.
MAX_ROW_CHARACTERS = 1 << 26
TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"


def plain_name(name: str) -> str:
    """`Prompt `, `PROMPT` and `prompt` are one name, as are `user text` and `user_text`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True, slots=True)
class Location:
    file: str
    line: int  # where the row starts, from 1; in Parquet, the row's number
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def error(self, cause: str) -> DataError:
        return DataError(f"{self}: {cause}")


@dataclass(frozen=True, slots=True)
class Row:
    place: Location
    fields: Mapping[str, Any]  # under the file's own spelling of each name
    stored: Mapping[str, Any] | None = None  # Arrow's own values, if they differ from `fields`

    def as_stored(self) -> "Row":
        """The row as release 0.1.0 read it, for resuming what that release began."""
        return self if self.stored is None else Row(self.place, self.stored)

    def key(self, name: str) -> str | None:
        """This row's key for `name`, ignoring letter case and spaces; None if it has none."""
        if name in self.fields:
            return name
        wanted = plain_name(name)
        found = [key for key in self.fields if plain_name(key) == wanted]
        if len(found) > 1:
            raise self.place.error(f"both {found[0]!r} and {found[1]!r} could be {name!r}")
        return found[0] if found else None

    def get(self, name: str) -> Any:
        """None if the field is absent or null."""
        key = self.key(name)
        return None if key is None else self.fields[key]


@dataclass(frozen=True, slots=True)
class BadRow:
    place: Location
    cause: str

    def error(self) -> DataError:
        return self.place.error(self.cause)
