"""A recording as mono samples at 16 kHz, a block at a time. PyAV decodes and resamples files."""

import io
import logging
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import closing
from numbers import Real
from typing import IO, Any

import numpy as np

from unpad.arrays import Floats
from unpad.cancellation import raise_if_cancelled
from unpad.errors import DataError
from unpad.extras import require_extra

SAMPLE_RATE = 16000
_BLOCK_SAMPLES = 10 * SAMPLE_RATE

AudioInput = str | os.PathLike[str] | bytes | bytearray | np.ndarray

logger = logging.getLogger("unpad")


class Audio:
    """It can be read several times, and holds a file open only while it is read."""

    def __init__(self, given: Any, name: str = "the audio") -> None:
        """`name` is for messages, unless `given` is a path."""
        self._source: str | bytes | Floats
        self._warned = False
        if isinstance(given, str | os.PathLike):
            self._source = self.name = os.fsdecode(given)
        elif isinstance(given, bytes | bytearray | memoryview):
            self._source, self.name = bytes(given), name
        else:
            self._source, self.name = _checked_samples(given, name), name
        if not isinstance(self._source, np.ndarray):
            require_extra("media", "audio files", "av")

    def check(self) -> None:
        """Raises now for a file that is missing, or is not audio."""
        with closing(self.blocks(1)) as blocks:
            next(blocks, None)

    def blocks(self, size: int = _BLOCK_SAMPLES) -> Generator[Floats, None, None]:
        """Each but the last has about `size` samples."""
        if isinstance(source := self._source, np.ndarray):
            yield from (source[start : start + size] for start in range(0, len(source), size))
            return
        import av

        parts, count = [], 0
        try:
            with self._open(source) as file:
                for part in self._decode(file):
                    raise_if_cancelled()
                    parts.append(part)
                    if (count := count + len(part)) >= size:
                        yield np.concatenate(parts) / np.float32(32768)
                        parts, count = [], 0
        except av.FFmpegError as error:
            raise DataError(f"{self.name} is damaged, or is not audio: {error.strerror}") from None
        except (OSError, ValueError) as error:
            raise DataError(
                f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}"
            ) from None
        if parts:
            yield np.concatenate(parts) / np.float32(32768)

    def _open(self, source: str | bytes) -> IO[bytes]:
        if isinstance(source, str) and stat.S_ISFIFO(
            os.stat(source := os.path.expanduser(source)).st_mode
        ):
            with open(source, "rb") as pipe:  # it can be read only once
                self._source = source = pipe.read()
        if not (len(source) if isinstance(source, bytes) else os.path.getsize(source)):
            raise DataError(f"{self.name} is empty: it has 0 bytes")
        return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")

    def _decode(self, file: IO[bytes]) -> Iterator[np.ndarray]:
        import av

        # With no protocol allowed, a playlist cannot name other files or URLs.
        options = {"protocol_whitelist": "none"}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise DataError(f"{self.name} has no audio track")
            resampler, kind = None, None
            for frame in self._frames(container):
                # Files that were joined end to end can change their rate or channels.
                if kind != (kind := (frame.sample_rate, frame.layout.name, frame.format.name)):
                    yield from _resample(resampler, None)
                    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
                yield from _resample(resampler, frame)
            yield from _resample(resampler, None)

    def _frames(self, container: Any) -> Iterator[Any]:
        """Skips damaged packets, as players do."""
        import av

        decoded = damaged = 0
        for packet in container.demux(
            container.streams.best("audio") or container.streams.audio[0]
        ):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                damaged += 1
                continue
            decoded += len(frames)
            yield from frames
        if damaged and not decoded:
            raise DataError(f"{self.name} is damaged: none of its audio can be decoded")
        if damaged and not self._warned:
            self._warned = True
            logger.warning(
                f"{self.name} is damaged or cut off: {damaged:,} of its packets are skipped."
            )


def as_recordings(given: Any) -> tuple[list[Any], bool]:
    """The recordings, and whether the caller gave just one, outside a list."""
    single = str, bytes, bytearray, memoryview, os.PathLike, io.IOBase
    if isinstance(given, single) or hasattr(given, "__array__") or not hasattr(given, "__iter__"):
        return [given], True
    listed = list(given)
    return ([listed], True) if listed and isinstance(listed[0], Real) else (listed, False)


def _resample(resampler: Any, frame: Any) -> Iterator[np.ndarray]:
    return (it.to_ndarray()[0] for it in (resampler.resample(frame) if resampler else ()))


def _checked_samples(given: Any, name: str) -> Floats:
    expected = "a path, a file's bytes, or float samples at 16 kHz"
    try:
        samples = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        samples = np.array(None)
    if samples.dtype.kind in "iu":
        raise DataError(f"{name} has {samples.dtype} samples; scale them to floats from -1 to 1")
    if samples.dtype.kind != "f" or not samples.ndim:
        raise DataError(f"{name} must be {expected}, not {type(given).__name__}")
    if samples.ndim > 1:
        raise DataError(
            f"{name} has the shape {samples.shape}; average its channels into one, or put several "
            "recordings in a list"
        )
    if not np.abs([samples.min(initial=0), samples.max(initial=0)]).max() < 1e9:
        raise DataError(f"{name} holds NaN, or samples far outside -1 to 1")
    return samples.astype(np.float32, copy=False)
