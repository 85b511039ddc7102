"""What all readers of files share: decoding bytes to text, and refusing duplicate JSON keys."""

import codecs
import json
import re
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
    # Data files may be UTF-16 without a mark, which json tells only from an ASCII first character.
    # In other scripts, a space or line end lies between bytes that UTF-8 text does not have.
    if not default and (match := re.search(rb"[\0-\b][\n -/][\0-\b](?!\0)", data)):
        return "utf-16-le" if match.start() % 2 else "utf-16-be"
    return default or found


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
