"""Adds a checkpoint's vision tower to its language model."""

import os
from dataclasses import dataclass, replace
from typing import Any

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import read_json
from unpad.errors import UnpadError, UnsupportedError
from unpad.models.config import Config
from unpad.models.model import Model
from unpad.models.vision import idefics3
from unpad.models.vision.base import Vision
from unpad.models.vision.stored import StoredTower

# By config.json's model_type.
_FAMILIES = {
    "idefics3": (idefics3.Idefics3, idefics3.NAMES),
    "smolvlm": (idefics3.Idefics3, idefics3.NAMES),
}


@dataclass(frozen=True)
class ImageOptions:
    mmproj: str | os.PathLike[str] | None = None
    image_tokens: int | None = None


def with_vision(
    model: Model, checkpoint: Checkpoint, options: ImageOptions, *, random_weights: bool
) -> Model:
    """A tower that is missing or damaged becomes `vision_fault`, so that text still works."""
    if checkpoint.config.get("vision_config") is None:
        return model
    try:
        vision = _from_folder(model, checkpoint, options, random_weights)
    except UnpadError as error:
        return replace(model, vision_fault=f"{checkpoint.name} cannot take images: {error}")
    graphs = {**model.graphs, "main": vision.rewrite(model.graph)}
    return replace(model, graphs=graphs, vision=vision)


def _from_folder(
    model: Model, checkpoint: Checkpoint, options: ImageOptions, random_weights: bool
) -> Vision:
    whole = Config(checkpoint.config)
    if (kind := whole.get("model_type")) not in _FAMILIES:
        raise UnsupportedError(f"unpad has the vision towers of {', '.join(_FAMILIES)}, not {kind}")
    family, names = _FAMILIES[kind]
    tensors = None if random_weights else checkpoint.tensors
    text, processor = Config(model.config), Config(_processor(checkpoint))
    return family(
        StoredTower(checkpoint.name, whole, text, processor, tensors, names, options.image_tokens)
    )


def _processor(checkpoint: Checkpoint) -> dict[str, Any]:
    """Recent versions of transformers keep the image processor's settings in the processor's."""
    own, whole = (
        read_json(path) if (path := checkpoint.path / name).exists() else {}
        for name in ("preprocessor_config.json", "processor_config.json")
    )
    return dict(Config(whole).section("image_processor")) or own
