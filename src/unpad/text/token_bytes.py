"""The bytes that each token stands for. A token may hold just a part of a character."""

import json
import re
from typing import Any

import tokenizers

# Byte-level vocabularies spell visible Latin-1 bytes as themselves, and the rest from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)).difference(_VISIBLE))
_BYTE_DECODER = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}
_BYTE_ENCODER = {byte: char for char, byte in _BYTE_DECODER.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_spelling(data: bytes) -> str:
    return data.decode("latin-1").translate(_BYTE_ENCODER)


class TokenBytes:
    """Looks tokens up as they come, since a table of all would delay the first token."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._cache: dict[int, bytes] = {}
        added = backend.get_added_tokens_decoder()
        self._added = frozenset(added)
        self.special: dict[int, str] = {i: t.content for i, t in added.items() if t.special}

        steps = _decoder_steps(backend)
        self._byte_level = [step["type"] for step in steps] == ["ByteLevel"]
        self._byte_fallback = any(step["type"] == "ByteFallback" for step in steps)
        self._sentencepiece = bool(steps) and all(map(_is_sentencepiece_step, steps))
        self._drops_first_space = self._sentencepiece and any(map(_drops_first_space, steps))
        # Other decoders may depend on neighbouring tokens, so per-token bytes are approximate.
        self.exact = self._byte_level or self._sentencepiece

    def __getitem__(self, token_id: int) -> bytes:
        """Empty for an id that the vocabulary lacks."""
        data = self._cache.get(token_id)
        if data is None:
            token = self._backend.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None
            if token is None:
                return b""
            data = self._cache[token_id] = self._to_bytes(token_id, token)
        return data

    def at_start(self, token_id: int) -> bytes:
        """The bytes of a text's first token, whose leading space some decoders drop."""
        data = self[token_id]
        if data and not self.exact:
            return self._decode([token_id])
        return data.removeprefix(b" ") if self._drops_first_space else data

    def _to_bytes(self, token_id: int, token: str) -> bytes:
        if self._byte_level:
            if token_id in self._added or not all(char in _BYTE_DECODER for char in token):
                return token.encode()
            return bytes(_BYTE_DECODER[char] for char in token)
        if self._sentencepiece:
            if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
                return bytes.fromhex(match[1])
            return token.replace("▁", " ").encode()
        # An unknown decoder: measure what the token adds when it follows another token.
        return self._decode([token_id, token_id])[len(self._decode([token_id])) :]

    def _decode(self, ids: list[int]) -> bytes:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text.encode()


def _decoder_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    if backend.decoder is None:
        return []
    decoder = json.loads(backend.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


def _is_sentencepiece_step(step: dict[str, Any]) -> bool:
    match step:
        case (
            {"type": "ByteFallback" | "Fuse"}
            | {"type": "Metaspace", "replacement": "▁"}
            | {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
            | {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        ):
            return True
    return False


def _drops_first_space(step: dict[str, Any]) -> bool:
    return bool(step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never")
