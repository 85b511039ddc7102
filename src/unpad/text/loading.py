"""A checkpoint's tokenizer, with its own or another chat template."""

import os
import re
from dataclasses import replace
from pathlib import Path

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import read_text
from unpad.errors import CheckpointError, OptionError, TemplateError, UnpadError
from unpad.text.from_folder import spec_from_folder
from unpad.text.from_gguf import spec_from_gguf
from unpad.text.tokenizer import Tokenizer, TokenizerSpec


def load_tokenizer(checkpoint: Checkpoint, chat_template: str | None = None) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer. `chat_template` is Jinja source or its file."""
    override = None if chat_template is None else _template_source(chat_template)
    try:
        spec = read_spec(checkpoint)
        if spec is None:
            return None
        if override is not None:
            spec = replace(spec, templates={"default": override})
        return Tokenizer(spec)
    except (UnpadError, MemoryError):
        raise
    except BaseException as error:
        # `tokenizers` raises Exception, or on some bad merges a Rust panic, a BaseException.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"the tokenizer of {checkpoint.name} is damaged: {error}") from error


def read_spec(checkpoint: Checkpoint) -> TokenizerSpec | None:
    return (spec_from_gguf if checkpoint.format == "gguf" else spec_from_folder)(checkpoint)


def _template_source(template: object) -> str:
    if isinstance(template, str) and re.search(r"\{[{%]", template):
        return template
    if not isinstance(template, str | os.PathLike):
        raise OptionError(f"chat_template must be Jinja source or a path, not {template!r:.60}")
    try:
        return read_text(Path(os.path.expanduser(template)))
    except (CheckpointError, ValueError) as error:
        raise TemplateError(f"chat_template is neither Jinja source nor a file: {error}") from error
