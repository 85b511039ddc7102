"""Keeps only some of a model's experts in memory, and reads the others when a step needs them."""

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unpad.backends.cpu.matrices import Matrices, MergedWeight
from unpad.graph import Weight
from unpad.models import WeightSource

_DECAY = 0.99  # of an expert's count of uses, at each step
# Each of an expert's two matrices lies in five ranges, each of which ends in parts of two pages.
_PARTIAL_PAGE_BYTES = 2 * 5 * 2 * mmap.PAGESIZE
_PAGE_TABLE_SHARE = 8 / mmap.PAGESIZE  # of all addresses that were ever used


@dataclass(frozen=True)
class ExpertLayer:
    up: MergedWeight
    down: MergedWeight
    count: int
    most_used: int  # by one step

    @property
    def expert_bytes(self) -> int:
        return (self.up.size + self.down.size) // self.count + _PARTIAL_PAGE_BYTES

    def panels(self, start: int, stop: int) -> list[tuple[MergedWeight, range]]:
        """Those of experts `start` to `stop`."""
        return [
            (it, range(start * it.panels // self.count, stop * it.panels // self.count))
            for it in (self.up, self.down)
        ]


class ExpertCache:
    """Every expert keeps its addresses, so the kernels and their results are the same."""

    def __init__(
        self, sources: Mapping[Weight, WeightSource], layers: Sequence[ExpertLayer], size: int
    ) -> None:
        """Takes more than `size` bytes if one layer's step needs more."""
        self._layers = [replace(it, up=_freeable(it.up), down=_freeable(it.down)) for it in layers]
        self._matrices = Matrices(sources)
        for layer in self._layers:
            self._matrices.add(layer.up)
            self._matrices.add(layer.down)
        tables = int(self._matrices.size * _PAGE_TABLE_SHARE)
        least = max(layer.most_used * layer.expert_bytes for layer in self._layers)
        self._capacity = max(size - tables, least)
        self.size = self._capacity + tables
        self._bytes = np.array([layer.expert_bytes for layer in self._layers])
        shape = len(layers), max(layer.count for layer in layers)
        self._resident, self._uses = np.zeros(shape, bool), np.zeros(shape)
        self._cpu: Any = None

    def load(self, cpu: Any) -> None:
        self._cpu = cpu
        self._matrices.reserve(huge_pages=False)

    def matrices(self, index: int) -> tuple[Any, Any]:
        return self._matrices[self._layers[index].up], self._matrices[self._layers[index].down]

    def fetch(self, index: int, experts: list[int]) -> None:
        """Makes these experts of layer `index` resident. Runs inside a step."""
        self._uses[index] *= _DECAY
        self._uses[index, experts] += 1
        if not (missing := [it for it in experts if not self._resident[index, it]]):
            return
        held = self._resident.sum(axis=1) @ self._bytes
        if (excess := held + len(missing) * self._bytes[index] - self._capacity) > 0:
            self._evict(excess, index, experts)
        layer = self._layers[index]
        self._matrices.fill(
            self._cpu, [part for it in missing for part in layer.panels(it, it + 1)]
        )
        self._resident[index, missing] = True

    def _evict(self, excess: int, index: int, needed: list[int]) -> None:
        candidates = self._resident.copy()
        candidates[index, needed] = False
        layers, experts = np.nonzero(candidates)
        # The least used go first, and among equals those whose layer runs again last.
        order = np.lexsort(((index - layers) % len(self._layers), self._uses[layers, experts]))
        order = order[: np.searchsorted(np.cumsum(self._bytes[layers[order]]), excess) + 1]
        for at, expert in zip(layers[order], experts[order], strict=True):
            self._resident[at, expert] = False
            # With its absent neighbours, so that the pages they share are freed too.
            layer, others = self._layers[at], np.flatnonzero(self._resident[at])
            start = others[others < expert].max(initial=-1) + 1
            stop = others[others > expert].min(initial=layer.count)
            for merged, panels in layer.panels(start, stop):
                self._matrices[merged].release(self._cpu, panels.start, len(panels))


def _freeable(merged: MergedWeight) -> MergedWeight:
    """bf12 matrices share their exceptions. bf16 gives the same bits."""
    return replace(merged, format="bf16") if merged.format == "bf12" else merged
