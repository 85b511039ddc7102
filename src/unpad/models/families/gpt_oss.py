"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from unpad.arrays import Floats
from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, FindPart, Tensors
from unpad.models.blocks import SLIDING
from unpad.models.config import Config
from unpad.models.families import gemma3, llama, qwen3_moe
from unpad.models.weights import WeightSource

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def build(c: Config) -> Graph:
    c.require("hidden_act", "silu", "swish")
    c = c.changed(rope_parameters=c.get("rope_parameters", _DEFAULT_ROPE))
    heads = blocks.Heads.of(c)
    g, x = blocks.embedding(c)
    angles = rope.rotary_angles(g, c, heads.size, default_theta=150000.0)
    attention = replace(blocks.Attention.of(c, heads, angles), sinks=True)

    def experts(g: Builder, x: Value) -> Value:
        return _experts(g.scope("mlp"), c, x)

    for index, kind in enumerate(blocks.layer_types(c, SLIDING, 2)):
        mixer = replace(attention, window=blocks.window(c) if kind == SLIDING else None)
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, mixer, experts)
    return blocks.head(g, c, x)


def _experts(g: Builder, c: Config, x: Value) -> Value:
    return g.experts(
        "experts",
        x,
        blocks.softmax_routes(g, c, x, "router", bias=True),
        blocks.expert_counts(c)[0],
        c.size("intermediate_size"),
        "silu",
        interleaved=not c.gguf_order,
        transposed=not c.gguf_order,
        bias=True,
        clamp=(c.number("swiglu_alpha", 1.702), c.number("swiglu_limit", 7.0)),
    )


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = llama.attention_from_gguf(m, tensors)
    if config["rope_parameters"]["rope_type"] == "yarn":
        # Older converters do not record it, and it is false in every published model.
        config["rope_parameters"].setdefault("truncate", False)
    m.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "intermediate_size": m.size("expert_feed_forward_length"),
        "num_local_experts": m.size("expert_count"),
        "num_experts_per_tok": m.size("expert_used_count"),
        "sliding_window": m.size("attention.sliding_window"),
        "layer_types": gemma3.layer_types_from_gguf(m, 2),
    }


def _interleave(source: WeightSource, c: Config) -> WeightSource:
    """GGUF has the gate rows apart from the up rows. transformers alternates them."""
    if c.gguf_order:
        return source
    rows = np.arange(source.rows).reshape(-1, 2, c.size("intermediate_size"))
    return source.permuted(rows.swapaxes(1, 2).ravel())


def _join_biases(find: FindPart, c: Config) -> Callable[[], Floats]:
    count, hidden = blocks.expert_counts(c)[0], c.size("intermediate_size")
    parts = [find(f"ffn_{name}_exps.bias", (count, hidden)) for name in ("gate", "up")]
    axis = 1 if c.gguf_order else 2
    return lambda: np.stack([part.to_float32() for part in parts], axis).reshape(count, -1)


ARCHITECTURE = Architecture(
    model_type="gpt_oss",
    class_name="GptOssForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 131072),
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
    },
    gguf_types=("gpt-oss",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **llama.GGUF_NAMES,
        **qwen3_moe.EXPERT_GGUF_NAMES,
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.self_attn.sinks": "blk.{}.attn_sinks.weight",
        "model.layers.{}.mlp.router": "blk.{}.ffn_gate_inp",
        "model.layers.{}.mlp.experts.gate_up_proj_bias": "blk.{}.ffn_gate_up_exps.bias",
        "model.layers.{}.mlp.experts.down_proj_bias": "blk.{}.ffn_down_exps.bias",
    },
    undo_gguf={"gate_up_proj": _interleave},
    join_gguf={"gate_up_proj_bias": _join_biases},
)
