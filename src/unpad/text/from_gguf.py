"""A tokenizer from a GGUF file's metadata."""

import re
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import AddedToken, models

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.end_tokens import turn_end_ids
from unpad.checkpoint.strings import StringArray
from unpad.errors import CheckpointError, UnsupportedError
from unpad.text.byte_level import PRE_TOKENIZERS, PreTokenizer, configure_byte_level, merge_pairs
from unpad.text.sentencepiece import merges_by_score, ranked_pieces, sentencepiece_backend
from unpad.text.tokenizer import TokenizerSpec, set_post_processor

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # as llama.cpp writes it
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
# Values of `pre` for a SentencePiece vocabulary that lists its merges, and is not byte-level.
_GEMMA_NAMES = ("gemma4", "granite-embed-multi-311m")
_SENTENCEPIECE_NAMES = (*_GEMMA_NAMES, "sarvam-moe", "domyn-small")


class _Metadata:
    """The values under `tokenizer.ggml.`, each checked for its type."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self._config = checkpoint.config

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._config.get(f"tokenizer.ggml.{key}")
        if value is not None and not isinstance(value, kind):
            raise self.damaged(key, "has the wrong type")
        return default if value is None else value

    def require(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is None:
            raise self.damaged(key, "is missing")
        return value

    def per_token(self, key: str, count: int, default: int) -> NDArray[Any]:
        values: NDArray[Any] = self.get(key, np.ndarray, np.full(count, default))
        if len(values) != count:
            raise self.damaged(key, f"has {len(values)} entries for {count} tokens")
        return values

    def damaged(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is damaged: tokenizer.ggml.{key} {cause}")


def spec_from_gguf(checkpoint: Checkpoint) -> TokenizerSpec | None:
    metadata = _Metadata(checkpoint)
    model = metadata.get("model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama", "gemma4"):
        raise UnsupportedError(
            f"{checkpoint.name} has a tokenizer of the unsupported kind {model!r}. "
            "Name the original checkpoint as the tokenizer instead"
        )
    tokens: list[str] = list(metadata.require("tokens", StringArray))
    types = metadata.per_token("token_type", len(tokens), _NORMAL)
    named_tokens = _named_tokens(metadata, tokens, model)
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    # Converters pad the list to the embedding's rows, with names that must never be printed.
    for id_ in np.flatnonzero(types == _UNUSED).tolist():
        if vocabulary.get(tokens[id_]) == id_ and tokens[id_] not in named_tokens.values():
            del vocabulary[tokens[id_]]
    unk_token = named_tokens.get("unk_token")
    name = metadata.get("pre", str)
    lists_merges = model == "gemma4" or (model == "gpt2" and name in _SENTENCEPIECE_NAMES)
    is_gemma = model == "gemma4" or (lists_merges and name in _GEMMA_NAMES)
    adds_bos = model != "gpt2"
    if lists_merges:
        backend = sentencepiece_backend(vocabulary, _merges(metadata), unk_token, False)
    elif model == "gpt2":
        pre = _pre_tokenizer(metadata)
        adds_bos = pre.add_bos
        bpe = models.BPE(vocabulary, _merges(metadata), ignore_merges=pre.ignore_merges)
        backend = tokenizers.Tokenizer(bpe)
        configure_byte_level(backend, pre)
    else:
        scores = metadata.per_token("scores", len(tokens), 0)
        merges = merges_by_score(vocabulary, ranked_pieces(tokens, scores, types == _NORMAL))
        add_prefix_space = bool(metadata.get("add_space_prefix", int, True))
        backend = sentencepiece_backend(vocabulary, merges, unk_token, add_prefix_space)
    backend.add_tokens(_added_tokens(checkpoint, tokens, types, named_tokens))

    add_bos = metadata.get("add_bos_token", int, adds_bos) or is_gemma  # early files have false
    add_eos = metadata.get("add_eos_token", int, False)
    bos, eos = named_tokens.get("bos_token"), named_tokens.get("eos_token")
    set_post_processor(backend, bos if add_bos else None, eos if add_eos else None)

    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    sources = {name: checkpoint.config.get(key) for name, key in keys.items()}
    templates = {name: text for name, text in sources.items() if isinstance(text, str) and text}
    size = max(vocabulary.values(), default=-1) + 1
    return TokenizerSpec(checkpoint.name, backend, named_tokens, templates, min_vocab_size=size)


def _named_tokens(metadata: _Metadata, tokens: list[str], model: str) -> dict[str, str]:
    defaults = _SENTENCEPIECE_IDS if model == "llama" else {}
    ids = {name: metadata.get(key, int, defaults.get(name, -1)) for name, key in _ID_KEYS.items()}
    return {name: tokens[id_] for name, id_ in ids.items() if 0 <= id_ < len(tokens)}


def _pre_tokenizer(metadata: _Metadata) -> PreTokenizer:
    pre = metadata.get("pre", str)
    if pre not in PRE_TOKENIZERS:
        finding = "is missing" if pre is None else f"is {pre!r}, which is unknown"
        raise UnsupportedError(
            f"tokenizer.ggml.pre of {metadata.name} {finding}, and a guess would give wrong token "
            "ids. Name the original checkpoint as the tokenizer instead"
        )
    return PRE_TOKENIZERS[pre]


def _merges(metadata: _Metadata) -> list[tuple[str, str]]:
    merges = metadata.require("merges", StringArray)
    return merge_pairs(merges.words(), len(merges))


def _added_tokens(
    checkpoint: Checkpoint, tokens: list[str], types: NDArray[Any], named: dict[str, str]
) -> list[AddedToken]:
    """The tokens that are matched in the text before pre-tokenization."""
    ids = np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    special = {tokens[id_]: bool(types[id_] != _USER_DEFINED) for id_ in ids}
    special |= {named[name]: True for name in ("bos_token", "eos_token") if name in named}
    ends = [_Metadata(checkpoint).get(f"{kind}_token_id", int, -1) for kind in ("eot", "eom")]
    ends += turn_end_ids(checkpoint.config)
    special |= {
        tokens[id_]: True for id_ in ends if 0 <= id_ < len(tokens) and types[id_] != _UNUSED
    }
    # Phi-3's added tokens strip the white space after them, which GGUF has no field for.
    is_phi3 = re.search(r"phi-?3", str(checkpoint.config.get("general.name")), re.IGNORECASE)
    stripping = special.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
    return [
        AddedToken(text, special=is_special, normalized=False, rstrip=text in stripping)
        for text, is_special in special.items()
    ]
