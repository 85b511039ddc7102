"""Tells the user what became of the rows, and which of their fields training did not use."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from unpad.datafiles.rows import Location, plain_name
from unpad.training.columns import COMPLETION, KINDS, OTHER_NAMES, PAIR, Columns, Parts
from unpad.training.conversations import is_conversation

WARNING = "warning: "  # starts a message about something that may spoil the result

_MAX_LISTED = 12
# Fields that this or another trainer learns from. Beside messages, `prompt` repeats the question.
_MEANINGFUL = {
    *(part for kind in KINDS for part in kind.parts if part != "prompt"),
    *(name for names in OTHER_NAMES.values() for name in names),
    *("rejected_response", "reward", "weights", "mask", "tool_calls"),
    *("tool_choice", "reasoning", "reasoning_content", "reasoning_effort", "thinking"),
    *("documents", "image", "images", "audio", "audios", "video", "videos"),
}


class DataReport:
    def __init__(self, columns: Columns, tell: Callable[[str], None]) -> None:
        self._columns, self._tell = columns, tell
        self._events: Counter[tuple[str, bool]] = Counter()  # rows by what happened to them
        self._first: dict[str, Location] = {}
        # Of the file being read:
        self.kinds: Counter[str] = Counter()
        self._unused: dict[str, None] = {}
        self._advice: dict[str, str] = {}  # by the name of an unused field that is meaningful
        self._filled: set[str] = set()  # the parts of --columns that some row has

    def count(self, event: str, place: Location, *, warning: bool = False) -> int:
        """`event` continues "3 rows ...". Returns how many rows it has happened to."""
        self._first.setdefault(event, place)
        self._events[event, warning] += 1
        return self._events[event, warning]

    def has(self, words: str) -> bool:
        return any(words in event for event in self._first)

    def add(self, parts: Parts, *, trained: bool) -> None:
        self.kinds[parts.kind.name] += 1
        self._filled.update(filter(parts.has, self._columns.sources))
        for event in sorted(parts.warnings):
            self.count(event, parts.row.place, warning=True)
        if parts.row.stored and _has_null(list(parts.row.stored.values())):
            self.count("with nulls in Parquet structs: they are read as absent", parts.row.place)
        self._unused.update({f"{key!r:.40} in messages": None for key in sorted(parts.unused_keys)})
        for key in parts.unread() if trained else ():
            if (name := plain_name(key)) == "id" or self._columns.sources.get(name) == "":
                continue
            # Beside a pair, `messages` usually repeats its chosen chat.
            if name in _MEANINGFUL and not (parts.kind is PAIR and name == "messages"):
                self._advice.setdefault(name, _advice(key, parts))
            elif len(self._unused) <= _MAX_LISTED:
                self._unused[f"{key!r:.40}"] = None

    def end_file(self, path: Path, *, is_text: bool) -> None:
        found = ", ".join(f"{_rows(count)} of {kind}" for kind, count in self.kinds.items())
        self._tell(f"{path}: {'one text' if is_text else found}")
        if names := list(self._unused):
            more = ", ..." if names[_MAX_LISTED:] else ""
            self._tell(f"{path}: fields that are not used: {', '.join(names[:_MAX_LISTED])}{more}")
        for advice in self._advice.values():
            self._tell(WARNING + advice)
        for part, source in () if is_text else self._columns.sources.items():
            if source and part not in self._filled:
                self._tell(f"{WARNING}{path} has nothing under {source!r}, which --columns names")
        for of_file in (self.kinds, self._unused, self._advice, self._filled):
            of_file.clear()

    def end(self) -> None:
        for (event, warning), count in self._events.items():
            self._tell(f"{WARNING * warning}{_rows(count)} {event} (first: {self._first[event]})")


def _advice(key: str, parts: Parts) -> str:
    name, kind = plain_name(key), parts.kind
    said = f"{parts.row.place}: {key!r} is ignored in rows of {kind.name}"
    part = next((part for part, names in OTHER_NAMES.items() if name in names), name)
    if name in PAIR.needed:
        is_pair = all(map(parts.has, PAIR.needed))
        return said + "; --objective dpo trains on the pair" * is_pair
    if kind is PAIR and part in kind.optional and not is_conversation(parts):
        flag = f"user={parts.field('prompt')}"
        return f"{said} as plain text, with no chat template; --columns {flag} makes chats of them"
    if kind is PAIR:
        return said
    if kind is COMPLETION and part in kind.optional and parts.field(part) == key:
        flag = f"user={parts.field('prompt')},assistant={parts.field('completion')}"
        return f"{said}, which get no chat template; --columns {flag} makes chats of them"
    for other in KINDS:
        if part in other.needed and other is not kind and all(map(parts.has, other.needed)):
            flag = ",".join(f"{p}={parts.field(p)}" for p in other.needed)
            return f"{said}; --columns {flag} trains on it"
    return said


def _has_null(value: object) -> bool:
    if isinstance(value, dict):
        return any(item is None or _has_null(item) for item in value.values())
    return isinstance(value, list) and any(map(_has_null, value))


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
