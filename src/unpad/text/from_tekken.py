"""A tokenizer from Mistral's tekken.json: special tokens, then byte strings in merge order."""

from base64 import b64decode
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from unpad.checkpoint.files import read_json
from unpad.errors import CheckpointError
from unpad.text.byte_level import PreTokenizer, configure_byte_level
from unpad.text.sentencepiece import merges_by_score
from unpad.text.token_bytes import byte_level_spelling

_MAX_SPECIAL_TOKENS = 1 << 16
# Files of version 7 and earlier do not list their special tokens.
_EARLY_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip


def read_tekken(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its "bos_token" and the like."""
    file = read_json(path)
    try:
        config = file["config"]
        pattern = config["pattern"]
        listed = {entry["rank"]: entry["token_str"] for entry in file.get("special_tokens") or ()}
        listed = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
        count = _size(config, "default_num_special_tokens", len(listed))
        if not max(listed) < count <= _MAX_SPECIAL_TOKENS:
            raise ValueError(f"its special tokens do not fit {count:,} places")
        entries = sorted(file["vocab"], key=lambda entry: entry["rank"])
        # The file lists more tokens than the model was trained with.
        entries = entries[: _size(config, "default_vocab_size", count + len(entries)) - count]
        pieces = [byte_level_spelling(b64decode(entry["token_bytes"])) for entry in entries]
    except KeyError as error:
        raise CheckpointError(f"{path} is not a Tekken tokenizer: it lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a Tekken tokenizer: {error}") from error

    special = [listed.get(id_, f"<SPECIAL_{id_}>") for id_ in range(count)]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces, count)}
    merges = merges_by_score(vocabulary, pieces)
    vocabulary |= {text: id_ for id_, text in enumerate(special)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    configure_byte_level(backend, PreTokenizer((pattern,)))
    backend.add_tokens([AddedToken(text, special=True, normalized=False) for text in special])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return backend, {name: text for name, text in named.items() if text in special}


def _size(config: dict[str, Any], key: str, default: int) -> int:
    size = config.get(key, default)
    if type(size) is not int or size < 1:
        raise ValueError(f"{key} must be a positive whole number, not {size!r:.40}")
    return size
