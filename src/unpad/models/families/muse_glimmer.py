"""Muse Glimmer's text model: Gemma's norms, gated attention, and RoPE only in windowed layers."""

from dataclasses import replace
from typing import Any

from unpad.errors import UnsupportedError
from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL, SLIDING
from unpad.models.config import MAX_HEADS, Config
from unpad.models.families import gemma3, llama, qwen3_5

_HEAD_NORMS = ("attn_q_norm", "attn_k_norm")


def build(c: Config) -> Graph:
    c.require("output_soft_cap_temp", None)  # of an earlier config, with another qk_scale_factor
    heads, eps, post_eps = blocks.Heads.of(c), blocks.epsilon(c), c.number("post_norm_eps", 1e-8)
    function = blocks.activation_function(c, "hidden_activation")
    g, x = blocks.embedding(c)
    x = g.head_norm(None, x, eps, x.width)
    angles = rope.rotary_angles(g, c, heads.size)
    attention = replace(blocks.Attention.of(c, heads, None), norm_eps=eps)
    if not c.gguf_order:  # a GGUF file has the factor as the weight of the queries' norm
        scale = c.number("qk_scale_factor", 3.87) * heads.size**-0.5
        attention = replace(attention, norm="unweighted head", scale=scale)

    for index, (kind, rotated) in enumerate(_layers(c)):
        layer, window = g.scope(f"layers.{index}"), blocks.window(c) if kind == SLIDING else None
        mixer = replace(attention, angles=angles if rotated else None, window=window)
        h = layer.rms_norm("input_layernorm", x, eps, offset=1)
        h = _gated_attention(layer.scope("self_attn"), mixer, h)
        x = layer.add(x, layer.rms_norm("post_attention_layernorm", h, post_eps, offset=1))
        h = layer.rms_norm("pre_feedforward_layernorm", x, eps, offset=1)
        h = blocks.gated_mlp(layer.scope("mlp"), h, c.size("intermediate_size"), function)
        x = layer.add(x, layer.rms_norm("post_feedforward_layernorm", h, post_eps, offset=1))
    x = g.scale(g.rms_norm("norm", x, eps), c.number("output_multiplier", 26**-0.5))
    return blocks.logits(g, c, x, gemma3.logit_cap(c))


def _gated_attention(g: Builder, attention: blocks.Attention, x: Value) -> Value:
    heads = attention.heads
    queries = attention.project(g, "q_proj", x, heads.queries)
    keys, values = (attention.project(g, name, x, heads.keys) for name in ("k_proj", "v_proj"))
    gate = g.linear("gate_proj", x, queries.width)
    mixed = attention.read(g, queries, attention.write(g, keys, values))
    return attention.output(g, g.gate("sigmoid", gate, mixed), x.width)


def _layers(c: Config) -> list[tuple[str, bool]]:
    """Each layer's kind, and whether it has RoPE. Every fourth from the last is global."""
    count = c.layers("num_hidden_layers")
    theta = rope.parameters(c).number("rope_theta", 10000.0)
    local = [(count - 1 - index) % 4 > 0 for index in range(count)]
    c = c.changed(
        layer_types=c.get("layer_types", [SLIDING if it else FULL for it in local]),
        layer_rope_theta=c.get("layer_rope_theta", [theta * it for it in local]),
    )
    kinds = c.choices("layer_types", count, (FULL, SLIDING))
    thetas = c.choices("layer_rope_theta", count, (0.0, theta))
    return list(zip(kinds, map(bool, thetas), strict=True))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config, kinds = llama.attention_from_gguf(m, tensors), gemma3.layer_types_from_gguf(m, 4)
    theta = config["rope_parameters"]["rope_theta"]
    m.require("rope.freq_base_swa", theta)
    return config | {
        "layer_types": kinds,
        "layer_rope_theta": [theta if kind == SLIDING else 0 for kind in kinds],
        "sliding_window": m.size("attention.sliding_window"),
        "output_multiplier": m.number("logit_scale"),
        "final_logit_softcapping": gemma3.logit_cap(m),
    }


def config_from_tensors(c: Config, tensors: Tensors) -> dict[str, Any]:
    """To save a GGUF file's model as transformers', finds qk_scale_factor in its head norms."""
    if c.gguf_order or "token_embd.weight" not in tensors:
        return {}
    factors = set()
    for index in range(c.layers("num_hidden_layers")):
        norms = [tensors.get(f"blk.{index}.{name}.weight") for name in _HEAD_NORMS]
        values = [it.to_float32() for it in norms if it and it.nbytes <= 4 * MAX_HEADS]
        constant = len(values) == 2 and all(len(set(it.flat)) == 1 for it in values)
        factors.add(float(values[0].flat[0] * values[1].flat[0]) if constant else None)
    if len(factors) > 1 or None in factors:
        raise UnsupportedError(
            "transformers' Muse Glimmer cannot hold this file's attn_q_norm and attn_k_norm, "
            "which are not one constant each"
        )
    # Before its download, a file's values read as zero.
    return {"qk_scale_factor": factors.pop()} if any(factors) else {}


ARCHITECTURE = Architecture(
    model_type="muse_glimmer_text",
    class_name="MuseGlimmerForConditionalGeneration",
    build=build,
    context=lambda c: rope.scaled_context(c, 131072),
    config_from_tensors=config_from_tensors,
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
    },
    multimodal_types=("muse_glimmer",),
    gguf_types=("muse-glimmer",),
    config_from_gguf=config_from_gguf,
    gguf_names={**gemma3.GGUF_NAMES, "model.layers.{}.self_attn.gate_proj": "blk.{}.attn_gate"},
    undo_gguf={**llama.UNDO_GGUF, "layernorm.weight": qwen3_5.subtract_one},
    unused_in_gguf=lambda c, layer, name: name in _HEAD_NORMS and not c.gguf_order,
)
