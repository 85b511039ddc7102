"""How a text's hidden states become one vector: an embedding, or a cross-encoder's score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import erf, prod
from typing import Literal, NamedTuple

import numpy as np

from unpad.arrays import Floats
from unpad.graph import Weight
from unpad.models.weights import WeightSource

HIDDEN = "hidden"  # the graph's named output

# Under sentence-transformers' names.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# By the name of torch's module.
ACTIVATIONS: Mapping[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * np.array([0.5 + 0.5 * erf(it * 0.5**0.5) for it in x], np.float32),
}


class DenseSpec(NamedTuple):
    module: str  # its path in transformers' model
    inputs: int
    outputs: int
    activation: str = "Identity"
    has_bias: bool = True

    def find(self, source_of: Callable[[Weight], WeightSource]) -> "Dense":
        weight = source_of(Weight(f"{self.module}.weight", (self.outputs, self.inputs)))
        bias = source_of(Weight(f"{self.module}.bias", (self.outputs,))) if self.has_bias else None
        return Dense(weight, bias, self.activation)


@dataclass(frozen=True)
class Dense:
    """It runs on the host, in float32: one row for each text is too little work for a step."""

    weight: WeightSource
    bias: WeightSource | None
    activation: str

    @cached_property
    def values(self) -> tuple[Floats, Floats | float]:
        return self.weight.to_float32(), self.bias.to_float32() if self.bias else 0.0

    def __call__(self, x: Floats) -> Floats:
        weight, bias = self.values
        # Unlike BLAS, einsum starts no threads that would compete with the engine's.
        return ACTIVATIONS[self.activation](np.einsum("oi,i->o", weight, x) + bias)


def normalise(x: Floats) -> Floats:
    return x / np.float32(max(np.sqrt(np.square(x).sum()), 1e-12))


@dataclass(frozen=True)
class PoolingHead:
    call: Literal["embed", "rerank"]
    width: int  # of the result
    modes: tuple[Mode, ...]  # their results are joined
    layers: tuple[Callable[[Floats], Floats], ...] = ()
    max_tokens: int | None = None  # longer texts are cut
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True

    @property
    def dense_layers(self) -> list[Dense]:
        return [layer for layer in self.layers if isinstance(layer, Dense)]

    @property
    def weight_bytes(self) -> int:
        return sum(4 * prod(layer.weight.weight.shape) for layer in self.dense_layers)

    def __call__(self, pooled: Floats) -> Floats:
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled
