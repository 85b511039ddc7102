"""Arrow's rows, with the values that JSON lines would hold.

An Arrow struct has every key that any row has, and fills the others with null. A null that was
really written there cannot be told from those fillers. In a list, a map or JSON text it can.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from unpad.datafiles.rows import Location, Row

_Convert = Callable[[Any], Any]


def arrow_rows(table: Any, places: Iterator[Location]) -> Iterator[Row]:
    """`table` is a pyarrow Table or RecordBatch. A column that is null stays, as None."""
    converters = _converters(table.schema)
    for stored, place in zip(table.to_pylist(), places, strict=False):
        fields = stored | {name: convert(stored[name]) for name, convert in converters.items()}
        yield Row(place, fields, None if fields == stored else stored)


def _converters(fields: Any) -> dict[str, _Convert]:
    return {field.name: convert for field in fields if (convert := _converter(field.type))}


def _converter(kind: Any) -> _Convert | None:
    """None for a type whose values need no change."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed
    if types.is_struct(kind):
        members = _converters(kind)
        return lambda struct: (
            struct
            and {
                key: members[key](value) if key in members else value
                for key, value in struct.items()
                if value is not None
            }
        )
    if types.is_map(kind):
        if not (types.is_string(kind.key_type) or types.is_large_string(kind.key_type)):
            return None
        item = _converter(kind.item_type) or (lambda value: value)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if hasattr(kind, "value_field") and (element := _converter(kind.value_type)):
        return lambda values: values and list(map(element, values))
    return None


def _parsed(text: str | None) -> Any:
    with suppress(ValueError, RecursionError):
        return None if text is None else json.loads(text)
    return text
