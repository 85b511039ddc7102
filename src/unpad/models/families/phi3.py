"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, a sliding window, and LongRoPE."""

from dataclasses import replace
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config
from unpad.models.families import llama


def build(c: Config) -> Graph:
    for option in ("attention_bias", "mlp_bias", "lm_head_bias"):
        c.require(option, False)
    heads, dropout = blocks.Heads.of(c), c.rate("resid_pdrop")
    g, x = blocks.embedding(c)
    angles = rope.rotary_angles(g, _normalise_rope_type(c), heads.size, partial=True)
    attention = replace(blocks.Attention.of(c, heads, angles), window=blocks.window(c))

    def attend(g: Builder, x: Value) -> Value:
        g = g.scope("self_attn")
        qkv = attention.project(g, "qkv_proj", x, heads.queries + 2 * heads.keys)
        widths = (count * heads.size for count in (heads.queries, heads.keys, heads.keys))
        queries, keys, values = g.split(qkv, *widths)
        attended = attention.read(g, queries, attention.write(g, keys, values))
        return g.dropout(attention.output(g, attended, x.width), dropout)

    def mlp(g: Builder, x: Value) -> Value:
        width, function = c.size("intermediate_size"), blocks.activation_function(c)
        h = blocks.joined_mlp(g.scope("mlp"), x, width, function, ("gate_up_proj", "down_proj"))
        return g.dropout(h, dropout)

    for index in range(c.layers("num_hidden_layers")):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attend, mlp)
    return blocks.head(g, c, x)


def _normalise_rope_type(c: Config) -> Config:
    """Early Phi-3 configs call LongRoPE "su" or "yarn"."""
    parameters = rope.parameters(c)
    if parameters.get("rope_type") in ("su", "yarn"):
        return c.changed(rope_scaling={**parameters.values, "rope_type": "longrope"})
    return c


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = llama.shape_from_gguf(m)
    share = m.size("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    original = m.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {
        "rope_parameters": rope.parameters_from_gguf(m, tensors) | {"partial_rotary_factor": share},
        "original_max_position_embeddings": original,
        "sliding_window": m.count("attention.sliding_window") or None,
    }


ARCHITECTURE = Architecture(
    model_type="phi3",
    class_name="Phi3ForCausalLM",
    build=build,
    context=lambda c: c.size("max_position_embeddings", most=2**31 - 1),
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    gguf_types=("phi3",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **llama.GGUF_NAMES,
        "model.layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
        "model.layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
    },
)
