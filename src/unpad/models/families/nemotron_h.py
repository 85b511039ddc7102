"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts.

Attention has no positions, and MLPs and experts have no gate.
"""

from typing import Any

from unpad.graph import Builder, Graph, Value, ops
from unpad.models import blocks
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL, LINEAR
from unpad.models.config import MAX_LAYERS, Config, divide
from unpad.models.families import deepseek_v3, llama, mamba, mamba2

# Configs name the kinds of layer in three ways.
_KINDS = {
    **dict.fromkeys(("M", "mamba", LINEAR), LINEAR),
    **dict.fromkeys(("*", "attention", FULL), FULL),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}


def build(c: Config) -> Graph:
    c.require("attention_bias", False)
    c.require("sliding_window", None)
    c.require("hidden_dropout", 0.0)
    eps = c.number("layer_norm_epsilon", 1e-5)
    mixers: dict[str, blocks.Block] = {
        LINEAR: lambda g, x: mamba2.mixer(g.scope("mixer"), _as_mamba2(c), x),
        FULL: blocks.Attention(
            blocks.Heads.of(c), None, c.rate("attention_dropout"), names={"self_attn": "mixer"}
        ),
        "mlp": lambda g, x: _mlp(g.scope("mixer"), c, x, c.size("intermediate_size")),
        "moe": lambda g, x: _experts(g.scope("mixer"), c, x),
    }
    g = Builder().scope("model")
    x = g.embed("embeddings", c.size("vocab_size"), c.size("hidden_size"))
    for index, kind in enumerate(_layer_kinds(c)):
        layer = g.scope(f"layers.{index}")
        x = layer.add(x, mixers[kind](layer, layer.rms_norm("norm", x, eps)))
    return blocks.logits(g, c, g.rms_norm("norm_f", x, eps))


def _layer_kinds(c: Config) -> list[str]:
    key = c.first_key("layers_block_type", "layer_types", "hybrid_override_pattern")
    names = c.get(key)
    if not isinstance(names, str | list) or not 0 < len(names) <= MAX_LAYERS:
        raise c.error(key, f"the kinds of 1 to {MAX_LAYERS:,} layers")
    names = Config({key: list(names)}).choices(key, len(names), list(_KINDS))
    return [_KINDS[name] for name in names]


def _as_mamba2(c: Config) -> Config:
    c.require("mamba_hidden_act", "silu", "swish")
    return c.changed(
        num_heads=c.size("mamba_num_heads", 128),
        head_dim=c.size("mamba_head_dim", 64),
        state_size=c.size(c.first_key("ssm_state_size", "mamba_state_dim"), 128),
        n_groups=c.size(c.first_key("mamba_n_groups", "n_groups", "mamba_num_groups"), 8),
        conv_kernel=c.size(c.first_key("mamba_d_conv", "conv_kernel"), 4),
        use_conv_bias=c.flag(c.first_key("mamba_conv_bias", "use_conv_bias"), True),
        time_step_limit=c.get(c.first_key("mamba_dt_limit", "time_step_limit")),
    )


def _function(c: Config) -> ops.ActivationName:
    return blocks.activation_function(c, "mlp_hidden_act", "relu2")


def _mlp(g: Builder, c: Config, x: Value, width: int) -> Value:
    bias = c.flag("mlp_bias", False)
    h = g.activation(_function(c), g.linear("up_proj", x, width, bias=bias))
    return g.linear("down_proj", h, x.width, bias=bias)


def _experts(g: Builder, c: Config, x: Value) -> Value:
    """In Nemotron 3 Super, the routed experts work on a narrower projection of x."""
    routes, bias = blocks.sigmoid_routes(g, c, x), c.flag("mlp_bias", False)
    count, hidden = blocks.expert_counts(c)[0], c.size("moe_intermediate_size")
    latent = c.count("moe_latent_size")
    h = g.linear("fc1_latent_proj", x, latent, bias=bias) if latent else x
    h = g.experts("experts", h, routes, count, hidden, _function(c), gated=False)
    h = g.linear("fc2_latent_proj", h, x.width, bias=bias) if latent else h
    width = c.size("moe_shared_expert_intermediate_size")
    return g.add(h, _mlp(g.scope("shared_experts"), c, x, width))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    stored = m.layers("block_count")
    kv_heads = m.per_layer("attention.head_count_kv", stored)
    widths = m.per_layer("feed_forward_length", stored)
    kinds = []
    for index in range(llama.main_layers(m)):
        mlp = "moe" if f"blk.{index}.ffn_gate_inp.weight" in tensors else "mlp"
        kinds.append(FULL if kv_heads[index] else mlp if widths[index] else LINEAR)
    heads, scan_heads = m.size("attention.head_count"), m.size("ssm.time_step_rank")
    eps = m.first_key("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
    config = {
        "hidden_size": m.size("embedding_length"),
        "intermediate_size": widths[kinds.index("mlp")] if "mlp" in kinds else None,
        "num_hidden_layers": len(kinds),
        "layers_block_type": kinds,
        "num_attention_heads": heads,
        "num_key_value_heads": max(kv_heads) or heads,
        "head_dim": m.size("attention.key_length"),
        "mamba_num_heads": scan_heads,
        "mamba_head_dim": divide(m.size("ssm.inner_size"), scan_heads, "ssm.inner_size"),
        "ssm_state_size": m.size("ssm.state_size"),
        "n_groups": m.size("ssm.group_count"),
        "conv_kernel": m.size("ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "use_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
        "mlp_bias": any(name.endswith((".ffn_up.bias", ".ffn_up_shexp.bias")) for name in tensors),
        "layer_norm_epsilon": m.number(eps),
        "max_position_embeddings": m.size("context_length", 4096, most=2**31 - 1),
    }
    if "moe" not in kinds:
        return config
    return {
        **config,
        **deepseek_v3.routing_from_gguf(m),
        "moe_shared_expert_intermediate_size": m.size("expert_shared_feed_forward_length"),
        "moe_latent_size": m.count("moe_latent_size") or None,
    }


_MIXER_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "shared_experts.up_proj": "ffn_up_shexp",
    "shared_experts.down_proj": "ffn_down_shexp",
}

ARCHITECTURE = Architecture(
    model_type="nemotron_h",
    class_name="NemotronHForCausalLM",
    build=build,
    context=lambda c: c.size("max_position_embeddings", 4096, most=2**31 - 1),
    defaults={"num_key_value_heads": 8, "head_dim": 128},
    stored_as={"model.": "backbone."},
    gguf_types=("nemotron_h", "nemotron_h_moe"),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **{
            name.replace("backbone.", "model."): stored
            for name, stored in mamba2.ARCHITECTURE.gguf_names.items()
        },
        **{f"model.layers.{{}}.mixer.{k}": f"blk.{{}}.{v}" for k, v in _MIXER_NAMES.items()},
    },
    undo_gguf={**llama.UNDO_GGUF, "A_log": mamba.a_log_from_gguf},
    unused_in_gguf=llama.is_in_mtp_head,
)
