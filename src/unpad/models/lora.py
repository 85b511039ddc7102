"""LoRA adapters as back ends take them: a linear layer's output gains scale * x A' B'."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unpad.arrays import Floats
from unpad.checkpoint.peft import LoraModule
from unpad.errors import CheckpointError
from unpad.graph import Weight, ops
from unpad.graph.sharding import WeightShard


@dataclass(frozen=True, eq=False)
class Lora:
    """For one weight, which is the stored module's after each of `parts` in turn."""

    stored: LoraModule
    parts: tuple[WeightShard, ...] = ()

    @property
    def rank(self) -> int:
        return self.stored.down.shape[0]

    @property
    def scale(self) -> float:
        return self.stored.scale

    @property
    def is_16_bit(self) -> bool:
        return "f32" not in (self.stored.down.dtype, self.stored.up.dtype)

    def of_part(self, part: WeightShard) -> "Lora":
        return replace(self, parts=(*self.parts, part))

    def read(self) -> tuple[Floats, Floats]:
        """A, [rank, inputs], and B, [outputs, rank]."""
        tensors = self.stored.down, self.stored.up
        down, up = (tensor.to_float32() for tensor in tensors)
        for tensor, values in zip(tensors, (down, up), strict=True):
            if not np.isfinite(values).all():
                raise CheckpointError(
                    f"the tensor {tensor.name} of {tensor.path} holds NaN or infinity"
                )
        for part in self.parts:
            down = down if part.columns is None else down[:, part.columns]
            up = up if part.rows is None else up[part.rows]
        return down, up

    def read_heads(self, op: ops.HeadLinear, part: WeightShard) -> tuple[Floats, Floats]:
        """Of `kv_b_proj`: each head's A and B, as one of latent attention's two maps needs them."""
        down, up = self.read()
        size = op.weight.outputs // op.heads
        up = up.reshape(part.whole.outputs // size, -1, self.rank)  # key rows, then value rows
        up = up if part.rows is None else up[part.rows[::size] // size]
        down = np.broadcast_to(down, (op.heads, *down.shape))
        if op.transposed or op.weight.name.endswith("k_b_proj.weight"):
            return up[:, : op.inputs].swapaxes(1, 2), down.swapaxes(1, 2)
        return down, up[:, -op.outputs :]


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str | None  # None for the one that is on by default
    loras: Mapping[Weight, Lora]

    @cached_property
    def digest(self) -> bytes:
        """Of all that it adds to the model, and not of its name or its place."""
        digest = hashlib.sha256(b"lora")
        for weight in sorted(self.loras, key=lambda weight: weight.name):
            stored = self.loras[weight].stored
            for tensor in (stored.down, stored.up):
                digest.update(
                    repr((weight.name, stored.scale, tensor.dtype, tensor.shape)).encode()
                )
                digest.update(tensor.read().data)
        return digest.digest()

    def also_for(self, copies: Mapping[Weight, Weight]) -> "Adapter":
        """Adapts these copies of weights too."""
        added = {copies[weight]: it for weight, it in self.loras.items() if weight in copies}
        return replace(self, loras={**self.loras, **added})
