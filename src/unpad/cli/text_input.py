"""Text from files, standard input and arguments, however it was saved."""

import codecs
import locale
import sys
from pathlib import Path
from typing import BinaryIO

from unpad.errors import DataError, PromptError
from unpad.parsing import decode_text, unix_lines

_MAX_BYTES = 1 << 28  # a pipe or a device may never end


def read_text_file(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            return _read_text(file, str(path), encoding, "utf-8")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def read_standard_input(encoding: str | None = None) -> str:
    local = codecs.lookup(locale.getpreferredencoding(do_setlocale=False)).name
    default = "utf-8" if local == "ascii" else local
    try:
        return _read_text(sys.stdin.buffer, "standard input", encoding, default)
    except OSError as error:
        raise DataError(f"cannot read standard input: {error.strerror}") from error


def checked_text(text: str, what: str) -> str:
    """Refuses the surrogates that Python leaves for undecodable bytes in arguments and input."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"{what} is not valid {sys.getfilesystemencoding().upper()} at character "
            f"{error.start + 1}; check that the terminal's encoding matches the locale"
        ) from None
    return text


def _read_text(file: BinaryIO, source: str, encoding: str | None, default: str) -> str:
    """The text with no byte-order mark, `\\n` for line ends, and without its last line end."""
    data = bytearray()
    while chunk := file.read(1 << 20):
        data += chunk
        if len(data) > _MAX_BYTES:
            raise DataError(f"{source} is over the limit of {_MAX_BYTES >> 20} MiB")
        if len(chunk) < 1 << 20:  # a terminal would wait for a second Ctrl-D
            break
    advice = "if it is text, name its encoding, as in --encoding"
    try:
        text = decode_text(data, encoding, default)
    except UnicodeError as error:
        raise DataError(f"{source}, {error}; {advice} cp1252") from None
    if "\0" in text:
        raise DataError(f"{source} holds NUL bytes; {advice} utf-16-le")
    return unix_lines(text).removeprefix("\ufeff").removesuffix("\n")
