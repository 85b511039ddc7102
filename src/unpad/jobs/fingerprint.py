"""Everything that determines a job's results. Files are hashed, so they may be moved."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from unpad.checkpoint import layout, open_checkpoint
from unpad.checkpoint.defaults import gguf_defaults, version_1_defaults
from unpad.config import EngineConfig
from unpad.errors import DataError
from unpad.jobs.config import JobConfig

# The engine options that change results. A resumed job may change the others.
_SETTINGS = ("quant", "kv_dtype", "context", "random_weights")


def fingerprint(
    model: str, arguments: Mapping[str, Any], data: Path, encoding: str | None, config: JobConfig
) -> dict[str, Any]:
    """Keyed by flag, so that a mismatch can be reported by name. None values are left out."""
    tokenizer, template = arguments.get("tokenizer"), arguments.get("chat_template")
    if template is not None and os.path.isfile(file := os.path.expanduser(template)):
        template = _digest([Path(file)])
    flags = {name: arguments.get(name, getattr(EngineConfig, name)) for name in _SETTINGS}
    flags |= {
        "tokenizer": tokenizer and _checkpoint_digest(tokenizer, weights=False),
        "chat_template": template,
        "encoding": encoding,
        "template": config.template,
        "system": config.system,
        "chat": config.is_chat,
        "labels": config.labels,
        **config.options,
    }
    parts = {
        "input": _digest([data]),
        "model": _checkpoint_digest(model, weights=not arguments.get("random_weights")),
        **{f"--{name.replace('_', '-')}": v for name, v in flags.items() if v is not None},
    }
    return dict(json.loads(json.dumps(parts)))  # tuples become lists, as in the saved copy


def _checkpoint_digest(name: str, *, weights: bool) -> str:
    checkpoint = open_checkpoint(name, weights=weights)
    files = {tensor.path for tensor in checkpoint.tensors.values() if weights}
    defaults = checkpoint.generation_defaults
    if checkpoint.format == "gguf":
        defaults = gguf_defaults(checkpoint.path, checkpoint.config, version_1=True)
        files.add(checkpoint.path)
    else:
        files.update(checkpoint.path / n for n in layout.side_files(os.listdir(checkpoint.path)))
    text = json.dumps(version_1_defaults(defaults), sort_keys=True, default=str)
    return _digest(sorted(files), text.encode())


def _digest(paths: Iterable[Path], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
