"""Incremental parsing of streamed text. A parser is a generator that yields to wait for more."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parse: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]


class Scanner:
    """Results never depend on where the stream was cut into chunks."""

    def __init__(self) -> None:
        self.buffer = ""
        self.at_end = False
        self.truncated = False  # the text ended at the token limit
        self.rewound_characters = 0
        self._since_mark: list[str] | None = None

    def consume(self, count: int) -> str:
        text, self.buffer = self.buffer[:count], self.buffer[count:]
        if self._since_mark is not None:
            self._since_mark.append(text)
        return text

    def unread(self, text: str) -> None:
        """Puts back the text that was consumed last."""
        self.buffer = text + self.buffer
        if text and self._since_mark:
            undone = ""
            while len(undone) < len(text) and self._since_mark:
                undone = self._since_mark.pop() + undone
            self._since_mark.append(undone[: -len(text)])

    def mark(self) -> None:
        self._since_mark = []

    def rewind(self) -> None:
        """Puts back what was consumed since `mark`."""
        consumed, self._since_mark = "".join(self._since_mark or ()), None
        self.buffer = consumed + self.buffer
        self.rewound_characters += len(consumed)

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Puts back what the block consumes. An earlier `mark` still holds afterwards."""
        earlier, self._since_mark = self._since_mark, []
        yield
        self.buffer = "".join(self._since_mark or ()) + self.buffer
        self._since_mark = earlier

    def peek(self) -> Parse[str]:
        """The next character; empty at the end."""
        while not self.buffer and not self.at_end:
            yield
        return self.buffer[:1]

    def starts_with(self, word: str) -> Parse[bool]:
        while len(self.buffer) < len(word) and word.startswith(self.buffer) and not self.at_end:
            yield
        return self.buffer.startswith(word)

    def accept(self, word: str) -> Parse[bool]:
        return (yield from self.starts_with(word)) and bool(self.consume(len(word)))

    def skip(self, characters: str = " \t\r\n") -> Parse[str]:
        skipped = ""
        while True:
            skipped += self.consume(len(self.buffer) - len(self.buffer.lstrip(characters)))
            if self.buffer or self.at_end:
                return skipped
            yield

    def word(self, ends: str) -> Parse[str]:
        """The text up to one of the characters in `ends`, which is not consumed."""
        chunks: list[str] = []
        while (yield from self.peek()) not in ends:  # at the end, "" is in any string
            found = [at for end in ends if (at := self.buffer.find(end)) >= 0]
            chunks.append(self.consume(min(found, default=len(self.buffer))))
        return "".join(chunks)

    def until(self, markers: Sequence[str], emit: Emit) -> Parse[str | None]:
        """Emits the text before the first marker, and consumes and returns that marker, if any."""
        while True:
            text = self.buffer
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            safe = len(text) if self.at_end else partial_match(text, markers)
            at, marker = min(found, default=(safe, None))
            if min(at, safe):
                emit(self.consume(min(at, safe)))
            if marker and at <= safe:
                return self.consume(len(marker))
            if self.at_end:
                return None
            yield

    def collect_until(self, *markers: str) -> Parse[tuple[str, str | None]]:
        """As `until`, but returns the text together with the marker."""
        chunks: list[str] = []
        marker = yield from self.until(markers, chunks.append)
        return "".join(chunks), marker


class WhitespaceBuffer:
    """Passes text on, but holds trailing white space back until other text follows."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.pending = ""

    def __call__(self, text: str) -> None:
        if body := text.rstrip():
            self._emit(self.pending + body)
            self.pending = ""
        self.pending += text[len(body) :]


def partial_match(text: str, markers: Sequence[str]) -> int:
    """Where the text ends in the beginning of a marker: that index, or else `len(text)`."""
    first = len(text)
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        first = first if at < 0 else min(first, at)
    return first
