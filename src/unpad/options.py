"""Declares an option once: its check, flag, help text and JSON schema come from its field."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from unpad.errors import OptionError


class Kind(NamedTuple):
    """The values that an option takes."""

    check: Callable[[str, Any], Any]  # (name, value) -> the value to use, or raises OptionError
    schema: Mapping[str, Any]  # in JSON
    flag_type: Any = str
    metavar: str | None = "TEXT"


class Option(NamedTuple):
    kind: Kind
    help: str


class Default(int):
    """A default that the engine may adapt to the device. The same number, if given, is kept."""


def without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """For JSON, in which a Default would become a number that was given."""
    return {name: value for name, value in values.items() if not isinstance(value, Default)}


def option(default: Any, kind: Kind, help: str) -> Any:
    """A dataclass field that is an option."""
    return field(default=default, metadata={"option": Option(kind, help)})


def options_of(config_class: Any) -> dict[str, Option]:
    return {it.name: it.metadata["option"] for it in fields(config_class) if it.metadata}


def check_options(config: Any, label: Callable[[str], str] = str) -> None:
    """Checks and normalises a frozen dataclass's options. None passes if it is the default.

    `label` gives an option's name in messages.
    """
    for name, (kind, _) in options_of(config).items():
        if isinstance(value := getattr(config, name), Default):
            continue
        if value is not None or getattr(type(config), name) is not None:
            object.__setattr__(config, name, kind.check(label(name), value))


def integer(low: int, high: int | None = None) -> Kind:
    schema = {"type": "integer", "minimum": low} | ({} if high is None else {"maximum": high})
    return Kind(lambda name, value: whole_number(name, value, low, high), schema, int, "N")


def number(low: float, high: float) -> Kind:
    schema = {"type": "number", "minimum": low, "maximum": high}
    return Kind(lambda name, value: real_number(name, value, low, high), schema, float, "X")


def choice(*allowed: str) -> Kind:
    return Kind(lambda name, value: one_of(name, value, allowed), {"enum": allowed}, str, "NAME")


def text(metavar: str, check: Callable[[str, Any], Any] = lambda name, value: value) -> Kind:
    """Without `check`, the code that uses the value checks it."""
    return Kind(check, {"type": "string"}, str, metavar)


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise OptionError(f"{name} must be a whole number {bounds}, not {show(value)}")


def real_number(name: str, value: Any, low: float, high: float) -> float:
    number: Any = value
    if isinstance(value, Real) and not isinstance(value, bool) and low <= number <= high:
        return float(value)
    raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {show(value)}")


def boolean(name: str, value: Any, alternative: str = "") -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False{alternative}, not {show(value)}")
    return value


def one_of(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise OptionError(f"{name} must be one of {listed}, not {show(value)}")
    return value


def strings(name: str, values: Any) -> tuple[str, ...]:
    if not is_collection(values):
        raise OptionError(f"{name} must be a list of strings, not {show(values)}")
    listed = tuple(values)
    for value in listed:
        if not isinstance(value, str) or not value:
            raise OptionError(f"{name} must hold strings that are not empty, not {show(value)}")
    return listed


def is_collection(value: Any) -> bool:
    """A list, an array, a generator or the like, but not text, a mapping or an array's scalar."""
    listed = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return listed and getattr(value, "ndim", 1) != 0


def show(value: Any) -> str:
    """A value, short enough for an error message."""
    try:
        return repr(value)[:80]
    except ValueError:  # Python refuses to print an integer of over 4,300 digits
        return "a huge number" if isinstance(value, int) else "a value that holds a huge number"
    except RecursionError:
        return "a deeply nested value"


BOOLEAN = Kind(boolean, {"type": "boolean"}, bool, None)
