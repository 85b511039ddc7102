"""Reads text that is still arriving. A parser is a generator that yields when it needs more."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]


class Scanner:
    """What a method returns never depends on where the text was cut into pieces."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.cut_short = False  # it ended for want of tokens
        self.rewound = 0  # characters in all
        self._taken: list[str] | None = None

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self._taken is not None:
            self._taken.append(text)
        return text

    def mark(self) -> None:
        self._taken = []

    def rewind(self) -> None:
        """Back to the mark."""
        taken, self._taken = "".join(self._taken or ()), None
        self.unread = taken + self.unread
        self.rewound += len(taken)

    def peek(self) -> Step[str]:
        """The next character; empty at the end."""
        while not self.unread and not self.ended:
            yield
        return self.unread[:1]

    def sees(self, word: str) -> Step[bool]:
        while len(self.unread) < len(word) and word.startswith(self.unread) and not self.ended:
            yield
        return self.unread.startswith(word)

    def accept(self, word: str) -> Step[bool]:
        return (yield from self.sees(word)) and bool(self.take(len(word)))

    def skip(self, characters: str = " \t\r\n") -> Step[str]:
        skipped = ""
        while True:
            skipped += self.take(len(self.unread) - len(self.unread.lstrip(characters)))
            if self.unread or self.ended:
                return skipped
            yield

    def until(self, markers: Sequence[str], emit: Emit) -> Step[str | None]:
        """Emits all before the first marker, and takes and returns that; None at the end."""
        while True:
            text = self.unread
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            safe = len(text) if self.ended else _first_unfinished(text, markers)
            at, marker = min(found, default=(safe, None))
            if min(at, safe):
                emit(self.take(min(at, safe)))
            if marker and at <= safe:
                return self.take(len(marker))
            if self.ended:
                return None
            yield


class WhitespaceBuffer:
    """Passes text on, but holds white space back until more follows it."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.held = ""

    def __call__(self, text: str) -> None:
        if body := text.rstrip():
            self._emit(self.held + body)
            self.held = ""
        self.held += text[len(body) :]


def _first_unfinished(text: str, markers: Sequence[str]) -> int:
    """Where an end of the text may be the start of a marker."""
    first = len(text)
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        first = first if at < 0 else min(first, at)
    return first
