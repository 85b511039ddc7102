"""Llama 1 to 3, and the many models that share the architecture, such as SmolLM2."""

from typing import Any

import numpy as np

from unpad.graph import Builder, Graph
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config
from unpad.models.weights import WeightSource


def build(c: Config) -> Graph:
    c.require("partial_rotary_factor", 1.0)
    Config(c.section("rope_parameters")).require("partial_rotary_factor", 1.0)
    vocab_size, eps = c.size("vocab_size"), c.number("rms_norm_eps", 1e-6)
    heads = blocks.Heads.of(c)
    function = blocks.activation_function(c, "hidden_act", "silu")

    root = Builder()
    model = root.scope("model")
    x = model.embed("embed_tokens", vocab_size, c.size("hidden_size"))
    angles = rope.rotary_angles(model, c, heads.size)
    for layer in range(c.layers("num_hidden_layers")):
        g = model.scope(f"layers.{layer}")
        h = blocks.self_attention(
            g.scope("self_attn"),
            g.rms_norm("input_layernorm", x, eps),
            angles,
            heads,
            bias=c.flag("attention_bias", False),
            dropout=c.rate("attention_dropout"),
        )
        x = g.add(x, h)
        h = g.rms_norm("post_attention_layernorm", x, eps)
        h = blocks.gated_mlp(
            g.scope("mlp"), h, c.size("intermediate_size"), function, bias=c.flag("mlp_bias", False)
        )
        x = g.add(x, h)
    x = model.rms_norm("norm", x, eps)
    return root.head("lm_head", x, vocab_size, tied=c.flag("tie_word_embeddings", False))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    width, heads = m.size("embedding_length"), m.size("attention.head_count")
    head_size = m.size("attention.key_length", width // heads)
    m.require("expert_count", 0)
    m.require("attention.value_length", head_size)
    m.require("rope.dimension_count", head_size)
    return {
        "hidden_size": width,
        "intermediate_size": m.size("feed_forward_length"),
        "num_hidden_layers": m.layers("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": m.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": m.get("context_length"),
        "rope_parameters": rope.parameters_from_gguf(m, tensors),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _unpair_rotary_rows(source: WeightSource, c: Config) -> WeightSource:
    """GGUF stores the two rows that rotate together side by side, not half a head apart."""
    rows = np.arange(source.weight.shape[0]).reshape(-1, c.size("head_dim") // 2, 2)
    return source.with_rows_from(rows.swapaxes(1, 2).ravel())


GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}

ARCHITECTURE = Architecture(
    model_types=("llama",),
    build=build,
    context=lambda c: rope.scaled_context(c, 2048),
    base_prefix="model.",
    gguf_type="llama",
    config_from_gguf=config_from_gguf,
    gguf_names=GGUF_NAMES,
    undo_gguf=dict.fromkeys(
        ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias"), _unpair_rotary_rows
    ),
)
