"""Runs the vision tower, for the tiles that running requests have yet to prefill.

A request starts like any other, from what the prefix cache has, and its prefill waits at the first
picture whose features are missing. A tower step takes whole tiles, from each caller in turn, as one
ragged batch. Pictures are decoded only then, so requests that are queued hold no pixels.

A tile can take seconds, so the tower shares time equally with streams and other callers: between
its steps, and on the native back end between slices of a step too.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.backends.base import Backend
from unpad.engine.feature_cache import FeatureCache
from unpad.engine.images import Tile, TileKey
from unpad.engine.request import Caller, RequestState
from unpad.engine.step import run_tower_step
from unpad.errors import NumericalError
from unpad.ragged import RaggedBatch, pages_for

T = TypeVar("T")
Errors = dict[RequestState, Exception]

_SLICE_SECONDS = 0.04


@dataclass(frozen=True)
class TowerLimits:
    step_patches: int  # a longer tile has a step to itself
    step_pages: int  # as EncoderLimits.step_pages
    projector_rows: int
    held_patches: int  # of the pictures whose pixels are kept between steps


class MissingTile(NamedTuple):
    tile: Tile
    requests: list[RequestState]  # that wait for it; the tile is the first one's


class _Interrupted(Exception):
    pass


class Tower:
    def __init__(
        self, features: FeatureCache, load_backend: Callable[[], Backend], limits: TowerLimits
    ) -> None:
        self.features = features
        self.backend: Backend | None = None  # until the first picture
        self.clock: Callable[[], float] = time.perf_counter
        self._load_backend = load_backend
        self._limits = limits
        self._pixels: dict[bytes, list[Bytes]] = {}  # each picture's tiles, by its digest
        self._held: dict[bytes, int] = {}  # the patches of those, and of the next step's pictures
        self._interrupted = False
        self._turns = itertools.count(1)
        self._callers: set[Caller] = set()  # of the latest step
        self._ran_last = False  # the language model has had no turn since
        self._slice_ends = self._owed_until = self._yields_until = 0.0

    @property
    def slice_is_over(self) -> bool:
        return self.clock() >= self._slice_ends

    def start_slice(self) -> None:
        """It takes back the time by which the language model's last step overran its turn."""
        now = self.clock()
        self._owed_until = now + max(now - self._yields_until, 0)
        self._slice_ends = max(self._owed_until, now + _SLICE_SECONDS)

    def end_slice(self) -> None:
        now = self.clock()
        self._ran_last, self._yields_until = True, now + (now - self._owed_until)

    def is_due(self, running: Sequence[RequestState]) -> bool:
        """Whether it goes before the language model, which has at least one turn after a slice."""
        if self._ran_last:
            self._ran_last = False
            return False
        return self.clock() >= self._yields_until or not self.holds_up(running)

    def holds_up(self, requests: Iterable[RequestState]) -> bool:
        """Whether a stream or another caller has work for the language model."""
        return any(
            (it.spec.streamed or it.caller not in self._callers)
            and (not it.prefilling or it.computed < self.features.ready_until(it))
            for it in requests
        )

    def schedule(self, running: Sequence[RequestState]) -> list[MissingTile]:
        """The tiles of the next step, if any are missing."""
        missing = self._missing(running)
        wanted = {digest for digest, _ in missing}
        self._pixels = {key: it for key, it in self._pixels.items() if key in wanted}
        self._held = held = {key: self._held[key] for key in self._pixels}
        queues: dict[Caller, list[MissingTile]] = {}
        for item in missing.values():
            queues.setdefault(item.requests[0].caller, []).append(item)
        batch: list[MissingTile] = []
        limits, patches, pages, may_open = self._limits, 0, 0, True
        for item in _in_turns(queues[it] for it in sorted(queues, key=lambda it: it.encoded_at)):
            size, image = item.tile.patches, item.tile.image
            fits = patches + size <= limits.step_patches
            if batch and not (fits and pages + pages_for(size) <= limits.step_pages):
                break
            if image.picture.digest not in held:
                whole = sum(image.layout.patches)
                # Once a picture has to wait for room, later ones do not take it.
                may_open = may_open and sum(held.values()) + whole <= limits.held_patches
                if not may_open:
                    continue
                held[image.picture.digest] = whole
            batch.append(item)
            patches, pages = patches + size, pages + pages_for(size)
        if batch:
            self._callers = {request.caller for it in batch for request in it.requests}
        else:
            self._yields_until = self.clock()  # it is owed no time for which it has had no work
        for item in batch:
            item.requests[0].caller.encoded_at = next(self._turns)
        return batch

    def run(self, batch: Sequence[MissingTile]) -> tuple[int, Errors]:
        """Returns the patches that it computed, and the requests that have failed."""
        self.start_slice()
        patches = 0
        errors: Errors = {}
        try:
            # After a failure, the next picture tries again.
            self.backend = self.backend or self._load_backend()
            if ready := [it for it in batch if self._preprocess(it, errors)]:
                self._encode(ready, errors)
                patches = sum(it.tile.patches for it in ready)
        except _Interrupted:
            pass
        except Exception as error:
            errors = {request: error for it in batch for request in it.requests} | errors
        self.end_slice()
        return patches, errors

    def interrupt(self, wanted: bool = True) -> None:
        """From any thread: ends steps early, until it is called with False."""
        self._interrupted = wanted
        if backend := self.backend:
            backend.interrupt(wanted)

    def on_idle(self) -> None:
        self._pixels, self._held, self._callers = {}, {}, set()

    def close(self) -> None:
        if self.backend:
            self.backend.close()

    def _missing(self, running: Sequence[RequestState]) -> dict[TileKey, MissingTile]:
        """Among the pictures that are needed soonest, as many as the feature cache holds at once.
        Their tiles become the most recent, so making room for one never evicts another."""
        pictures: dict[Caller, list[tuple[RequestState, list[Tile]]]] = {}
        for request in (it for it in running if not it.restore):
            for tiles in request.images.after(request.computed) if request.images else ():
                pictures.setdefault(request.caller, []).append((request, tiles))
        needed: dict[TileKey, MissingTile] = {}
        room = self.features.capacity
        for request, tiles in _in_turns(pictures.values()):
            if (room := room - sum(it.stop - it.start for it in tiles if it.key not in needed)) < 0:
                break
            for tile in tiles:
                needed.setdefault(tile.key, MissingTile(tile, [])).requests.append(request)
        for key in reversed(needed):
            self.features.touch(key)
        return {key: it for key, it in needed.items() if key not in self.features}

    def _preprocess(self, item: MissingTile, errors: Errors) -> bool:
        """Only the request that gave the picture can fail: another may have a sound copy."""
        picture, request = item.tile.image.picture, item.requests[0]
        if self._interrupted:
            raise _Interrupted
        if picture.digest not in self._pixels and request not in errors:
            try:
                self._pixels[picture.digest] = self.features.vision.tiles(picture.rgb())
            except Exception as error:
                errors[request] = error
        return picture.digest in self._pixels

    def _encode(self, batch: Sequence[MissingTile], errors: Errors) -> None:
        keys = [it.tile.key for it in batch]
        pixels = [self._pixels[digest][number] for digest, number in keys]
        results = self.features.vision.encode(pixels, self._launch, self._limits.projector_rows)
        for key, item, features in zip(keys, batch, results, strict=True):
            if np.isfinite(features).all():
                self.features.add(key, features)
            else:
                errors |= dict.fromkeys(item.requests, _not_finite())

    def _launch(self, graph: str, batch: RaggedBatch) -> Mapping[str, Floats]:
        assert self.backend
        if self._interrupted or (outputs := run_tower_step(self.backend, graph, batch)) is None:
            raise _Interrupted
        return outputs


def _in_turns(queues: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues)))


def _not_finite() -> NumericalError:
    return NumericalError(
        "the vision tower's features hold NaN or infinity: its weights are damaged, or it "
        'overflows 16 bits, which dtype="float32" avoids'
    )
