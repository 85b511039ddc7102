"""DeepSeek-V3 and R1: latent attention, and sigmoid-routed experts after the first few layers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unpad.arrays import Floats
from unpad.errors import UnsupportedError
from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, FindPart, Tensors
from unpad.models.config import MAX_HEADS, Config
from unpad.models.families import llama, qwen3_moe

_LATENT_EPS = 1e-6  # transformers' norms of the latents ignore rms_norm_eps


def build(c: Config) -> Graph:
    first = c.count("first_k_dense_replace")
    return decoder(c, [index >= first for index in range(c.layers("num_hidden_layers"))])


def decoder(c: Config, has_experts: Sequence[bool]) -> Graph:
    c.require("scoring_func", "sigmoid")
    c.require("topk_method", "noaux_tc")
    c.require("moe_layer_freq", 1)
    g, x = blocks.embedding(c)
    angles = rope.rotary_angles(g, c, c.size("qk_rope_head_dim", most=MAX_HEADS))

    def attention(g: Builder, x: Value) -> Value:
        return _attention(g.scope("self_attn"), c, x, angles)

    def experts(g: Builder, x: Value) -> Value:
        return _experts(g.scope("mlp"), c, x)

    for index, sparse in enumerate(has_experts):
        mlp = experts if sparse else blocks.dense(c)
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attention, mlp)
    return blocks.head(g, c, x)


def _attention(g: Builder, c: Config, x: Value, angles: Value) -> Value:
    heads, rank, plain, value_size = _sizes(c)
    c.require("num_key_value_heads", heads)
    rotary, bias = angles.width, c.flag("attention_bias", False)
    if query_rank := c.count("q_lora_rank"):
        h = g.linear("q_a_proj", x, query_rank, bias=bias)
        h = g.rms_norm("q_a_layernorm", h, _LATENT_EPS)
        queries = g.linear("q_b_proj", h, heads * (plain + rotary))
    else:
        queries = g.linear("q_proj", x, heads * (plain + rotary))
    latent, key = g.split(g.linear("kv_a_proj_with_mqa", x, rank + rotary, bias=bias), rank, rotary)
    mixed = g.latent_attention(
        queries,
        g.rms_norm("kv_a_layernorm", latent, _LATENT_EPS),
        key,
        angles,
        heads=heads,
        value_size=value_size,
        scale=(plain + rotary) ** -0.5 * _mscale(c) ** 2,
        interleaved=c.flag("rope_interleave", True),
        split=c.gguf_order and c.flag("split_kv_b", False),
        dropout=c.rate("attention_dropout"),
    )
    return g.linear("o_proj", mixed, x.width, bias=bias)


def _sizes(c: Config) -> list[int]:
    keys = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
    return [c.size(key, most=MAX_HEADS) for key in keys]


def _mscale(c: Config) -> float:
    """YaRN's scale on all columns of the queries and keys, rotary or not."""
    scaling = rope.parameters(c)
    if scaling.get("rope_type") == "default" or not scaling.get("mscale_all_dim"):
        return 1.0
    return rope.mscale(scaling.number("factor"), scaling.number("mscale_all_dim"))


def _experts(g: Builder, c: Config, x: Value) -> Value:
    hidden, function = c.size("moe_intermediate_size"), blocks.activation_function(c)
    routes = blocks.sigmoid_routes(g, c, x)
    routed = g.experts("experts", x, routes, blocks.expert_counts(c)[0], hidden, function)
    if not (shared := c.count("n_shared_experts", most=MAX_HEADS)):
        return routed
    return g.add(routed, blocks.gated_mlp(g.scope("shared_experts"), x, shared * hidden, function))


def routing_from_gguf(m: Config) -> dict[str, Any]:
    m.require("expert_gating_func", 2)  # sigmoid
    groups = m.count("expert_group_count") or 1
    return {
        "n_routed_experts": m.size("expert_count"),
        "num_experts_per_tok": m.size("expert_used_count"),
        "moe_intermediate_size": m.size("expert_feed_forward_length"),
        "n_shared_experts": m.count("expert_shared_count"),
        "n_group": groups,
        "topk_group": m.count("expert_group_used_count") or groups,
        "norm_topk_prob": m.flag("expert_weights_norm", False),
        "routed_scaling_factor": m.number("expert_weights_scale", 1.0),
    }


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("attention.temperature_scale", 0.0)
    # GLM-4.7-Flash's files have no expert_gating_func, and neither have DeepSeek-V2's.
    if not any(name.endswith(".exp_probs_b.bias") for name in tensors):
        raise UnsupportedError(
            "a deepseek2 file without exp_probs_b tensors, such as DeepSeek-V2, is not supported"
        )
    heads, rotary = m.size("attention.head_count"), m.size("rope.dimension_count")
    # In files that split kv_b, the plain keys hold the sizes of the latent.
    key_size, value_size = (
        m.size(m.first_key(f"attention.{kind}_length_mla", f"attention.{kind}_length"))
        for kind in ("key", "value")
    )
    return routing_from_gguf(m) | {
        "hidden_size": m.size("embedding_length"),
        "intermediate_size": m.get("feed_forward_length"),
        "num_hidden_layers": llama.main_layers(m),
        "first_k_dense_replace": m.count("leading_dense_block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": m.count("attention.q_lora_rank") or None,
        "kv_lora_rank": m.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": key_size - rotary,
        "v_head_dim": value_size,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "scoring_func": "sigmoid",
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": m.size("context_length", 4096, most=2**31 - 1),
        "rope_parameters": _rope_from_gguf(m, tensors),
    }


def _rope_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    """The file has a tenth of mscale_all_dim. Published models have the same mscale."""
    key = "rope.scaling.yarn_log_multiplier"
    parameters = rope.parameters_from_gguf(m.changed(**{m.prefix + key: None}), tensors)
    if mscale := round(10 * m.number(key, 0.0, zero=True), 6):
        parameters |= {"mscale": mscale, "mscale_all_dim": mscale}
    return parameters


def config_from_tensors(c: Config, tensors: Tensors) -> dict[str, Any]:
    """Newer GGUF files split kv_b and transpose its key rows. Inference leaves them so."""
    return {"split_kv_b": True} if c.gguf_order and "blk.0.attn_k_b.weight" in tensors else {}


def _join_kv_b(find: FindPart, c: Config) -> Callable[[], Floats]:
    heads, rank, plain, value_size = _sizes(c)
    keys = find("attn_k_b.weight", (heads, rank, plain))
    values = find("attn_v_b.weight", (heads, value_size, rank))

    def join() -> Floats:
        parts = keys.to_float32().swapaxes(1, 2), values.to_float32()
        return np.concatenate(parts, 1).reshape(-1, rank)

    return join


def _is_unused(c: Config, layer: int, name: str) -> bool:
    """Some files have kv_b both whole and split."""
    spare = name in ("attn_kv_b", "attn_k_b", "attn_v_b")
    return spare or llama.is_in_mtp_head(c, layer, name)


ARCHITECTURE = Architecture(
    model_type="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 4096),
    config_from_tensors=config_from_tensors,
    defaults={
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    gguf_types=("deepseek2",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **llama.GGUF_NAMES,
        **qwen3_moe.EXPERT_GGUF_NAMES,
        "model.layers.{}.self_attn.q_a_proj": "blk.{}.attn_q_a",
        "model.layers.{}.self_attn.q_a_layernorm": "blk.{}.attn_q_a_norm",
        "model.layers.{}.self_attn.q_b_proj": "blk.{}.attn_q_b",
        "model.layers.{}.self_attn.kv_a_proj_with_mqa": "blk.{}.attn_kv_a_mqa",
        "model.layers.{}.self_attn.kv_a_layernorm": "blk.{}.attn_kv_a_norm",
        "model.layers.{}.self_attn.kv_b_proj": "blk.{}.attn_kv_b",
        "model.layers.{}.self_attn.k_b_proj": "blk.{}.attn_k_b",
        "model.layers.{}.self_attn.v_b_proj": "blk.{}.attn_v_b",
        "model.layers.{}.mlp.gate.e_score_correction_bias": "blk.{}.exp_probs_b.bias",
        "model.layers.{}.mlp.shared_experts.gate_proj": "blk.{}.ffn_gate_shexp",
        "model.layers.{}.mlp.shared_experts.up_proj": "blk.{}.ffn_up_shexp",
        "model.layers.{}.mlp.shared_experts.down_proj": "blk.{}.ffn_down_shexp",
    },
    join_gguf={"kv_b_proj.weight": _join_kv_b},
    unused_in_gguf=_is_unused,
)
