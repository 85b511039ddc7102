"""LFM2 and LFM2.5: a short gated convolution in most layers, and attention in the rest."""

from collections.abc import Callable
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL
from unpad.models.config import MAX_HEADS, Config
from unpad.models.families import llama

CONV = "conv"
_ATTENTION_NAMES = {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}


def build(c: Config) -> Graph:
    return decoder(c, lambda index: mlp(_mlp_width(c)))


def decoder(c: Config, feed_forward: Callable[[int], blocks.Block]) -> Graph:
    c.require("sliding_window", None)
    heads, eps = blocks.Heads.of(c), c.number("norm_eps", 1e-5)
    g, x = blocks.embedding(c)
    angles = rope.rotary_angles(g, c, heads.size, default_theta=1e6)
    mixers: dict[str, blocks.Block] = {
        FULL: blocks.Attention(heads, angles, 0.0, norm_eps=eps, names=_ATTENTION_NAMES),
        CONV: lambda g, x: _convolution(g.scope("conv"), c, x),
    }
    for index, kind in enumerate(_layer_kinds(c)):
        layer = g.scope(f"layers.{index}")
        x = layer.add(x, mixers[kind](layer, layer.rms_norm("operator_norm", x, eps)))
        h = layer.rms_norm("ffn_norm", x, eps)
        x = layer.add(x, feed_forward(index)(layer.scope("feed_forward"), h))
    return blocks.logits(g, c, g.rms_norm("embedding_norm", x, eps))


def mlp(width: int) -> blocks.Block:
    return lambda g, x: blocks.gated_mlp(g, x, width, "silu", names=("w1", "w3", "w2"))


def _layer_kinds(c: Config) -> list[str]:
    if c.get("layer_types") is not None or c.get("full_attn_idxs") is None:
        return blocks.layer_types(c, CONV, 1)
    full = c.get("full_attn_idxs")
    if not isinstance(full, list) or any(type(item) is not int for item in full):
        raise c.error("full_attn_idxs", "a list of layer numbers")
    return [FULL if index in full else CONV for index in range(c.layers("num_hidden_layers"))]


def _mlp_width(c: Config) -> int:
    width = c.size(c.first_key("block_ff_dim", "intermediate_size"))
    if not c.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if c.get("block_ffn_dim_multiplier") is not None:
        multiple = c.size("block_multiple_of", 256)
        width = -(-int(c.number("block_ffn_dim_multiplier") * width) // multiple) * multiple
    key = "intermediate_size after block_auto_adjust_ff_dim"
    return Config({key: width}).size(key)


def _convolution(g: Builder, c: Config, x: Value) -> Value:
    bias, taps = c.flag("conv_bias", False), c.size("conv_L_cache", 3, most=MAX_HEADS)
    projected = g.linear("in_proj", x, 3 * x.width, bias=bias)
    before, after, h = g.split(projected, x.width, x.width, x.width)
    h = g.causal_conv("conv", g.multiply(before, h), taps, bias=bias, function="identity")
    return g.linear("out_proj", g.multiply(after, h), x.width, bias=bias)


def shared_config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("attention.sliding_window", 0)
    config = llama.attention_from_gguf(m, tensors)
    kv_heads = m.per_layer("attention.head_count_kv", config["num_hidden_layers"])
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": [FULL if heads else CONV for heads in kv_heads],
        "num_key_value_heads": max(kv_heads) or config["num_attention_heads"],
        "conv_L_cache": m.size("shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in tensors),
    }


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    return shared_config_from_gguf(m, tensors) | {"block_auto_adjust_ff_dim": False}


def _tying(c: Config, tensors: Tensors) -> dict[str, Any]:
    """Published configs say tie_embedding."""
    key = c.first_key("tie_embedding", "tie_word_embeddings")
    return {"tie_word_embeddings": c.flag(key, True)}


ARCHITECTURE = Architecture(
    model_type="lfm2",
    class_name="Lfm2ForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 128000),
    config_from_tensors=_tying,
    defaults={"num_key_value_heads": 8, "block_ffn_dim_multiplier": 1.0},
    gguf_types=("lfm2",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **llama.GGUF_NAMES,
        "model.layers.{}.operator_norm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_layernorm": "blk.{}.attn_q_norm",
        "model.layers.{}.self_attn.k_layernorm": "blk.{}.attn_k_norm",
        "model.layers.{}.self_attn.out_proj": "blk.{}.attn_output",
        "model.layers.{}.conv.in_proj": "blk.{}.shortconv.in_proj",
        "model.layers.{}.conv.conv": "blk.{}.shortconv.conv",
        "model.layers.{}.conv.out_proj": "blk.{}.shortconv.out_proj",
        "model.layers.{}.ffn_norm": "blk.{}.ffn_norm",
        "model.layers.{}.feed_forward.w1": "blk.{}.ffn_gate",
        "model.layers.{}.feed_forward.w2": "blk.{}.ffn_down",
        "model.layers.{}.feed_forward.w3": "blk.{}.ffn_up",
        "model.embedding_norm": "token_embd_norm",
    },
)
