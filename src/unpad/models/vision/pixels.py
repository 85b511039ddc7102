"""The steps that image processors share: resizing, normalising, and cutting into patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.models.config import Config
from unpad.ragged import Indices

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, as a processor's `resample`


@dataclass(frozen=True, eq=False)
class Pixels:
    patch: int  # pixels along a patch's side
    merge: int  # patches along the side of the square that becomes an image row
    resample: int
    levels: Floats  # [3, 256]: what each channel's bytes are normalised to

    @classmethod
    def of(cls, processor: Config, patch: int, merge: int, resample: int) -> "Pixels":
        levels = np.tile(np.arange(256.0), (3, 1))
        if processor.flag("do_rescale", True):
            levels *= processor.number("rescale_factor", 1 / 255)
        normalised = levels.astype(np.float32)
        if processor.flag("do_normalize", True):
            normalised -= _per_channel(processor, "image_mean", zero=True)
            normalised /= _per_channel(processor, "image_std", zero=False)
        return cls(patch, merge, processor.size("resample", resample, least=0, most=5), normalised)

    def resize(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self.resample)

    def patches(self, tile: Bytes) -> Floats:
        """A row for each patch, by channel, then line. The order is that of `coordinates`."""
        size, merge, (down, across) = self.patch, self.merge, self.grid(tile)
        covered = tile[: down * size, : across * size]  # 384 pixels hold 27 patches of 14
        blocks = covered.reshape(down // merge, merge, size, across // merge, merge, size, 3)
        planes = blocks.transpose(6, 0, 3, 1, 4, 2, 5)
        rows = np.empty((down * across, 3, size * size), np.float32)
        for channel, plane in enumerate(planes):
            rows[:, channel] = self.levels[channel].take(plane.reshape(len(rows), -1))
        return rows.reshape(len(rows), -1)

    def coordinates(self, tile: Bytes) -> tuple[Indices, Indices]:
        """Each patch's y and x. Squares of `merge` by `merge` patches follow one another."""
        merge, (down, across) = self.merge, self.grid(tile)
        places = np.indices((down, across), np.int32)
        places = places.reshape(2, down // merge, merge, across // merge, merge).swapaxes(2, 3)
        return places[0].ravel(), places[1].ravel()

    def grid(self, tile: Bytes) -> tuple[int, int]:
        return tile.shape[0] // self.patch, tile.shape[1] // self.patch


def axial_angles(axes: Sequence[Indices], count: int, theta: float) -> Floats:
    """What `ops.Rope` takes, with `count` frequencies for each axis."""
    frequencies = (theta ** -(np.arange(count) / count)).astype(np.float32)
    angles = np.hstack([np.outer(axis.astype(np.float32), frequencies) for axis in axes])
    return np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)


def _per_channel(processor: Config, key: str, *, zero: bool) -> Floats:
    values = processor.get(key, 0.5)
    values = values if isinstance(values, list) else [values] * 3
    if len(values) != 3:
        raise processor.error(key, "a list of 3 numbers")
    numbers = [Config({key: value}).number(key, zero=zero) for value in values]
    return np.array(numbers, np.float32)[:, None]
