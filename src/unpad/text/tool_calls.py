"""Reads tool calls, in JSON, Qwen's XML or Gemma's notation, while they are generated."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from unpad.text.scanning import Emit, Scanner, Step

GEMMA_QUOTE = '<|"|>'  # on both sides of a string, in which nothing is escaped

_STRING_SPECIALS = re.compile(r'["\\]')
_VALUE_SPECIALS = re.compile(r'["{}\[\],]')
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_NAME = re.compile(r"[^\s<>\"]{1,256}")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_DEPTH = 8

Begin = Callable[[str], bool]  # hears a call's name, and says whether it is one


def read_json_call(scanner: Scanner, begin: Begin, emit: Emit) -> Step[bool]:
    """`{"name": ..., "arguments": ...}`. False if no call began."""
    if not (yield from scanner.accept("{")):
        return False
    named, early, has_arguments = False, list[str](), False
    while True:
        yield from scanner.skip(" \t\r\n,")
        if (yield from scanner.peek()) != '"':
            break
        key = yield from _decoded(scanner)
        yield from scanner.skip(" \t\r\n:")
        if key == "name" and not named:
            name = yield from _decoded(scanner)
            if not (isinstance(name, str) and _NAME.fullmatch(name) and begin(name)):
                return False
            named = True
            emit("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            write = emit if named else early.append
            if (yield from scanner.peek()) == "{":
                has_arguments = True
                yield from _json_value(scanner, write)
            elif isinstance(text := (yield from _decoded(scanner)), str) and text:
                has_arguments = True
                write(text)  # encoded twice
        else:
            yield from _decoded(scanner)
    closed = yield from scanner.accept("}")
    if named and not has_arguments and (closed or not scanner.cut_short):
        emit("{}")
    return named


def read_xml_call(
    scanner: Scanner, begin: Begin, emit: Emit, schemas: Mapping[str, Any]
) -> Step[bool]:
    """`<function=f><parameter=p>value</parameter></function>`, with the arguments as JSON."""
    name = yield from _tag(scanner, "<function=")
    if name is None or not begin(name):
        return False
    schema = schemas.get(name) or {}
    emit("{")
    separator = ""
    while True:
        yield from scanner.skip()
        if (key := (yield from _tag(scanner, "<parameter="))) is None:
            break
        emit(f"{separator}{_json(key)}: ")
        separator = ", "
        yield from scanner.accept("\n")
        types = types_of(properties_of(schema).get(key), schema)
        if not (yield from _xml_value(scanner, types, emit)):
            return True
    if (yield from scanner.accept("</function>")) or not (scanner.ended and scanner.cut_short):
        emit("}")
    return True


def read_gemma_call(
    scanner: Scanner, begin: Begin, emit: Emit, schemas: Mapping[str, Any]
) -> Step[bool]:
    """`call:f{p:<|"|>text<|"|>,q:[1,{r:true}]}`, with the arguments as JSON."""
    if not (yield from scanner.accept("call:")):
        return False
    name = (yield from _word(scanner, "{<\n")).strip()
    if not ((yield from scanner.accept("{")) and _NAME.fullmatch(name) and begin(name)):
        return False
    schema = schemas.get(name) or {}
    emit("{")
    closers, separator = ["}"], ""
    while closers:
        yield from scanner.skip(" \t\r\n,")
        if (following := (yield from scanner.peek())) in ("}", "]"):
            scanner.take(1)
            emit(closers.pop())
            separator = ", "
            continue
        if not following or (following == "<" and not (yield from scanner.sees(GEMMA_QUOTE))):
            break
        emit(separator)
        separator, types = ", ", set[str]()
        if closers[-1] == "}":
            key = yield from _gemma_key(scanner)
            emit(f"{_json(key)}: ")
            types = types_of(properties_of(schema).get(key), schema) if len(closers) == 1 else types
        if (yield from scanner.peek()) in ("{", "["):
            emit(opener := scanner.take(1))
            closers.append("}" if opener == "{" else "]")
            separator = ""
        elif not (yield from _gemma_scalar(scanner, types, emit)):
            return True
    # What is left may be the start of a quote, cut short.
    if not (scanner.cut_short and GEMMA_QUOTE.startswith(scanner.unread)):
        emit("".join(reversed(closers)))
    return True


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows; none if it does not say."""
    types: set[str] = set()
    level = [schema]
    for _ in range(_MOST_DEPTH):
        parts, level = {id(part): part for part in level if isinstance(part, Mapping)}, []
        for part in parts.values():
            named = part.get("type")
            types.update(
                n for n in (named if isinstance(named, list) else [named]) if type(n) is str
            )
            values = [part["const"]] if "const" in part else part.get("enum")
            if isinstance(values, list):
                types.update(_TYPE_NAMES.get(type(value), "array") for value in values)
            for key in ("anyOf", "oneOf", "allOf"):
                level += part[key] if isinstance(part.get(key), list) else []
            if isinstance(reference := part.get("$ref"), str):
                level.append(referred_to(reference, root))
    return types


def referred_to(reference: str, root: Mapping[str, Any]) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _tag(scanner: Scanner, opening: str) -> Step[str | None]:
    if not (yield from scanner.accept(opening)):
        return None
    parts: list[str] = []
    closed = (yield from scanner.until((">", "\n"), parts.append)) == ">"
    return "".join(parts).strip() or None if closed else None


def _xml_value(scanner: Scanner, types: set[str], emit: Emit) -> Step[bool]:
    """False if the text ended first. A value that may be incomplete is never closed."""
    if types == {"string"}:  # such as a whole file, which is worth streaming
        return (yield from _string(scanner, _VALUE_ENDS, emit))
    parts: list[str] = []
    if ended := (yield from scanner.until(_VALUE_ENDS, parts.append)):
        emit(_typed("".join(parts), types))
    return bool(ended)


def _string(scanner: Scanner, ends: tuple[str, ...], emit: Emit) -> Step[bool]:
    emit('"')
    if ended := (yield from scanner.until(ends, lambda text: emit(_json(text)[1:-1]))):
        emit('"')
    return bool(ended)


def _gemma_key(scanner: Scanner) -> Step[str]:
    if (yield from scanner.accept(GEMMA_QUOTE)):
        parts: list[str] = []
        yield from scanner.until((GEMMA_QUOTE,), parts.append)
        key = "".join(parts)
    else:
        key = (yield from _word(scanner, ":,}<")).strip().strip('"')
    yield from scanner.skip(" \t\r\n:")
    return key


def _gemma_scalar(scanner: Scanner, types: set[str], emit: Emit) -> Step[bool]:
    """False if the text ended first."""
    if (yield from scanner.accept(GEMMA_QUOTE)):
        return (yield from _string(scanner, (GEMMA_QUOTE,), emit))
    if (yield from scanner.peek()) == '"':  # a model may slip into JSON
        value = _json((yield from _decoded(scanner)))
    else:
        value = _typed((yield from _word(scanner, ",]}<")).strip(), types)
    if whole := bool((yield from scanner.peek())):
        emit(value)
    return whole


def _word(scanner: Scanner, ends: str) -> Step[str]:
    """Up to one of these characters, which is left unread."""
    parts: list[str] = []
    while (yield from scanner.peek()) not in ends:  # the end of the text is in any string
        found = [at for end in ends if (at := scanner.unread.find(end)) >= 0]
        parts.append(scanner.take(min(found, default=len(scanner.unread))))
    return "".join(parts)


def _typed(text: str, types: set[str]) -> str:
    """As JSON: the value that the text spells if the schema allows it, or else the text."""
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        name = _TYPE_NAMES[type(value)]
        fits = name in types or (name == "integer" and "number" in types)
        if name != "string" and (fits or "string" not in types):
            return _json(value).encode().decode()  # which a lone surrogate fails
    except (ValueError, RecursionError):
        pass
    return _json(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _decoded(scanner: Scanner) -> Step[Any]:
    """The next JSON value; None if it is not one."""
    parts: list[str] = []
    yield from _json_value(scanner, parts.append)
    try:
        value = json.loads("".join(parts), strict=False)
        return value.encode().decode() if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _json_value(scanner: Scanner, emit: Emit) -> Step[None]:
    """Emits one value as it is written, following only its strings and brackets."""
    depth, in_string = 0, False
    while (yield from scanner.peek()):
        special = (_STRING_SPECIALS if in_string else _VALUE_SPECIALS).search(scanner.unread)
        if special is None or special.start():
            emit(scanner.take(special.start() if special else len(scanner.unread)))
            continue
        character = special[0]
        if not depth and character in ",}]":
            return
        emit(scanner.take(1))
        if character == "\\":
            yield from scanner.peek()
            emit(scanner.take(1))
        in_string ^= character == '"'
        depth += (character in "{[") - (character in "}]")
        if not depth and not in_string:
            return
