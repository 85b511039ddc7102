"""LoRA adapters on the torch back end.

A projection multiplies every row by the A of all adapters, and zeroes the results that are not of
the row's own. So shapes do not depend on which rows have which adapter, as a CUDA graph needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unpad.graph import Graph, Weight, ops
from unpad.graph.sharding import WeightShard
from unpad.models.lora import Adapter, Lora


@dataclass(frozen=True)
class MergedLoras:
    """Every adapter's, for one projection."""

    down: Tensor  # [ranks, inputs]
    adapters: Tensor  # [ranks]: whose each row of `down` is
    scales: Tensor  # [ranks]
    ups: tuple[tuple[slice, slice, Tensor], ...]  # for a weight: its ranks, its outputs, and B'

    def add_to(self, y: Tensor, x: Tensor, adapters: Tensor) -> None:
        """`adapters` has each row's, or NOWHERE."""
        hidden = functional.linear(x, self.down) * self.scales
        # Not a product with the mask, which would let another adapter's overflow through.
        hidden = hidden.to(x.dtype).masked_fill_(adapters[:, None] != self.adapters, 0)
        for ranks, outputs, up in self.ups:
            y[:, outputs].addmm_(hidden[:, ranks], up)


@dataclass(frozen=True)
class HeadLoras:
    """Every adapter's, for a HeadLinear."""

    down: Tensor  # [heads, inputs, ranks]
    adapters: Tensor
    scales: Tensor
    up: Tensor  # [heads, ranks, outputs]

    def add_to(self, y: Tensor, x: Tensor, adapters: Tensor) -> None:
        heads, inputs, _ = self.down.shape
        x, y = (torch.unflatten(it, 1, (heads, -1)).transpose(0, 1) for it in (x, y))
        hidden = (x[..., :inputs] @ self.down * self.scales).to(x.dtype)
        hidden.masked_fill_(adapters[:, None] != self.adapters, 0)
        y[..., : self.up.shape[2]] += hidden @ self.up


class RankAdapters:
    """The adapters of one rank's weights."""

    def __init__(self, adapters: Sequence[Adapter], parts: Mapping[Weight, WeightShard]) -> None:
        self._adapters, self._parts = adapters, parts

    def elements(self, graph: Graph) -> int:
        projections = {it.op.weights for it in graph.nodes if isinstance(it.op, ops.Projection)}
        weights = (weight for weights in projections for weight in weights)
        in_heads = (self._head_ranks(op) * (op.inputs + op.outputs) for op in _head_linears(graph))
        return sum(self._rank(it) * (it.inputs + it.outputs) for it in weights) + sum(in_heads)

    def widest(self, graph: Graph) -> int:
        """The most ranks that one projection has."""
        projections = (it.op for it in graph.nodes if isinstance(it.op, ops.Projection))
        ranks = [sum(map(self._rank, op.weights)) for op in projections]
        return max([*ranks, *map(self._head_ranks, _head_linears(graph))], default=0)

    def load(
        self, weights: Sequence[Weight], dtype: torch.dtype, place: torch.device
    ) -> MergedLoras | None:
        adapters: list[int] = []
        downs, scales, ups, start = [], [], [], 0
        for weight in weights:
            outputs = slice(start, start := start + weight.outputs)
            first, own_ups = len(adapters), []
            for index, lora in self._of(weight):
                down, up = lora.read()
                downs.append(down)
                own_ups.append(up.T)
                adapters += [index] * lora.rank
                scales += [lora.scale] * lora.rank
            if own_ups:
                joined = torch.tensor(np.concatenate(own_ups), dtype=dtype, device=place)
                ups.append((slice(first, len(adapters)), outputs, joined))
        if not ups:
            return None
        return MergedLoras(
            torch.tensor(np.concatenate(downs), dtype=dtype, device=place),
            torch.tensor(adapters, dtype=torch.int32, device=place),
            torch.tensor(scales, dtype=torch.float32, device=place),
            tuple(ups),
        )

    def load_heads(
        self, op: ops.HeadLinear, dtype: torch.dtype, place: torch.device
    ) -> HeadLoras | None:
        part = self._parts.get(op.weight) or WeightShard(op.weight)
        found = [it.loras.get(part.whole) for it in self._adapters]
        if not (loras := [it for it in found if it]):
            return None
        downs, ups = zip(*(lora.read_heads(op, part) for lora in loras), strict=True)
        adapters = [index for index, it in enumerate(found) if it for _ in range(it.rank)]
        scales = [lora.scale for lora in loras for _ in range(lora.rank)]
        return HeadLoras(
            torch.tensor(np.concatenate(downs, 1), dtype=dtype, device=place).mT,
            torch.tensor(adapters, dtype=torch.int32, device=place),
            torch.tensor(scales, dtype=torch.float32, device=place),
            torch.tensor(np.concatenate(ups, 2), dtype=dtype, device=place).mT,
        )

    def _head_ranks(self, op: ops.HeadLinear) -> int:
        return op.heads * self._rank(op.weight)

    def _of(self, weight: Weight) -> list[tuple[int, Lora]]:
        part = self._parts.get(weight) or WeightShard(weight)
        found = (it.loras.get(part.whole) for it in self._adapters)
        return [(index, lora.of_part(part)) for index, lora in enumerate(found) if lora]

    def _rank(self, weight: Weight) -> int:
        return sum(lora.rank for _, lora in self._of(weight))


def _head_linears(graph: Graph) -> set[ops.HeadLinear]:
    return {node.op for node in graph.nodes if isinstance(node.op, ops.HeadLinear)}
