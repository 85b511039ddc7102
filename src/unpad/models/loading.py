"""Matches a checkpoint to its architecture."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from unpad.checkpoint import Checkpoint, layout, open_checkpoint
from unpad.checkpoint.repacking import Conversion, describe, for_joining, repack
from unpad.config import EngineConfig
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Graph, Weight, ops
from unpad.models import embedding, weights
from unpad.models.adapters import with_adapters
from unpad.models.architecture import Architecture
from unpad.models.config import Config
from unpad.models.families import ARCHITECTURES
from unpad.models.model import Model
from unpad.models.vision.loading import ImageOptions, with_vision
from unpad.models.weight_mapper import WeightMapper, has_mtp, text_tensors

# Whether to load a multi-token-prediction head. "optional" loads the checkpoint's if it is usable.
# "trained" loads the checkpoint's, or else adds a new one, whose weights have no source.
MtpUse = Literal["skip", "optional", "required", "trained"]

logger = logging.getLogger("unpad")


def load_model(
    checkpoint: Checkpoint,
    *,
    random_weights: bool = False,
    context: int | None = None,
    for_saving: bool = False,
    for_torch: bool = False,
    mtp: MtpUse = "skip",
    images: ImageOptions | None = ImageOptions(),  # noqa: B008
) -> Model:
    """Checks the checkpoint against its architecture. Weights are read later, by back ends.

    No sequence may be longer than `context`, which is the model's own unless it is given. With
    `for_saving`, every weight is laid out as in transformers, even if that means dequantising it,
    and none is rounded to a block type. Nor is any `for_torch`: that back end has exact types of
    its own. The vision tower is left out with `for_saving`, or if `images` is None.
    """
    if checkpoint.format == "adapter":
        raise UnsupportedError(
            f"{checkpoint.name} holds only an adapter, and a whole model is needed here: name its "
            "base model, or merge the two"
        )
    gguf = checkpoint.format == "gguf"
    checkpoint, conversions = _repacked(checkpoint, random_weights, for_saving, for_torch)
    architecture, values = _from_gguf(checkpoint) if gguf else _from_safetensors(checkpoint)
    # llama.cpp's converter and vLLM pick a model by class name, so a saved config must have it.
    values = {**architecture.defaults, **values, "architectures": [architecture.class_name]}
    max_context = architecture.context(Config(values))
    config = Config(values, context=context or max_context, gguf_order=gguf and not for_saving)
    config = config.changed(**architecture.config_from_tensors(config, checkpoint.tensors))
    graph = architecture.build(config)
    if not (random_weights or gguf) and _has_own_head(checkpoint, graph):
        config = config.changed(tie_word_embeddings=False)
        graph = architecture.build(config)
    graphs, pooling = {"main": graph}, None
    if architecture.build_encoder:
        if embedding.is_classifier(checkpoint):
            raise UnsupportedError(
                f"{checkpoint.name} is a classifier; unpad's encoder-decoders only generate"
            )
        graphs["encoder"] = architecture.build_encoder(config)
    elif graph.outputs:
        pooling = embedding.encoder_head(checkpoint, architecture, config, graph, random_weights)
    elif not for_saving:
        graphs["main"], pooling = embedding.with_pooling(checkpoint, graph, random_weights)
    mapper = WeightMapper(checkpoint, architecture, for_torch=for_torch)
    whole = Graph.union(reversed(graphs.values()))
    if random_weights:
        sources = {weight: weights.random(weight) for weight in whole.find(Weight)}
    else:
        sources = mapper.gguf(whole, config) if gguf else mapper.safetensors(whole)
    if mapper.mixed_types:
        conversions += (for_joining(mapper.mixed_types, exact=for_saving or for_torch),)
    source_rows = architecture.source_rows(config) if architecture.source_rows else None
    model = Model(config.values, graphs, sources, max_context, pooling, source_rows, conversions)
    if lossy := [it for it in conversions if it.loss]:
        logger.warning(f"{checkpoint.name}: {describe(lossy)}.")
    if images and not for_saving:
        model = with_vision(model, checkpoint, images, random_weights=random_weights)
    elif for_saving and layout.has_vision(checkpoint.config):
        logger.warning(f"{checkpoint.name} is multimodal. unpad trains its text model alone.")
    may_have_mtp = architecture.build_mtp and not random_weights and has_mtp(checkpoint)
    if mtp == "skip" or (mtp == "optional" and not may_have_mtp):
        return model

    try:
        config, head = _build_mtp(checkpoint, architecture, config)
        if random_weights and mtp == "required":
            own = {weight: weights.random(weight) for weight in head.find(Weight)}
        elif has_mtp(checkpoint) and not random_weights:
            own = mapper.gguf_mtp(head, config) if gguf else mapper.safetensors(head)
        elif mtp == "trained":
            own = {}
        else:
            raise CheckpointError(
                f"{checkpoint.name} has no MTP head: it holds no "
                f"{'blk.N.nextn.*' if gguf else 'mtp.*'} tensors, "
                "though a config may declare them. `unpad train --mtp-weight` can add a head"
            )
    except (CheckpointError, UnsupportedError) as error:
        if mtp != "optional":
            raise
        logger.warning(f"The MTP head is left out: {error}")
        return model
    return replace(
        model, config=config.values, graphs={**model.graphs, "mtp": head}, weights=own | sources
    )


def load_for_worker(source: str, config: EngineConfig, graphs: Collection[str]) -> Model:
    """In a tensor-parallel worker, loads the model that rank 0's back end was given."""
    checkpoint = open_checkpoint(source, weights=not config.random_weights)
    model = load_model(
        checkpoint,
        random_weights=config.random_weights,
        context=config.context,
        for_torch=True,
        mtp="required" if "mtp" in graphs else "skip",
        images=ImageOptions(config.mmproj, config.image_tokens),
    )
    return with_adapters(model, checkpoint, config).for_inference()


def _repacked(
    checkpoint: Checkpoint, random_weights: bool, exact: bool, for_torch: bool
) -> tuple[Checkpoint, tuple[Conversion, ...]]:
    kind = str(checkpoint.config.get("general.architecture"))
    own = [
        name
        for it in ARCHITECTURES.values()
        if kind in it.gguf_types
        for name in it.gguf_names.values()
    ]
    if random_weights and checkpoint.format != "gguf":  # only its settings are checked
        return replace(repack(replace(checkpoint, tensors={}))[0], tensors=checkpoint.tensors), ()
    plain, conversions = repack(checkpoint, exact=exact, for_torch=for_torch, own_scales=own)
    return plain, () if random_weights else conversions


def _build_mtp(
    checkpoint: Checkpoint, architecture: Architecture, config: Config
) -> tuple[Config, Graph]:
    if architecture.build_mtp is None:
        families = (name for name, item in ARCHITECTURES.items() if item.build_mtp)
        raise UnsupportedError(
            f"{checkpoint.name} has no MTP head: it is a {architecture.model_type}, "
            f"and unpad knows the heads of {' and '.join(families)}"
        )
    declared = config.count("mtp_num_hidden_layers")
    if checkpoint.format == "gguf":
        prefix = f"{checkpoint.config['general.architecture']}."
        declared = Config(checkpoint.config, prefix).count("nextn_predict_layers")
    config = config.changed(mtp_num_hidden_layers=declared or 1)
    return config, architecture.build_mtp(config)


def _from_gguf(checkpoint: Checkpoint) -> tuple[Architecture, Mapping[str, Any]]:
    name = checkpoint.config.get("general.architecture")
    known = {kind: item for item in ARCHITECTURES.values() for kind in item.gguf_types}
    architecture = _find(checkpoint, name, known)
    metadata = Config(checkpoint.config, f"{name}.")
    metadata.require("attention.causal", True)
    if rotated := next((key for key in checkpoint.config if "hadamard" in key), None):
        raise UnsupportedError(f"{checkpoint.name} has rotated weights ({rotated:.80})")
    embedding = checkpoint.tensors.get("token_embd.weight")
    if embedding is None:
        raise CheckpointError(f"{checkpoint.name} lacks the tensor token_embd.weight")
    values = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0] if embedding.shape else 0,
        "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        **architecture.config_from_gguf(metadata, checkpoint.tensors),
    }
    if values.get("intermediate_size") is None:  # an MoE model may have no dense MLP
        values.pop("intermediate_size", None)
    return ARCHITECTURES[values["model_type"]], values


def _from_safetensors(checkpoint: Checkpoint) -> tuple[Architecture, Mapping[str, Any]]:
    config = Config(checkpoint.config)
    wrappers = {kind: item for item in ARCHITECTURES.values() for kind in item.multimodal_types}
    architecture = _find(checkpoint, config.get("model_type"), {**ARCHITECTURES, **wrappers})
    if config.get("model_type") in wrappers:
        # "mistral3", for one, may hold a Mistral or a Ministral 3.
        inner = Config(config.section("text_config")).get("model_type", architecture.model_type)
        architecture = _find(checkpoint, inner, ARCHITECTURES)
        config = _text_config(config, architecture)
    config.require("is_causal", True)
    if not architecture.model_type.startswith("gemma4"):
        config.require("per_layer_config", {})
    return architecture, config.values


def _text_config(whole: Config, architecture: Architecture) -> Config:
    if not whole.section("text_config"):  # some tools save a text model under this type
        return whole.changed(model_type=architecture.model_type)
    text = Config(whole.section("text_config"))
    text = text.changed(model_type=architecture.model_type)
    # If this flag is wrong, `_has_own_head` unties the LM head again.
    if whole.flag("tie_word_embeddings", False):
        text = text.changed(tie_word_embeddings=True)
    return text


def _find(checkpoint: Checkpoint, name: object, known: Mapping[str, Architecture]) -> Architecture:
    if not isinstance(name, str):
        raise CheckpointError(f"{checkpoint.name} does not say which architecture it holds")
    if name not in known:
        raise UnsupportedError(
            f"{checkpoint.name} has the architecture {name!r:.80}; "
            f"unpad runs {', '.join(sorted(known))}"
        )
    return known[name]


def _has_own_head(checkpoint: Checkpoint, graph: Graph) -> bool:
    """Whether the config ties the LM head, though its tensor differs from the embedding's."""
    head, tensors = graph.nodes[-1], text_tensors(checkpoint)
    if not isinstance(head.op, ops.LMHead):
        return False
    own = tensors.get(f"{head.scope}.weight")
    table = tensors.get(head.op.weight.name)
    if own is None or table is None or own is table:
        return False
    if (own.dtype, own.shape) != (table.dtype, table.shape) or len(own.shape) != 2:
        return True
    if checkpoint.headers_only:  # assume the smaller model, so that none is refused in error
        return False
    ranges = ((start, min(start + 1024, own.shape[0])) for start in range(0, own.shape[0], 1024))
    return not all(np.array_equal(own.read(*rows), table.read(*rows)) for rows in ranges)
