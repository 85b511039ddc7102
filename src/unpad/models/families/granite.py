"""Granite: Llama with four multipliers.

Its hybrid form has Mamba-2 or attention in each layer, a shared MLP, and often routed experts too.
"""

from dataclasses import replace
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL, LINEAR
from unpad.models.config import Config, divide
from unpad.models.families import llama, mamba, mamba2


def build_dense(c: Config) -> Graph:
    mlp = blocks.dense(c, bias=c.flag("mlp_bias", False))
    return _decoder(c, [FULL] * c.layers("num_hidden_layers"), mlp, has_rope=True)


def build_hybrid(c: Config) -> Graph:
    c.require("position_embedding_type", "nope", "rope")
    c.require("normalization_function", "rmsnorm")
    layers = c.layers("num_hidden_layers")
    key = c.first_key("layers_block_type", "layer_types")
    kinds = [LINEAR] * layers
    if c.get(key) is not None:
        kinds = c.choices(key, layers, ("attention", "mamba", FULL, LINEAR))

    def mlp(g: Builder, x: Value) -> Value:
        width, function = c.size("shared_intermediate_size"), blocks.activation_function(c)
        names = "input_linear", "output_linear"
        if not c.count("num_local_experts"):
            return blocks.joined_mlp(g.scope("shared_mlp"), x, width, function, names)
        hidden = c.size("intermediate_size")
        routed = blocks.routed_experts(g.scope("block_sparse_moe"), c, x, "router", hidden)
        return g.add(routed, blocks.joined_mlp(g.scope("shared_mlp"), x, width, function, names))

    return _decoder(c, kinds, mlp, has_rope=c.get("position_embedding_type") == "rope")


def _decoder(c: Config, kinds: list[str], mlp: blocks.Block, *, has_rope: bool) -> Graph:
    heads = blocks.Heads.of(c)
    g, x = blocks.embedding(c)
    x = g.scale(x, c.number("embedding_multiplier", 1.0))
    angles = rope.rotary_angles(g, c, heads.size) if has_rope else None
    scale = c.number("attention_multiplier", 1.0)
    attention = replace(blocks.Attention.of(c, heads, angles), scale=scale)

    def scan(g: Builder, x: Value) -> Value:
        return mamba2.mixer(g.scope("mamba"), _as_mamba2(c), x)

    factor = c.number("residual_multiplier", 1.0)
    for index, kind in enumerate(kinds):
        mixer = attention if kind in ("attention", FULL) else scan
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, mixer, mlp, factor=factor)
    x = g.scale(g.rms_norm("norm", x, blocks.epsilon(c)), 1 / c.number("logits_scaling", 1.0))
    return blocks.logits(g, c, x)


def _as_mamba2(c: Config) -> Config:
    c.require("hidden_act", "silu", "swish")
    heads, groups = c.size("mamba_n_heads", 128), c.size("mamba_n_groups", 1)
    divide(heads, groups, "mamba_n_groups and mamba_n_heads")
    size = divide(c.size("mamba_expand", 2) * c.size("hidden_size"), heads, "mamba_n_heads")
    c.require("mamba_d_head", "auto", size)
    return c.changed(
        num_heads=heads,
        head_dim=size,
        n_groups=groups,
        state_size=c.size("mamba_d_state", 256),
        conv_kernel=c.size("mamba_d_conv", 4),
        use_bias=c.flag("mamba_proj_bias", False),
        use_conv_bias=c.flag("mamba_conv_bias", True),
        layer_norm_epsilon=blocks.epsilon(c),
    )


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("deepstack_mapping", None)
    config = llama.attention_from_gguf(m, tensors)
    kv_heads = m.per_layer("attention.head_count_kv", config["num_hidden_layers"])
    experts = m.count("expert_count")
    dense_width = None if experts else m.get("feed_forward_length")
    config |= {
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads) or None,
        "position_embedding_type": "rope" if m.flag("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": m.count("expert_used_count"),
        "shared_intermediate_size": m.size("expert_shared_feed_forward_length", dense_width),
        "attention_multiplier": m.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": m.number("embedding_scale", 1.0),
        "residual_multiplier": m.number("residual_scale", 1.0),
        "logits_scaling": m.number("logit_scale", 1.0),
    }
    is_dense = all(kv_heads) and not experts and config["position_embedding_type"] == "rope"
    if is_dense and not _has_joinable_mlp(tensors):
        bias = "blk.0.ffn_up.bias" in tensors
        return config | {"model_type": "granite", "mlp_bias": bias, "layer_types": None}
    if all(kv_heads):
        return config | {"mamba_n_heads": 1}  # unused, but transformers checks that it divides
    return config | {
        "mamba_n_heads": m.size("ssm.time_step_rank"),
        "mamba_n_groups": m.size("ssm.group_count"),
        "mamba_expand": divide(m.size("ssm.inner_size"), config["hidden_size"], "ssm.inner_size"),
        "mamba_d_state": m.size("ssm.state_size"),
        "mamba_d_conv": m.size("ssm.conv_kernel"),
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
    }


def _has_joinable_mlp(tensors: Tensors) -> bool:
    """The hybrid form runs dense files too, but holds gate and up as one matrix, with no bias."""
    ups = (name for name in tensors if ".ffn_up." in name)
    return "blk.0.ffn_up.bias" not in tensors and all(
        tensors.get(name.replace("ffn_up", "ffn_gate"), tensors[name]).dtype == tensors[name].dtype
        for name in ups
    )


DENSE = replace(
    llama.ARCHITECTURE,
    model_type="granite",
    class_name="GraniteForCausalLM",
    build=build_dense,
    gguf_types=(),  # HYBRID reads the metadata of both
)

HYBRID = Architecture(
    model_type="granitemoehybrid",
    class_name="GraniteMoeHybridForCausalLM",
    build=build_hybrid,
    context=lambda c: rope.scaled_context(c, 2048),
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024},
    stored_as={
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
    # The converter gives a model without Mamba layers one of the older types.
    gguf_types=("granitehybrid", "granite", "granitemoe"),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **llama.GGUF_NAMES,
        **{
            name.replace("backbone.layers.{}.mixer", "model.layers.{}.mamba"): stored
            for name, stored in mamba2.ARCHITECTURE.gguf_names.items()
            if ".mixer." in name
        },
        "model.layers.{}.shared_mlp.input_linear": "blk.{}.ffn_gate_up_shexp|blk.{}.ffn_gate_up",
        "model.layers.{}.shared_mlp.output_linear": "blk.{}.ffn_down_shexp|blk.{}.ffn_down",
        "model.layers.{}.block_sparse_moe.router": "blk.{}.ffn_gate_inp",
        "model.layers.{}.block_sparse_moe.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
        "model.layers.{}.block_sparse_moe.experts.down_proj": "blk.{}.ffn_down_exps.weight",
    },
    undo_gguf={**llama.UNDO_GGUF, "A_log": mamba.a_log_from_gguf},
)
