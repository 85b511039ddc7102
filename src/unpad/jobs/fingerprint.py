"""Everything that determines a job's results. Files are hashed, so they may be moved."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from unpad.checkpoint import Checkpoint, layout, open_checkpoint
from unpad.checkpoint.defaults import gguf_defaults, version_1_defaults
from unpad.checkpoint.peft import open_adapter
from unpad.config import EngineConfig
from unpad.errors import DataError
from unpad.frontend.adapters import open_model
from unpad.models import load_model
from unpad.models.adapters import adapter_sources
from unpad.models.preview import muted_log
from unpad.models.vision.loading import ImageOptions

# The engine options that change results. A resumed job may change the others.
_SETTINGS = ("quant", "kv_dtype", "context", "random_weights")


def fingerprint(
    model: str,
    arguments: Mapping[str, Any],
    data: Path,
    own_flags: Mapping[str, Any],
    *,
    embeds: bool = False,
    pictures: bool = False,
) -> dict[str, Any]:
    """Keyed by flag, so that a mismatch can be reported by name. None values are left out."""
    weights = not arguments.get("random_weights")
    checkpoint, config = open_model(model, EngineConfig(**arguments))
    # A stored job of a decoder has a digest without these files, which generating does not read.
    encoder_files = embeds or _has_encoder(checkpoint, weights)
    tokenizer, template = config.tokenizer, arguments.get("chat_template")
    if template is not None and os.path.isfile(file := os.path.expanduser(template)):
        template = _digest([Path(file)])
    flags = {name: arguments.get(name, getattr(EngineConfig, name)) for name in _SETTINGS}
    flags |= {
        "tokenizer": tokenizer
        and _checkpoint_digest(open_checkpoint(tokenizer, weights=False), False, encoder_files),
        "chat_template": template,
        "adapter": _adapter_digests(config) or None,
        **own_flags,
    }
    parts = {
        "input": _digest([data]),
        "model": _checkpoint_digest(checkpoint, weights, encoder_files),
        **{f"--{name.replace('_', '-')}": v for name, v in flags.items() if v is not None},
    }
    if pictures and (tower := _tower_digest(checkpoint, arguments, weights)):
        parts["vision tower or --image-tokens"] = tower
    return dict(json.loads(json.dumps(parts)))  # tuples become lists, as in the saved copy


def _adapter_digests(config: EngineConfig) -> dict[str, str]:
    folders = {name or "": open_adapter(it).folder for name, it in adapter_sources(config).items()}
    files = layout.ADAPTER_CONFIG, layout.ADAPTER_WEIGHTS
    return {name: _digest(folder / file for file in files) for name, folder in folders.items()}


def _has_encoder(checkpoint: Checkpoint, weights: bool) -> bool:
    with muted_log():
        return bool(load_model(checkpoint, random_weights=not weights).encoder)


def _tower_digest(
    checkpoint: Checkpoint, arguments: Mapping[str, Any], weights: bool
) -> str | None:
    """Of what pictures depend on besides the model's own files. None if it takes no pictures."""
    images = ImageOptions(arguments.get("mmproj"), arguments.get("image_tokens"))
    with muted_log():
        vision = load_model(checkpoint, random_weights=not weights, images=images).vision
    return vision.fingerprint.hex() if vision else None


def _checkpoint_digest(checkpoint: Checkpoint, weights: bool, encoder_files: bool) -> str:
    files = {tensor.path for tensor in checkpoint.tensors.values() if weights}
    defaults = checkpoint.generation_defaults
    if checkpoint.format == "gguf":
        defaults = gguf_defaults(checkpoint.path, checkpoint.config, version_1=True)
        files.add(checkpoint.path)
    else:
        files.update(checkpoint.path / n for n in layout.side_files(os.listdir(checkpoint.path)))
        if encoder_files:
            files.update(_encoder_files(checkpoint.path))
    text = json.dumps(version_1_defaults(defaults), sort_keys=True, default=str)
    return _digest(sorted(files), text.encode())


def _encoder_files(folder: Path) -> list[Path]:
    nested = (path.relative_to(folder).as_posix() for path in folder.glob("*/*"))
    return [folder / name for name in layout.encoder_files([*os.listdir(folder), *nested])]


def _digest(paths: Iterable[Path], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
