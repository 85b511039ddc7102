"""Gemma 4's unified models have no layers in their tower: each large patch is only projected."""

from collections.abc import Callable
from dataclasses import replace
from math import isqrt

from unpad.arrays import Bytes, Floats
from unpad.graph import Builder
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.vision import gemma4
from unpad.models.vision.base import HIDDEN, PATCHES, Settings
from unpad.models.vision.stored import StoredTower

_DEFAULTS = {
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
}
_EPSILON = 1e-5


class Gemma4Unified(gemma4.Budgeted):
    def __init__(self, stored: StoredTower) -> None:
        c = stored.vision(_DEFAULTS)
        patch = c.size("patch_size", most=256) * c.size("pooling_kernel_size", most=16)
        super().__init__(stored, patch, 1, c.size("mm_posemb_size"))
        self.bidirectional = (
            stored.text.values.get("use_bidirectional_attention", "vision") == "vision"
        )
        g, width = Builder(), c.size("mm_embed_dim")
        self._table = stored.table("pos_embedding", 2 * self._entries, width)
        x = g.layer_norm("patch_ln1", g.input(PATCHES, 3 * patch**2), _EPSILON)
        x = g.layer_norm("patch_ln2", g.linear("patch_dense", x, width, bias=True), _EPSILON)
        g.output(HIDDEN, g.layer_norm("pos_norm", g.add(x, g.input("positions", width)), _EPSILON))
        self._set_tower(g.graph(), self._projector(c, width), self.max_rows, {})

    def _inputs(self, tile: Bytes) -> dict[str, Floats]:
        (y, x), count = self.pixels.coordinates(tile), max(self.pixels.grid(tile))
        if self.stored.is_gguf:
            of_x, of_y = (self._table(start, start + count) for start in (0, self._entries))
        else:
            of_x, of_y = self._table(0, 2 * count).reshape(count, 2, -1).swapaxes(0, 1)
        return {PATCHES: self._patches(tile), "positions": of_x[x] + of_y[y]}


def _from_gguf(m: Config, tensors: Tensors, text: Config, token: Callable[[str], int]) -> Settings:
    vision = {
        "patch_size": isqrt(gemma4.axis(tensors, "v.patch_norm.1.weight", -1) // 3),
        "pooling_kernel_size": 1,
        "mm_embed_dim": m.get("embedding_length"),
        "mm_posemb_size": gemma4.axis(tensors, "v.position_embd.weight", -2),
    }
    names = {
        "patch_ln": "v.patch_norm.",
        "pos_norm": "v.patch_norm.3",
        "patch_dense": "v.patch_embd",
        "pos_embedding": "v.position_embd.weight",
        "embedding_projection": "mm.input_projection",
    }
    return replace(gemma4.FAMILY.from_gguf(m, tensors, text, token), vision=vision, names=names)


FAMILY = replace(
    gemma4.FAMILY,
    vision=Gemma4Unified,
    model_types=("gemma4_unified",),
    names={
        "(?=embedding_)": "model.embed_vision.|model.embed_vision.multimodal_embedder.",
        "": "model.vision_embedder.|model.embed_vision.",
    },
    projector_type="gemma4uv",
    from_gguf=_from_gguf,
)
