"""How close answers are to references."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike


def cosines(references: ArrayLike, answers: ArrayLike) -> tuple[float, float]:
    """The mean and the least, over pairs of rows."""
    a, b = np.asarray(references, np.float64), np.asarray(answers, np.float64)
    each = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return float(each.mean()), float(each.min())


def word_error_percent(references: Sequence[str], answers: Sequence[str]) -> float:
    """Edits over the references' words, of all the texts together."""
    import jiwer

    return 100 * float(jiwer.wer([*references], [*answers]))


def as_spoken(texts: Sequence[str], whisper_folder: Path) -> list[str]:
    """By Whisper's English normaliser, so that case, punctuation and numerals are no errors."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    spellings = json.loads((whisper_folder / "normalizer.json").read_bytes())
    return [*map(EnglishTextNormalizer(spellings), texts)]
