"""Qwen3-VL and Qwen3.5: one sequence for an image of any shape, with RoPE along both sides."""

from collections.abc import Callable
from math import ceil, floor, isqrt, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.errors import CheckpointError
from unpad.graph import Builder, Graph, Value, Weight
from unpad.models import blocks, rope, weights
from unpad.models.architecture import Tensors
from unpad.models.config import MAX_HEADS, Config, divide
from unpad.models.vision import language
from unpad.models.vision.base import FEATURES, HIDDEN, PATCHES, Family, Layout, Settings, Vision
from unpad.models.vision.pixels import BICUBIC, Pixels, axial_angles
from unpad.models.vision.stored import StoredTower, whole_blocks
from unpad.models.weights import WeightSource

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
# Published processors allow 16,384, whose 65,536 patches need gigabytes of buffers.
_DEFAULT_IMAGE_TOKENS = 4096
_THINNEST = 200  # transformers refuses a larger ratio of sides
_EPSILON = 1e-6
_IMAGE_TOKEN = "<|image_pad|>"


class Qwen3VL(Vision):
    placeholder = _IMAGE_TOKEN

    def __init__(self, stored: StoredTower) -> None:
        is_3_5 = str(stored.text.get("model_type")).startswith("qwen3_5")
        c = self._c = stored.vision(_DEFAULTS)
        patch, merge = c.size("patch_size", most=256), c.size("spatial_merge_size", most=16)
        super().__init__(stored, Pixels.of(stored.processor, patch, merge, BICUBIC))
        stored.processor.require("do_resize", True)
        self.image_token_id = stored.whole.size(
            "image_token_id", 248056 if is_3_5 else 151655, least=0
        )
        self._set_limits(patch * merge)
        self._deep = [] if is_3_5 else _deep_layers(c)
        self.slots = 1 + len(self._deep)
        self._sections = _sections(stored.text, [11, 11, 10] if is_3_5 else [24, 20, 20])
        width, entries = c.size("hidden_size"), c.size("num_position_embeddings")
        self._head_size = divide(width, c.size("num_heads", most=MAX_HEADS), "num_heads")
        divide(self._head_size, 4, "RoPE along two sides and the head size")
        self._theta = rope.parameters(c).number("rope_theta", 1e4)
        self._table, self._side = stored.table("pos_embed.weight", entries, width), isqrt(entries)
        special = {
            "patch_embed.proj.weight": self._patch_kernel,
            **stored.widened_mlp("mlp.linear_fc1", "mlp.linear_fc2", c.size("intermediate_size")),
        }
        self._set_tower(self._build(c), self._projector(width), self.max_rows * merge**2, special)

    def layout(self, width: int, height: int) -> Layout:
        down, across = self._grid(width, height)
        rows = down * across
        return Layout(_IMAGE_TOKEN * rows, (rows,), (rows * self.merged,), (down, across))

    def tiles(self, image: "Image") -> list[Bytes]:
        down, across = self._grid(*image.size)
        return [np.asarray(self.pixels.resize(image, across * self._unit, down * self._unit))]

    def rewrite(self, graph: Graph) -> Graph:
        def axis(frequency: int) -> int:
            turn = frequency % 3
            return turn if frequency < 3 * self._sections[turn] else 0

        return language.with_rotary_axes(super().rewrite(graph), axis)

    def _set_limits(self, unit: int) -> None:
        """`unit` is the side of an image row, in pixels."""
        processor, limit = self.stored.processor, self.stored.image_tokens or _DEFAULT_IMAGE_TOKENS
        size = Config(processor.section("size"))

        def pixels(key: str, edge: str, default: int) -> int:
            default = size.size(size.first_key(edge, key), default, most=1 << 40)
            return min(processor.size(key, default, most=1 << 40), limit * unit**2)

        self._unit = unit
        self._least = pixels("min_pixels", "shortest_edge", 1 << 16)
        self._most = pixels("max_pixels", "longest_edge", 1 << 24)
        # Rounding a thin image's sides can take it past the processor's maximum.
        least, most = self._least / unit**2, self._most / unit**2
        rounded_up = (sqrt(least * _THINNEST) + 1) * (sqrt(least / _THINNEST) + 1)
        self.max_rows = min(ceil(max(most, sqrt(most * _THINNEST), rounded_up)), limit)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Image rows down and across: the nearest to the image's own size, within the limits."""
        unit, sides = self._unit, (height, width)
        down, across = (round(side / unit) for side in sides)
        if down * across * unit**2 > self._most:
            shrink = sqrt(height * width / self._most)
            down, across = (max(floor(side / shrink / unit), 1) for side in sides)
        elif down * across * unit**2 < self._least:
            grow = sqrt(self._least / (height * width))
            down, across = (ceil(side * grow / unit) for side in sides)
        shorter = min(down, across, isqrt(self.max_rows))
        longer = min(max(down, across), self.max_rows // shorter)
        return (shorter, longer) if down <= across else (longer, shorter)

    def _inputs(self, tile: Bytes) -> dict[str, Floats]:
        y, x = self.pixels.coordinates(tile)
        table = self._table(0, self._side**2).reshape(self._side, self._side, -1)
        down, across = self.pixels.grid(tile)
        # The shorter side first, or a thin image would need a table as wide as the stored one.
        for axis in (0, 1) if down <= across else (1, 0):
            table = _interpolated(table, axis, (down, across)[axis])
        return {
            PATCHES: self.pixels.patches(tile),
            "positions": table[y, x],
            "angles": axial_angles((y, x), self._head_size // 4, self._theta),
        }

    def _build(self, c: Config) -> Graph:
        c.require("in_channels", 3)
        g, width = Builder(), c.size("hidden_size")
        function = blocks.activation_function(c, default="gelu_pytorch_tanh")
        x, angles = g.input("positions", width), g.input("angles", self._head_size)
        patches = g.input(PATCHES, 3 * self.pixels.patch**2)
        x = g.add(x, g.linear("patch_embed.proj", patches, width, bias=True))
        for index in range(c.layers("depth")):
            layer = g.scope(f"blocks.{index}")
            h = layer.layer_norm("norm1", x, _EPSILON)
            x = layer.add(x, self._attention(layer.scope("attn"), h, angles))
            h = layer.layer_norm("norm2", x, _EPSILON)
            hidden = whole_blocks(c.size("intermediate_size"))
            h = layer.activation(function, layer.linear("mlp.linear_fc1", h, hidden, bias=True))
            x = layer.add(x, layer.linear("mlp.linear_fc2", h, width, bias=True))
            if index in self._deep:
                g.output(f"layer {index}", x)
        g.output(HIDDEN, g.layer_norm("merger.norm", x, _EPSILON))
        return g.graph()

    def _attention(self, g: Builder, x: Value, angles: Value) -> Value:
        size = self._head_size
        q, k, v = g.split(g.linear("qkv", x, 3 * x.width, bias=True), *[x.width] * 3)
        cache = g.write_cache(g.rope(k, angles, size), v, size, lifetime="step")
        mixed = g.attend(g.rope(q, angles, size), cache, size**-0.5, kind="full")
        return g.linear("proj", mixed, x.width, bias=True)

    def _projector(self, width: int) -> Graph:
        def mlp(g: Builder, x: Value) -> Value:
            h = g.activation("gelu", g.linear("linear_fc1", x, x.width, bias=True))
            return g.linear("linear_fc2", h, self.stored.width, bias=True)

        g = Builder()
        features = mlp(g.scope("merger"), g.input(HIDDEN, self.merged * width))
        for layer in sorted(self._deep):
            merger = g.scope(f"deepstack_merger_list.{self._deep.index(layer)}")
            x = merger.layer_norm("norm", g.input(f"layer {layer}", self.merged * width), _EPSILON)
            features = g.concat(features, mlp(merger, x))
        g.output(FEATURES, features)
        return g.graph()

    def _patch_kernel(self, weight: Weight) -> WeightSource:
        """The kernel spans frames of a video. For an image they are equal, so it is summed."""
        frames, (width, inputs) = self._c.size("temporal_patch_size", most=64), weight.shape
        if self.stored.is_gguf:
            parts = [self.stored.tensor(weight.name + end, weight.shape) for end in ("", ".1")]
        else:
            parts = [self.stored.tensor(weight.name, (width, frames * inputs))]

        def summed() -> Floats:
            by_frame = [it.to_float32().reshape(width, 3, -1, inputs // 3) for it in parts]
            kernel: Floats = np.concatenate(by_frame, 2).sum(2)
            return kernel.reshape(weight.shape)

        return weights.computed(weight, summed)


def _deep_layers(c: Config) -> list[int]:
    """The tower's layers whose outputs join the language model's first layers."""
    key, depth = "deepstack_visual_indexes", c.layers("depth")
    layers = c.get(key, [8, 16, 24])
    if not isinstance(layers, list) or any(type(layer) is not int for layer in layers):
        raise c.error(key, "a list of layer numbers")
    if len(set(layers)) < len(layers):
        raise c.error(key, "without repeats")
    if not all(0 <= layer < depth for layer in layers):
        raise c.error(key, f"below the depth, {depth}", layers)
    return layers


def _sections(text: Config, default: list[int]) -> list[int]:
    """How many of the language model's frequencies take the time, the row and the column."""
    parameters = rope.parameters(text)
    parameters.require("mrope_interleaved", True)
    sections = parameters.get("mrope_section", default)
    if not isinstance(sections, list) or [type(it) for it in sections[:3]] != [int] * 3:
        raise parameters.error("mrope_section", "a list of 3 whole numbers")
    return sections


def _interpolated(table: Floats, axis: int, count: int) -> Floats:
    """Linearly, with the first and last entries kept."""
    last = table.shape[axis] - 1
    places = np.arange(count, dtype=np.float32) * last / np.float32(max(count - 1, 1))
    low = places.astype(np.intp)
    share = np.expand_dims(places - np.floor(places), (1 - axis, 2))
    before, after = table.take(low, axis), table.take(np.minimum(low + 1, last), axis)
    result: Floats = before * (1 - share) + after * share
    return result


def _from_gguf(m: Config, tensors: Tensors, text: Config, token: Callable[[str], int]) -> Settings:
    layers = m.layers("block_count")
    deep = [n for n in range(layers) if f"v.deepstack.{n}.norm.weight" in tensors]
    if len(deep) != (wanted := text.count("n_deepstack_layers")):
        raise CheckpointError(f"it has {len(deep)} deep-stack layers, and the model takes {wanted}")
    vision: dict[str, Any] = {
        "depth": layers,
        "num_heads": m.get("attention.head_count"),
        "spatial_merge_size": m.get("spatial_merge_size"),
        "num_position_embeddings": (m.size("image_size") // m.size("patch_size")) ** 2,
        "deepstack_visual_indexes": deep,
    }
    names = {
        rf"deepstack_merger_list\.{index}\.(?:linear_)?": f"v.deepstack.{layer}."
        for index, layer in enumerate(deep)
    }
    return Settings(
        whole={"image_token_id": token(_IMAGE_TOKEN)},
        vision=vision,
        text={"rope_scaling": {"mrope_section": text.get("rope.dimension_sections")}},
        processor={
            "min_pixels": m.get("image_min_pixels"),
            "max_pixels": m.get("image_max_pixels"),
        },
        names=_GGUF_NAMES | names,
    )


_GGUF_NAMES: dict[str, str] = {
    r"patch_embed\.proj": "v.patch_embd",
    r"pos_embed": "v.position_embd",
    r"blocks\.(\d+)\.norm": r"v.blk.\1.ln",
    r"blocks\.(\d+)\.attn\.qkv": r"v.blk.\1.attn_qkv",
    r"blocks\.(\d+)\.attn\.proj": r"v.blk.\1.attn_out",
    r"blocks\.(\d+)\.mlp\.linear_fc1": r"v.blk.\1.ffn_up",
    r"blocks\.(\d+)\.mlp\.linear_fc2": r"v.blk.\1.ffn_down",
    r"merger\.norm": "v.post_ln",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
}

FAMILY = Family(
    Qwen3VL,
    model_types=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    names={"": "model.visual.|visual.|model.language_model.visual."},
    projector_type="qwen3vl_merger",
    gguf_types=("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
    marker=_IMAGE_TOKEN,
    from_gguf=_from_gguf,
)
