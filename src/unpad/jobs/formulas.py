"""Keeps text in a table from running as a formula when a spreadsheet opens it."""

import re
import unicodedata

# A spreadsheet that expects another separator does not see our quotes, so it starts a cell after
# each of its own separators and each line break.
_SEPARATORS = ",;\t"
_NUMBER = re.compile(r'[-+][0-9.]+(?:[eE][-+]?[0-9]+)?[\]}" ]*+(?:,(?=[\r\n]))?(?=([,;\t\r\n]|\Z))')
# An item of a list that cannot call a function, run DDE or read another sheet.
_BULLET = re.compile(r"[-+] +(?:\*\*)?[^\W\d_][^(|!（\r\n]*+(?=[\r\n]|\Z)")


def guard_start(text: str) -> str:
    return f"'{text}" if text.startswith(("\t", "\r")) or _is_sign(text, _first(text, 0)) else text


def guard_inside(text: str, separator: str) -> str:
    """Guards what follows a line break, or a separator that is not the table's own."""
    others = _SEPARATORS.replace(separator, "")

    def guarded(found: re.Match[str]) -> str:
        at = _first(text, found.end(), skipped='"', stops=others + "\r\n")
        if not _is_sign(text, at):
            return found[0]
        if (number := _NUMBER.match(text, at)) and number[1] in (found[0], "", "\r", "\n"):
            return found[0]
        if found[0] in "\r\n" and _BULLET.match(text, at):
            return found[0]
        return f"{found[0]}'"

    return re.sub(f"[{others}\r\n]", guarded, text)


def _first(text: str, at: int, skipped: str = "", stops: str = "") -> int:
    """Spreadsheets may trim a cell before they read it."""
    while at < len(text) and (character := text[at]) not in stops:
        if character.isprintable() and not character.isspace() and character not in skipped:
            break
        at += 1
    return at


def _is_sign(text: str, at: int) -> bool:
    # Some spreadsheets read full-width signs as the plain ones.
    return unicodedata.normalize("NFKC", text[at : at + 1]) in tuple("=+-@")
