"""SigLIP's vision transformer, which SmolVLM and Gemma 3 use."""

from unpad.graph import Builder, Value
from unpad.models import blocks
from unpad.models.architecture import Tensors
from unpad.models.config import MAX_HEADS, Config, divide
from unpad.models.vision.base import PATCHES
from unpad.models.vision.stored import Names, Sources, StoredTower, whole_blocks


def side(c: Config) -> int:
    """Patches along a side of the table of position embeddings."""
    return c.size("image_size", least=c.size("patch_size"), most=1 << 13) // c.size("patch_size")


def build(g: Builder, c: Config) -> Value:
    """A patch's token id is its row in the table of position embeddings."""
    c.require("num_channels", 3)
    width, eps = c.size("hidden_size"), c.number("layer_norm_eps", 1e-6)
    function = blocks.activation_function(c, default="gelu_pytorch_tanh")
    x = g.embed("embeddings.position_embedding", side(c) ** 2, width)
    patches = g.input(PATCHES, 3 * c.size("patch_size") ** 2)
    x = g.add(x, g.linear("embeddings.patch_embedding", patches, width, bias=True))
    for index in range(c.layers("num_hidden_layers")):
        layer = g.scope(f"encoder.layers.{index}")
        h = layer.layer_norm("layer_norm1", x, eps)
        x = layer.add(x, _attention(layer.scope("self_attn"), c, h))
        h = layer.layer_norm("layer_norm2", x, eps)
        h = layer.linear("mlp.fc1", h, whole_blocks(c.size("intermediate_size")), bias=True)
        x = layer.add(x, layer.linear("mlp.fc2", layer.activation(function, h), width, bias=True))
    return g.layer_norm("post_layernorm", x, eps)


def sources(stored: StoredTower, c: Config) -> Sources:
    return stored.widened_mlp("mlp.fc1", "mlp.fc2", c.size("intermediate_size"))


def gguf_names(m: Config, tensors: Tensors) -> Names:
    """For the scope "tower". In files from before May 2025, "up" and "down" are swapped."""
    first, second = "up", "down"
    if (it := tensors.get("v.blk.0.ffn_up.bias")) and it.shape != (m.size("feed_forward_length"),):
        first, second = second, first
    layer = r"tower\.encoder\.layers\.(\d+)\."
    return {
        r"tower\.embeddings\.(patch|position)_embedding": r"v.\1_embd",
        rf"{layer}layer_norm": r"v.blk.\1.ln",
        rf"{layer}self_attn\.(\w+)_proj": r"v.blk.\1.attn_\2",
        rf"{layer}mlp\.fc1": rf"v.blk.\1.ffn_{first}",
        rf"{layer}mlp\.fc2": rf"v.blk.\1.ffn_{second}",
        r"tower\.post_layernorm": "v.post_ln",
    }


def _attention(g: Builder, c: Config, x: Value) -> Value:
    heads = c.size("num_attention_heads", most=MAX_HEADS)
    size = divide(x.width, heads, "num_attention_heads and hidden_size")
    q, k, v = (g.linear(f"{name}_proj", x, x.width, bias=True) for name in "qkv")
    mixed = g.attend(q, g.write_cache(k, v, size, lifetime="step"), size**-0.5, kind="full")
    return g.linear("out_proj", mixed, x.width, bias=True)
