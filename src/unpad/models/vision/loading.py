"""Adds a checkpoint's vision tower to its language model."""

import os
from dataclasses import dataclass, replace
from typing import Any

from unpad.checkpoint import Checkpoint, layout, mmproj
from unpad.checkpoint.files import read_json
from unpad.checkpoint.strings import StringArray
from unpad.errors import CheckpointError, OptionError, UnpadError, UnsupportedError
from unpad.graph import ops
from unpad.models.config import Config
from unpad.models.model import Model
from unpad.models.vision import gemma3, gemma4, gemma4_unified, idefics3, qwen3_vl
from unpad.models.vision.base import Family, Vision
from unpad.models.vision.stored import StoredTower

FAMILIES = (idefics3.FAMILY, qwen3_vl.FAMILY, gemma3.FAMILY, gemma4.FAMILY, gemma4_unified.FAMILY)


@dataclass(frozen=True)
class ImageOptions:
    mmproj: str | os.PathLike[str] | None = None
    image_tokens: int | None = None


def with_vision(
    model: Model, checkpoint: Checkpoint, options: ImageOptions, *, random_weights: bool
) -> Model:
    """A tower that is missing or damaged becomes `vision_fault`, so that text still works.

    One that the user has named raises at once.
    """
    is_gguf = checkpoint.format == "gguf"
    if options.mmproj is not None and not is_gguf:
        raise OptionError(f"mmproj goes with a GGUF model, which {checkpoint.name} is not")
    try:
        find = _from_gguf if is_gguf else _from_folder
        vision = find(model, checkpoint, options, random_weights)
    except (UnpadError, OSError) as error:
        if options.mmproj is not None:
            raise
        return replace(model, vision_fault=f"{checkpoint.name} cannot take images: {error}")
    if vision is None or not isinstance(model.graph.nodes[-1].op, ops.LMHead):
        return model
    graphs = {**model.graphs, "main": vision.rewrite(model.graph)}
    return replace(model, graphs=graphs, vision=vision)


def _from_folder(
    model: Model, checkpoint: Checkpoint, options: ImageOptions, random_weights: bool
) -> Vision | None:
    if not layout.has_vision(checkpoint.config):
        return None
    whole = Config(checkpoint.config)
    kind = whole.get("model_type")
    if not (family := next((it for it in FAMILIES if kind in it.model_types), None)):
        known = ", ".join(name for it in FAMILIES for name in it.model_types)
        raise UnsupportedError(f"unpad has the vision towers of {known}, but not of {kind}")
    configs = whole, Config(model.config), Config(_processor(checkpoint))
    stored = StoredTower(checkpoint, *configs, family.names, options.image_tokens, random_weights)
    return family.vision(stored)


def _processor(checkpoint: Checkpoint) -> dict[str, Any]:
    """Recent versions of transformers keep the image processor's settings in the processor's."""
    paths = (checkpoint.path / name for name in layout.PROCESSOR_FILES)
    own, whole = (read_json(path) if path.exists() else {} for path in paths)
    return dict(Config(whole).section("image_processor")) or own


def _from_gguf(
    model: Model, checkpoint: Checkpoint, options: ImageOptions, random_weights: bool
) -> Vision | None:
    kind = checkpoint.config["general.architecture"]
    families = [it for it in FAMILIES if kind in it.gguf_types]
    # SmolLM2 is a "llama" as wide as SmolVLM. Only its vocabulary shows that it takes no images.
    if not families or _token_id(checkpoint, families[0].marker) < 0:
        if options.mmproj is not None:
            raise OptionError(
                f"mmproj is given, but unpad has no vision tower for {checkpoint.name}"
            )
        return None
    faults = []
    for file in mmproj.find(checkpoint, options.mmproj):
        try:
            opened = file.open()
            family = _family(families, opened)
            stored = _stored(family, model, checkpoint, opened)
            stored = replace(stored, image_tokens=options.image_tokens)
            vision = family.vision(stored)
            stored.require_all_used()
            return family.vision(replace(stored, random_weights=True)) if random_weights else vision
        except UnpadError as error:
            faults.append(f"{file.name}: {error}")
    raise CheckpointError(f"no usable vision tower in {'; '.join(faults[:3])}")


def _family(families: list[Family], file: Checkpoint) -> Family:
    kind = str(
        file.config.get("clip.vision.projector_type", file.config.get("clip.projector_type"))
    )
    by_type = {it.projector_type: it for it in families}
    if kind not in by_type:
        raise UnsupportedError(f"its projector is {kind!r:.80}, not {' or '.join(by_type)}")
    return by_type[kind]


def _stored(family: Family, model: Model, checkpoint: Checkpoint, file: Checkpoint) -> StoredTower:
    m = Config(file.config, "clip.vision.")
    if (width := m.size("projection_dim")) != (wanted := model.config["hidden_size"]):
        raise CheckpointError(f"it is for a model of width {width}, not {wanted}")
    text = Config(checkpoint.config, f"{checkpoint.config['general.architecture']}.")
    own = family.from_gguf(m, file.tensors, text, lambda token: _token_id(checkpoint, token))
    vision = {
        "hidden_size": m.size("embedding_length"),
        "intermediate_size": m.count("feed_forward_length"),
        "num_hidden_layers": m.count("block_count"),
        "num_attention_heads": m.count("attention.head_count"),
        "image_size": m.get("image_size"),
        "patch_size": m.size("patch_size"),
        "layer_norm_eps": m.get("attention.layer_norm_epsilon"),
        **own.vision,
    }
    processor = {"image_mean": m.get("image_mean"), "image_std": m.get("image_std")}
    return StoredTower(
        file,
        Config({**own.whole, "vision_config": vision}),
        Config({**model.config, **own.text}),
        Config({**processor, **own.processor}),
        own.names,
    )


def _token_id(checkpoint: Checkpoint, token: str) -> int:
    tokens = checkpoint.config.get("tokenizer.ggml.tokens")
    return tokens.find([token]).get(token, -1) if isinstance(tokens, StringArray) else -1
