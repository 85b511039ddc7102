"""A model's config.json or GGUF metadata, read through getters that check types and ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from unpad.errors import CheckpointError, UnsupportedError

MAX_SIZE = 1 << 24
MAX_HEADS = 1 << 14  # also the limit of the head size and of the number of experts
MAX_LAYERS = 1024

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """Null counts as absent. A getter that is given no default requires its key."""

    values: Mapping[str, Any]
    prefix: str = ""
    # How the model will be used, which a few architectures must know.
    context: int = MAX_SIZE  # the longest sequence that will be run
    gguf_order: bool = False  # keep GGUF's order where reordering would need dequantising

    def changed(self, **values: Any) -> "Config":
        return replace(self, values={**self.values, **values})

    def first_key(self, *keys: str) -> str:
        """The first of a setting's alternative keys that is present, or else the last."""
        return next((key for key in keys if self.get(key) is not None), keys[-1])

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        if isinstance(value, np.ndarray):
            return value[: MAX_HEADS + 1].tolist()
        return default if value is None else value

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"a whole number from {least} to {most:,}", default)
        return value

    def count(self, key: str, *, most: int = MAX_SIZE) -> int:
        """As `size`, but 0 is allowed, and is the default."""
        return self.size(key, 0, least=0, most=most)

    def per_layer(self, key: str, layers: int) -> list[int]:
        """One count for all layers, or one for each."""
        values = self.get(key)
        values = values if isinstance(values, list) else [values] * layers
        if len(values) != layers or any(type(v) is not int or v < 0 for v in values):
            raise self.error(key, f"a whole number, or a list of {layers}")
        return values

    def choices(self, key: str, count: int, supported: Sequence[T]) -> list[T]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != count:
            raise self.error(key, f"a list of {count} items")
        for value in values:
            if value not in supported:
                raise UnsupportedError(f"{value!r:.80} in {self.prefix}{key} is not supported")
        return values

    def layers(self, key: str) -> int:
        return self.size(key, most=MAX_LAYERS)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, default)
        # Kernels work in float32.
        if type(value) not in (int, float) or not (1e-37 < value < 1e38 or (zero and value == 0)):
            expected = "a number that is not negative" if zero else "a positive number"
            raise self.error(key, expected, default)
        return float(value)

    def rate(self, key: str, default: float = 0.0) -> float:
        value = self.number(key, default, zero=True)
        if value >= 1:
            raise self.error(key, "below 1")
        return value

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list | tuple) or len(values) != count:
            raise self.error(key, f"a list of {count} numbers")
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
        """Raises unless the key is absent or has one of the `supported` values."""
        if self.get(key, supported[0]) not in supported:
            raise UnsupportedError(f"{self.prefix}{key} = {self.get(key)!r:.80} is not supported")

    def error(self, key: str, expected: str, default: object = None) -> CheckpointError:
        found = "missing" if default is None else f"absent, and works out as {default!r:.80}"
        found = found if self.get(key) is None else repr(self.get(key))[:80]
        return CheckpointError(f"config: {self.prefix}{key} must be {expected}, but is {found}")


def divide(whole: int, parts: int, description: str) -> int:
    if whole % parts:
        raise CheckpointError(f"config: {description}: {parts} does not divide {whole}")
    return whole // parts
