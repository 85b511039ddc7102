"""SentencePiece's BPE, expressed as merges for `tokenizers`.

SentencePiece has no list of merges. It joins whichever neighbours make the piece with the best
score, so every way to cut a piece into two pieces is a merge, ranked by that score.
"""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers

_LONGEST_PIECE = 512  # SentencePiece trains none longer, and the work grows with the square


def sentencepiece_backend(
    vocabulary: dict[str, int], ranked: Sequence[str], unknown: str | None, space_prefix: bool
) -> tokenizers.Tokenizer:
    """`ranked` holds the pieces that merging may produce, best first."""
    merges = [
        (left, right)
        for piece in ranked
        if len(piece) <= _LONGEST_PIECE
        # Longer left halves first: among equals, SentencePiece merges from the left.
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in vocabulary and (right := piece[cut:]) in vocabulary
    ]
    return backend_with_merges(vocabulary, merges, unknown, space_prefix)


def backend_with_merges(
    vocabulary: dict[str, int],
    merges: list[tuple[str, str]],
    unknown: str | None,
    space_prefix: bool,
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefix = [normalizers.Prepend("▁")] if space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    backend.decoder = sentencepiece_decoder(space_prefix)
    return backend


def sentencepiece_decoder(space_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if space_prefix else steps)
