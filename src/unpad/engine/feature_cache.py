"""The vision tower's results, kept by tile until they are the least recently needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from unpad.arrays import Floats
from unpad.engine.images import TileKey
from unpad.engine.request import RequestState
from unpad.engine.step import Chunk
from unpad.models.vision import Vision
from unpad.ragged import ImageRows


class FeatureCache:
    def __init__(self, vision: Vision, capacity: int) -> None:
        self.vision = vision
        self.capacity = capacity  # in image rows
        self.rows = 0
        self._tiles: OrderedDict[TileKey, Floats] = OrderedDict()  # least recent first

    def __contains__(self, key: TileKey) -> bool:
        return key in self._tiles

    def touch(self, key: TileKey) -> None:
        if key in self._tiles:
            self._tiles.move_to_end(key)

    def add(self, key: TileKey, features: Floats) -> None:
        self._tiles[key] = features
        self.rows += len(features)
        while self.rows > self.capacity:
            self.rows -= len(self._tiles.popitem(last=False)[1])

    def ready_until(self, request: RequestState) -> int:
        """Where its prefill must wait for the tower, or else the prompt's length.

        It waits for whole pictures, since a step for each tile would be a short, slow one.
        """
        done = request.computed
        for tiles in request.images.after(done) if request.images else ():
            if any(tile.key not in self._tiles for tile in tiles):
                return max(tiles[0].start, done)
        return request.prompt_length

    def backlog(self, running: Iterable[RequestState]) -> int:
        """The tokens of these prompts that wait for the tower."""
        return sum(it.prompt_length - self.ready_until(it) for it in running if it.images)

    def image_rows(self, chunks: Sequence[Chunk]) -> ImageRows | None:
        """Of the batch that these chunks make."""
        rows, features, visible, row = [], [], [], 0
        for chunk in chunks:
            for tile in chunk.images.within(chunk.start, chunk.stop) if chunk.images else ():
                start, stop = max(tile.start, chunk.start), min(tile.stop, chunk.stop)
                self.touch(tile.key)
                rows.append(np.arange(start, stop, dtype=np.int32) + (row - chunk.start))
                features.append(self._tiles[tile.key][start - tile.start : stop - tile.start])
                visible.append(np.full(stop - start, tile.stop - 1, np.int32))
            row += len(chunk.tokens)
        if not rows:
            return None
        ends = np.concatenate(visible) if self.vision.bidirectional else None
        return ImageRows(np.concatenate(rows), np.concatenate(features), ends)
