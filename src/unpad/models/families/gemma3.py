"""Gemma 3: mostly sliding-window layers, some global, and a norm before and after each block."""

from dataclasses import replace
from typing import Any

from unpad.graph import Graph, ops
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL, SLIDING
from unpad.models.config import Config
from unpad.models.families import llama, qwen3_5

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def build(c: Config) -> Graph:
    c.require("attn_logit_softcapping", None)
    c.require("use_bidirectional_attention", False)
    heads, eps = blocks.Heads.of(c), blocks.epsilon(c)
    kinds = blocks.layer_types(c, SLIDING, c.size("sliding_window_pattern", 6))
    g, x = blocks.embedding(c)
    x = g.scale(x, x.width**0.5)
    attentions = {
        kind: replace(
            blocks.Attention.of(c, heads, rope.rotary_angles(g, _rope_config(c, kind), heads.size)),
            window=blocks.window(c) if kind == SLIDING else None,
            scale=c.number("query_pre_attn_scalar", 256) ** -0.5,
            norm_eps=eps,
            norm_offset=1,
        )
        for kind in dict.fromkeys(kinds)
    }

    for index, kind in enumerate(kinds):
        layer = g.scope(f"layers.{index}")
        h = attentions[kind](layer, layer.rms_norm("input_layernorm", x, eps, offset=1))
        x = layer.add(x, layer.rms_norm("post_attention_layernorm", h, eps, offset=1))
        h = layer.rms_norm("pre_feedforward_layernorm", x, eps, offset=1)
        h = blocks.gated_mlp(layer.scope("mlp"), h, c.size("intermediate_size"), activation(c))
        x = layer.add(x, layer.rms_norm("post_feedforward_layernorm", h, eps, offset=1))
    return blocks.head(g, c, x, offset=1, cap=logit_cap(c))


def activation(c: Config) -> ops.ActivationName:
    return blocks.activation_function(c, "hidden_activation", "gelu_pytorch_tanh")


def logit_cap(c: Config) -> float | None:
    return c.number("final_logit_softcapping", 0, zero=True) or None


def _rope_config(c: Config, kind: str) -> Config:
    theta = c.get("rope_theta", 1e6) if kind == FULL else c.get("rope_local_base_freq", 1e4)
    return rope.for_layer_type(c, kind, theta)


def layer_types_from_gguf(m: Config, period: int = 6) -> list[str]:
    key, layers = "attention.sliding_window_pattern", m.layers("block_count")
    if not m.count("attention.sliding_window"):
        local = [False] * layers
    elif isinstance(m.get(key), list):
        local = m.choices(key, layers, (False, True))
    else:
        local = [(index + 1) % m.size(key, period) > 0 for index in range(layers)]
    return [SLIDING if is_local else FULL for is_local in local]


def shared_config_from_gguf(m: Config, tensors: Tensors, full: dict[str, Any]) -> dict[str, Any]:
    m.require("attn_logit_softcapping", 0.0)
    local = {"rope_type": "default", "rope_theta": m.number("rope.freq_base_swa", 1e4)}
    return llama.shape_from_gguf(m) | {
        "layer_types": layer_types_from_gguf(m),
        "sliding_window": m.get("attention.sliding_window", 4096),
        "rope_parameters": {FULL: full, SLIDING: local},
        "attention_bias": llama.has_attention_bias(tensors),
        "final_logit_softcapping": logit_cap(m),
    }


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = shared_config_from_gguf(m, tensors, rope.parameters_from_gguf(m, tensors))
    m.require("rope.dimension_count", config["head_dim"])
    # GGUF lacks query_pre_attn_scalar. It is head_dim, except in the 27B model, of 62 layers.
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == 62:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": scalar}


GGUF_NAMES = {
    **llama.GGUF_NAMES,
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
}

ARCHITECTURE = Architecture(
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    build=build,
    context=lambda c: c.size("max_position_embeddings", most=2**31 - 1),
    defaults=DEFAULTS,
    multimodal_types=("gemma3",),
    gguf_types=("gemma3",),
    config_from_gguf=config_from_gguf,
    gguf_names=GGUF_NAMES,
    undo_gguf={"norm.weight": qwen3_5.subtract_one},
)
