"""Turns arguments in JSON, Python's or Gemma's notation into JSON, while they are generated."""

import ast
import json
import re
from typing import Any

from unpad.text.scanning import Emit, Parse, Scanner
from unpad.text.tool_schemas import Arguments, json_type
from unpad.text.tool_syntaxes import GEMMA_QUOTE, to_json

_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_LONG_QUOTES = ('"""', "'''")
_HEX = "0123456789abcdefABCDEF"
_CLOSERS = {"{": "}", "[": "]", "(": "]"}


class ValueReader:
    """Valid JSON passes unchanged. Slips with one meaning are repaired: raw line breaks, unknown
    escapes, other quotes, bare keys, Python's constants, stray commas and missing brackets."""

    def __init__(self, scanner: Scanner, notation: str) -> None:
        self._scanner, self._notation = scanner, notation
        self._quotes: tuple[str, ...] = (GEMMA_QUOTE, '"') if notation == "gemma" else ('"', "'")
        if notation == "python":
            self._quotes = (*_LONG_QUOTES, *self._quotes)
        self._brackets = "{[(" if notation == "python" else "{["
        self._ends = "}])" if notation == "python" else "}]"

    def read_object(self, emit: Emit, arguments: Arguments | None = None) -> Parse[None]:
        """From its opening bracket. What is cut short or makes no sense stays invalid JSON."""
        self._scanner.consume(1)
        emit("{")
        yield from self._members(["}"], emit, None if self._notation == "json" else arguments)

    def parse(self) -> Parse[Any]:
        """The next value; None if it is not one."""
        chunks: list[str] = []
        if (char := (yield from self._scanner.peek())) and char in self._brackets:
            chunks.append(self._scanner.consume(1))
            yield from self._members([_CLOSERS[char]], chunks.append, None)
        else:
            yield from self._scalar(set(), chunks.append)
        try:
            value = json.loads("".join(chunks))
            return value.encode().decode() if isinstance(value, str) else value
        except (ValueError, RecursionError):
            return None

    def _members(self, closers: list[str], emit: Emit, arguments: Arguments | None) -> Parse[None]:
        scanner, separator = self._scanner, ""
        while closers:
            gap = yield from scanner.skip(" \t\r\n,")
            if (char := (yield from scanner.peek())) and char in self._ends:
                scanner.consume(1)
                emit(self._layout(gap, "") + closers.pop())
                separator = ", "
                continue
            if not char or (char == "<" and not (yield from scanner.starts_with(GEMMA_QUOTE))):
                break
            emit(self._layout(gap, separator))
            separator, allowed = ", ", set[str]()
            if closers[-1] == "}":
                if (key := (yield from self._key(emit))) is None:
                    return
                allowed = arguments.types(key) if arguments and len(closers) == 1 else allowed
            if (char := (yield from scanner.peek())) and char in self._brackets:
                emit(scanner.consume(1).replace("(", "["))
                closers.append(_CLOSERS[char])
                separator = ""
            elif not (yield from self._scalar(allowed, emit)):
                return
        # A truncated call stays open. It may have stopped partway through Gemma's quote.
        if not (scanner.truncated and GEMMA_QUOTE.startswith(scanner.buffer)):
            emit("".join(reversed(closers)))

    def _layout(self, written: str, needed: str) -> str:
        """The model's white space around the punctuation, if it wrote JSON's punctuation."""
        is_json = self._notation == "json" and written.strip() == needed.strip()
        return written if is_json else needed

    def _key(self, emit: Emit) -> Parse[str | None]:
        scanner, chunks = self._scanner, list[str]()
        if quote := (yield from self._opening_quote()):
            closed = yield from self._string(quote, chunks.append)
            written = "".join(chunks)
        else:
            written = to_json((yield from scanner.word(":=,<" + self._ends)).strip())
            closed = True
        colon = yield from scanner.skip(" \t\r\n:=")
        if not closed or not (colon.strip() or self._notation == "gemma"):
            emit(written)
            return None
        emit(written + self._layout(colon, ": "))
        return str(json.loads(written))

    def _scalar(self, types: set[str], emit: Emit) -> Parse[bool]:
        """False if the text ended before the value was known to be whole."""
        scanner = self._scanner
        if quote := (yield from self._opening_quote()):
            return (yield from self._string(quote, emit))
        written = yield from scanner.word(",<\n" + self._ends)
        word = written.rstrip()
        if not (yield from scanner.peek()) and (scanner.truncated or not word):
            return False
        scanner.unread(written[len(word) :])
        if self._notation == "json":
            emit(_PYTHON_CONSTANTS.get(word, word))
        else:
            emit(word if not types and _JSON_SCALAR.fullmatch(word) else typed_json(word, types))
        return True

    def _opening_quote(self) -> Parse[str]:
        for quote in self._quotes:
            if (yield from self._scanner.accept(quote)):
                return quote
        return ""

    def _string(self, quote: str, emit: Emit) -> Parse[bool]:
        scanner, raw = self._scanner, quote == GEMMA_QUOTE
        emit('"')
        ends = (quote,) if raw else (quote, "\\")
        while end := (yield from scanner.until(ends, lambda text: emit(escaped(text)))):
            if end == "\\":
                emit((yield from self._escape()))
            elif raw or quote in _LONG_QUOTES or (yield from self._quote_closes()):
                emit('"')
                return True
            else:
                emit(escaped(quote))
        return False

    def _quote_closes(self) -> Parse[bool]:
        """Templates in Python's notation do not escape a quote inside a string."""
        if self._notation != "python":
            return True
        spaces = yield from self._scanner.skip()
        following = yield from self._scanner.peek()
        self._scanner.unread(spaces)
        return following in ",:)]}"

    def _escape(self) -> Parse[str]:
        """As JSON. A backslash that begins no escape stands for itself, as in `\\d`."""
        scanner = self._scanner
        if (char := (yield from scanner.peek())) == "'":
            return scanner.consume(1)
        if not char and scanner.truncated:  # the token limit came inside the escape
            return ""
        if char and char in '"\\/bfnrt':
            return "\\" + scanner.consume(1)
        if count := {"u": 4, "x": 2 * (self._notation == "python")}.get(char):
            while len(scanner.buffer) <= count and not scanner.at_end:
                yield
            if len(digits := scanner.buffer[1 : count + 1]) == count and not digits.strip(_HEX):
                return "\\u" + scanner.consume(count + 1)[1:].zfill(4)
        return "\\\\"


def escaped(text: str) -> str:
    """The text as part of a JSON string."""
    return to_json(text)[1:-1]


def typed_json(text: str, types: set[str]) -> str:
    """As JSON: the value that the text spells if the schema allows it, or else the text."""
    for read in (_json_value, _python_value):
        try:
            value = read(text.strip())
            name = json_type(value)
            fits = name in types or (name == "integer" and "number" in types)
            if name != "string" and (fits or "string" not in types):
                # Raises on NaN and on a lone surrogate.
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
            break
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return to_json(text)


def _json_value(text: str) -> Any:
    return json.loads(text, strict=False)


def _python_value(text: str) -> Any:
    """Templates print constants, lists and dicts as Python does, and models learn that."""
    if text not in _PYTHON_CONSTANTS and not text.startswith(("[", "{")):
        raise ValueError(text)
    return ast.literal_eval(text)
