"""JSON objects, one a line or in an array. The content decides which, never the file's name."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from unpad.datafiles.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Row
from unpad.datafiles.source import Source, is_blank_or_fence
from unpad.parsing import reject_duplicate_keys

_CHUNK = 1 << 16
# Between rows: white space, commas, byte-order marks, // comments and code fences.
_IGNORED = re.compile(r"(?:[\s,\ufeff]+|(?://|```)[^\n]*(?:\n|\Z))*+")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*\[')
# Not strict: a tab typed inside a string can mean only one thing.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=reject_duplicate_keys)
_TYPE_NAMES = {type(None): "null", bool: "true or false", str: "a string", list: "an array"}


def looks_like_json(head: str) -> bool:
    """Recognises JSON rows in a file without a JSON suffix."""
    text = _strip_ignored(head)
    try:
        return isinstance(_DECODER.raw_decode(text.removeprefix("[").lstrip())[0], dict)
    except (ValueError, RecursionError):
        return False


def read_json(source: Source) -> Iterator[Row | BadRow]:
    return _read_lines(source) if _is_json_lines(source.head()) else _read_document(source)


def _is_json_lines(head: str) -> bool:
    first, _, rest = _strip_ignored(head).partition("\n")
    more = bool(_strip_ignored(rest))
    if _is_json(first.rstrip().removesuffix(",")):
        return more or not (first.startswith("[") or _WRAPPER.match(first))
    if first.startswith("[") or first.strip() == "{" or (_WRAPPER.match(first) and not more):
        return False
    # Either a damaged first row, or an object that goes on over indented lines.
    return not (first.startswith("{") and rest.startswith((" ", "\t", '"')))


def _read_lines(source: Source) -> Iterator[Row | BadRow]:
    for number, line in source.lines():
        text = line.strip()
        if is_blank_or_fence(text) or text.startswith("//"):
            continue
        try:
            item = _row(source, number, _DECODER.decode(text.removesuffix(",")))
        except (ValueError, RecursionError) as error:
            item = BadRow(source.location(number), _describe_error(error, text))
        yield source.check_decoded(number, text) or item


def _read_document(source: Source) -> Iterator[Row | BadRow]:
    """An array, `{"data": [...]}`, or indented objects one after another."""
    with source.open() as file:
        reader = _DocumentReader(source, file)
        closers = ""
        while character := reader.peek():
            if closers.startswith(character):
                closers = closers[1:]
                reader.advance(1)
            elif closers == "}":
                raise reader.error("more follows the array of rows; save the array alone")
            elif not closers and character == "[":
                closers = "]"
                reader.advance(1)
            elif not closers and reader.skip(_WRAPPER):
                closers = "]}"
            else:
                yield reader.row()
        if closers:
            raise reader.error(f"the file ends before its closing {closers[0]}; was it cut off?")


class _DocumentReader:
    """Streams a JSON document, with little more than one row in memory."""

    def __init__(self, source: Source, file: IO[str]) -> None:
        self._source, self._file = source, file
        self._text, self._position, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not ignored; empty at the end."""
        while True:
            ignored = _IGNORED.match(self._text, self._position)
            end = ignored.end() if ignored else self._position
            # Look far enough ahead to recognise a comment or a wrapper at a chunk's edge.
            if end + 256 < len(self._text) or not self._read_more():
                self.advance(end - self._position)
                return self._text[end : end + 1]

    def skip(self, pattern: re.Pattern[str]) -> bool:
        match = pattern.match(self._text, self._position)
        self.advance(len(match.group()) if match else 0)
        return match is not None

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def row(self) -> Row | BadRow:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                if _needs_more_text(error) and self._read_more():
                    continue
                # The next row's start cannot be found, so the stream ends here.
                cause = _describe_error(error, self._text[self._position : error.pos + 1])
                self.advance(error.pos - self._position)
                raise self.error(cause) from None
            except (ValueError, RecursionError) as error:
                raise self.error(_describe_error(error, "")) from None
        line, text = self._line, self._text[self._position : end]
        self.advance(len(text))
        return self._source.check_decoded(line, text) or _row(self._source, line, value)

    def error(self, cause: str) -> Exception:
        return self._source.location(self._line).error(cause)

    def _read_more(self) -> bool:
        buffered = len(self._text) - self._position
        if buffered > MAX_ROW_CHARACTERS:
            raise self.error(TOO_LONG)
        more = self._file.read(max(_CHUNK, buffered))  # doubling keeps a long row's parsing linear
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _row(source: Source, line: int, value: Any) -> Row | BadRow:
    if isinstance(value, dict):
        return Row(source.location(line), value)
    kind = _TYPE_NAMES.get(type(value), "a number")
    return BadRow(source.location(line), f"a row must be a JSON object, but this is {kind}")


def _strip_ignored(text: str) -> str:
    return _IGNORED.sub("", text, count=1)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _needs_more_text(error: json.JSONDecodeError) -> bool:
    # A cut inside `-Infinity` or a pair of \u escapes is reported where that token starts.
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - 12


def _describe_error(error: Exception, text: str) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    found = error.doc[error.pos : error.pos + 1]
    if not found or error.msg.startswith("Unterminated string"):
        return "the JSON stops in the middle of a row; was it cut off?"
    if found in "}]" and error.doc[: error.pos].rstrip().endswith(","):
        return f"invalid JSON: remove the comma before {found}"
    cause = f"invalid JSON at {error.doc[error.pos : error.pos + 20]!r}: {error.msg.lower()}"
    if found in "'“”‘’" or text.startswith("{'"):
        cause += ' (JSON needs straight double quotes: ")'
    return cause
