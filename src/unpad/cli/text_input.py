"""Text from files, standard input and arguments, however it was saved."""

import codecs
import locale
import sys
from pathlib import Path
from typing import BinaryIO

from unpad.errors import DataError, PromptError

_MAX_BYTES = 1 << 28


def read_text_file(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            data = _read(file, str(path))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    return _decode(data, str(path), encoding, "UTF-8")


def read_standard_input(encoding: str | None = None) -> str:
    try:
        data = _read(sys.stdin.buffer, "standard input")
    except OSError as error:
        raise DataError(f"cannot read standard input: {error.strerror}") from error
    local = locale.getpreferredencoding(do_setlocale=False)
    usual = "UTF-8" if codecs.lookup(local).name in ("ascii", "utf-8") else local
    return _decode(data, "standard input", encoding, usual)


def checked_text(text: str, what: str) -> str:
    """Refuse the stand-ins that Python leaves for undecodable bytes in arguments and lines."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"{what} is not valid {sys.getfilesystemencoding().upper()} at character "
            f"{error.start + 1}; check that the terminal's encoding matches the locale"
        ) from None
    return text


def _read(file: BinaryIO, source: str) -> bytes:
    """A pipe or a device may never end."""
    data = bytearray()
    while chunk := file.read(1 << 20):
        data += chunk
        if len(data) > _MAX_BYTES:
            raise DataError(f"{source} is over the limit of {_MAX_BYTES >> 20} MiB")
        if len(chunk) < 1 << 20:  # a terminal would wait for a second Ctrl-D
            break
    return bytes(data)


def _decode(data: bytes, source: str, encoding: str | None, usual: str) -> str:
    """The text with no byte-order mark, `\\n` for line ends, and without its last line end."""
    from unpad.datafiles.source import stated_encoding  # a prompt given as an argument needs none

    encoding = (stated_encoding(data, encoding) or encoding or usual).upper().removesuffix("-SIG")
    advice = "if it is text, name its encoding, as in --encoding"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise DataError(f"{source}, line {line}: not valid {encoding}; {advice} cp1252") from None
    except UnicodeError as error:
        raise DataError(f"{source}: not valid {encoding}: {error}") from None
    if "\0" in text:
        raise DataError(f"{source} holds NUL bytes; {advice} utf-16-le")
    return _unix_lines(text).removeprefix("\ufeff").removesuffix("\n")


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
