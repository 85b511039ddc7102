"""A vision tower as a checkpoint holds it: its settings, and the tensor of each weight."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.checkpoint import Checkpoint, StoredTensor, dequantize, row_bytes
from unpad.errors import UnsupportedError
from unpad.graph import Weight
from unpad.models import weights
from unpad.models.config import Config
from unpad.models.weight_mapper import checked_tensor
from unpad.models.weights import BLOCK, Reader, WeightSource

# Patterns for the start of a weight's name, and what a checkpoint has in its place. Alternatives
# are separated by "|".
Names = Mapping[str, str]
# For weights that are not stored as they are used, by the end of their names.
Sources = Mapping[str, Callable[[Weight], WeightSource]]

_SAMPLED_ROWS = 4


@dataclass(frozen=True)
class StoredTower:
    """Settings are under transformers' keys, for an mmproj file too."""

    checkpoint: Checkpoint  # the model's folder, or the mmproj file
    whole: Config  # config.json
    text: Config  # the language model's
    processor: Config  # the image processor's
    names: Names
    image_tokens: int | None = None  # the most that the user lets an image take
    random_weights: bool = False
    _used: set[str] = field(default_factory=set)

    @property
    def is_gguf(self) -> bool:
        return self.checkpoint.format == "gguf"

    @property
    def width(self) -> int:
        return self.text.size("hidden_size")

    @cached_property
    def fingerprint(self) -> bytes:
        """Of the settings, and of the start of each tensor, which any training changes."""
        settings = self.whole.values, self.processor.values, self.image_tokens, self.random_weights
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        if origin := self.checkpoint.origin:  # perhaps not downloaded
            digest.update(origin.encode())
        elif not self.random_weights:
            for tensor in (self.checkpoint.tensors[name] for name in sorted(self._used)):
                digest.update(tensor.read(0, _SAMPLED_ROWS if len(tensor.shape) == 2 else 1).data)
        return digest.digest()

    def vision(self, defaults: Mapping[str, object]) -> Config:
        given = self.whole.section("vision_config").items()
        return Config({**defaults, **{key: value for key, value in given if value is not None}})

    def source(self, weight: Weight, special: Sources | None = None) -> WeightSource:
        if self.random_weights:
            return weights.random(weight)
        for end, source in (special or {}).items():
            if weight.name.endswith(end):
                return source(weight)
        return weights.stored(weight, self.tensor(weight.name, weight.shape), transposed=False)

    def table(self, name: str, rows: int, width: int) -> Callable[[int, int], Floats]:
        """A weight that no graph uses. The function reads some of its rows, and keeps none."""
        source = self.source(Weight(name, (rows, width)))
        return lambda start, stop: dequantize(source.open()(start, stop), source.dtype)

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """A tensor with more axes, such as a convolution's kernel, may be asked for as a matrix."""
        name = self._stored_name(name)
        self._used.add(name)
        found = self.checkpoint.tensors.get(name)
        if found and len(shape) == 2 < len(found.shape):
            by_first = found.shape[0], prod(found.shape[1:])
            found = replace(found, shape=by_first) if by_first == shape else found.as_matrix()
        tensors = {name: found} if found else {}
        return checked_tensor(self.checkpoint.name, tensors, name, shape, loose=True)

    def widened_mlp(self, up: str, down: str, hidden: int) -> Sources:
        """For an MLP that is built with `whole_blocks(hidden)` units. The added ones are zero."""

        def widened(weight: Weight, shape: tuple[int, ...]) -> WeightSource:
            return _with_zeros(self.source(replace(weight, shape=shape)), weight)

        return {
            f"{up}.weight": lambda weight: widened(weight, (hidden, weight.inputs)),
            f"{up}.bias": lambda weight: widened(weight, (hidden,)),
            f"{down}.weight": lambda weight: widened(weight, (weight.outputs, hidden)),
        }

    def require_all_used(self) -> None:
        for name in sorted(self.checkpoint.tensors.keys() - self._used):
            if not name.startswith(("a.", "mm.a.")):  # an audio encoder's
                raise UnsupportedError(
                    f"{self.checkpoint.name} has the tensor {name}, for which unpad's vision tower "
                    "has no use; the output would be wrong without it"
                )

    def _stored_name(self, name: str) -> str:
        for pattern, stored in self.names.items():
            if match := re.match(pattern, name):
                choices = [match.expand(it) + name[match.end() :] for it in stored.split("|")]
                return next((it for it in choices if it in self.checkpoint.tensors), choices[0])
        return name


def whole_blocks(size: int) -> int:
    """Several towers' MLPs have 4,304 units, and a matrix of so many inputs is not quantised."""
    return size + -size % BLOCK


def _with_zeros(source: WeightSource, weight: Weight) -> WeightSource:
    def open_widened() -> Reader:
        read = source.open()

        def read_widened(start: int, stop: int) -> Bytes:
            rows = np.zeros((stop - start, row_bytes(source.dtype, widened.columns)), np.uint8)
            if start < source.rows:
                stored = read(start, min(stop, source.rows))
                rows[: len(stored), : stored.shape[1]] = stored
            return rows

        return read_widened

    widened = WeightSource(weight, source.dtype, open_widened)
    return source if weight == source.weight else widened
