"""A file's bytes as text: compression, encoding and line ends."""

import codecs
import gzip
import io
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from unpad.datafiles.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Location, Row
from unpad.errors import DataError
from unpad.parsing import detect_encoding

_HEAD_CHARACTERS = 1 << 20

_OTHER_FORMATS = (
    (b"PK\x03\x04", "a workbook or zip archive; save it as CSV UTF-8, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "an old Excel or Word file; save it as CSV UTF-8 or as text"),
    (b"%PDF-", "a PDF; extract its text first"),
    (b"{\\rtf", "rich text; save it as plain text"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"),
    (b"\xfd7zXZ", "compressed with xz; unpack it first"),
    (b"BZh91AY", "compressed with bzip2; unpack it first"),
    (b"ARROW1", "an Arrow file; save it as Parquet"),
    (b"\xff\xff\xff\xff", "an Arrow stream; save it as Parquet"),
    (b"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"),
)

# Undecodable bytes become a lone surrogate, which no valid text holds. Only their row is then bad;
# an exception would end the stream.
_UNDECODABLE = "\udcff"
_MARK_UNDECODABLE = "unpad.mark"
codecs.register_error(
    _MARK_UNDECODABLE, lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end)
)
_BLANK_OR_FENCE = re.compile(r"\s*+(```\w*)?\s*")


@dataclass(frozen=True)
class Source:
    path: Path
    compressed: bool
    encoding: str

    @classmethod
    def of(cls, path: Path, encoding: str | None) -> "Source":
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise DataError(f"{path} is a folder; name the files in it")
        if not stat.S_ISREG(mode):
            raise DataError(f"{path} is a pipe or a device; save the data to a file first")
        compressed = cls(path, False, "").first_bytes().startswith(b"\x1f\x8b")
        start = cls(path, compressed, "").first_bytes()
        for magic, what in _OTHER_FORMATS:
            if start.startswith(magic):
                raise DataError(f"{path} is {what}")
        return cls(path, compressed, detect_encoding(start, encoding))

    def first_bytes(self) -> bytes:
        with self._open_bytes() as file:
            return file.read(4096)

    def open(self) -> IO[str]:
        """CRLF and CR read as LF."""
        return io.TextIOWrapper(self._open_bytes(), self.encoding, _MARK_UNDECODABLE)

    def head(self) -> str:
        with self.open() as file:
            return file.read(_HEAD_CHARACTERS)

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.open() as file:
            lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
            for number, line in enumerate(lines, 1):
                if len(line) == MAX_ROW_CHARACTERS:
                    raise self.location(number).error(TOO_LONG)
                # Files joined with `cat` keep their byte-order marks.
                yield number, line.removeprefix("\ufeff")

    def location(self, line: int) -> Location:
        return Location(str(self.path), line)

    def check_decoded(self, line: int, text: str) -> BadRow | None:
        if _UNDECODABLE not in text:
            return None
        name = self.encoding.upper().removesuffix("-SIG")
        return BadRow(
            self.location(line),
            f"the bytes are not {name}; save the file as UTF-8, or name its encoding "
            "(Excel's plain CSV in western Europe and the Americas is --encoding cp1252)",
        )

    def _open_bytes(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self.compressed else self.path.open("rb")


def is_blank_or_fence(line: str) -> bool:
    """A blank line, or the code fence of a table that was copied from a page."""
    return _BLANK_OR_FENCE.fullmatch(line) is not None


def read_lines(source: Source) -> Iterator[Row | BadRow]:
    for number, line in source.lines():
        if line.strip():
            fields = {"text": line.removesuffix("\n")}
            yield source.check_decoded(number, line) or Row(source.location(number), fields)
