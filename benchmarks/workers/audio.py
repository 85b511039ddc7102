"""Whisper's input, by faster-whisper's decoder and NumPy features, which every peer shares."""

from typing import Any

WINDOW_SAMPLES, WINDOW_FRAMES = 480_000, 3000


def samples(path: str) -> Any:
    from faster_whisper import decode_audio

    return decode_audio(path)


def features(paths: list[str]) -> Any:
    import numpy as np
    from faster_whisper.feature_extractor import FeatureExtractor

    extract = FeatureExtractor()
    windows = (np.pad(clip, (0, WINDOW_SAMPLES - len(clip))) for clip in map(samples, paths))
    return np.stack([extract(window)[:, :WINDOW_FRAMES] for window in windows])
