"""Splits a reply into reasoning, text and tool calls, as it is generated."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unpad.text.scanning import Scanner, Step, WhitespaceBuffer
from unpad.text.tool_calls import GEMMA_QUOTE, read_gemma_call, read_json_call, read_xml_call

ToolCall = dict[str, Any]  # in OpenAI's shape
# Between tags as XML, JSON or in Gemma's notation; a JSON list after a marker; or JSON alone.
Syntax = Literal["xml", "json", "gemma", "list", "bare"]

GAP = 2  # the newlines that may part the reasoning from the answer
CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"
_GEMMA_OPENING, _GEMMA_CLOSING = "<|tool_call>", "<tool_call|>"
# Characters. A model that loops on the start of a call would have each start read to the end.
_MOST_REREAD = 1 << 18
_PIECE = 4096  # the scanner copies what is unread at each step, so it is fed a little at a time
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
    begun: bool  # the prompt ends inside it; otherwise the model may begin with it

    @classmethod
    def after(cls, prompt: str, template: str) -> "Reasoning | None":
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
    # Each has an `index`. A call's first entry has its id and name; later ones, more arguments.
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """What looks like a tool call but names no tool stays text, so nothing is lost."""

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._scanner = Scanner()
        self._parts = ParsedReply()
        self._calls = 0
        self._arguments: list[str] = []  # of the last call, and not yet in the parts
        self._steps = self._reply()

    def push(self, text: str, *, last: bool = False, cut_short: bool = False) -> ParsedReply:
        """What the reply gains by this text."""
        scanner = self._scanner
        for start in range(0, len(text) or 1, _PIECE):
            scanner.unread += text[start : start + _PIECE]
            if start + _PIECE >= len(text):
                scanner.ended, scanner.cut_short = last, cut_short
            next(self._steps, None)
            self._join_arguments()
        parts, self._parts = self._parts, ParsedReply()
        return parts

    def _reply(self) -> Step[None]:
        if self._form.reasoning:
            yield from self._reasoning(self._form.reasoning)
        if self._form.tools:
            yield from self._text_and_calls(self._form.tools)
        else:
            yield from self._scanner.until((), self._add_text)

    def _reasoning(self, reasoning: Reasoning) -> Step[None]:
        scanner = self._scanner
        scanner.mark()
        yield from scanner.skip()
        if not (yield from scanner.accept(reasoning.opening)) and not reasoning.begun:
            return scanner.rewind()
        yield from scanner.skip()
        yield from scanner.until((reasoning.closing,), WhitespaceBuffer(self._add_reasoning))
        for _ in range(GAP):
            yield from scanner.accept("\n")

    def _text_and_calls(self, tools: Tools) -> Step[None]:
        scanner, text = self._scanner, WhitespaceBuffer(self._add_text)
        if tools.syntax == "bare":
            yield from self._calls_here(tools, known_only=True)
        while (yield from scanner.until((tools.opening,), text)):
            patient = scanner.rewound < _MOST_REREAD
            if patient and (yield from self._calls_here(tools, known_only=False)):
                text.held = text.held if self._calls > 1 else ""
            else:
                text(tools.opening)
        if not self._calls:
            self._add_text(text.held)

    def _calls_here(self, tools: Tools, known_only: bool) -> Step[bool]:
        scanner, before, emit = self._scanner, self._calls, self._add_arguments

        def begin(name: str) -> bool:
            return (name in tools.schemas or not known_only) and self._begin_call(name)

        while True:
            scanner.mark()
            yield from scanner.skip(" \t\r\n,;[")
            if tools.syntax == "gemma":
                found = yield from read_gemma_call(scanner, begin, emit, tools.schemas)
            elif (yield from scanner.peek()) == "<":
                found = yield from read_xml_call(scanner, begin, emit, tools.schemas)
            else:
                found = yield from read_json_call(scanner, begin, emit)
            if not found:
                scanner.rewind()
                break
        if self._calls == before:
            return False
        yield from scanner.skip(" \t\r\n]}")
        closed = yield from scanner.accept(tools.closing)
        if not closed and tools.closing.startswith(scanner.unread):
            scanner.take(len(scanner.unread))  # the text ended inside the tag
        yield from scanner.skip()
        return True

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _add_text(self, text: str) -> None:
        self._parts.text += text

    @property
    def _drops_call(self) -> bool:
        return self._calls > 1 and not (self._form.tools and self._form.tools.parallel)

    def _begin_call(self, name: str) -> bool:
        self._join_arguments()
        self._calls += 1
        if not self._drops_call:
            self._parts.tool_calls.append(
                {
                    "index": self._calls - 1,
                    "id": f"call_{os.urandom(12).hex()}",
                    "type": "function",
                    "function": {"name": name, "arguments": ""},
                }
            )
        return True

    def _add_arguments(self, text: str) -> None:
        self._arguments.append(text)

    def _join_arguments(self) -> None:
        text, self._arguments = "".join(self._arguments), []
        if not text or self._drops_call:
            return
        calls = self._parts.tool_calls
        if not calls:
            calls.append({"index": self._calls - 1, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += text
