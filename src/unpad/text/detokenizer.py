"""Generated token ids to text, as they come, with stop strings."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import TypeAlias

from unpad.errors import OptionError
from unpad.text.tokenizer import Tokenizer

# The latest text, and all before it. Forks share their common past.
_History: TypeAlias = "tuple[str, _History] | None"


class Detokenizer:
    """Gives the text that the generated ids add to the prompt's, without special tokens.

    Those that begin one of `markers` are spelled out, for a parser further on.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        markers: Sequence[str] = (),
    ) -> None:
        self._markers = markers
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise OptionError(f"stop must hold non-empty strings, not {stop!r:.60}")
        self.stopped = False
        self._pieces = tokenizer._pieces
        self._history: _History = None
        self._held = ""  # what may be the start of a stop string
        # Special tokens that a stop string spells: where each lies in `_held`, and its spelling.
        self._marks: tuple[tuple[int, str], ...] = ()

        tail = b""
        for index in range(len(prompt_ids) - 1, -1, -1):
            if len(tail) >= 3:
                break
            if (token_id := int(prompt_ids[index])) not in self._pieces.special:
                tail = self._pieces[token_id] + tail
        self._at_start = not tail
        self._partial = tail[utf_8_decode(tail, "replace", False)[1] :]  # of a character
        self._partial_is_prompt = bool(self._partial)

    @property
    def text(self) -> str:
        """All that `push` and `finish` have returned."""
        parts, node = [], self._history
        while node is not None:
            part, node = node
            parts.append(part)
        text = "".join(reversed(parts))
        self._history = (text, None)
        return text

    def push(self, token_id: int) -> str:
        """The text that is now safe to show: whole characters that cannot begin a stop string."""
        if self.stopped:
            return ""
        pieces = self._pieces
        if (spelling := pieces.special.get(token_id)) is not None:
            if any(marker.startswith(spelling) for marker in self._markers):
                return self._release(self._characters(spelling.encode(), final=False), final=False)
            if not any(spelling in stop for stop in self._stops):
                return ""
            self._marks += ((len(self._held), spelling),)
            return self._release("", final=False)
        piece = pieces[token_id]
        if self._at_start and piece:
            piece, self._at_start = pieces.first(token_id), False
        return self._release(self._characters(piece, final=False), final=False)

    def finish(self) -> str:
        """What was held back."""
        return "" if self.stopped else self._release(self._characters(b"", final=True), final=True)

    def fork(self) -> "Detokenizer":
        twin = object.__new__(Detokenizer)
        twin.__dict__.update(self.__dict__)  # nothing in it is changed in place
        return twin

    def _characters(self, piece: bytes, final: bool) -> str:
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        if self._partial_is_prompt and text:
            self._partial_is_prompt = False
            return text.removeprefix("\ufffd")  # a character that the prompt left broken
        return text

    def _release(self, text: str, final: bool) -> str:
        if self._stops:
            held = self._held + text
            stop_at, safe = _scan(held, self._stops)
            if self._marks:
                stop_at, safe = self._scan_with_marks(held, stop_at, safe)
            if stop_at is not None:
                self.stopped, safe = True, stop_at
            elif final:
                self._marks, safe = (), len(held)
            text, self._held = held[:safe], held[safe:]
        if text:
            self._history = (text, self._history)
        return text

    def _scan_with_marks(self, held: str, stop_at: int | None, safe: int) -> tuple[int | None, int]:
        """Scan again with the special tokens spelled out, and keep the earlier findings."""
        spelled, previous = "", 0
        spans = []
        for position, spelling in self._marks:
            spelled += held[previous:position]
            spans.append((len(spelled), len(spelling)))
            spelled += spelling
            previous = position
        spelled += held[previous:]

        def in_held(index: int) -> int:
            return index - sum(min(max(index - start, 0), size) for start, size in spans)

        stops = [stop for stop in self._stops if any(mark in stop for _, mark in self._marks)]
        spelled_stop_at, spelled_safe = _scan(spelled, stops)
        if spelled_stop_at is not None:
            stop_at = min(in_held(spelled_stop_at), len(held) if stop_at is None else stop_at)
        safe = min(safe, in_held(spelled_safe))
        self._marks = tuple(
            (position - safe, spelling)
            for (position, spelling), (start, _) in zip(self._marks, spans, strict=True)
            if start >= spelled_safe or position > safe
        )
        return stop_at, safe


def _scan(text: str, stops: Sequence[str]) -> tuple[int | None, int]:
    """Where the earliest stop string starts, and where the earliest unfinished one does."""
    stop_at, safe = None, len(text)
    for stop in stops:
        start = text.find(stop[0])
        if start < 0:
            continue
        found = text.find(stop, start)
        if found >= 0 and (stop_at is None or found < stop_at):
            stop_at = found
        while 0 <= start < safe and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if 0 <= start < safe:
            safe = start
    return stop_at, safe
