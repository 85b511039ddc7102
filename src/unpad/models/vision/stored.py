"""A vision tower as a checkpoint holds it: its settings, and the tensor of each weight."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from unpad.checkpoint import StoredTensor
from unpad.graph import Weight
from unpad.models import weights
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.weight_mapper import checked_tensor
from unpad.models.weights import WeightSource


@dataclass(frozen=True)
class StoredTower:
    """Settings are under transformers' keys, for an mmproj file too."""

    name: str  # of the folder or file, for messages
    whole: Config  # config.json
    text: Config  # the language model's
    processor: Config  # the image processor's
    tensors: Tensors | None  # None for random weights
    # Patterns for the start of a weight's name, and what the checkpoint has in its place.
    # Alternatives are separated by "|".
    names: Mapping[str, str]
    image_tokens: int | None = None  # the most that the user lets an image take
    fetch: Callable[[], object] = lambda: None
    # For weights that are not stored as they are used, by the end of their names.
    readers: Mapping[str, Callable[["StoredTower", Weight], WeightSource]] = field(
        default_factory=dict
    )
    used: set[str] = field(default_factory=set)

    @property
    def vision(self) -> Config:
        return Config(self.whole.section("vision_config"))

    @property
    def width(self) -> int:
        return self.text.size("hidden_size")

    def source(self, weight: Weight) -> WeightSource:
        if self.tensors is None:
            return weights.random(weight)
        read = next((it for end, it in self.readers.items() if weight.name.endswith(end)), None)
        return read(self, weight) if read else self.plain(weight)

    def plain(self, weight: Weight) -> WeightSource:
        tensor = self.tensor(weight.name, weight.shape)
        return weights.stored(weight, tensor, transposed=weight.transposed)

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """A convolution's kernel may be asked for as a matrix."""
        assert self.tensors is not None
        name = self.stored_name(name)
        found = self.tensors.get(name)
        if found and len(shape) == 2 < len(found.shape):
            found = replace(found, shape=(found.shape[0], prod(found.shape[1:])))
        self.used.add(name)
        return checked_tensor(self.name, {name: found} if found else {}, name, shape, loose=True)

    def stored_name(self, name: str) -> str:
        for pattern, stored in self.names.items():
            if match := re.match(pattern, name):
                choices = [match.expand(it) + name[match.end() :] for it in stored.split("|")]
                return next((it for it in choices if it in (self.tensors or ())), choices[0])
        return name
