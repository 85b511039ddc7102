"""A tokenizer from SentencePiece's tokenizer.model, a protobuf message.

The few fields that matter are read directly, which saves two compiled dependencies.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, models, normalizers

from unpad.checkpoint.files import OpenFile
from unpad.errors import CheckpointError, UnsupportedError
from unpad.text.sentencepiece import merges_by_score, ranked_pieces, sentencepiece_decoder

_MAX_BYTES = 64 << 20
# Field numbers and enumerations of sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_NAMED_IDS = {"unk_token": (40, 0), "bos_token": (41, 1), "eos_token": (42, 2)}  # field, default
_CHARACTER_MAP, _ADD_PREFIX, _COLLAPSE_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


def read_sentencepiece(
    path: Path, renamed: Mapping[int, str]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its "bos_token" and the like. Tuned models rename placeholder pieces."""
    entries, trainer, normalizer = _read_model(path)
    pieces: list[str] = [entry[_TEXT] for entry in entries]
    scores = np.array([entry[_SCORE] for entry in entries])
    types = np.array([entry.get(_TYPE, _NORMAL) for entry in entries])
    present = set(pieces)
    for id_, text in renamed.items():
        if id_ < len(pieces) and text not in present:
            pieces[id_], types[id_] = text, _CONTROL if types[id_] == _CONTROL else _USER_DEFINED
    ids = {name: trainer.get(*field) for name, field in _NAMED_IDS.items()}
    named = {name: pieces[id_] for name, id_ in ids.items() if id_ < len(pieces)}

    kind, byte_fallback = trainer.get(_MODEL_TYPE, _UNIGRAM), bool(trainer.get(_BYTE_FALLBACK))
    if kind not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        raise UnsupportedError(
            f"{path} is neither BPE nor Unigram with a space before each word: "
            "put a tokenizer.json beside it"
        )
    if kind == _BPE:
        vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
        merges = merges_by_score(vocabulary, ranked_pieces(pieces, scores, types == _NORMAL))
        unknown = {"unk_token": named.get("unk_token"), "fuse_unk": True}
        model: models.Model = models.BPE(vocabulary, merges, **unknown, byte_fallback=byte_fallback)
    else:
        scored = list(zip(pieces, scores.tolist(), strict=True))
        model = models.Unigram(scored, ids["unk_token"], byte_fallback)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = _normalizer(normalizer)
    backend.decoder = sentencepiece_decoder(bool(normalizer.get(_ADD_PREFIX, True)))
    added = np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    special = (types != _USER_DEFINED).tolist()
    backend.add_tokens([AddedToken(pieces[n], special=special[n], normalized=False) for n in added])
    return backend, named


def read_scores(path: Path) -> tuple[dict[str, float], normalizers.Normalizer]:
    """A Unigram model's pieces in order, for a tokenizer that numbers them its own way."""
    entries, trainer, normalizer = _read_model(path)
    if trainer.get(_MODEL_TYPE, _UNIGRAM) != _UNIGRAM:
        raise UnsupportedError(f"{path} is not a Unigram model: put a tokenizer.json beside it")
    return {entry[_TEXT]: entry[_SCORE] for entry in entries}, _normalizer(normalizer)


def _normalizer(spec: Mapping[int, Any]) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.get(_CHARACTER_MAP):
        steps.append(normalizers.Precompiled(spec[_CHARACTER_MAP]))
    if spec.get(_COLLAPSE_SPACES, True):
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.get(_ADD_PREFIX, True):
        steps.append(normalizers.Prepend("▁"))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])


def _read_model(path: Path) -> tuple[list[dict[int, Any]], dict[int, Any], dict[int, Any]]:
    """The fields of each piece, of the trainer's settings and of the normaliser's."""
    file = OpenFile(path)
    file.refuse_placeholder()
    if file.size > _MAX_BYTES:
        raise file.damaged(f"{file.size:,} bytes are too many for a tokenizer")
    data = bytes(file.read(0, file.size, "the tokenizer"))
    if re.match(rb"[A-Za-z0-9+/]+=* 0\r?\n", data):
        raise UnsupportedError(
            f"{path} is in tiktoken's format, which says neither how to split words nor what the "
            "special tokens are: put a tokenizer.json beside it, or use another checkpoint's"
        )
    messages: dict[int, list[dict[int, Any]]] = {_PIECE: [], _TRAINER: [], _NORMALIZER: []}
    try:
        for number, value in _fields(data):
            if number in messages:
                messages[number].append(dict(_fields(value)))
        for piece in messages[_PIECE]:
            piece[_TEXT] = piece[_TEXT].decode()
            [piece[_SCORE]] = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
        return messages[_PIECE], messages[_TRAINER][-1], messages[_NORMALIZER][-1]
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{path} is cut off, or is not a SentencePiece model") from error


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value as a whole number or as bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, at = _varint(data, at)
            yield number, value
            continue
        size, at = _varint(data, at) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], at)
        if at + size > len(data):
            raise ValueError("a field runs past its message")
        yield number, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number has more than 64 bits")
