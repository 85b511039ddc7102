"""Incremental detokenization, with stop strings."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import TypeAlias

from unpad.errors import OptionError
from unpad.text.channels import ChannelProgress, tags_by_id
from unpad.text.reasoning import Reasoning, ReasoningProgress
from unpad.text.scanning import partial_match
from unpad.text.tokenizer import Tokenizer

# A linked list of the emitted text, newest first, so that forks share their common prefix.
_History: TypeAlias = "tuple[str, _History] | None"
_Match: TypeAlias = tuple[int, str]  # where a stop string starts, and the string


class Detokenizer:
    """Gives the text that the generated ids add to the prompt's, without special tokens.

    Special tokens that occur in `markers` are kept, for the reasoning and tool call parser. With
    `reasoning`, stop strings apply only after it, unless they hold its closing marker.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        markers: Sequence[str] = (),
        reasoning: Reasoning | None = None,
    ) -> None:
        self._markers = markers
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise OptionError(f"stop must hold non-empty strings, not {stop!r:.60}")
        self.stopped = False
        self.stop_string: str | None = None  # that stopped it
        self._thinking: ReasoningProgress | None = None
        if reasoning and not any(reasoning.closing in text for text in self._stops):
            self._thinking = ReasoningProgress.start(reasoning)
        self._token_bytes = tokenizer._token_bytes
        self._history: _History = None
        self._pending = ""  # what may be the start of a stop string
        # Special tokens that are in a stop string but not shown: (index in `_pending`, text).
        self._hidden: tuple[tuple[int, str], ...] = ()

        tail = b""  # of the prompt, which may end inside a character
        for index in range(len(prompt_ids) - 1, -1, -1):
            if len(tail) >= 3:
                break
            if (token_id := int(prompt_ids[index])) not in self._token_bytes.special:
                tail = self._token_bytes[token_id] + tail
        self._at_start = not tail
        self._partial = tail[utf_8_decode(tail, "replace", False)[1] :]  # incomplete UTF-8
        self._partial_is_prompt = bool(self._partial)

    @property
    def text(self) -> str:
        """All that `push` and `finish` have returned."""
        chunks, node = [], self._history
        while node is not None:
            chunk, node = node
            chunks.append(chunk)
        text = "".join(reversed(chunks))
        self._history = (text, None)
        return text

    def push(self, token_id: int) -> str:
        """The text that is now safe to show: whole characters that cannot begin a stop string."""
        if self.stopped:
            return ""
        token_bytes = self._token_bytes
        if (special := token_bytes.special.get(token_id)) is not None:
            if any(special in marker for marker in self._markers):
                return self._emit(self._decode(special.encode(), final=False), final=False)
            if self._thinking and self._thinking.stage == "inside":
                return ""
            if not any(special in stop for stop in self._stops):
                return ""
            self._hidden += ((len(self._pending), special),)
            return self._emit("", final=False)
        data = token_bytes[token_id]
        if self._at_start and data:
            data, self._at_start = token_bytes.at_start(token_id), False
        return self._emit(self._decode(data, final=False), final=False)

    def finish(self) -> str:
        """The text that `push` held back."""
        return "" if self.stopped else self._emit(self._decode(b"", final=True), final=True)

    def fork(self) -> "Detokenizer":
        forked = object.__new__(type(self))
        forked.__dict__.update(self.__dict__)  # shallow: no attribute is mutated in place
        return forked

    def _decode(self, data: bytes, final: bool) -> str:
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        if self._partial_is_prompt and text:
            self._partial_is_prompt = False
            return text.removeprefix("\ufffd")  # a character that the prompt left broken
        return text

    def _emit(self, text: str, final: bool) -> str:
        if self._stops:
            thought = ""
            if self._thinking:
                thought, text, self._thinking = self._thinking.split(text, final)
            pending = self._pending + text
            found, safe_end = _find_stop(pending, self._stops)
            if self._hidden:
                found, safe_end = self._find_stop_with_hidden(pending, found, safe_end)
            if found:
                self.stopped, (safe_end, self.stop_string) = True, found
            elif final:
                self._hidden, safe_end = (), len(pending)
            text, self._pending = thought + pending[:safe_end], pending[safe_end:]
        if text:
            self._history = (text, self._history)
        return text

    def _find_stop_with_hidden(
        self, pending: str, found: _Match | None, safe_end: int
    ) -> tuple[_Match | None, int]:
        """Searches again with the hidden special tokens shown, and takes the earlier match."""
        shown, previous = "", 0
        spans = []
        for position, special in self._hidden:
            shown += pending[previous:position]
            spans.append((len(shown), len(special)))
            shown += special
            previous = position
        shown += pending[previous:]

        def in_pending(index: int) -> int:
            return index - sum(min(max(index - start, 0), size) for start, size in spans)

        stops = [stop for stop in self._stops if any(text in stop for _, text in self._hidden)]
        in_shown, shown_safe_end = _find_stop(shown, stops)
        if in_shown:
            match = in_pending(in_shown[0]), in_shown[1]
            found = min(match, found or match)
        safe_end = min(safe_end, in_pending(shown_safe_end))
        self._hidden = tuple(
            (position - safe_end, special)
            for (position, special), (start, _) in zip(self._hidden, spans, strict=True)
            if start >= shown_safe_end or position > safe_end
        )
        return found, safe_end


class ChannelDetokenizer(Detokenizer):
    """For a reply in channels. Tags become marks, and stop strings apply only to the answer."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        markers: Sequence[str],
        progress: ChannelProgress,
        ignore_eos: bool = False,
    ) -> None:
        super().__init__(tokenizer, prompt_ids, stop, markers)
        self._progress, self._ignore_eos = progress, ignore_eos
        self._tags = tags_by_id(progress.channels, tokenizer._backend.token_to_id)

    def push(self, token_id: int) -> str:
        if self.stopped or (tag := self._tags.get(token_id)) is None:
            return super().push(token_id)
        text, before = self.finish(), self._progress
        if self.stopped:
            return text
        mark = before.channels.marks[tag]
        self._progress, self._history = before.after(mark), (mark, self._history)
        is_over = before.ends_turn(tag) or self._progress.kind == "other"
        self.stopped = is_over and not self._ignore_eos
        return text + mark

    def _emit(self, text: str, final: bool) -> str:
        self._progress = self._progress.after(text) if text else self._progress
        if self._progress.kind == "answer":
            return super()._emit(text, final)
        self._hidden = ()
        if text:
            self._history = (text, self._history)
        return text


def _find_stop(text: str, stops: Sequence[str]) -> tuple[_Match | None, int]:
    """The first stop string, and the end of the text that cannot begin one."""
    matches = [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return min(matches, default=None), partial_match(text, stops)
