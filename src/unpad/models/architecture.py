"""What each file in families/ provides: a graph builder, and how its checkpoints are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unpad.arrays import Floats
from unpad.checkpoint import StoredTensor
from unpad.graph import Graph, Weight
from unpad.graph.sharding import WeightShard
from unpad.models.config import Config
from unpad.models.pooling import DenseSpec
from unpad.models.weights import WeightSource

Tensors = Mapping[str, StoredTensor]
Undo = Callable[[WeightSource, Config], WeightSource]
# Finds one of a layer's GGUF tensors, by its name after "blk.N." and its expected shape.
FindPart = Callable[[str, tuple[int, ...]], StoredTensor]
# Finds a weight's parts, and returns a function that reads and joins them.
Join = Callable[[FindPart, Config], Callable[[], Floats]]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str  # as in config.json
    class_name: str  # transformers' class, such as LlamaForCausalLM
    build: Callable[[Config], Graph]
    context: Callable[[Config], int]  # the longest sequence that the model was made for
    build_mtp: Callable[[Config], Graph] | None = None  # its multi-token-prediction head
    # An encoder-decoder's encoder, which writes the keys and values that `build`'s decoder reads.
    build_encoder: Callable[[Config], Graph] | None = None
    source_rows: Callable[[Config], int] | None = None  # if every source has the same length
    # A cross-encoder's layers, from the first token's hidden state to the score.
    classifier: Callable[[Config], list[DenseSpec]] | None = None
    # Settings that only the names of a folder's tensors show.
    config_from_tensors: Callable[[Config, Tensors], dict[str, Any]] = lambda config, tensors: {}
    # transformers' defaults for the keys that published config.json files leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    multimodal_types: tuple[str, ...] = ()  # the model types whose text model this is
    base_prefix: str = "model."  # missing in a checkpoint saved without its LM head
    # Parts of names that differ between transformers' modules and published checkpoints.
    # Alternatives are separated by "|".
    stored_as: Mapping[str, str] = field(default_factory=dict)
    # Joined experts are stored either way round, and only their shapes tell which.
    experts_may_be_transposed: bool = False

    gguf_types: tuple[str, ...] = ()
    # Translates GGUF metadata, without its "type." prefix, to config.json's keys.
    config_from_gguf: Callable[[Config, Tensors], dict[str, Any]] = lambda metadata, tensors: {}
    # transformers' names to GGUF's, without ".weight" and ".bias"; {} is a layer's number.
    # Alternatives are separated by "|".
    gguf_names: Mapping[str, str] = field(default_factory=dict)
    # Undoes llama.cpp's conversion of a tensor. Keyed by the suffix of transformers' name.
    undo_gguf: Mapping[str, Undo] = field(default_factory=dict)
    # For a weight that the converter cuts into several tensors. Keyed in the same way.
    join_gguf: Mapping[str, Join] = field(default_factory=dict)
    # For a matrix that inference leaves in GGUF's order: its rows and columns in transformers'.
    gguf_layout: Callable[[Weight, Config], WeightShard | None] = lambda weight, config: None
    # Whether a layer's tensor, by number and name, may go unused without changing the output.
    unused_in_gguf: Callable[[Config, int, str], bool] = lambda config, layer, name: False
