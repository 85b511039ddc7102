"""Values from files and models, as strict JSON and as text."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from unpad.errors import DataError

_MAX_DEPTH = 500  # of a value that holds NaN; the same at any depth of the caller's stack


def is_missing(value: Any) -> bool:
    """Data frames write a missing number as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_absent(value: Any, in_table: bool) -> bool:
    return is_missing(value) or (in_table and isinstance(value, str) and not value.strip())


def as_json(value: Any) -> str:
    """One line, in which a number that is not finite is null, and a date or the like is text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        if _depth(value) > _MAX_DEPTH:
            raise DataError(f"a value with NaN or infinity nests over {_MAX_DEPTH} deep") from None
        finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
        text = json.dumps(finite, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers end a line at these
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate, as JSON's escape


def as_text(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return as_json(value) if isinstance(value, bool | list | tuple | Mapping) else str(value)


def json_data(value: Any) -> Any:
    """Dataclasses as dicts, arrays as lists, and numbers that are not finite as None."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_data(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [it for it in level if isinstance(it, Mapping | list | tuple)]:
        level = [item for it in level for item in (it.values() if isinstance(it, Mapping) else it)]
        depth += 1
    return depth
