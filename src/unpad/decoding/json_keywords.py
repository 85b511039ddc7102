"""The keywords of one JSON schema, checked and as plain values."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from unpad.decoding.json_forms import Bound, Scalar
from unpad.decoding.json_references import unusable
from unpad.options import show

TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
LONGEST = 1 << 24  # no output has more tokens, so a larger count is as good as this
LIST = (list, tuple)

Parts = Sequence[Mapping[str, Any]]  # schemas that all apply, apart from their subschemas


def keyword_of(
    schema: Mapping[str, Any], name: str, kind: Any, noun: str, default: Any = None
) -> Any:
    if (value := schema.get(name)) is None:
        return default
    if not isinstance(value, kind):
        raise unusable(f"{name} must be {noun}, not {show(value)}")
    return value


def subschema(schema: Mapping[str, Any], name: str) -> Any:
    return keyword_of(schema, name, Mapping | bool, "a schema", True)


def types_of(schema: Mapping[str, Any]) -> set[str]:
    given = keyword_of(schema, "type", (str, *LIST), "a string or a list", sorted(TYPES))
    names = [given] if isinstance(given, str) else given
    for name in names:
        if not isinstance(name, str) or name not in TYPES:
            raise unusable(f"{show(name)} is not a type; they are {', '.join(sorted(TYPES))}")
    return {*names, *["integer"] * ("number" in names)}


def listed_values(schema: Mapping[str, Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    if "const" in schema:
        yield "const", [schema["const"]]
    if (values := keyword_of(schema, "enum", LIST, "a list")) is not None:
        yield "enum", values


def are_scalars(values: Sequence[Any]) -> bool:
    return not any(isinstance(value, (dict, *LIST)) for value in values)


def schema_of(value: Any) -> dict[str, Any]:
    """The schema that only this value fits."""
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, LIST):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    return {"const": value}


def scalar(value: Any) -> Scalar:
    return (
        value if value is None or isinstance(value, str | bool) else _decimal("a constant", value)
    )


def _decimal(name: str, value: Any) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 10**309:
        raise unusable(f"{name} must be a finite number, not {show(value)}")
    return Decimal(str(value))


def json_number(value: Decimal) -> int | float:
    return int(value) if value == int(value) else float(value)


def count_range(parts: Parts, noun: str) -> tuple[int, int | None]:
    def given(name: str) -> list[int]:
        counts = [_decimal(name, part[name]) for part in parts if part.get(name) is not None]
        if any(count < 0 or count != int(count) for count in counts):
            raise unusable(f"{name} must be a whole number of at least 0")
        return list(map(int, counts))

    most = min(given(f"max{noun}"), default=LONGEST)
    return min(max(given(f"min{noun}"), default=0), LONGEST), most if most < LONGEST else None


def number_range(parts: Parts) -> tuple[Bound | None, Bound | None, list[Decimal]]:
    """The lowest and highest number, and what it must be a multiple of."""

    def bounds(name: str) -> Iterator[Bound]:
        for part in parts:
            exclusive = part.get(keyword := f"exclusive{name.title()}")
            if part.get(name) is not None:  # draft 4 marks this one as exclusive with a boolean
                yield Bound(_decimal(name, part[name]), exclusive is True)
            if not isinstance(exclusive, bool | None):
                yield Bound(_decimal(keyword, exclusive), True)

    given = (part.get("multipleOf") for part in parts)
    steps = [_decimal("multipleOf", step) for step in given if step is not None]
    if any(step <= 0 for step in steps):
        raise unusable("multipleOf must be above 0")
    high = min(bounds("maximum"), key=lambda it: (it.value, not it.exclusive), default=None)
    return max(bounds("minimum"), default=None), high, steps


def is_within(value: Decimal, low: Bound | None, high: Bound | None) -> bool:
    above = low is None or value > low.value or (value == low.value and not low.exclusive)
    return above and (
        high is None or value < high.value or (value == high.value and not high.exclusive)
    )


def is_decimal_place(step: Decimal) -> bool:
    """1, 0.1, 0.01 and so on."""
    return step <= 1 and step.normalize().as_tuple().digits == (1,)
