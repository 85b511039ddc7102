"""What a model file provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unpad.checkpoint import StoredTensor
from unpad.graph import Graph
from unpad.models.config import Config
from unpad.models.weights import WeightSource

Tensors = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]  # as in config.json
    build: Callable[[Config], Graph]
    context: Callable[[Config], int]  # the longest sequence that the model was made for
    base_prefix: str  # which a checkpoint saved without its head lacks

    gguf_type: str
    # GGUF metadata, with the "type." prefix implied, as config.json would say it.
    config_from_gguf: Callable[[Config, Tensors], dict[str, Any]]
    # transformers' names to GGUF's, less ".weight" and ".bias"; {} is a layer's number.
    gguf_names: Mapping[str, str]
    # What llama.cpp's converter did to a tensor, undone. Goes by the end of transformers' name.
    undo_gguf: Mapping[str, Callable[[WeightSource, Config], WeightSource]] = field(
        default_factory=dict
    )
