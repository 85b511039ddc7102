"""Splits a reply into reasoning, text and tool calls, as it is generated."""

import os
from dataclasses import dataclass, field
from typing import Any

from unpad.text.channels import END, START, ChannelProgress, is_mark, marks_and_texts
from unpad.text.reasoning import GAP, Reasoning
from unpad.text.scanning import Emit, Parse, Scanner, WhitespaceBuffer
from unpad.text.tool_calls import CallReader
from unpad.text.tool_choice import Tools
from unpad.text.tool_values import ValueReader

ToolCall = dict[str, Any]  # in OpenAI's shape

# Bounds backtracking, which is quadratic if a model keeps repeating the start of a call.
_MAX_REWOUND_CHARACTERS = 1 << 18
_CHUNK = 4096  # characters fed at once, since the scanner copies its buffer as it consumes


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Reasoning | None
    tools: Tools | None
    answer_opening: str = ""  # what the model writes before a plain answer, which is dropped
    channels: ChannelProgress | None = None  # where the prompt ends, if replies are in channels

    @property
    def is_plain(self) -> bool:
        """Whether all of the reply is expected to be its text."""
        reasons = self.reasoning and not self.reasoning.off
        return not (self.tools or self.answer_opening or self.channels or reasons)

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that occur in these must stay in the text for the parser to see."""
        markers = (
            [it for syntax in self.tools.syntaxes for it in syntax.patterns] if self.tools else []
        )
        if reasoning := self.reasoning:
            markers += reasoning.opening, reasoning.closing
        return tuple(filter(None, [*markers, self.answer_opening]))

    def parser(self) -> "ReplyParser":
        return ChannelParser(self, self.channels) if self.channels else ReplyParser(self)


@dataclass(slots=True)
class ParsedReply:
    reasoning: str = ""
    text: str = ""
    # Deltas, as OpenAI streams them: a call's first has its id and name, the rest its arguments.
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """What looks like a tool call but names no tool stays text, so nothing is lost."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._scanner = Scanner()
        self._delta = ParsedReply()
        self._call_count = 0
        self._arguments: list[str] = []  # of the last call, not yet moved to the delta
        self._parser = self._parse_reply()

    def push(self, text: str, *, last: bool = False, cut_short: bool = False) -> ParsedReply:
        """What `text` adds to the reply. `cut_short` means that it ended at the token limit."""
        self._feed(text, last, cut_short)
        delta, self._delta = self._delta, ParsedReply()
        return delta

    def _feed(self, text: str, last: bool, cut_short: bool) -> None:
        self._scan(text, last, cut_short)

    def _scan(self, text: str, last: bool = False, cut_short: bool = False) -> None:
        scanner = self._scanner
        for start in range(0, len(text) or 1, _CHUNK):
            scanner.buffer += text[start : start + _CHUNK]
            if start + _CHUNK >= len(text):
                scanner.at_end, scanner.truncated = last, cut_short
            next(self._parser, None)
            self._flush_arguments()

    def _parse_reply(self) -> Parse[None]:
        scanner, tools = self._scanner, self._format.tools
        emit = self._arguments.append
        calls = CallReader(scanner, tools, self._begin_call, emit) if tools else None
        if reasoning := self._format.reasoning:
            yield from self._parse_reasoning(reasoning, calls)
        yield from scanner.accept(self._format.answer_opening)
        if calls:
            yield from self._parse_text_and_calls(calls)
        else:
            yield from scanner.until((), self._add_text)

    def _parse_reasoning(self, reasoning: Reasoning, calls: CallReader | None) -> Parse[None]:
        scanner, thought = self._scanner, WhitespaceBuffer(self._add_reasoning)
        scanner.mark()
        yield from scanner.skip()
        opened = (yield from scanner.accept(reasoning.opening)) or reasoning.begun
        if not opened and not (yield from scanner.starts_with(reasoning.closing)):
            return scanner.rewind()
        yield from scanner.skip()
        markers = (reasoning.closing, *(calls.markers if calls else ()))
        while (marker := (yield from scanner.until(markers, thought))) != reasoning.closing:
            if not marker or not calls:
                return
            scanner.unread(marker)
            if not (self._may_parse and (yield from calls.begins_call(marker))):
                thought(scanner.consume(len(marker)))
                continue
            # A call in reasoning is a draft, unless the model ends its reply without closing it.
            rest, closed = yield from scanner.collect_until(reasoning.closing)
            if not closed and not scanner.truncated:
                return scanner.unread(rest)
            thought(rest)
            break
        for _ in range(GAP):
            yield from scanner.accept("\n")

    def _parse_text_and_calls(self, calls: CallReader) -> Parse[None]:
        scanner, text = self._scanner, WhitespaceBuffer(self._add_text)
        yield from calls.read("")
        while marker := (yield from scanner.until(calls.markers, text)):
            scanner.unread(marker)
            is_first = not self._call_count
            if self._may_parse and (yield from calls.read(marker)):
                text.pending = "" if is_first else text.pending
            else:
                text(scanner.consume(len(marker)))
        if not self._call_count:
            self._add_text(text.pending)

    @property
    def _may_parse(self) -> bool:
        return self._scanner.rewound_characters < _MAX_REWOUND_CHARACTERS

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    @property
    def _drops_call(self) -> bool:
        return self._call_count > 1 and not (self._format.tools and self._format.tools.parallel)

    def _begin_call(self, name: str) -> None:
        self._flush_arguments()
        self._call_count += 1
        if not self._drops_call:
            call = {"index": self._call_count - 1, "id": f"call_{os.urandom(12).hex()}"}
            function = {"name": name, "arguments": ""}
            self._delta.tool_calls.append({**call, "type": "function", "function": function})

    def _flush_arguments(self) -> None:
        text = "".join(self._arguments)
        self._arguments.clear()
        if not text or self._drops_call:
            return
        calls = self._delta.tool_calls
        if not calls:
            calls.append({"index": self._call_count - 1, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += text


class ChannelParser(ReplyParser):
    """For a reply in channels, from `ChannelDetokenizer`. Each message's body is scanned alone."""

    def __init__(self, reply_format: ReplyFormat, progress: ChannelProgress) -> None:
        super().__init__(reply_format)
        self._progress = progress
        self._written: set[str] = set()  # which of "reasoning" and "text" are not empty
        self._parser = self._parse_body(progress, self._scanner)

    def _feed(self, text: str, last: bool, cut_short: bool) -> None:
        for piece in marks_and_texts(text):
            self._take(piece)
        if last and cut_short:
            self._scan("", True, True)
        elif last:
            self._take(END)

    def _take(self, piece: str) -> None:
        if self._progress.kind == "header" and piece in (START, END):
            pieces, self._progress = (
                self._progress.unopened(),
                ChannelProgress(self._progress.channels),
            )
            for it in pieces:
                self._take(it)
        before = self._progress
        now = self._progress = before.after(piece)
        if now.kind != before.kind:
            self._scan("", last=True)
            self._scanner = Scanner()
            self._parser = self._parse_body(now, self._scanner)
        if now.kind != "header" and not is_mark(piece):
            self._scan(before.header + piece if before.kind == "header" else piece)

    def _parse_body(self, message: ChannelProgress, scanner: Scanner) -> Parse[None]:
        tools = self._format.tools
        if message.kind == "call" and tools:
            yield from self._parse_call(message.recipient(tools.schemas), tools, scanner)
        elif message.kind in ("preamble", "answer"):
            yield from self._parse_words("text", scanner, self._add_text)
        elif message.kind in ("reasoning", "call"):  # with no tools, a call is only a thought
            yield from scanner.skip()
            yield from self._parse_words(
                "reasoning", scanner, WhitespaceBuffer(self._add_reasoning)
            )

    def _parse_words(self, part: str, scanner: Scanner, emit: Emit) -> Parse[None]:
        if (yield from scanner.peek()):
            emit("\n\n" * (part in self._written))
            self._written.add(part)
            yield from scanner.until((), emit)

    def _parse_call(self, name: str, tools: Tools, scanner: Scanner) -> Parse[None]:
        emit = self._arguments.append
        yield from scanner.skip()
        if (first := (yield from scanner.peek())) == "<" and tools.syntax.marker:
            yield from self._parse_text_and_calls(
                CallReader(scanner, tools, self._begin_call, emit)
            )
            return
        self._begin_call(name)
        if first == "{":
            yield from ValueReader(scanner, "json").read_object(emit)
        elif first:  # such as code, for a built-in tool
            yield from scanner.until((), emit)
        elif not scanner.truncated:
            emit("{}")
