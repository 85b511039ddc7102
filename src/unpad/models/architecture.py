"""What each file in families/ provides: a graph builder, and how its checkpoints are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unpad.checkpoint import StoredTensor
from unpad.graph import Graph
from unpad.models.config import Config
from unpad.models.weights import WeightSource

Tensors = Mapping[str, StoredTensor]
Undo = Callable[[WeightSource, Config], WeightSource]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str  # as in config.json
    class_name: str  # transformers' class, such as LlamaForCausalLM
    build: Callable[[Config], Graph]
    context: Callable[[Config], int]  # the longest sequence that the model was made for
    build_mtp: Callable[[Config], Graph] | None = None  # its multi-token-prediction head
    # transformers' defaults for the keys that published config.json files leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    multimodal_types: tuple[str, ...] = ()  # the model types whose text model this is
    base_prefix: str = "model."  # missing in a checkpoint saved without its LM head
    # Name suffixes that differ between transformers' modules and published checkpoints.
    stored_as: Mapping[str, str] = field(default_factory=dict)

    gguf_types: tuple[str, ...]
    # Translates GGUF metadata, without its "type." prefix, to config.json's keys.
    config_from_gguf: Callable[[Config, Tensors], dict[str, Any]]
    # transformers' names to GGUF's, without ".weight" and ".bias"; {} is a layer's number.
    # Alternatives are separated by "|".
    gguf_names: Mapping[str, str]
    # Undoes llama.cpp's conversion of a tensor. Keyed by the suffix of transformers' name.
    undo_gguf: Mapping[str, Undo] = field(default_factory=dict)
    # Whether a layer's tensor, by number and name, may go unused without changing the output.
    unused_in_gguf: Callable[[Config, int, str], bool] = lambda config, layer, name: False
