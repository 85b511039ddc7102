"""The byte offset of each layer's KV cache in a page, and of its recurrent state in a slot."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unpad import _native
from unpad.backends.base import Fill
from unpad.config import EngineConfig
from unpad.errors import UnsupportedError
from unpad.graph import Graph, KVCache, RecurrentState, ops
from unpad.graph.arena import aligned
from unpad.ragged import PAGE_TOKENS

# Where int16 products are faster than float32's. Skylake's AVX-512 and Arm's are not.
_FAST_INT16 = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16")
_FAST_BF16 = ("neon_bf16",)


def kv_cache_type(
    config: EngineConfig, instruction_set: str, *, one_step: bool = False, bf16: bool = False
) -> str:
    """The native type for `kv_dtype`. A 16-bit cache has the type that multiplies fastest.

    `bf16` allows that type, which has three bits fewer than an IEEE half.
    """
    wanted = config.kv_dtype
    if one_step:  # these are activations, which are rounded only beside quantised weights
        wanted = (
            "float16" if config.quant and "float32" not in (wanted, config.dtype) else "float32"
        )
    if wanted != "float16" or config.dtype == "float32":
        return wanted
    if instruction_set in _FAST_BF16 and bf16 and not one_step:
        return "bfloat16"
    return "int16" if instruction_set in _FAST_INT16 else wanted


class StateLayout:
    """A page holds all of its group's layers, so a short sequence touches little memory."""

    def __init__(
        self, graphs: Mapping[str, Graph], config: EngineConfig, isa: str, *, bf16: bool
    ) -> None:
        graph = Graph.union(graphs.values())
        self.caches: dict[KVCache, Any] = {}
        self.hidden_states: dict[KVCache, tuple[int, int]] = {}  # cache group, offset in a page
        hidden = {node.op.cache for node in graph.nodes if isinstance(node.op, ops.StoreHidden)}
        self.page_bytes: list[int] = []
        self.windows: list[int | None] = []
        for group, caches in enumerate(graph.cache_groups()):
            size, one_step = 0, caches[0].lifetime == "step"
            for cache in caches:
                if cache in hidden:
                    self.hidden_states[cache] = group, size
                    size += aligned(4 * PAGE_TOKENS * 2 * cache.heads * cache.head_size)
                    continue
                if cache.head_size > _native.MAX_HEAD_SIZE:
                    raise UnsupportedError(
                        f"the head size is {cache.head_size}; the limit is {_native.MAX_HEAD_SIZE}"
                    )
                kind = kv_cache_type(config, isa, one_step=one_step, bf16=bf16 and not cache.latent)
                shape = cache.heads, cache.head_size, _native.KVCacheType[kind], cache.latent
                self.caches[cache] = _native.KVCache(group, size, *shape)
                size += aligned(_native.cache_page_bytes(*shape))
            self.page_bytes.append(size)
            self.windows.append(caches[0].window)

        self.states: dict[RecurrentState, int] = {}
        self.slot_bytes = 0
        owners = {state: node.op for node in graph.nodes for state in node.op.find(RecurrentState)}
        for state, op in owners.items():
            self.states[state] = self.slot_bytes
            *heads, channels, size = state.shape if len(state.shape) > 1 else (1, *state.shape)
            if isinstance(op, ops.GatedDeltaRule):  # its channels are the values' columns
                channels, size = size, channels
            if not isinstance(op, ops.CausalConv):
                channels = whole_groups(channels)
            self.slot_bytes += aligned(4 * (heads[0] if heads else 1) * channels * size)

        recurrent = [node for node in graphs["main"].nodes if any(node.op.find(RecurrentState))]
        inputs = sum(value.width for node in recurrent for value in node.inputs)
        output = max((node.output.width for node in recurrent if node.output), default=0)
        self.replay_row_bytes = aligned(4 * (inputs + output))


@dataclass
class NativeState:
    """A StateAccess that copies nothing, since a page or a slot is one run of bytes."""

    identity: str
    pools: Sequence[tuple[Any, int]]  # the memory, and the bytes of a unit

    def read(self, pool: int, unit: int) -> Iterator[memoryview]:
        memory, size = self.pools[pool]
        yield memory.view(unit * size, size).data

    def write(self, pool: int, unit: int, fill: Fill) -> None:
        fill(next(self.read(pool, unit)))


def whole_groups(channels: int) -> int:
    """Rounds a scan's channels up to a multiple of the widest SIMD vector."""
    group: int = _native.CHANNEL_GROUP
    return -(-channels // group) * group
