"""Gemma 4: Gemma 3 with wider heads in its global layers, and several optional parts.

The options: the last layers share earlier layers' KV cache, global layers use their keys as values,
per-layer embeddings, and routed experts beside the MLP.
"""

from dataclasses import replace
from typing import Any

from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Builder, Graph, KVCache, Value, ops
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL, SLIDING
from unpad.models.config import Config
from unpad.models.families import gemma3

_DEFAULTS = {**gemma3.DEFAULTS, "vocab_size": 262144, "num_hidden_layers": 30}
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def build(c: Config) -> Graph:
    c.require("use_bidirectional_attention", "vision")  # text is still causal then
    eps, kinds = blocks.epsilon(c), layer_types(c)
    g, x = blocks.embedding(c)
    x = g.scale(x, x.width**0.5)
    layer_inputs = _per_layer_inputs(g, c, x)
    attentions = {kind: _attention_of(g, c, kinds, kind) for kind in dict.fromkeys(kinds)}
    caches: dict[str, KVCache] = {}  # the latest of each layer type

    for index, kind in enumerate(kinds):
        layer, shares_kv = g.scope(f"layers.{index}"), index >= _kv_layers(c)
        h = layer.rms_norm("input_layernorm", x, eps)
        attention, scope = attentions[kind], layer.scope("self_attn")
        queries = attention.project(scope, "q_proj", h, attention.heads.queries)
        if not shares_kv:
            caches[kind] = _write_kv(scope, c, h, attention, kind)
        elif kind not in caches:
            raise c.error("num_kv_shared_layers", f"small enough that a {kind} layer has keys")
        h = attention.output(scope, attention.read(scope, queries, caches[kind]), x.width)
        x = layer.add(x, layer.rms_norm("post_attention_layernorm", h, eps))

        h = _feed_forward(layer, c, x, wide=shares_kv and c.flag("use_double_wide_mlp", False))
        x = layer.add(x, layer.rms_norm("post_feedforward_layernorm", h, eps))
        if layer_inputs:
            gate = layer.linear("per_layer_input_gate", x, layer_inputs[index].width)
            h = layer.gate(gemma3.activation(c), gate, layer_inputs[index])
            h = layer.linear("per_layer_projection", h, x.width)
            x = layer.add(x, layer.rms_norm("post_per_layer_input_norm", h, eps))
        x = layer.scale_by("layer_scalar", x)
    return blocks.head(g, c, x, cap=gemma3.logit_cap(c))


def layer_types(c: Config) -> list[str]:
    return [*blocks.layer_types(c, SLIDING, 6)[:-1], FULL]


def _kv_layers(c: Config) -> int:
    """How many layers, from the first, have keys and values of their own."""
    layers = c.layers("num_hidden_layers")
    return layers - c.count("num_kv_shared_layers", most=layers - 1)


def _per_layer_inputs(g: Builder, c: Config, x: Value) -> list[Value]:
    size, layers = c.count("hidden_size_per_layer_input"), c.layers("num_hidden_layers")
    if not size:
        return []
    entries = c.size("vocab_size_per_layer_input")
    if entries < c.size("vocab_size"):
        raise c.error("vocab_size_per_layer_input", "at least vocab_size")
    h = g.scale(g.linear("per_layer_model_projection", x, layers * size), x.width**-0.5)
    h = g.head_norm("per_layer_projection_norm", h, blocks.epsilon(c), size)
    h = g.add(h, g.scale(g.embed("embed_tokens_per_layer", entries, layers * size), size**0.5))
    return g.split(g.scale(h, 0.5**0.5), *[size] * layers)


def _attention_of(g: Builder, c: Config, kinds: list[str], kind: str) -> blocks.Attention:
    first, *others = (_heads(c, index, kind) for index, own in enumerate(kinds) if own == kind)
    if any(heads != first for heads in others):
        raise UnsupportedError(f"per_layer_config with {kind} layers that differ is not supported")
    by_kind = Config(c.section("rope_parameters") or _ROPE)
    if not by_kind.section(kind):
        raise c.error("rope_parameters", f"an object that has {kind}")
    rotary = c.changed(rope_scaling=by_kind.section(kind))
    return replace(
        blocks.Attention.of(c, first, rope.rotary_angles(g, rotary, first.size)),
        window=blocks.window(c) if kind == SLIDING else None,
        scale=1.0,
        norm_eps=blocks.epsilon(c),
    )


def _heads(c: Config, index: int, kind: str) -> blocks.Heads:
    """Published configs have global_head_dim; transformers saves per_layer_config instead."""
    own: dict[str, Any] = {}
    if "per_layer_config" in c.values:
        by_layer = Config(c.section("per_layer_config"))
        for key in by_layer.values:
            if key.lstrip("0") == str(index).lstrip("0"):
                own.update(by_layer.section(key))
        if unknown := set(own) - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedError(f"{min(unknown)} in per_layer_config is not supported")
    elif kind == FULL:
        own["head_dim"] = c.size("global_head_dim", 512)
        if c.flag("attention_k_eq_v", False) and c.get("num_global_key_value_heads") is not None:
            own["num_key_value_heads"] = c.size("num_global_key_value_heads")
    return blocks.Heads.of(c.changed(**own))


def _write_kv(g: Builder, c: Config, x: Value, attention: blocks.Attention, kind: str) -> KVCache:
    keys = values = attention.project(g, "k_proj", x, attention.heads.keys)
    if kind == SLIDING or not c.flag("attention_k_eq_v", False):
        values = attention.project(g, "v_proj", x, attention.heads.keys)
    values = g.head_norm(None, values, blocks.epsilon(c), attention.heads.size)
    return attention.write(g, keys, values)


def _feed_forward(g: Builder, c: Config, x: Value, *, wide: bool) -> Value:
    eps, function = blocks.epsilon(c), gemma3.activation(c)
    h = g.rms_norm("pre_feedforward_layernorm", x, eps)
    h = blocks.gated_mlp(g.scope("mlp"), h, c.size("intermediate_size") * (1 + wide), function)
    if not c.flag("enable_moe_block", False):
        return h
    dense = g.rms_norm("post_feedforward_layernorm_1", h, eps)

    count, active = blocks.expert_counts(c, "top_k_experts")
    router = g.scope("router")
    h = router.emit(ops.Norm(router.weight("scale", x.width), eps, x.width), x.width, x)
    scores = router.linear("proj", router.scale(h, x.width**-0.5), count)
    routes = router.route(scores, active, normalise=True, scale="per_expert_scale")
    h = g.rms_norm("pre_feedforward_layernorm_2", x, eps)
    h = g.experts("experts", h, routes, count, c.size("moe_intermediate_size"), function)
    return g.add(dense, g.rms_norm("post_feedforward_layernorm_2", h, eps))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = gemma3.shared_config_from_gguf(m, tensors, rope.proportional_from_gguf(m, tensors))
    kinds, full = config["layer_types"], config["head_dim"]
    local = m.size("attention.key_length_swa")
    m.require("attention.value_length_swa", local)
    m.require("rope.dimension_count_swa", local)
    m.require("rope.dimension_count", full)
    if kinds[-1] != FULL:
        raise CheckpointError("config: Gemma 4's last layer must be a global one")
    kv_heads = m.per_layer("attention.head_count_kv", len(kinds))
    widths = m.per_layer("feed_forward_length", len(kinds))
    first = f"blk.{kinds.index(FULL)}."
    config |= {
        "head_dim": local,
        "num_key_value_heads": kv_heads[kinds.index(SLIDING) if SLIDING in kinds else 0],
        "per_layer_config": {
            str(index): {"head_dim": full, "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
            if kind == FULL
        },
        "attention_k_eq_v": f"{first}attn_k.weight" in tensors
        and f"{first}attn_v.weight" not in tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": m.count("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": m.count("embedding_length_per_layer_input"),
    }
    if table := tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0] if table.shape else 0
    if m.count("expert_count"):
        config |= {
            "enable_moe_block": True,
            "num_experts": m.size("expert_count"),
            "top_k_experts": m.size("expert_used_count"),
            "moe_intermediate_size": m.size("expert_feed_forward_length"),
        }
    return config


ARCHITECTURE = Architecture(
    model_type="gemma4_text",
    class_name="Gemma4ForCausalLM",
    build=build,
    context=gemma3.ARCHITECTURE.context,
    defaults={
        **_DEFAULTS,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    },
    multimodal_types=("gemma4",),
    gguf_types=("gemma4",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **gemma3.GGUF_NAMES,
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "model.layers.{}.per_layer_input_gate": "blk.{}.inp_gate",
        "model.layers.{}.per_layer_projection": "blk.{}.proj",
        "model.layers.{}.post_per_layer_input_norm": "blk.{}.post_norm",
        "model.layers.{}.layer_scalar": "blk.{}.layer_output_scale.weight",
        "model.layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
        "model.layers.{}.router.proj": "blk.{}.ffn_gate_inp",
        "model.layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
        "model.layers.{}.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
        "model.layers.{}.experts.down_proj": "blk.{}.ffn_down_exps.weight",
        "model.layers.{}.pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
        "model.layers.{}.post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
        "model.layers.{}.post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
    },
    # Published files keep the key and value weights of layers that read another's cache.
    unused_in_gguf=lambda c, layer, name: (
        _kv_layers(c) <= layer < c.layers("num_hidden_layers")
        and name in ("attn_k", "attn_v", "attn_k_norm")
    ),
)

# The same text model without its optional parts, under another name.
UNIFIED = replace(
    ARCHITECTURE,
    model_type="gemma4_unified_text",
    class_name="Gemma4UnifiedForCausalLM",
    build=lambda c: build(c.changed(hidden_size_per_layer_input=0, enable_moe_block=False)),
    defaults={**_DEFAULTS, "sliding_window": 1024, "max_position_embeddings": 262144},
    multimodal_types=("gemma4_unified",),
    gguf_types=(),
)
