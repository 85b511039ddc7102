"""Gemma 4: an image keeps its shape, and is scaled to a budget of patches."""

from collections.abc import Callable
from dataclasses import replace
from math import floor, sqrt
from typing import TYPE_CHECKING

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.graph import Builder, Graph, Value, Weight
from unpad.models import blocks, rope
from unpad.models.architecture import Tensors
from unpad.models.config import Config, divide
from unpad.models.families import gemma3, gemma4
from unpad.models.vision import language
from unpad.models.vision.base import FEATURES, HIDDEN, PATCHES, Family, Layout, Settings, Vision
from unpad.models.vision.pixels import BICUBIC, Pixels, axial_angles
from unpad.models.vision.stored import StoredTower

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
}
_LARGEST_BUDGET = 1120  # of image rows, that the model was trained with
_IMAGE_TOKEN = "<|image|>"


class Budgeted(Vision):
    """What both kinds of Gemma 4 share."""

    placeholder = _IMAGE_TOKEN

    def __init__(self, stored: StoredTower, patch: int, merge: int, entries: int) -> None:
        """The position embeddings have `entries` for each side."""
        processor = Config({"do_normalize": False, **stored.processor.values})
        processor.require("do_resize", True)
        super().__init__(stored, Pixels.of(processor, patch, merge, BICUBIC))
        self.image_token_id = stored.whole.size("image_token_id", 258880, least=0)
        self._pad_id = stored.text.count("pad_token_id", most=stored.text.size("vocab_size") - 1)
        self._entries = entries
        budget = stored.image_tokens or processor.size("max_soft_tokens", 280)
        self.max_rows = min(budget, _LARGEST_BUDGET)

    @property
    def row_id(self) -> int:
        """It chooses the row's per-layer embeddings."""
        return self._pad_id

    def layout(self, width: int, height: int) -> Layout:
        down, across = self._grid(width, height)
        rows = down * across
        return Layout(f"<|image>{_IMAGE_TOKEN * rows}<image|>", (rows,), (rows * self.merged,))

    def tiles(self, image: "Image") -> list[Bytes]:
        (down, across), unit = self._grid(*image.size), self.pixels.patch * self.pixels.merge
        return [np.asarray(self.pixels.resize(image, across * unit, down * unit))]

    def rewrite(self, graph: Graph) -> Graph:
        graph = super().rewrite(graph)
        return (
            language.with_full_attention(graph, self._sees_ahead) if self.bidirectional else graph
        )

    def _sees_ahead(self, layer: int) -> bool:
        return True

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Image rows down and across."""
        unit = self.pixels.patch * self.pixels.merge
        factor = sqrt(self.max_rows * unit**2 / (height * width))
        down, across = (floor(factor * side / unit) for side in (height, width))
        if not down or not across:
            down, across = (max(height // width, 1), max(width // height, 1))
        longest = min(self.max_rows, self._entries // self.pixels.merge)
        return min(down, longest), min(across, longest)

    def _patches(self, tile: Bytes) -> Floats:
        """A folder's weights take each pixel's channels together, unlike an mmproj file's."""
        rows = self.pixels.patches(tile)
        if self.stored.is_gguf:
            return rows
        return rows.reshape(len(rows), 3, -1).swapaxes(1, 2).reshape(rows.shape)

    def _projector(self, c: Config, width: int) -> Graph:
        g = Builder()
        x = g.head_norm(None, g.input(HIDDEN, width), blocks.epsilon(c), width)
        g.output(FEATURES, g.linear("embedding_projection", x, self.stored.width))
        return g.graph()


class Gemma4(Budgeted):
    def __init__(self, stored: StoredTower) -> None:
        c = self._c = stored.vision(_DEFAULTS)
        patch, merge = c.size("patch_size", most=256), c.size("pooling_kernel_size", most=16)
        super().__init__(stored, patch, merge, c.size("position_embedding_size", least=merge))
        self.pixels = replace(self.pixels, levels=2 * (self.pixels.levels - 0.5))
        self.bidirectional = stored.text.get("use_bidirectional_attention") == "vision"
        self._heads, width = blocks.Heads.of(c), c.size("hidden_size")
        divide(self._heads.size, 4, "RoPE along two sides and head_dim")
        self._theta = rope.parameters(c).number("rope_theta", 100.0)
        self._table = stored.table(
            "patch_embedder.position_embedding_table", 2 * self._entries, width
        )
        names = ("std_bias", "std_scale") if c.flag("standardize", False) else ()
        self._standard = [stored.source(Weight(name, (width,))) for name in names]

        self._set_tower(self._build(c), self._projector(c, width), self.max_rows * self.merged, {})

    def _inputs(self, tile: Bytes) -> dict[str, Floats]:
        (y, x), (down, across) = self.pixels.coordinates(tile), self.pixels.grid(tile)
        positions = self._table(0, across)[x] + self._table(self._entries, self._entries + down)[y]
        count = self._heads.size // 4
        return {
            PATCHES: self._patches(tile),
            "positions": positions,
            "x angles": axial_angles([x], count, self._theta),
            "y angles": axial_angles([y], count, self._theta),
        }

    def _sees_ahead(self, layer: int) -> bool:
        return gemma4.layer_types(self.stored.text)[layer] == blocks.SLIDING

    def _merge(self, rows: Floats) -> Floats:
        pooled = self._averages(rows) * np.float32(rows.shape[1] ** 0.5)
        if not self._standard:
            return pooled
        bias, scale = (source.to_float32() for source in self._standard)
        return (pooled - bias) * scale

    def _build(self, c: Config) -> Graph:
        g, width, eps = Builder(), c.size("hidden_size"), blocks.epsilon(c)
        angles = [g.input(f"{side} angles", self._heads.size // 2) for side in "xy"]
        x, patches = g.input("positions", width), g.input(PATCHES, 3 * self.pixels.patch**2)
        x = g.add(x, g.linear("patch_embedder.input_proj", patches, width))
        for index in range(c.layers("num_hidden_layers")):
            layer = g.scope(f"encoder.layers.{index}")
            h = layer.rms_norm("input_layernorm", x, eps)
            h = self._attention(layer.scope("self_attn"), h, angles)
            x = layer.add(x, layer.rms_norm("post_attention_layernorm", h, eps))
            h, mlp = layer.rms_norm("pre_feedforward_layernorm", x, eps), layer.scope("mlp")
            hidden = c.size("intermediate_size")
            gate, up = (self._linear(mlp, name, h, hidden) for name in ("gate_proj", "up_proj"))
            h = self._linear(mlp, "down_proj", mlp.gate(gemma3.activation(c), gate, up), width)
            x = layer.add(x, layer.rms_norm("post_feedforward_layernorm", h, eps))
        g.output(HIDDEN, x)
        return g.graph()

    def _attention(self, g: Builder, x: Value, angles: list[Value]) -> Value:
        heads, size, eps = self._heads, self._heads.size, blocks.epsilon(self._c)

        def rotated(name: str, count: int) -> Value:
            """x rotates the first half of each head, and y the second."""
            h = self._linear(g, f"{name}_proj", x, count * size)
            h = g.head_norm(f"{name}_norm", h, eps, size)
            return g.rope(g.rope(h, angles[1], size, start=size // 2), angles[0], size)

        queries, keys = rotated("q", heads.queries), rotated("k", heads.keys)
        values = g.head_norm(None, self._linear(g, "v_proj", x, keys.width), eps, size)
        cache = g.write_cache(keys, values, size, lifetime="step")
        return self._linear(g, "o_proj", g.attend(queries, cache, 1.0, kind="full"), x.width)

    def _linear(self, g: Builder, name: str, x: Value, width: int) -> Value:
        g = g.scope(name)
        if not self._c.flag("use_clipped_linears", False):
            return g.linear("linear", x, width)
        x = g.linear("linear", g.clamp("input_min", "input_max", x), width)
        return g.clamp("output_min", "output_max", x)


def axis(tensors: Tensors, name: str, index: int) -> int:
    """The length of a tensor's last axis (-1) or the one before, or 0 if it has none."""
    return (0, 0, *tensors[name].shape)[index] if name in tensors else 0


def _from_gguf(m: Config, tensors: Tensors, text: Config, token: Callable[[str], int]) -> Settings:
    size = axis(tensors, "v.blk.0.attn_q_norm.weight", -1)
    vision = {
        "head_dim": size,
        "num_key_value_heads": axis(tensors, "v.blk.0.attn_k.weight", -2) // max(size, 1),
        "rms_norm_eps": m.get("attention.layer_norm_epsilon"),
        "pooling_kernel_size": m.get("projector.scale_factor"),
        "position_embedding_size": axis(tensors, "v.position_embd.weight", -2),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    # No file says so, but the published models without per-layer embeddings are the ones that
    # attend both ways within an image.
    causal = text.count("embedding_length_per_layer_input")
    return Settings(
        whole={"image_token_id": token(_IMAGE_TOKEN)},
        vision=vision,
        text={
            "use_bidirectional_attention": None if causal else "vision",
            "pad_token_id": max(token("<pad>"), 0),
        },
        names=_GGUF_NAMES,
    )


_LAYER = r"encoder\.layers\.(\d+)\."
_GGUF_NAMES = {
    r"patch_embedder\.input_proj": "v.patch_embd",
    r"patch_embedder\.position_embedding_table": "v.position_embd.weight",
    rf"{_LAYER}input_layernorm": r"v.blk.\1.ln1",
    rf"{_LAYER}post_attention_layernorm": r"v.blk.\1.attn_post_norm",
    rf"{_LAYER}pre_feedforward_layernorm": r"v.blk.\1.ln2",
    rf"{_LAYER}post_feedforward_layernorm": r"v.blk.\1.ffn_post_norm",
    rf"{_LAYER}self_attn\.([qk]_norm)": r"v.blk.\1.attn_\2",
    rf"{_LAYER}self_attn\.([qkv])_proj(\.linear)?": r"v.blk.\1.attn_\2",
    rf"{_LAYER}self_attn\.o_proj(\.linear)?": r"v.blk.\1.attn_out",
    rf"{_LAYER}mlp\.(\w+)_proj(\.linear)?": r"v.blk.\1.ffn_\2",
    r"std_": "v.std_",
    r"embedding_projection": "mm.input_projection",
}

FAMILY = Family(
    Gemma4,
    model_types=("gemma4",),
    names={
        "embedding_projection": r"model.embed_vision.\g<0>|embed_vision.\g<0>",
        "": "model.vision_tower.|vision_tower.",
    },
    projector_type="gemma4v",
    gguf_types=("gemma4",),
    marker=_IMAGE_TOKEN,
    from_gguf=_from_gguf,
)
