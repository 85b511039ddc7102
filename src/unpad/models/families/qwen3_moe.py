"""Qwen3-MoE: Qwen3 with routed experts in place of most or all of its MLPs."""

from dataclasses import replace
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.families import llama, qwen2


def build(c: Config) -> Graph:
    dense_layers, step = c.get("mlp_only_layers", []), c.size("decoder_sparse_step", 1)
    if not isinstance(dense_layers, list) or any(type(item) is not int for item in dense_layers):
        raise c.error("mlp_only_layers", "a list of layer numbers")

    def experts(g: Builder, x: Value) -> Value:
        hidden, normalise = c.size("moe_intermediate_size"), c.flag("norm_topk_prob", False)
        return blocks.routed_experts(g.scope("mlp"), c, x, "gate", hidden, normalise=normalise)

    def mlp(index: int) -> blocks.Block:
        return blocks.dense(c) if index in dense_layers or (index + 1) % step else experts

    # Unlike in Qwen3, a sliding window applies to every layer.
    uniform = c.changed(layer_types=None, max_window_layers=0)
    return qwen2.decoder(uniform, mlp, norm_eps=blocks.epsilon(c))


def experts_from_gguf(m: Config) -> dict[str, Any]:
    m.require("expert_gating_func", 1)  # softmax
    m.require("expert_weights_scale", 1.0)
    return {
        "num_experts": m.size("expert_count"),
        "num_experts_per_tok": m.size("expert_used_count"),
        "moe_intermediate_size": m.size("expert_feed_forward_length"),
    }


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    layers = range(m.layers("block_count"))
    return {
        **qwen2.config_from_gguf(m, tensors),
        **experts_from_gguf(m),
        # The converter does not record it, and it is true in every published model.
        "norm_topk_prob": m.flag("expert_weights_norm", True),
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_down.weight" in tensors],
    }


EXPERT_GGUF_NAMES = {
    "model.layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.mlp.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
    "model.layers.{}.mlp.experts.down_proj": "blk.{}.ffn_down_exps.weight",
}

ARCHITECTURE = replace(
    qwen2.ARCHITECTURE,
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    build=build,
    defaults={"num_key_value_heads": 4, "sliding_window": 4096},
    gguf_types=("qwen3moe",),
    config_from_gguf=config_from_gguf,
    gguf_names={**llama.GGUF_NAMES, **EXPERT_GGUF_NAMES},
)

# As in qwen3.py. It always normalises its experts' shares.
VL = replace(
    ARCHITECTURE,
    model_type="qwen3_vl_moe_text",
    config_from_tensors=lambda c, tensors: {"model_type": "qwen3_moe", "norm_topk_prob": True},
    defaults={
        "num_key_value_heads": 16,
        "rope_theta": 5e5,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
    },
    multimodal_types=("qwen3_vl_moe",),
    experts_may_be_transposed=True,
    gguf_types=("qwen3vlmoe",),
)
