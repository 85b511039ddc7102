"""Sizes in bytes, as people write them."""

import re

from unpad.errors import OptionError


def parse_bytes(size: int | str, name: str = "memory") -> int:
    """Reads "6GB" as decimal, and "6G" or "6GiB" as binary."""
    pattern = r"\s*(\d{1,18}(?:\.\d{0,18})?)\s*(?:([kmgt])(i?))?(b?)\s*"
    match = re.fullmatch(pattern, str(size).lower())
    if not match or not float(match[1]):
        raise OptionError(f'{name} must be a number of bytes or a size like "6GiB", not {size!r}')
    number, prefix, binary, has_b = match.groups()
    base = 1000 if has_b and not binary else 1024
    return max(1, int(float(number) * base ** " kmgt".index(prefix or " ")))


def show_bytes(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.{2 if power >= 30 else 1}f} {unit}"
    return f"{size} bytes"
