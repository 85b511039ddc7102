"""LFM2-MoE: LFM2 with sigmoid-routed experts after its first layers."""

from dataclasses import replace
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.families import lfm2, mixtral


def build(c: Config) -> Graph:
    c.require("n_group", 1)

    def experts(g: Builder, x: Value) -> Value:
        bias = "expert_bias" if c.flag("use_expert_bias", True) else None
        routes = blocks.sigmoid_routes(g, c, x, bias, eps=1e-6)
        count, hidden = blocks.expert_counts(c)[0], c.size("moe_intermediate_size")
        return g.experts("experts", x, routes, count, hidden, "silu")

    def feed_forward(index: int) -> blocks.Block:
        is_dense = index < c.count("num_dense_layers")
        return lfm2.mlp(c.size("intermediate_size")) if is_dense else experts

    return lfm2.decoder(c, feed_forward)


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("expert_gating_func", 2)  # sigmoid
    return lfm2.shared_config_from_gguf(m, tensors) | {
        "num_dense_layers": m.count("leading_dense_block_count"),
        "num_experts": m.size("expert_count"),
        "num_experts_per_tok": m.size("expert_used_count"),
        "moe_intermediate_size": m.size("expert_feed_forward_length"),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in tensors),
        # The converter records neither of these.
        "norm_topk_prob": m.flag("expert_weights_norm", True),
        "routed_scaling_factor": m.number("expert_weights_scale", 1.0),
    }


ARCHITECTURE = replace(
    lfm2.ARCHITECTURE,
    model_type="lfm2_moe",
    class_name="Lfm2MoeForCausalLM",
    build=build,
    defaults={"num_key_value_heads": 8, "num_dense_layers": 2},
    stored_as=mixtral.NUMBERED_MATRICES,
    gguf_types=("lfm2moe",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **lfm2.ARCHITECTURE.gguf_names,
        "model.layers.{}.feed_forward.gate": "blk.{}.ffn_gate_inp",
        "model.layers.{}.feed_forward.expert_bias": "blk.{}.exp_probs_b.bias",
        "model.layers.{}.feed_forward.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
        "model.layers.{}.feed_forward.experts.down_proj": "blk.{}.ffn_down_exps.weight",
    },
)
