"""Splits a reply into reasoning, text and tool calls, as it is generated."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unpad.text.scanning import Parse, Scanner, WhitespaceBuffer
from unpad.text.tool_calls import GEMMA_QUOTE, read_gemma_call, read_json_call, read_xml_call

ToolCall = dict[str, Any]  # in OpenAI's shape
# How calls are written. "xml", "json" and "gemma": in that notation, between two tags. "list": a
# JSON list after a marker. "bare": JSON with no marker.
Syntax = Literal["xml", "json", "gemma", "list", "bare"]

GAP = 2  # at most this many newlines after the reasoning are dropped
CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"
_GEMMA_OPENING, _GEMMA_CLOSING = "<|tool_call>", "<tool_call|>"
# Bounds backtracking, which is quadratic if a model keeps repeating the start of a call.
_MAX_REWOUND_CHARACTERS = 1 << 18
_CHUNK = 4096  # characters fed at once, since the scanner copies its buffer as it consumes
_REASONING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
)
_LIST_OPENINGS = ("[TOOL_CALLS]", "<|tool_call|>")


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    begun: bool  # the prompt has opened the reasoning; otherwise the model may open it

    @classmethod
    def after(cls, prompt: str, template: str) -> "Reasoning | None":
        """The reasoning markers to expect after `prompt`; None if there is no reasoning."""
        end = prompt[-256:].rstrip()
        for opening, closing in _REASONING_MARKERS:
            if end.endswith(closing):  # thinking is turned off
                return None
            if closing in template or opening in template:
                return cls(opening, closing, end.endswith(opening))
        return None


@dataclass(frozen=True)
class Tools:
    schemas: Mapping[str, Any]  # each tool's parameters, by its name
    syntax: Syntax
    opening: str
    required: tuple[str, ...] = ()  # one of these must be called
    parallel: bool = True

    @property
    def closing(self) -> str:
        return _GEMMA_CLOSING if self.syntax == "gemma" else CALL_CLOSING

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing) + (GEMMA_QUOTE,) * (self.syntax == "gemma")

    @staticmethod
    def syntax_of(template: str) -> tuple[Syntax, str]:
        if _GEMMA_OPENING in template:
            return "gemma", _GEMMA_OPENING
        if CALL_OPENING in template:
            return "xml" if "<function=" in template else "json", CALL_OPENING
        for opening in _LIST_OPENINGS:
            if opening in template:
                return "list", opening
        return "bare" if '"parameters": ' in template else "json", CALL_OPENING


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Reasoning | None
    tools: Tools | None

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that begin one of these must stay in the text for the parser to see."""
        reasoning = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ()
        return reasoning + (self.tools.markers if self.tools else ())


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
        scanner = self._scanner
        for start in range(0, len(text) or 1, _CHUNK):
            scanner.buffer += text[start : start + _CHUNK]
            if start + _CHUNK >= len(text):
                scanner.at_end, scanner.truncated = last, cut_short
            next(self._parser, None)
            self._flush_arguments()
        delta, self._delta = self._delta, ParsedReply()
        return delta

    def _parse_reply(self) -> Parse[None]:
        if self._format.reasoning:
            yield from self._parse_reasoning(self._format.reasoning)
        if self._format.tools:
            yield from self._parse_text_and_calls(self._format.tools)
        else:
            yield from self._scanner.until((), self._add_text)

    def _parse_reasoning(self, reasoning: Reasoning) -> Parse[None]:
        scanner = self._scanner
        scanner.mark()
        yield from scanner.skip()
        if not (yield from scanner.accept(reasoning.opening)) and not reasoning.begun:
            return scanner.rewind()
        yield from scanner.skip()
        yield from scanner.until((reasoning.closing,), WhitespaceBuffer(self._add_reasoning))
        for _ in range(GAP):
            yield from scanner.accept("\n")

    def _parse_text_and_calls(self, tools: Tools) -> Parse[None]:
        scanner, text = self._scanner, WhitespaceBuffer(self._add_text)
        if tools.syntax == "bare":
            yield from self._parse_calls(tools, known_only=True)
        while (yield from scanner.until((tools.opening,), text)):
            may_parse = scanner.rewound_characters < _MAX_REWOUND_CHARACTERS
            if may_parse and (yield from self._parse_calls(tools, known_only=False)):
                text.pending = text.pending if self._call_count > 1 else ""
            else:
                text(tools.opening)
        if not self._call_count:
            self._add_text(text.pending)

    def _parse_calls(self, tools: Tools, known_only: bool) -> Parse[bool]:
        scanner, before, emit = self._scanner, self._call_count, self._arguments.append

        def begin_call(name: str) -> bool:
            return (name in tools.schemas or not known_only) and self._begin_call(name)

        while True:
            scanner.mark()
            yield from scanner.skip(" \t\r\n,;[")
            if tools.syntax == "gemma":
                found = yield from read_gemma_call(scanner, begin_call, emit, tools.schemas)
            elif (yield from scanner.peek()) == "<":
                found = yield from read_xml_call(scanner, begin_call, emit, tools.schemas)
            else:
                found = yield from read_json_call(scanner, begin_call, emit)
            if not found:
                scanner.rewind()
                break
        if self._call_count == before:
            return False
        yield from scanner.skip(" \t\r\n]}")
        closed = yield from scanner.accept(tools.closing)
        if not closed and tools.closing.startswith(scanner.buffer):
            scanner.consume(len(scanner.buffer))  # the text ended inside the tag
        yield from scanner.skip()
        return True

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    @property
    def _drops_call(self) -> bool:
        return self._call_count > 1 and not (self._format.tools and self._format.tools.parallel)

    def _begin_call(self, name: str) -> bool:
        self._flush_arguments()
        self._call_count += 1
        if not self._drops_call:
            call = {"index": self._call_count - 1, "id": f"call_{os.urandom(12).hex()}"}
            function = {"name": name, "arguments": ""}
            self._delta.tool_calls.append({**call, "type": "function", "function": function})
        return True

    def _flush_arguments(self) -> None:
        text = "".join(self._arguments)
        self._arguments.clear()
        if not text or self._drops_call:
            return
        calls = self._delta.tool_calls
        if not calls:
            calls.append({"index": self._call_count - 1, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += text
