"""Qwen3.5 with routed experts, and one shared expert behind a gate of its own."""

from dataclasses import replace
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.families import qwen3_5, qwen3_moe


def build(c: Config) -> Graph:
    c.require("norm_topk_prob", True)
    return qwen3_5.decoder(c, experts(c))


def build_mtp(c: Config) -> Graph:
    return qwen3_5.mtp_head(c, experts(c))


def experts(c: Config) -> blocks.Block:
    return lambda g, x: _experts(g.scope("mlp"), c, x)


def _experts(g: Builder, c: Config, x: Value) -> Value:
    gate = g.linear("shared_expert_gate", x, 1)
    hidden, normalise = c.size("moe_intermediate_size"), c.flag("norm_topk_prob", True)
    routed = blocks.routed_experts(g, c, x, "gate", hidden, normalise=normalise)
    width = c.size("shared_expert_intermediate_size")
    shared = blocks.gated_mlp(g.scope("shared_expert"), x, width, "silu")
    return g.add(routed, g.gate("sigmoid", gate, shared))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    return {
        **qwen3_5.config_from_gguf(m, tensors),
        **qwen3_moe.experts_from_gguf(m),
        "shared_expert_intermediate_size": m.size("expert_shared_feed_forward_length"),
    }


ARCHITECTURE = replace(
    qwen3_5.ARCHITECTURE,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    build=build,
    build_mtp=build_mtp,
    defaults={**qwen3_5.DEFAULTS, "num_key_value_heads": 2},
    multimodal_types=("qwen3_5_moe",),
    gguf_types=("qwen35moe",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **qwen3_5.ARCHITECTURE.gguf_names,
        **qwen3_moe.EXPERT_GGUF_NAMES,
        "model.layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
        "model.layers.{}.mlp.shared_expert.gate_proj": "blk.{}.ffn_gate_shexp",
        "model.layers.{}.mlp.shared_expert.up_proj": "blk.{}.ffn_up_shexp",
        "model.layers.{}.mlp.shared_expert.down_proj": "blk.{}.ffn_down_shexp",
    },
)
