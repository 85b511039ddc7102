"""SentencePiece's BPE, expressed as merges for `tokenizers`.

SentencePiece has no list of merges. It joins whichever neighbours make the piece with the best
score, so every way to cut a piece into two pieces is a merge, ranked by that score.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers

_MAX_PIECE_LENGTH = 512  # SentencePiece's own limit; the work is quadratic in the length


def ranked_pieces(
    pieces: Sequence[str], scores: NDArray[Any], normal: NDArray[np.bool_]
) -> list[str]:
    """The normal pieces, best first."""
    # Llama's runs of spaces share one score. Ranking longer ones first merges from the left.
    order = np.lexsort((-np.fromiter(map(len, pieces), np.int64), -scores.astype(np.float64)))
    return [pieces[id_] for id_ in order[normal[order]].tolist()]


def merges_by_score(vocabulary: dict[str, int], ranked: Sequence[str]) -> list[tuple[str, str]]:
    """`ranked` holds the pieces that merging may produce, best first."""
    return [
        (left, right)
        for piece in ranked
        if len(piece) <= _MAX_PIECE_LENGTH
        # Longer left halves first: among equals, SentencePiece merges from the left.
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in vocabulary and (right := piece[cut:]) in vocabulary
    ]


def sentencepiece_backend(
    vocabulary: dict[str, int],
    merges: list[tuple[str, str]],
    unk_token: str | None,
    add_prefix_space: bool,
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True)
    )
    prefix = [normalizers.Prepend("▁")] if add_prefix_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    backend.decoder = sentencepiece_decoder(add_prefix_space)
    return backend


def sentencepiece_decoder(add_prefix_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if add_prefix_space else steps)
