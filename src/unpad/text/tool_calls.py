"""Reads tool calls by their syntax's description, while they are generated."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from unpad.text.scanning import Emit, Parse, Scanner
from unpad.text.tool_choice import Tools
from unpad.text.tool_schemas import Arguments
from unpad.text.tool_syntaxes import Syntax, pieces, to_json
from unpad.text.tool_values import ValueReader, escaped, typed_json

Pieces = tuple[str, ...]

_NAME = re.compile(r"[^\s<>\"]{1,256}")
# A JSON object with the name and the arguments, whose keys a model may write in any order.
_ENVELOPE = re.compile(r'\{[^{}]*":\s*"\$name"[^{}]*\}')
_NAME_KEYS = ("name", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class _Form:
    """One way in which a call may be written, from the point where it is met."""

    syntax: Syntax
    head: Pieces  # before the arguments, or before the envelope
    has_envelope: bool
    tail: Pieces
    known_only: bool  # without its marker, only the name of a tool makes it a call


@lru_cache(1024)
def _form(syntax: Syntax, pattern: str, known_only: bool) -> _Form:
    found = _ENVELOPE.search(pattern)
    keys = re.findall(r'"(\w+)":\s*"?\$(?:name|arguments)', found[0]) if found else []
    if found and len(keys) == 2 and set(keys) <= {*_NAME_KEYS, *_ARGUMENTS_KEYS}:
        head, tail = pattern[: found.start()], pattern[found.end() :]
        return _Form(syntax, _visible(head), True, _visible(tail), known_only)
    head, _, tail = pattern.partition("$arguments")
    return _Form(syntax, _visible(head), False, _visible(tail), known_only)


@lru_cache(1024)
def _visible(pattern: str) -> Pieces:
    """The parser takes any white space between pieces."""
    return tuple(piece for piece in pieces(pattern) if not piece.isspace())


class CallReader:
    """Gives each call's name to `begin_call`, and then its arguments, as JSON, to `emit`."""

    def __init__(
        self, scanner: Scanner, tools: Tools, begin_call: Callable[[str], None], emit: Emit
    ) -> None:
        self._scanner, self._tools, self._begin_call, self._emit = scanner, tools, begin_call, emit
        self._arguments_of = cache(lambda name: Arguments(tools.schemas.get(name, {})))
        self._forms: dict[str, list[_Form]] = {}
        for syntax in tools.syntaxes:
            for marker, pattern in syntax.beginnings:
                form = _form(syntax, pattern, marker != syntax.marker)
                self._forms.setdefault(marker, []).append(form)
        self.markers = tuple(self._forms)
        if not (own := tools.syntax).marker:
            self._forms[""] = [_form(own, own.opening + own.call, True)]
        elif (envelope := _ENVELOPE.search(own.call)) and not tools.enforced:
            # A reply may be the object alone. Its keys must be in order, or it could be an answer.
            head, _, tail = own.call[envelope.start() :].partition("$arguments")
            self._forms[""] = [_Form(own, _visible(head), False, _visible(tail), True)]

    def begins_call(self, marker: str) -> Parse[bool]:
        """Whether a call comes next. Nothing is consumed."""
        for form in self._forms.get(marker, ()):
            self._scanner.mark()
            found = yield from self._call(form, only_name=True)
            self._scanner.rewind()
            if found:
                return True
        return False

    def read(self, marker: str) -> Parse[bool]:
        """A run of calls that begins with `marker`, or with none if that is empty.

        False, with nothing consumed, if there is no call.
        """
        scanner, forms = self._scanner, self._forms.get(marker, ())
        if (form := (yield from self._first_of(forms))) is None:
            return bool(marker) and (yield from self._empty_list(forms))
        syntax, known_only = form.syntax, not form.syntax.marker
        later = [_form(syntax, gap + syntax.call, known_only) for gap in (syntax.separator, "")]
        while form is not None:
            yield from self._skip_optional(form.tail)
            form = yield from self._first_of(later)
        yield from scanner.skip(" \t\r\n,]}")
        yield from self._skip_optional(_visible(syntax.closing))
        return True

    def _first_of(self, forms: Sequence[_Form]) -> Parse[_Form | None]:
        for form in forms:
            self._scanner.mark()
            yield from self._scanner.skip(" \t\r\n,;")
            if (yield from self._call(form, only_name=False)):
                return form
            self._scanner.rewind()
        return None

    def _empty_list(self, forms: Sequence[_Form]) -> Parse[bool]:
        for syntax in (form.syntax for form in forms if form.syntax.is_list):
            self._scanner.mark()
            if (yield from self._match(_visible(syntax.opening + "]"))) is not None:
                yield from self._skip_optional(_visible(syntax.closing))
                return True
            self._scanner.rewind()
        return False

    def _call(self, form: _Form, only_name: bool) -> Parse[bool]:
        scanner, notation = self._scanner, form.syntax.notation
        if (found := (yield from self._match(form.head))) is None:
            return False
        yield from scanner.skip()
        if form.has_envelope:
            return (yield from self._envelope(form, only_name))
        name, char = found.get("$name"), (yield from scanner.peek())
        if notation == "tags":  # where no tag ends the name, it could be any word of the text
            begins = char == "<" or form.head[-1] != "$name"
        else:
            begins = char == ("(" if notation == "python" else "{")
            begins |= form.head[-1] != "$name" and char in ("", "<")  # with no arguments
        if name is None or not (begins and self._is_name(name, form)):
            return False
        if only_name:
            return True
        self._begin_call(name)
        if notation == "tags":
            yield from self._tagged_arguments(form, self._arguments_of(name))
        elif char in ("{", "("):
            yield from ValueReader(scanner, notation).read_object(
                self._emit, self._arguments_of(name)
            )
        elif char or not scanner.truncated:
            self._emit("{}")
        return True

    def _is_name(self, name: object, form: _Form) -> bool:
        if not isinstance(name, str):
            return False
        return name in self._tools.schemas or bool(not form.known_only and _NAME.fullmatch(name))

    def _envelope(self, form: _Form, only_name: bool) -> Parse[bool]:
        scanner, values = self._scanner, ValueReader(self._scanner, "json")
        if not (yield from scanner.accept("{")):
            return False
        name, early, has_arguments, others = None, list[str](), False, {}
        while True:
            yield from scanner.skip(" \t\r\n,")
            if (yield from scanner.peek()) not in ('"', "'"):
                break
            key = yield from values.parse()
            yield from scanner.skip(" \t\r\n:")
            if key in _NAME_KEYS and name is None:
                name = yield from values.parse()
                if not (is_name := self._is_name(name, form)) or only_name:
                    return is_name
                self._begin_call(name)
                self._emit("".join(early))
            elif key in _ARGUMENTS_KEYS and not has_arguments:
                emit = early.append if name is None else self._emit
                has_arguments = yield from _envelope_arguments(scanner, emit)
            else:
                others[key] = yield from values.parse()
        closed = yield from scanner.accept("}")
        if name is not None and not has_arguments and (closed or not scanner.truncated):
            # A model may write the arguments beside the name.
            self._emit(
                to_json({k: v for k, v in others.items() if k in self._arguments_of(name).names})
            )
        return name is not None

    def _tagged_arguments(self, form: _Form, arguments: Arguments) -> Parse[None]:
        scanner, emit, syntax = self._scanner, self._emit, form.syntax
        before_value = syntax.argument.partition("$value")[0]
        unseen, separator = set(arguments.names) or None, ""
        emit("{")
        while True:
            scanner.mark()
            if separator:
                yield from self._skip_optional(_visible(syntax.argument_separator))
            if (found := (yield from self._match(_visible(before_value)))) is None:
                break
            emit(f"{separator}{to_json(key := found['$key'])}: ")
            separator, unseen = ", ", unseen and unseen - {key}
            on_own_lines = before_value.endswith("\n") and (yield from scanner.accept("\n"))
            allowed, chunks = _stated_types(found) or arguments.types(key), list[str]()
            if allowed == {"string"}:  # streamed, since it may be a whole file
                emit('"')
                write: Emit = lambda text: emit(escaped(text))  # noqa: E731
            else:
                write = chunks.append
            if syntax.cdata and (yield from scanner.accept("<![CDATA[")):
                yield from scanner.until(("]]>",), write)
            if not (yield from self._tagged_value(form, unseen, on_own_lines, write)):
                return
            emit('"' if allowed == {"string"} else typed_json("".join(chunks), allowed))
        scanner.rewind()
        if (yield from self._sees_any(form.tail[:1])) or not (yield from self._is_cut_short(form)):
            emit("}")

    def _tagged_value(
        self, form: _Form, unseen: set[str] | None, on_own_lines: bool, emit: Emit
    ) -> Parse[bool]:
        """Nothing in a value is escaped, so a tag ends it only where the call goes on after it.

        False if the value was cut short.
        """
        scanner, syntax = self._scanner, form.syntax
        before, _, after = syntax.argument.partition("$value")
        opener, closer = _visible(before), _visible(after)
        enders = (*form.tail, *_visible(syntax.closing))
        newline = "\n" * after.startswith("\n")
        ends = {closer[0], newline + closer[0]}
        if not self._tools.enforced:  # the model may forget the closing tag
            ends |= {gap + tag for tag in enders[:2] for gap in ("", "\n")}
            ends |= {"\n" + opener[0]} | (set() if on_own_lines else {opener[0]})
        while end := (yield from scanner.until(tuple(ends), emit)):
            scanner.unread(end)
            scanner.mark()
            closed = (yield from self._match(closer)) is not None
            if closed and (yield from self._call_goes_on(syntax, opener, enders)):
                return True
            scanner.rewind()
            if not (closed or self._tools.enforced) and (
                yield from self._lacks_closer(opener, enders, unseen)
            ):
                return True
            emit(scanner.consume(len(end)))
        return not scanner.truncated

    def _call_goes_on(self, syntax: Syntax, opener: Pieces, enders: Pieces) -> Parse[bool]:
        """Whether another argument, the end of the call or the end of the text comes next."""
        following = _visible(syntax.argument_separator) + opener
        for expected in (following, *((tag,) for tag in (*enders, *self.markers))):
            if (yield from self._sees(expected, may_end=True)) is not None:
                return True
        return False

    def _lacks_closer(self, opener: Pieces, enders: Pieces, unseen: set[str] | None) -> Parse[bool]:
        """Whether an argument that is still to come begins here, or the whole call ends."""
        if (found := (yield from self._sees(opener))) is not None:
            return unseen is None or found["$key"] in unseen
        scanner = self._scanner
        scanner.mark()
        tags = yield from self._skip_optional(enders)
        ends = not (yield from scanner.peek()) or (yield from self._sees_any(self.markers))
        scanner.rewind()
        return tags > 1 or bool(tags and ends)

    def _is_cut_short(self, form: _Form) -> Parse[bool]:
        """Whether the token limit came in or before the call's next tag."""
        opener = _visible(form.syntax.argument.partition("$value")[0])
        for expected in (opener, form.tail[:1]):
            if (yield from self._sees(expected, may_end=True)) is not None:
                return self._scanner.truncated
        return False

    def _sees_any(self, markers: Sequence[str]) -> Parse[bool]:
        for marker in markers:
            if (yield from self._sees((marker,))) is not None:
                return True
        return False

    def _sees(self, expected: Pieces, may_end: bool = False) -> Parse[dict[str, str] | None]:
        """As `_match`, but nothing is consumed."""
        with self._scanner.looking_ahead():
            return (yield from self._match(expected, may_end))

    def _match(self, expected: Pieces, may_end: bool = False) -> Parse[dict[str, str] | None]:
        """The placeholders' values, if the text goes on so. With `may_end`, it may end partway."""
        scanner, found = self._scanner, {}
        for index, piece in enumerate(expected):
            yield from scanner.skip()
            if piece.startswith("$") and len(piece) > 1:
                following = "".join(it[0] for it in expected[index + 1 : index + 2])
                ends = '\r\n<>"' + ("" if piece == "$key" else " \t{([") + following
                found[piece] = (yield from scanner.word(ends)).strip()
                if not found[piece] and (not may_end or (yield from scanner.peek())):
                    return None
            elif not (yield from scanner.accept(piece)):
                return found if may_end and piece.startswith(scanner.buffer) else None
        return found

    def _skip_optional(self, expected: Pieces) -> Parse[int]:
        """Consumes those of the pieces that come, and counts them."""
        scanner, count = self._scanner, 0
        for piece in expected:
            yield from scanner.skip()
            if (yield from scanner.accept(piece)):
                count += 1
            elif piece.startswith(scanner.buffer):
                scanner.consume(len(scanner.buffer))  # the text ended inside the tag
        yield from scanner.skip()
        return count


def _envelope_arguments(scanner: Scanner, emit: Emit) -> Parse[bool]:
    """An object, or a string that holds one. False if there is neither."""
    if (yield from scanner.peek()) != "{":
        text = yield from ValueReader(scanner, "json").parse()
        if not isinstance(text, str) or not text.strip():
            return False
        if not text.lstrip().startswith("{"):
            emit(text)
            return True
        scanner = Scanner()
        scanner.buffer, scanner.at_end = text.lstrip(), True
    yield from ValueReader(scanner, "json").read_object(emit)
    return True


def _stated_types(found: dict[str, str]) -> set[str]:
    """The value's type, where the syntax has the model state it."""
    if "$is_string" in found:
        return {"string" if found["$is_string"] == "true" else "object"}
    return {found["$type"]} if "$type" in found else set()
