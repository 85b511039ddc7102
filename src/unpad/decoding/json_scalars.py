"""JSON's strings and numbers as Lark terminals, in each way that a value can be written."""

import json
import re
from decimal import Decimal

from unpad.decoding.json_forms import Bound, Numbers, Scalar

PLAIN = r'[^"\\\x00-\x1F]'
_HEX = "[0-9a-fA-F]"
_SHORT_ESCAPE = r'\\["\\\/bfnrt]'
# Half of a surrogate pair is no character: it cannot be encoded as UTF-8.
_UNICODE_ESCAPE = (
    rf"\\u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
CHARACTER = f"({PLAIN}|{_SHORT_ESCAPE}|{_UNICODE_ESCAPE})"
# In a known string, no writer of JSON escapes these, and each other spelling enlarges the lexer.
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_ .,:()-]")
NEEDLESS_ESCAPE = r"/(?s:.*)\\u00(2[089c-eC-E]|3[0-9aA]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF])(?s:.*)/"

ZEROS = "0{1,8}"  # after a whole number's point; a model that wants another digit must stop
_UNSIGNED = r"(0|[1-9][0-9]*)"
_ANY_FRACTION = r"(\.[0-9]+)?"
_EXPONENTS = range(-30, 31)


def literal(text: str) -> str:
    """A Lark expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def string(least: int = 0, most: int | None = None) -> str:
    """The grammar defines JSON_CHARACTER as CHARACTER."""
    if most == 0:
        return literal('""')
    count = "*" if not least and most is None else f"{{{least},{'' if most is None else most}}}"
    return f'/"/ JSON_CHARACTER{count} /"/'


def constant(value: Scalar) -> str:
    if isinstance(value, Decimal):
        return f"/{'-' * (value < 0)}{_equal(value.copy_abs())}/"
    if not isinstance(value, str):
        return literal(json.dumps(value))
    if not _NEVER_ESCAPED.sub("", value):
        return literal(f'"{value}"')
    return f'/"{"".join(map(_spellings, value))}"/'


def number(form: Numbers) -> str:
    low, high, places = form.low, form.high, form.places
    if places is None and not (low or high):
        return f"/-?{_UNSIGNED}{_ANY_FRACTION}([eE][+-]?[0-9]+)?/"
    if places is None:  # a model that is kept from 0 would write 0.000... for ever
        longest = max(len(_digits(bound.value)[1]) for bound in (low, high) if bound)
        shape = rf"{_UNSIGNED}(\.[0-9]{{1,{longest + 24}}})?"
    elif places:
        shape = rf"{_UNSIGNED}(\.[0-9]{{1,{places}}}({ZEROS})?)?"
    else:  # with a point it is read as a float, which holds 15 digits exactly
        shape = rf"{_UNSIGNED}|(0|[1-9][0-9]{{0,14}})\.{ZEROS}"
    halves = []
    if not high or high.value >= 0:
        halves.append(_magnitudes(shape, low, high, places))
    if not low or low.value < 0:
        least, most = (it and Bound(it.value.copy_negate(), it.exclusive) for it in (high, low))
        halves.append(f'"-" ({_magnitudes(shape, least, most, places)})')
    return " | ".join(halves)


def _magnitudes(shape: str, low: Bound | None, high: Bound | None, places: int | None) -> str:
    """Numbers without a sign."""
    terms = [f"/{shape}/"]
    if low and low.value >= 0:
        terms.append(f"/{_above(low.value, or_equal=not low.exclusive)}/")
    if high:
        terms.append(f"~/{_above(high.value, or_equal=high.exclusive)}/")
    if places is not None:
        return " & ".join(terms)
    # With an exponent: where every mantissa from 1 to 9.99... is in range.
    exponents = [
        f"-0?{-power}" if power < 0 else rf"\+?0?{power}"
        for power in _EXPONENTS
        if (not low or Bound(Decimal(10) ** power, False) >= low)
        and (not high or Decimal(10) ** (power + 1) <= high.value)
    ]
    scientific = rf" | /[1-9](\.[0-9]{{1,17}})?[eE]({'|'.join(exponents)})/"
    return " & ".join(terms) + scientific * bool(exponents)


def _digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(value: Decimal) -> str:
    whole, fraction = _digits(value)
    return rf"{whole}\.{fraction}({ZEROS})?" if fraction else rf"{whole}(\.{ZEROS})?"


def _above(value: Decimal, *, or_equal: bool) -> str:
    """Numbers with more whole digits, or with a larger digit at the first that differs."""
    whole, fraction = _digits(value)
    longer = [f"[0-9]{{{len(whole) + 1},}}"]
    longer += [f"{start}[0-9]{{{len(whole) - at - 1}}}" for at, start in _first_larger(whole)]
    finer = [start for _, start in _first_larger(fraction)]
    finer.append(fraction if or_equal else f"{fraction}0*[1-9]")
    options = [f"({'|'.join(longer)}){_ANY_FRACTION}", rf"{whole}\.({'|'.join(finer)})[0-9]*"]
    return "|".join(options + [whole] * (or_equal and not fraction))


def _first_larger(digits: str) -> list[tuple[int, str]]:
    """For each place, the digits before it and then a larger one."""
    return [(at, f"{digits[:at]}[{int(it) + 1}-9]") for at, it in enumerate(digits) if it != "9"]


def _spellings(character: str) -> str:
    if _NEVER_ESCAPED.match(character):
        return re.escape(character)
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    options = ["".join(rf"\\u(?i:{unit})" for unit in units)]
    if character in '"\\/\b\f\n\r\t':
        letter = json.dumps(character)[-2]
        options.append(rf"\\\x{ord(letter):02x}")
    if re.match(PLAIN, character) and not "\ud800" <= character <= "\udfff":
        options.append(rf"\x{{{ord(character):x}}}")
    return f"({'|'.join(options)})"
