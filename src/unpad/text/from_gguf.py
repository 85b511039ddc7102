"""A tokenizer from a GGUF file's metadata."""

import re
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import AddedToken, models

from unpad.checkpoint import Checkpoint
from unpad.checkpoint.strings import StringArray
from unpad.errors import CheckpointError, UnsupportedError
from unpad.text.byte_level import SCHEMES, PreTokenizer, configure_byte_level, merge_pairs
from unpad.text.sentencepiece import backend_with_merges, sentencepiece_backend
from unpad.text.tokenizer import TokenizerParts, surround

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # as llama.cpp writes it
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}


class _Metadata:
    """The values under `tokenizer.ggml.`, each checked for its type."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self._config = checkpoint.config

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._config.get(f"tokenizer.ggml.{key}")
        if value is not None and not isinstance(value, kind):
            raise self.fault(key, "has the wrong type")
        return default if value is None else value

    def require(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is None:
            raise self.fault(key, "is missing")
        return value

    def per_token(self, key: str, count: int, default: int) -> NDArray[Any]:
        values: NDArray[Any] = self.get(key, np.ndarray, np.full(count, default))
        if len(values) != count:
            raise self.fault(key, f"has {len(values)} entries for {count} tokens")
        return values

    def fault(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is damaged: tokenizer.ggml.{key} {cause}")


def parts_from_gguf(checkpoint: Checkpoint) -> TokenizerParts | None:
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
    kinds = metadata.per_token("token_type", len(tokens), _NORMAL)
    named = _named_tokens(metadata, tokens, _SENTENCEPIECE_IDS if model == "llama" else {})
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    # Converters pad the list to the embedding's rows, with names that must never be printed.
    for id_ in np.flatnonzero(kinds == _UNUSED).tolist():
        if vocabulary.get(tokens[id_]) == id_ and tokens[id_] not in named.values():
            del vocabulary[tokens[id_]]
    if model == "gpt2":
        scheme = _scheme(metadata)
        backend = _byte_level(metadata, vocabulary, scheme)
    elif model == "gemma4":  # SentencePiece's pieces, with the merges listed
        backend = backend_with_merges(vocabulary, _merges(metadata), named.get("unk_token"), False)
    else:
        ranked = _ranked_pieces(metadata, tokens, kinds)
        space_prefix = bool(metadata.get("add_space_prefix", int, True))
        backend = sentencepiece_backend(vocabulary, ranked, named.get("unk_token"), space_prefix)
    backend.add_tokens(_added_tokens(checkpoint, tokens, kinds, named))

    adds_bos = metadata.get("add_bos_token", int, model != "gpt2" or scheme.adds_bos)
    adds_bos = adds_bos or model == "gemma4"  # early files wrongly say no
    adds_eos = metadata.get("add_eos_token", int, False)
    bos, eos = named.get("bos_token"), named.get("eos_token")
    surround(backend, bos if adds_bos else None, eos if adds_eos else None)

    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    sources = {name: checkpoint.config.get(key) for name, key in keys.items()}
    templates = {name: text for name, text in sources.items() if isinstance(text, str) and text}
    size = max(vocabulary.values(), default=-1) + 1
    return TokenizerParts(checkpoint.name, backend, named, templates, size=size)


def _named_tokens(
    metadata: _Metadata, tokens: list[str], defaults: dict[str, int]
) -> dict[str, str]:
    ids = {name: metadata.get(key, int, defaults.get(name, -1)) for name, key in _NAMED_IDS.items()}
    return {name: tokens[id_] for name, id_ in ids.items() if 0 <= id_ < len(tokens)}


def _scheme(metadata: _Metadata) -> PreTokenizer:
    pre = metadata.get("pre", str)
    if pre not in SCHEMES:
        finding = "is missing" if pre is None else f"is {pre!r}, which is unknown"
        raise UnsupportedError(
            f"tokenizer.ggml.pre of {metadata.name} {finding}, and a guess would give wrong token "
            "ids. Name the original checkpoint as the tokenizer instead. "
            f"Known values: {', '.join(sorted(SCHEMES))}"
        )
    return SCHEMES[pre]


def _byte_level(
    metadata: _Metadata, vocabulary: dict[str, int], scheme: PreTokenizer
) -> tokenizers.Tokenizer:
    pairs = _merges(metadata)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=scheme.whole_words))
    configure_byte_level(backend, scheme)
    return backend


def _merges(metadata: _Metadata) -> list[tuple[str, str]]:
    merges = metadata.require("merges", StringArray)
    return merge_pairs(merges.words(), len(merges))


def _ranked_pieces(metadata: _Metadata, tokens: list[str], kinds: NDArray[Any]) -> list[str]:
    scores = metadata.per_token("scores", len(tokens), 0).astype(np.float64)
    # Llama's runs of spaces share one score. The longer first makes a run grow from its left end.
    order = np.lexsort((-np.fromiter(map(len, tokens), np.int64), -scores))
    return [tokens[id_] for id_ in order[kinds[order] == _NORMAL].tolist()]


def _added_tokens(
    checkpoint: Checkpoint, tokens: list[str], kinds: NDArray[Any], named: dict[str, str]
) -> list[AddedToken]:
    """The tokens that are found in the text before it is split."""
    ids = np.flatnonzero(np.isin(kinds, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    special = {tokens[id_]: bool(kinds[id_] != _USER_DEFINED) for id_ in ids}
    special |= {named[name]: True for name in ("bos_token", "eos_token") if name in named}
    # Phi-3's markers swallow the white space after them, which GGUF has no field for.
    is_phi3 = re.search(r"phi-?3", str(checkpoint.config.get("general.name")), re.IGNORECASE)
    return [
        AddedToken(
            text,
            special=is_special,
            normalized=False,
            rstrip=bool(is_phi3) and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, is_special in special.items()
    ]
