"""Matches a checkpoint to its architecture, and each weight of the graph to a stored tensor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unpad.checkpoint import Checkpoint, StoredTensor
from unpad.checkpoint.dtypes import DECODERS
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Graph, Weight, ops
from unpad.models import gpt2, llama, mamba, mamba2, weights
from unpad.models.architecture import Architecture
from unpad.models.config import Config
from unpad.models.weights import WeightSource

ARCHITECTURES = (
    gpt2.ARCHITECTURE,
    llama.ARCHITECTURE,
    mamba.ARCHITECTURE,
    mamba2.ARCHITECTURE,
)
WEIGHT_TYPES = tuple(DECODERS)

_GGUF_SETTINGS_TENSORS = ("rope_freqs.weight",)


@dataclass(frozen=True)
class Model:
    config: Mapping[str, Any]  # as in config.json, for a GGUF file too
    graph: Graph  # unfused, and with dropout
    weights: Mapping[Weight, WeightSource]
    context: int

    @property
    def vocab_size(self) -> int:
        head = self.graph.nodes[-1].op
        assert isinstance(head, ops.Head)
        return head.weight.outputs


def load_model(checkpoint: Checkpoint, *, random_weights: bool = False) -> Model:
    """Checks the checkpoint against its architecture. Weights are read later, by back ends."""
    architecture, config = _identify(checkpoint)
    graph = architecture.build(config)
    if random_weights:
        sources = {weight: weights.random(weight) for weight in graph.find(Weight)}
    elif checkpoint.format == "gguf":
        sources = _gguf_sources(checkpoint, architecture, config, graph)
    else:
        if _has_own_head(checkpoint, graph):
            config = Config({**config.values, "tie_word_embeddings": False})
            graph = architecture.build(config)
        sources = _safetensors_sources(checkpoint, architecture, graph)
    return Model(config.values, graph, sources, architecture.context(config))


def _identify(checkpoint: Checkpoint) -> tuple[Architecture, Config]:
    config = Config(checkpoint.config)
    if checkpoint.format == "gguf":
        name = config.get("general.architecture")
        known = {architecture.gguf_type: architecture for architecture in ARCHITECTURES}
    else:
        name = config.get("model_type")
        known = {kind: item for item in ARCHITECTURES for kind in item.model_types}
    if not isinstance(name, str):
        raise CheckpointError(f"{checkpoint.name} does not say which architecture it holds")
    if name not in known:
        raise UnsupportedError(
            f"{checkpoint.name} has the architecture {name!r}; "
            f"unpad runs {', '.join(sorted(known))}"
        )
    architecture = known[name]
    if checkpoint.format == "gguf":
        metadata = Config(checkpoint.config, f"{name}.")
        embedding = _tensor(checkpoint, "token_embd.weight")
        config = Config(
            {
                "model_type": architecture.model_types[0],
                "vocab_size": embedding.shape[0] if embedding.shape else 0,
                "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
                **architecture.config_from_gguf(metadata, checkpoint.tensors),
            }
        )
    elif config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unknown method")
        raise UnsupportedError(
            f"{checkpoint.name} is quantised with {method}, which unpad does not read; "
            "use the unquantised checkpoint with quant=, or a GGUF file"
        )
    return architecture, config


def _has_own_head(checkpoint: Checkpoint, graph: Graph) -> bool:
    """Whether a head that the config calls tied is stored with values of its own."""
    head = graph.nodes[-1]
    assert isinstance(head.op, ops.Head)
    own = checkpoint.tensors.get(f"{head.scope}.weight")
    table = checkpoint.tensors.get(head.op.weight.name)
    if own is None or table is None or own is table:
        return False
    if (own.dtype, own.shape) != (table.dtype, table.shape) or len(own.shape) != 2:
        return True
    ranges = ((start, min(start + 1024, own.shape[0])) for start in range(0, own.shape[0], 1024))
    return not all(np.array_equal(own.read(*rows), table.read(*rows)) for rows in ranges)


def _safetensors_sources(
    checkpoint: Checkpoint, architecture: Architecture, graph: Graph
) -> dict[Weight, WeightSource]:
    head = graph.nodes[-1]
    sources = {}
    for weight in graph.find(Weight):
        names = [weight.name, weight.name.removeprefix(architecture.base_prefix)]
        if weight in head.op.find(Weight):  # of a tied pair, either may have been kept
            names.append(f"{head.scope}.weight")
        name = next((name for name in names if name in checkpoint.tensors), weight.name)
        tensor = _tensor(checkpoint, name)
        _check(checkpoint, tensor, tensor.shape == weight.shape, weight.shape)
        sources[weight] = weights.stored(weight, tensor, transposed=weight.transposed)
    return sources


def _gguf_sources(
    checkpoint: Checkpoint, architecture: Architecture, config: Config, graph: Graph
) -> dict[Weight, WeightSource]:
    sources = {}
    unused = set(checkpoint.tensors).difference(_GGUF_SETTINGS_TENSORS)
    for weight in graph.find(Weight):
        tensor = _tensor(checkpoint, _gguf_name(weight.name, architecture.gguf_names))
        unused.discard(tensor.name)
        shape = weight.shape[::-1] if weight.transposed else weight.shape
        # The converter adds and drops axes of size 1, and folds a grouped norm's weight in two.
        fits = _squeezed(tensor.shape) == _squeezed(shape) or (np.prod(tensor.shape),) == shape
        _check(checkpoint, tensor, fits, shape)
        sources[weight] = weights.stored(weight, tensor, transposed=False)
        for ending, undo in architecture.undo_gguf.items():
            if weight.name.endswith(ending):
                sources[weight] = undo(sources[weight], config)
    if unused:
        raise UnsupportedError(
            f"{checkpoint.name} has the tensor {min(unused)}, for which unpad's "
            f"{architecture.gguf_type} has no use; the output would be wrong without it"
        )
    return sources


def _gguf_name(name: str, names: Mapping[str, str]) -> str:
    layer = re.search(r"(?<=\.)\d+(?=\.)", name)
    pattern = f"{name[: layer.start()]}{{}}{name[layer.end() :]}" if layer else name
    module, _, kind = pattern.rpartition(".")
    translated = names[pattern] if pattern in names else f"{names[module]}.{kind}"
    return translated.format(layer and layer.group())


def _tensor(checkpoint: Checkpoint, name: str) -> StoredTensor:
    if name not in checkpoint.tensors:
        raise CheckpointError(f"{checkpoint.name} lacks the tensor {name}")
    return checkpoint.tensors[name]


def _check(
    checkpoint: Checkpoint, tensor: StoredTensor, fits: bool, shape: tuple[int, ...]
) -> None:
    if not fits:
        raise CheckpointError(
            f"{checkpoint.name}: the tensor {tensor.name} has shape {list(tensor.shape)}, "
            f"but the config implies {list(shape)}"
        )
    if tensor.dtype not in WEIGHT_TYPES:
        raise UnsupportedError(
            f"{checkpoint.name}: the tensor {tensor.name} has type {tensor.dtype.upper()}; "
            f"unpad reads {', '.join(WEIGHT_TYPES).upper()}"
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
