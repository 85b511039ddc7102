"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from unpad.graph import Graph
from unpad.models import blocks, rope
from unpad.models.architecture import Tensors
from unpad.models.blocks import SLIDING
from unpad.models.config import Config
from unpad.models.families import llama


def build(c: Config) -> Graph:
    heads, has_rope = blocks.Heads.of(c), _has_rope(c)
    g, x = blocks.embedding(c)
    angles = rope.rotary_angles(g, c, heads.size, default_theta=2e6)
    mlp = blocks.dense(c, bias=c.flag("mlp_bias", False))
    if c.get("layer_types") is None:
        sliding = [c.flag("use_sliding_window", False) and not rotated for rotated in has_rope]
    else:
        sliding = [kind == SLIDING for kind in blocks.layer_types(c, SLIDING, 1)]
    for index, rotated in enumerate(has_rope):
        attention = blocks.Attention.of(c, heads, angles if rotated else None)
        attention = replace(attention, window=blocks.window(c) if sliding[index] else None)
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attention, mlp)
    return blocks.head(g, c, x)


def _has_rope(c: Config) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer with RoPE."""
    layers = c.layers("num_hidden_layers")
    if c.get("no_rope_layers") is not None:
        return [bool(flag) for flag in c.choices("no_rope_layers", layers, (0, 1))]
    return [(index + 1) % c.size("no_rope_layer_interval", 4) > 0 for index in range(layers)]


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("attention.sliding_window", 0)
    config = llama.attention_from_gguf(m, tensors) | {"mlp_bias": "blk.0.ffn_up.bias" in tensors}
    if m.get("attention.rope_pattern") is not None:
        pattern = m.choices("attention.rope_pattern", m.layers("block_count"), (False, True))
        config["no_rope_layers"] = [int(flag) for flag in pattern]
    return config


ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    model_type="smollm3",
    class_name="SmolLM3ForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 32768),
    defaults={"num_key_value_heads": 4, "tie_word_embeddings": True},
    gguf_types=("smollm3",),
    config_from_gguf=config_from_gguf,
)
