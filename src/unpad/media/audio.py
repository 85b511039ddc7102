"""A recording as mono samples at 16 kHz, a block at a time. PyAV decodes and resamples files."""

import io
import logging
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from numbers import Real
from typing import IO, Any

import numpy as np

from unpad.arrays import Floats
from unpad.cancellation import raise_if_cancelled
from unpad.errors import DataError
from unpad.extras import require_extra

SAMPLE_RATE = 16000
_BLOCK_SAMPLES = 10 * SAMPLE_RATE
_MICROSECONDS = 1e6
# In seconds. A shorter gap between frames is rounding, and a longer one a wrong timestamp.
_MIN_GAP, _MAX_GAP = 0.1, 60.0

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
        elif isinstance(given, io.BufferedIOBase | io.RawIOBase):
            self.name = name
            with self._as_data_errors():
                self._source = self._spool(given)
        else:
            self._source, self.name = _checked_samples(given, name), name
        if not isinstance(self._source, np.ndarray):
            require_extra("media", "audio files", "av")

    def check(self) -> None:
        """Raises now for a file that is missing, or is not audio."""
        with closing(self.blocks(1)) as blocks:
            next(blocks, None)

    def estimated_seconds(self) -> float:
        """The length in the file's header, which may be wrong. Without one, it is decoded."""
        if not isinstance(source := self._source, np.ndarray):
            with self._container(source) as container:
                if (container.duration or 0) > 0:
                    return float(container.duration) / _MICROSECONDS
        return sum(map(len, self.blocks())) / SAMPLE_RATE

    def blocks(self, size: int = _BLOCK_SAMPLES) -> Generator[Floats, None, None]:
        """Each but the last has about `size` samples."""
        if isinstance(source := self._source, np.ndarray):
            yield from (source[start : start + size] for start in range(0, len(source), size))
            return
        parts, count = [], 0
        with self._container(source) as container:
            for part in self._decode(container):
                raise_if_cancelled()
                parts.append(part)
                if (count := count + len(part)) >= size:
                    yield np.concatenate(parts) / np.float32(32768)
                    parts, count = [], 0
        if parts:
            yield np.concatenate(parts) / np.float32(32768)

    @contextmanager
    def _container(self, source: str | bytes) -> Iterator[Any]:
        import av

        # With no protocol allowed, a playlist cannot name other files or URLs.
        options = {"protocol_whitelist": "none"}
        with self._as_data_errors():
            try:
                with (
                    self._open(source) as file,
                    av.open(file, "r", container_options=options, metadata_errors="ignore") as it,
                ):
                    if not it.streams.audio:
                        raise DataError(f"{self.name} has no audio track")
                    yield it
            except av.FFmpegError as error:
                raise DataError(
                    f"{self.name} is damaged, or is not audio: {error.strerror}"
                ) from None

    @contextmanager
    def _as_data_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise DataError(
                f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}"
            ) from None

    def _open(self, source: str | bytes) -> IO[bytes]:
        if isinstance(source, str) and stat.S_ISFIFO(
            os.stat(source := os.path.expanduser(source)).st_mode
        ):
            with open(source, "rb") as pipe:
                self._source = source = self._spool(pipe)
        if not (len(source) if isinstance(source, bytes) else os.path.getsize(source)):
            raise DataError(f"{self.name} is empty: it has 0 bytes")
        return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")

    def _spool(self, stream: Any) -> str:
        """Copies what can be read only once to a file, which lasts as long as this object."""
        copy = tempfile.NamedTemporaryFile(prefix="unpad-audio-")  # noqa: SIM115
        weakref.finalize(self, copy.close)
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return copy.name

    def _decode(self, container: Any) -> Iterator[np.ndarray]:
        import av

        resampler, kind = None, None
        end = (container.start_time or 0) / _MICROSECONDS  # of the frame before
        for frame in self._frames(container):
            start = end if frame.time is None else frame.time
            # Silence where sound is lost, or starts after the picture, keeps subtitles in step.
            if _MIN_GAP < start - end <= _MAX_GAP:
                yield np.zeros(round((start - end) * SAMPLE_RATE), np.int16)
            end = start + frame.samples / frame.sample_rate
            # Files that were joined end to end can change their rate or channels.
            if kind != (kind := (frame.sample_rate, frame.layout.name, frame.format.name)):
                yield from _resample(resampler, None)
                resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
            yield from _resample(resampler, frame)
        yield from _resample(resampler, None)

    def _frames(self, container: Any) -> Iterator[Any]:
        """Skips damaged packets, and ends where the file is cut off, as players do."""
        import av

        stream = container.streams.best("audio") or container.streams.audio[0]
        seconds, is_damaged = 0.0, False
        try:
            for packet in container.demux(stream):
                try:
                    frames = [it for it in packet.decode() if it.sample_rate]
                except av.FFmpegError:
                    is_damaged = True
                    continue
                seconds += sum(it.samples / it.sample_rate for it in frames)
                yield from frames
        except (av.InvalidDataError, av.EOFError):
            is_damaged = True
        if is_damaged and not seconds:
            raise DataError(f"{self.name} is damaged: none of its audio can be decoded")
        stated = _stated_seconds(container, stream)
        if is_damaged:
            self._warn(f"is damaged or cut off; {seconds:,.1f} s of its sound can be decoded")
        elif seconds < 0.98 * stated - 1:  # some formats' lengths are estimates
            self._warn(
                f"may be damaged or cut off: it says that it is {stated:,.1f} s long, "
                f"but has {seconds:,.1f} s of sound"
            )

    def _warn(self, finding: str) -> None:
        if not self._warned:  # a long recording is read twice
            self._warned = True
            logger.warning(f"{self.name} {finding}.")


def as_recordings(given: Any) -> tuple[list[Any], bool]:
    """The recordings, and whether the caller gave just one, outside a list."""
    single = str, bytes, bytearray, memoryview, os.PathLike, io.IOBase
    if isinstance(given, single) or hasattr(given, "__array__") or not hasattr(given, "__iter__"):
        return [given], True
    listed = list(given)
    return ([listed], True) if listed and isinstance(listed[0], Real) else (listed, False)


def _stated_seconds(container: Any, stream: Any) -> float:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return float(container.duration or 0) / _MICROSECONDS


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
