"""A checkpoint's tokenizer, with its own or another chat template."""

import os
import re
from dataclasses import replace
from pathlib import Path

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import read_text
from unpad.errors import CheckpointError, OptionError, TemplateError, UnpadError
from unpad.text.from_folder import parts_from_folder
from unpad.text.from_gguf import parts_from_gguf
from unpad.text.tokenizer import Tokenizer


def load_tokenizer(checkpoint: Checkpoint, chat_template: str | None = None) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer. `chat_template` is Jinja source or its file."""
    override = None if chat_template is None else _template_source(chat_template)
    build = parts_from_gguf if checkpoint.format == "gguf" else parts_from_folder
    try:
        parts = build(checkpoint)
        if parts is None:
            return None
        if override is not None:
            parts = replace(parts, templates={"default": override})
        return Tokenizer(parts)
    except (UnpadError, MemoryError):
        raise
    except BaseException as error:
        # `tokenizers` raises plain Exception, or on some bad merges a Rust panic, which is not one.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"the tokenizer of {checkpoint.name} is damaged: {error}") from error


def _template_source(template: object) -> str:
    if isinstance(template, str) and re.search(r"\{[{%]", template):
        return template
    if not isinstance(template, str | os.PathLike):
        raise OptionError(f"chat_template must be Jinja source or a path, not {template!r:.60}")
    try:
        source = read_text(Path(os.path.expanduser(template)))
    except (CheckpointError, ValueError) as error:
        raise TemplateError(f"chat_template is neither Jinja source nor a file: {error}") from error
    return source
