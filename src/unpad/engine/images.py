"""A prompt's pictures: their rows, their words in the prefix key, and their rotary positions."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from unpad.media.images import Picture
from unpad.models.vision import Layout
from unpad.ragged import Indices
from unpad.state import PrefixKey

# Each image row has 31 bits of its picture's hash in the prefix key. This many hold all 256.
_DIGEST_ROWS = 9
# A picture of fewer rows would be known by too few bits, so its hash goes in the key's namespace.
_MIN_KEYED_ROWS = 4
_SIGN_BIT = np.int32(-(1 << 31))  # no token id has it

TileKey = tuple[bytes, int]  # the picture's digest, and the tile's index


@dataclass(frozen=True, eq=False)
class PromptImage:
    """A picture in a prompt. It holds no features."""

    picture: Picture
    layout: Layout
    rows: Indices  # the positions of its image rows in the prompt, ascending


class Tile(NamedTuple):
    """One sequence of the vision tower, whose features fill a run of the prompt's positions."""

    image: PromptImage
    number: int  # in its picture
    start: int
    stop: int

    @property
    def key(self) -> TileKey:
        return self.image.picture.digest, self.number

    @property
    def patches(self) -> int:
        return self.image.layout.patches[self.number]


class PromptImages:
    def __init__(self, images: Sequence[PromptImage], *, bidirectional: bool) -> None:
        self._images = images
        self._tiles = [_tiles(image) for image in images]
        self.starts = [tiles[0].start for tiles in self._tiles]
        self.stop = self._tiles[-1][-1].stop
        self.bidirectional = bidirectional
        # M-RoPE gives a picture fewer positions than rows. This is each rotary position less the
        # plain one, before the first picture and then after each.
        changes = (
            max(it.layout.grid) - len(it.rows) if it.layout.grid else 0 for it in self._images
        )
        self._shifts = list(accumulate(changes, initial=0))
        self.has_rotary = any(it.layout.grid for it in images)

    def keyed(self, key: PrefixKey) -> PrefixKey:
        """The key with each picture's hash in place of its image rows' ids."""
        namespace, words = key.namespace, np.frombuffer(key.tokens, np.int32).copy()
        for image in self._images:
            hashed = hashlib.shake_256(image.picture.digest)
            words[image.rows] = np.frombuffer(hashed.digest(4 * len(image.rows)), "<i4") | _SIGN_BIT
            if len(image.rows) < _MIN_KEYED_ROWS:
                namespace += hashed.digest(32)
        return PrefixKey(namespace, words.tobytes())

    def reusable(self, length: int) -> int:
        """The longest part of a prefix cache hit of this length that may be used."""
        if tile := self.split_by(length):
            length = tile.start
        for image in self._images:
            if image.rows[0] < length <= image.rows[:_DIGEST_ROWS][-1]:
                return int(image.rows[0])
        return length

    def split_by(self, length: int) -> Tile | None:
        """The tile whose rows see each other, and lie on both sides of this length."""
        return next(self.within(length, length), None) if self.bidirectional else None

    def after(self, position: int) -> Iterator[list[Tile]]:
        """Picture by picture, the tiles that have rows from this position on."""
        for tiles in self._tiles if position < self.stop else ():
            if tiles[-1].stop > position:
                yield [tile for tile in tiles if tile.stop > position]

    def within(self, start: int, stop: int) -> Iterator[Tile]:
        for tiles in self.after(start):
            if tiles[0].start >= stop:
                return
            yield from (tile for tile in tiles if tile.start < stop)

    def to_rotary(self, positions: Indices, start: int) -> None:
        """Changes consecutive plain positions from `start`, as [rows, 3], to M-RoPE's."""
        if start >= self.stop:
            positions += self._shifts[-1]
            return
        for index, image in enumerate(self._images):
            first, stop = self.starts[index], self._tiles[index][-1].stop
            before, after = self._shifts[index : index + 2]
            positions[max(stop - start, 0) :] += after - before
            own = positions[max(first - start, 0) : max(stop - start, 0)]
            if len(own) and (offsets := image.layout.rotary_offsets()) is not None:
                own[:] = first + before + offsets[max(start - first, 0) :][: len(own)]


def _tiles(image: PromptImage) -> list[Tile]:
    counts = image.layout.tile_rows
    starts = image.rows[list(accumulate(counts[:-1], initial=0))].tolist()
    runs = enumerate(zip(starts, counts, strict=True))
    return [Tile(image, number, start, start + count) for number, (start, count) in runs]
