"""What all readers of files share: decoding bytes to text, and refusing duplicate JSON keys."""

import codecs
import json
from typing import Any

from unpad.errors import OptionError

Buffer = bytes | bytearray


def detect_encoding(data: Buffer, named: str | None = None, default: str | None = None) -> str:
    """The byte-order mark's encoding, else `named`, else `default`, else UTF-8 or UTF-16."""
    try:
        "".encode(named or "utf-8")
    except LookupError:
        raise OptionError(f"{named!r} is not a text encoding that Python knows") from None
    found = json.detect_encoding(data)
    if found in ("utf-8-sig", "utf-16", "utf-32"):  # there is a mark
        return found
    if named and codecs.lookup(named).name not in ("utf-16", "utf-32"):  # these lack a byte order
        return named
    # json recognises UTF-16 by an ASCII first character. Text in other scripts has its line end.
    at = data.find(b"\n") & ~1
    at_line_end = json.detect_encoding(data[at : at + 2])
    return default or (found if at_line_end == "utf-8" else at_line_end)


def decode_text(data: Buffer, named: str | None = None, default: str = "utf-8") -> str:
    """Decodes a whole file, without guessing. The UnicodeError names the line and the byte."""
    encoding = detect_encoding(data, named, named or default)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.upper().removesuffix("-SIG")
        line = unix_lines(error.object[: error.start].decode(name, "replace")).count("\n") + 1
        raise UnicodeError(f"line {line}: not valid {name} (byte {error.start:,})") from None


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for json, which would silently keep the last value."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r:.200} appears twice")
        members[key] = value
    return members
