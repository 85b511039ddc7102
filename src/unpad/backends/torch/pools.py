"""The KV pages and state slots. They start uninitialised: no kernel reads what none wrote."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from unpad.backends.base import Fill
from unpad.backends.torch.device import Device
from unpad.graph import Graph, KVCache, RecurrentState, ops
from unpad.graph.ir import Lifetime
from unpad.ragged import PAGE_TOKENS

SCALED_COLUMNS = 32  # of an 8-bit head, which share a scale
_Layout = tuple[tuple[int, torch.dtype], ...]  # the columns and type of a head, then of any scales


@dataclass(frozen=True)
class Pages:
    """One layer's keys and values, each [heads, pages, PAGE_TOKENS, head size].

    For a latent cache they are the same memory, and a value is the start of a key.
    An 8-bit cache also has float32 scales, [heads, pages, PAGE_TOKENS, scales of a head].
    """

    keys: Tensor
    values: Tensor
    group: int
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


def page_bytes(graph: Graph, dtypes: Mapping[Lifetime, torch.dtype]) -> tuple[int, ...]:
    layouts = _layouts(graph, dtypes)
    return tuple(
        sum(
            _stored_heads(it) * PAGE_TOKENS * columns * dtype.itemsize
            for it in caches
            for columns, dtype in layouts[it]
        )
        for caches in graph.cache_groups()
    )


def _layouts(graph: Graph, dtypes: Mapping[Lifetime, torch.dtype]) -> dict[KVCache, _Layout]:
    hidden = {node.op.cache for node in graph.nodes if isinstance(node.op, ops.StoreHidden)}

    def layout(cache: KVCache) -> _Layout:
        size, dtype = cache.head_size, dtypes[cache.lifetime]
        if dtype is not torch.int8:
            return ((size, dtype),)
        if cache in hidden:  # a draft head's inputs, which keep the type of activations
            return ((size, dtypes["step"]),)
        return (size, dtype), (-(-size // SCALED_COLUMNS), torch.float32)

    return {cache: layout(cache) for cache in graph.find(KVCache)}


def _stored_heads(cache: KVCache) -> int:
    return cache.heads if cache.latent else 2 * cache.heads


def slot_bytes(graph: Graph) -> int:
    return sum(4 * prod(state.shape) for state in graph.find(RecurrentState))


class Pools:
    def __init__(
        self,
        graph: Graph,
        pages: Sequence[int],
        slots: int,
        dtypes: Mapping[Lifetime, torch.dtype],
        device: torch.device,
    ) -> None:
        self.counts = tuple(pages)
        self.caches: dict[KVCache, Pages] = {}
        # For each group: [heads of all layers of one layout, pages, PAGE_TOKENS, columns].
        self.blocks: list[list[Tensor]] = []
        layouts = _layouts(graph, dtypes)
        for group, (caches, count) in enumerate(zip(graph.cache_groups(), pages, strict=True)):
            by_layout: dict[_Layout, list[KVCache]] = defaultdict(list)
            for cache in caches:
                by_layout[layouts[cache]].append(cache)
            self.blocks.append([])
            for layout, members in by_layout.items():
                heads = [_stored_heads(cache) for cache in members]
                blocks = [
                    torch.empty(sum(heads), count, PAGE_TOKENS, columns, dtype=dtype, device=device)
                    for columns, dtype in layout
                ]
                self.blocks[-1] += blocks
                for cache, *parts in zip(members, *(it.split(heads) for it in blocks), strict=True):
                    halves = slice(cache.heads), slice(-cache.heads, None)
                    keys, values, *scales = (part[half] for part in parts for half in halves)
                    self.caches[cache] = Pages(keys, values, group, *scales)
        self.states = {
            state: torch.empty(slots, *state.shape, dtype=torch.float32, device=device)
            for state in graph.find(RecurrentState)
        }


@dataclass
class TorchState:
    """A StateAccess that copies through the host, one block or one layer's state at a time.

    The copies run on the device's stream, and so after every step that has been launched.
    """

    identity: str
    pools: Pools
    device: Device

    def read(self, pool: int, unit: int) -> Iterator[memoryview]:
        for part in self._parts(pool, unit):
            with self.device.active():
                host = part.cpu().contiguous()
            yield _bytes_of(host)

    def write(self, pool: int, unit: int, fill: Fill) -> None:
        for part in self._parts(pool, unit):
            fill(_bytes_of(host := torch.empty(part.shape, dtype=part.dtype, device="cpu")))
            with self.device.active():
                part.copy_(host)

    def _parts(self, pool: int, unit: int) -> list[Tensor]:
        if pool < len(self.pools.blocks):
            return [block[:, unit] for block in self.pools.blocks[pool]]
        return [state[unit] for state in self.pools.states.values()]


def _bytes_of(host: Tensor) -> memoryview:
    return host.view(-1).view(torch.uint8).numpy().data
