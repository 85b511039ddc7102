"""The KV pages and state slots. They start uninitialised: no kernel reads what none wrote."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from unpad.backends.base import Fill
from unpad.backends.torch.device import Device
from unpad.graph import Graph, KVCache, RecurrentState
from unpad.graph.ir import Lifetime
from unpad.ragged import PAGE_TOKENS


@dataclass(frozen=True)
class Pages:
    """One layer's keys and values, each [heads, pages, PAGE_TOKENS, head size].

    For a latent cache they are the same memory, and a value is the start of a key.
    """

    keys: Tensor
    values: Tensor
    group: int


def page_bytes(graph: Graph, dtypes: Mapping[Lifetime, torch.dtype]) -> tuple[int, ...]:
    return tuple(
        sum(
            _stored_heads(it) * PAGE_TOKENS * it.head_size * dtypes[it.lifetime].itemsize
            for it in caches
        )
        for caches in graph.cache_groups()
    )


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
        # For each group: [heads of all layers of one head size, pages, PAGE_TOKENS, head size].
        self.blocks: list[list[Tensor]] = []
        for group, (caches, count) in enumerate(zip(graph.cache_groups(), pages, strict=True)):
            by_size: dict[int, list[KVCache]] = defaultdict(list)
            for cache in caches:
                by_size[cache.head_size].append(cache)
            self.blocks.append([])
            dtype = dtypes[caches[0].lifetime]
            for size, members in by_size.items():
                heads = [_stored_heads(cache) for cache in members]
                block = torch.empty(
                    sum(heads), count, PAGE_TOKENS, size, dtype=dtype, device=device
                )
                self.blocks[-1].append(block)
                for cache, both in zip(members, block.split(heads), strict=True):
                    keys, values = both[: cache.heads], both[-cache.heads :]
                    self.caches[cache] = Pages(keys, values, group)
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
