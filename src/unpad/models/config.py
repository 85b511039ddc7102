"""A model's settings, read with their types checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unpad.errors import CheckpointError, UnsupportedError

MAX_SIZE = 1 << 24
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Config:
    """config.json or GGUF metadata. Null counts as absent, and no default means required."""

    values: Mapping[str, Any]
    prefix: str = ""

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, *, most: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= most:
            raise self.error(key, f"a whole number from 1 to {most:,}")
        return value

    def layers(self, key: str) -> int:
        return self.size(key, most=MAX_LAYERS)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or zero):
            raise self.error(key, "a number that is not negative" if zero else "a positive number")
        return float(value)

    def rate(self, key: str, default: float = 0.0) -> float:
        value = self.number(key, default, zero=True)
        if value >= 1:
            raise self.error(key, "below 1")
        return value

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list | tuple | np.ndarray) or len(values) != count:
            raise self.error(key, f"a list of {count} numbers")
        values = values.tolist() if isinstance(values, np.ndarray) else values
        return [Config({key: value}).number(key) for value in values]

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.error(key, "an object")
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Refuses any other value of an option that would change the model's output."""
        if self.get(key, supported[0]) not in supported:
            raise UnsupportedError(f"{self.prefix}{key} = {self.get(key)!r} is not supported")

    def error(self, key: str, expected: str) -> CheckpointError:
        found = "missing" if self.get(key) is None else repr(self.get(key))[:80]
        return CheckpointError(f"config: {self.prefix}{key} must be {expected}, but is {found}")


def divide(whole: int, parts: int, description: str) -> int:
    if whole % parts:
        raise CheckpointError(f"config: {description}: {parts} does not divide {whole}")
    return whole // parts
