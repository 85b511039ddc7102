"""Sizes in bytes, as people write them."""

import re

from unpad.errors import OptionError


def parse_bytes(size: int | str) -> int:
    found = re.fullmatch(
        r"\s*(\d{1,18}(?:\.\d{0,18})?)\s*(?:([kmgt])(i?))?(b?)\s*", str(size).lower()
    )
    if not found or not float(found[1]):
        raise OptionError(f'memory must be a number of bytes or a size like "6GiB", not {size!r}')
    number, prefix, binary, spelled_out = found.groups()
    base = 1000 if spelled_out and not binary else 1024
    return max(1, int(float(number) * base ** " kmgt".index(prefix or " ")))


def show_bytes(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.{2 if power >= 30 else 1}f} {unit}"
    return f"{size} bytes"
