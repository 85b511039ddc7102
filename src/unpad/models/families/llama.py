"""Llama 1 to 3, and the many models that share the architecture, such as SmolLM2."""

from dataclasses import replace
from typing import Any

import numpy as np

from unpad.graph import Graph
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors, Undo
from unpad.models.config import Config
from unpad.models.weights import WeightSource


def build(c: Config, window: int | None = None) -> Graph:
    heads = blocks.Heads.of(c)
    g, x = blocks.embedding(c)
    attention = blocks.Attention.of(c, heads, rope.rotary_angles(g, c, heads.size))
    attention = replace(attention, window=window)
    mlp = blocks.dense(c, bias=c.flag("mlp_bias", False))
    for index in range(c.layers("num_hidden_layers")):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attention, mlp)
    return blocks.head(g, c, x)


def shape_from_gguf(m: Config) -> dict[str, Any]:
    """The sizes that GGUF records alike for all Llama-like architectures."""
    width, heads = m.size("embedding_length"), m.size("attention.head_count")
    head_size = m.size("attention.key_length", width // heads)
    m.require("attention.value_length", head_size)
    return {
        "hidden_size": width,
        "intermediate_size": m.get("feed_forward_length"),
        "num_hidden_layers": m.layers("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": m.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": m.size("context_length", 2048, most=2**31 - 1),
    }


def attention_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = shape_from_gguf(m)
    m.require("rope.dimension_count", config["head_dim"])
    return config | {
        "rope_parameters": rope.parameters_from_gguf(m, tensors),
        "attention_bias": has_attention_bias(tensors),
    }


def main_layers(m: Config) -> int:
    """block_count also counts the layers of a multi-token-prediction head."""
    stored = m.layers("block_count")
    return stored - m.count("nextn_predict_layers", most=stored - 1)


def is_in_mtp_head(c: Config, layer: int, name: str) -> bool:
    return layer >= c.layers("num_hidden_layers")


def has_attention_bias(tensors: Tensors) -> bool:
    return any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in tensors)


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = attention_from_gguf(m, tensors) | {"mlp_bias": "blk.0.ffn_up.bias" in tensors}
    if window := m.count("attention.sliding_window"):  # GGUF has no type for Mistral
        config |= {"model_type": "mistral", "sliding_window": window}
    if experts := m.count("expert_count"):  # nor for Mixtral
        m.require("expert_gating_func", 1)  # softmax
        m.require("expert_weights_scale", 1.0)
        config |= {
            "model_type": "mixtral",
            "num_local_experts": experts,
            "num_experts_per_tok": m.size("expert_used_count"),
        }
    return config


def _unpermute_qk(source: WeightSource, c: Config) -> WeightSource:
    """GGUF stores the two rows that rotate together side by side, not half a head apart."""
    if c.size("head_dim") % 2:
        raise c.error("head_dim", "even")
    rows = np.arange(source.weight.shape[0]).reshape(-1, c.size("head_dim") // 2, 2)
    return source.permuted(rows.swapaxes(1, 2).ravel())


UNDO_GGUF: dict[str, Undo] = dict.fromkeys(
    ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias"), _unpermute_qk
)

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}

ARCHITECTURE = Architecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 2048),
    multimodal_types=("idefics3", "smolvlm"),
    gguf_types=("llama",),
    config_from_gguf=config_from_gguf,
    gguf_names=GGUF_NAMES,
    undo_gguf=UNDO_GGUF,
)
