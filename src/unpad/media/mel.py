"""Whisper's log-mel spectrogram, a window at a time, in memory that does not grow with the audio.

Frames are scaled by the loudest of the whole recording, so one that is longer than a window is read
twice: once for that level, and once more as the windows move through it.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from unpad.arrays import Floats
from unpad.media.audio import SAMPLE_RATE, Audio

HOP = 160  # samples from one frame to the next
FRAMES_PER_SECOND = SAMPLE_RATE // HOP
_FRAME = 400  # samples
_RANGE = 8.0  # in powers of ten, below the loudest
_SILENCE = -7.0  # just above the dither of 16-bit samples
_STEADY = 0.4  # 4 dB


class Spectrogram:
    def __init__(self, audio: Audio, mels: int, window: int) -> None:
        """`window` is in frames."""
        self._window, self.samples = window, 0
        head: list[Floats] = []
        blocks = self._counted(audio.blocks())
        for block in blocks:
            head.append(block)
            if self.samples >= (window + 1) * HOP:
                break
        self.is_long = self.samples >= (window + 1) * HOP
        self._first = 0  # the frame at which the buffer starts
        if self.is_long:
            whole = (block for part in (head, blocks) for block in part)
            self._loudest = max(it.max() for it in _log_mel(whole, mels))
            self._buffer, self._later = (
                np.empty((0, mels), np.float32),
                _log_mel(audio.blocks(), mels),
            )
        else:
            padded = np.concatenate([*head, np.zeros(window * HOP, np.float32)])[: window * HOP]
            self._buffer, self._later = np.concatenate([*_log_mel([padded], mels)]), iter(())
            self._loudest = self._buffer.max()

    @property
    def frames(self) -> int:
        return self.samples // HOP

    def window_at(self, start: int) -> Floats | None:
        """[window, mels], or None if it is silent. `start` may never go back."""
        while self._first + len(self._buffer) < start + self._window:
            if (more := next(self._later, None)) is None:
                break
            self._buffer = np.concatenate([self._buffer, more])
        self._buffer, self._first = self._buffer[start - self._first :], start
        frames = self._buffer[: self._window]
        if frames.max(initial=_SILENCE) <= _SILENCE:
            return None
        scaled = (np.maximum(frames, self._loudest - np.float32(_RANGE)) + 4) / 4
        return np.pad(scaled, ((0, self._window - len(frames)), (0, 0)))

    def is_steady(self) -> bool:
        """Whether the latest window keeps one level, as hiss and hum do and speech does not."""
        levels = self._buffer[: min(self.frames - self._first, self._window)][2:-2].mean(1)
        return not len(levels) or bool(levels.max() - np.median(levels) < _STEADY)

    def _counted(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        for block in blocks:
            self.samples += len(block)
            yield block


def encoder_inputs(window: Floats) -> dict[str, Floats]:
    """The named inputs of Whisper's encoder: for each pair of frames, the five around it."""
    padded, rows = np.pad(window, ((2, 1), (0, 0))), len(window) // 2
    frames = np.concatenate([padded[tap : tap + 2 * rows : 2] for tap in range(5)], 1)
    return {"frames": frames, "after_first": (np.arange(rows) > 0).astype(np.float32)[:, None]}


def _log_mel(blocks: Iterable[Floats], mels: int) -> Iterator[Floats]:
    """Blocks of [frames, mels]. The audio is mirrored at both ends."""
    half, pending = _FRAME // 2, None
    for block in blocks:
        if pending is None:
            pending = np.pad(block, (half, 0), "reflect")
        else:
            pending = np.concatenate([pending, block])
        if (count := (len(pending) - _FRAME) // HOP + 1) > 0:
            yield _frames(pending, count, mels)
            pending = pending[count * HOP :]
    if pending is not None and (count := (len(pending) - half) // HOP) > 0:
        yield _frames(np.pad(pending, (0, half), "reflect"), count, mels)


def _frames(samples: Floats, count: int, mels: int) -> Floats:
    frames = np.lib.stride_tricks.sliding_window_view(samples, _FRAME)[: count * HOP : HOP]
    sounding = np.flatnonzero(frames.any(1))  # a short recording is mostly padding
    spectrum = np.fft.rfft(frames[sounding] * np.hanning(_FRAME + 1)[:-1])
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    energy = np.zeros((count, mels))
    # Each filter covers a few bins. A matmul would start BLAS threads beside the engine's.
    for index, (bins, weights) in enumerate(_filters(mels)):
        energy[sounding, index] = np.einsum("b,bf->f", weights, power[bins])
    return np.log10(np.maximum(energy, 1e-10)).astype(np.float32)


@cache
def _filters(mels: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at mel 15."""
    step = np.log(6.4) / 27
    scale = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 200 / 3, 1000 * np.exp((scale - 15) * step))
    hertz, filters = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE), []
    for low, peak, high in np.lib.stride_tricks.sliding_window_view(edges, 3):
        weights = np.interp(hertz, [low, peak, high], [0, 2 / (high - low), 0])
        filters.append((bins := np.flatnonzero(weights), weights[bins]))
    return filters
