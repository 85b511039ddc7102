"""T5, Flan-T5 and mT5: RMS norms, unscaled attention, and a bias by relative position."""

from dataclasses import replace
from math import log
from typing import Any

from unpad.graph import Builder, Graph, KVCache, Value, ops
from unpad.models import blocks
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import MAX_HEADS, Config

# T5 has no longest sequence. Flan-T5 was tuned on inputs of up to this many tokens.
CONTEXT = 2048


def build_encoder(c: Config) -> Graph:
    root, x = _embed(c)
    g, bias = root.scope("encoder"), _relative_bias(root, c, "encoder")
    for index in range(c.layers("num_layers")):
        x = _self_attention(g.scope(f"block.{index}.layer.0"), c, x, bias, "full")
        x = _mlp(g.scope(f"block.{index}.layer.1"), c, x)
    x = _norm(g, c, x, "final_layer_norm")
    for index in range(_decoder_layers(c)):
        g = root.scope(f"decoder.block.{index}.layer.1.EncDecAttention")
        keys, values = (_project(g, c, name, x) for name in "kv")
        g.write_cache(keys, values, _head_size(c), lifetime="source")
    return root.graph()


def build(c: Config) -> Graph:
    root, x = _embed(c)
    g, bias = root.scope("decoder"), _relative_bias(root, c, "decoder")
    for index in range(_decoder_layers(c)):
        x = _self_attention(g.scope(f"block.{index}.layer.0"), c, x, bias, "causal")
        x = _cross_attention(g.scope(f"block.{index}.layer.1"), c, x)
        x = _mlp(g.scope(f"block.{index}.layer.2"), c, x)
    x = _norm(g, c, x, "final_layer_norm")
    x = g.scale(x, x.width**-0.5 if c.flag("scale_decoder_outputs", True) else 1)
    return root.head("lm_head", x, c.size("vocab_size"), tied=c.flag("tie_word_embeddings", True))


def _embed(c: Config) -> tuple[Builder, Value]:
    root = Builder()
    return root, root.embed("shared", c.size("vocab_size"), c.size("d_model"))


def _self_attention(
    layer: Builder, c: Config, x: Value, bias: ops.RelativeBias, kind: ops.AttentionKind
) -> Value:
    g, h = layer.scope("SelfAttention"), _norm(layer, c, x)
    q, k, v = (_project(g, c, name, h) for name in "qkv")
    cache = g.write_cache(k, v, _head_size(c), lifetime="step" if kind == "full" else "sequence")
    return g.add(x, g.linear("o", g.attend(q, cache, 1.0, kind=kind, bias=bias), x.width))


def _cross_attention(layer: Builder, c: Config, x: Value) -> Value:
    g = layer.scope("EncDecAttention")
    q = _project(g, c, "q", _norm(layer, c, x))
    cache = KVCache(g.path, _heads(c), _head_size(c), lifetime="source")
    return g.add(x, g.linear("o", g.attend(q, cache, 1.0, kind="cross"), x.width))


def _mlp(layer: Builder, c: Config, x: Value) -> Value:
    g, h, hidden = layer.scope("DenseReluDense"), _norm(layer, c, x), c.size("d_ff")
    kind = str(c.get("feed_forward_proj", "relu"))
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    function = blocks.activation_function(c, "dense_act_fn", name)
    if kind.startswith("gated-"):
        h = g.gate(function, g.linear("wi_0", h, hidden), g.linear("wi_1", h, hidden))
    else:
        h = g.activation(function, g.linear("wi", h, hidden))
    return g.add(x, g.linear("wo", h, x.width))


def _relative_bias(root: Builder, c: Config, side: str) -> ops.RelativeBias:
    """The first layer's table serves them all."""
    count = c.size("relative_attention_num_buckets", 32, least=4, most=MAX_HEADS)
    reach = c.size("relative_attention_max_distance", 128, least=count // 2 + 1, most=1 << 16)
    distances = range(-reach, reach + 1)
    if side == "encoder":  # half of the buckets are for later keys
        buckets = [_bucket(abs(it), count // 2, reach) + count // 2 * (it > 0) for it in distances]
    else:
        buckets = [_bucket(max(-it, 0), count, reach) for it in distances]
    name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    return ops.RelativeBias(root.weight(name, count, _heads(c)), tuple(buckets))


def _bucket(distance: int, count: int, reach: int) -> int:
    """Half of the buckets hold one distance each, and the others grow geometrically."""
    if distance < (exact := count // 2):
        return distance
    share = log(distance / exact) / log(reach / exact)
    return min(exact + int(share * (count - exact) + 1e-9), count - 1)


def _project(g: Builder, c: Config, name: str, x: Value) -> Value:
    return g.linear(name, x, _heads(c) * _head_size(c))


def _norm(g: Builder, c: Config, x: Value, name: str = "layer_norm") -> Value:
    return g.rms_norm(name, x, c.number("layer_norm_epsilon", 1e-6))


def _heads(c: Config) -> int:
    return c.size("num_heads", most=MAX_HEADS)


def _head_size(c: Config) -> int:
    return c.size("d_kv", most=MAX_HEADS)


def _decoder_layers(c: Config) -> int:
    return c.layers(c.first_key("num_decoder_layers", "num_layers"))


def _from_tensors(c: Config, tensors: Tensors) -> dict[str, Any]:
    """Older configs turn the scale off by untying the LM head, whether or not it is stored."""
    scales = c.flag("scale_decoder_outputs", c.flag("tie_word_embeddings", True))
    untied = not c.flag("tie_word_embeddings", True) and (
        not tensors or "lm_head.weight" in tensors
    )
    return {"scale_decoder_outputs": scales, "tie_word_embeddings": not untied}


T5 = Architecture(
    model_type="t5",
    class_name="T5ForConditionalGeneration",
    build=build,
    build_encoder=build_encoder,
    context=lambda c: max(c.size("n_positions", CONTEXT), CONTEXT),
    config_from_tensors=_from_tensors,
    stored_as={"shared.weight": "decoder.embed_tokens.weight|encoder.embed_tokens.weight"},
)

MT5 = replace(
    T5,
    model_type="mt5",
    class_name="MT5ForConditionalGeneration",
    defaults={"feed_forward_proj": "gated-gelu", "scale_decoder_outputs": False},
)
