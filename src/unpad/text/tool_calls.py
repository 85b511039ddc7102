"""Reads tool calls, in JSON, Qwen's XML or Gemma's notation, while they are generated."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from unpad.text.scanning import Emit, Parse, Scanner

GEMMA_QUOTE = '<|"|>'  # on both sides of a string, in which nothing is escaped

_STRING_SPECIALS = re.compile(r'["\\]')
_VALUE_SPECIALS = re.compile(r'["{}\[\],]')
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_NAME = re.compile(r"[^\s<>\"]{1,256}")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_SCHEMA_DEPTH = 8

BeginCall = Callable[[str], bool]  # takes a tool's name; False if that does not start a call


def read_json_call(scanner: Scanner, begin_call: BeginCall, emit: Emit) -> Parse[bool]:
    """`{"name": ..., "arguments": ...}`. False if no call began."""
    if not (yield from scanner.accept("{")):
        return False
    named, before_name, has_arguments = False, list[str](), False
    while True:
        yield from scanner.skip(" \t\r\n,")
        if (yield from scanner.peek()) != '"':
            break
        key = yield from _parse_json(scanner)
        yield from scanner.skip(" \t\r\n:")
        if key == "name" and not named:
            name = yield from _parse_json(scanner)
            if not (isinstance(name, str) and _NAME.fullmatch(name) and begin_call(name)):
                return False
            named = True
            emit("".join(before_name))
        elif key in ("arguments", "parameters") and not has_arguments:
            write = emit if named else before_name.append
            if (yield from scanner.peek()) == "{":
                has_arguments = True
                yield from _json_value(scanner, write)
            elif isinstance(text := (yield from _parse_json(scanner)), str) and text:
                has_arguments = True
                write(text)  # the arguments came as a string of JSON
        else:
            yield from _parse_json(scanner)
    closed = yield from scanner.accept("}")
    if named and not has_arguments and (closed or not scanner.truncated):
        emit("{}")
    return named


def read_xml_call(
    scanner: Scanner, begin_call: BeginCall, emit: Emit, schemas: Mapping[str, Any]
) -> Parse[bool]:
    """`<function=f><parameter=p>value</parameter></function>`, with the arguments as JSON."""
    name = yield from _tag(scanner, "<function=")
    if name is None or not begin_call(name):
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
    if (yield from scanner.accept("</function>")) or not (scanner.at_end and scanner.truncated):
        emit("}")
    return True


def read_gemma_call(
    scanner: Scanner, begin_call: BeginCall, emit: Emit, schemas: Mapping[str, Any]
) -> Parse[bool]:
    """`call:f{p:<|"|>text<|"|>,q:[1,{r:true}]}`, with the arguments as JSON."""
    if not (yield from scanner.accept("call:")):
        return False
    name = (yield from _bare_word(scanner, "{<\n")).strip()
    if not ((yield from scanner.accept("{")) and _NAME.fullmatch(name) and begin_call(name)):
        return False
    schema = schemas.get(name) or {}
    emit("{")
    closers, separator = ["}"], ""
    while closers:
        yield from scanner.skip(" \t\r\n,")
        if (char := (yield from scanner.peek())) in ("}", "]"):
            scanner.consume(1)
            emit(closers.pop())
            separator = ", "
            continue
        if not char or (char == "<" and not (yield from scanner.starts_with(GEMMA_QUOTE))):
            break
        emit(separator)
        separator, types = ", ", set[str]()
        if closers[-1] == "}":
            key = yield from _gemma_key(scanner)
            emit(f"{_json(key)}: ")
            types = types_of(properties_of(schema).get(key), schema) if len(closers) == 1 else types
        if (yield from scanner.peek()) in ("{", "["):
            emit(opener := scanner.consume(1))
            closers.append("}" if opener == "{" else "]")
            separator = ""
        elif not (yield from _gemma_scalar(scanner, types, emit)):
            return True
    # Leave a truncated call open. It may have stopped partway through a quote marker.
    if not (scanner.truncated and GEMMA_QUOTE.startswith(scanner.buffer)):
        emit("".join(reversed(closers)))
    return True


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows; empty if it does not restrict them."""
    types: set[str] = set()
    level = [schema]
    for _ in range(_MAX_SCHEMA_DEPTH):
        unique, level = {id(part): part for part in level if isinstance(part, Mapping)}, []
        for part in unique.values():
            names = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
            types.update(name for name in names if type(name) is str)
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


def _tag(scanner: Scanner, opening: str) -> Parse[str | None]:
    if not (yield from scanner.accept(opening)):
        return None
    name, end = yield from scanner.collect_until(">", "\n")
    return name.strip() or None if end == ">" else None


def _xml_value(scanner: Scanner, types: set[str], emit: Emit) -> Parse[bool]:
    """False if the text ended first. A value that may be incomplete is never closed."""
    if types == {"string"}:  # streamed, since it may be a whole file
        return (yield from _string(scanner, _VALUE_ENDS, emit))
    text, ended = yield from scanner.collect_until(*_VALUE_ENDS)
    if ended:
        emit(_coerce(text, types))
    return bool(ended)


def _string(scanner: Scanner, ends: tuple[str, ...], emit: Emit) -> Parse[bool]:
    emit('"')
    if ended := (yield from scanner.until(ends, lambda text: emit(_json(text)[1:-1]))):
        emit('"')
    return bool(ended)


def _gemma_key(scanner: Scanner) -> Parse[str]:
    if (yield from scanner.accept(GEMMA_QUOTE)):
        key, _ = yield from scanner.collect_until(GEMMA_QUOTE)
    else:
        key = (yield from _bare_word(scanner, ":,}<")).strip().strip('"')
    yield from scanner.skip(" \t\r\n:")
    return key


def _gemma_scalar(scanner: Scanner, types: set[str], emit: Emit) -> Parse[bool]:
    """False if the text ended first."""
    if (yield from scanner.accept(GEMMA_QUOTE)):
        return (yield from _string(scanner, (GEMMA_QUOTE,), emit))
    if (yield from scanner.peek()) == '"':  # a model may slip into JSON
        value = _json((yield from _parse_json(scanner)))
    else:
        value = _coerce((yield from _bare_word(scanner, ",]}<")).strip(), types)
    if whole := bool((yield from scanner.peek())):
        emit(value)
    return whole


def _bare_word(scanner: Scanner, ends: str) -> Parse[str]:
    """The text up to one of the characters in `ends`, which is not consumed."""
    chunks: list[str] = []
    while (yield from scanner.peek()) not in ends:  # at the end, "" is in any string
        found = [at for end in ends if (at := scanner.buffer.find(end)) >= 0]
        chunks.append(scanner.consume(min(found, default=len(scanner.buffer))))
    return "".join(chunks)


def _coerce(text: str, types: set[str]) -> str:
    """As JSON: the value that the text spells if the schema allows it, or else the text."""
    try:
        value = json.loads(_PYTHON_LITERALS.get(text.strip(), text))
        name = _TYPE_NAMES[type(value)]
        fits = name in types or (name == "integer" and "number" in types)
        if name != "string" and (fits or "string" not in types):
            return _json(value).encode().decode()  # raises on a lone surrogate
    except (ValueError, RecursionError):
        pass
    return _json(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _parse_json(scanner: Scanner) -> Parse[Any]:
    """The next JSON value; None if it is not one."""
    chunks: list[str] = []
    yield from _json_value(scanner, chunks.append)
    try:
        value = json.loads("".join(chunks), strict=False)
        return value.encode().decode() if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _json_value(scanner: Scanner, emit: Emit) -> Parse[None]:
    """Emits one value verbatim. Only strings and brackets are tracked; nothing is validated."""
    depth, in_string = 0, False
    while (yield from scanner.peek()):
        special = (_STRING_SPECIALS if in_string else _VALUE_SPECIALS).search(scanner.buffer)
        if special is None or special.start():
            emit(scanner.consume(special.start() if special else len(scanner.buffer)))
            continue
        character = special[0]
        if not depth and character in ",}]":
            return
        emit(scanner.consume(1))
        if character == "\\":
            yield from scanner.peek()
            emit(scanner.consume(1))
        in_string ^= character == '"'
        depth += (character in "{[") - (character in "}]")
        if not depth and not in_string:
            return
