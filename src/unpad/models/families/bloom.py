"""BLOOM: layer norms, and ALiBi in place of position embeddings."""

from typing import Any

import numpy as np

from unpad.graph import Builder, Graph, Value
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import MAX_HEADS, Config, divide
from unpad.models.weights import WeightSource

TRAINED_CONTEXT = 2048  # few of its configs say so


def build(c: Config) -> Graph:
    # In transformers, slow_but_exact also drops two biases, which changes the output.
    if c.size("pretraining_tp", 1) > 1:
        c.require("slow_but_exact", False)
    width, vocab_size = c.size(c.first_key("n_embed", "hidden_size")), c.size("vocab_size", 250880)
    eps, dropout = c.number("layer_norm_epsilon", 1e-5), c.rate("hidden_dropout")
    normed_residual = c.flag("apply_residual_connection_post_layernorm", False)

    root = Builder()
    model = root.scope("transformer")
    x = model.embed("word_embeddings", vocab_size, width)
    x = model.layer_norm("word_embeddings_layernorm", x, eps)
    for layer in range(c.layers(c.first_key("num_hidden_layers", "n_layer"))):
        g = model.scope(f"h.{layer}")
        for norm, block in (("input_layernorm", _attention), ("post_attention_layernorm", _mlp)):
            h = g.layer_norm(norm, x, eps)
            x = g.add(h if normed_residual else x, g.dropout(block(g, c, h), dropout))
    x = model.layer_norm("ln_f", x, eps)
    return root.head("lm_head", x, vocab_size, tied=c.flag("tie_word_embeddings", True))


def _attention(g: Builder, c: Config, x: Value) -> Value:
    g = g.scope("self_attention")
    heads = c.size(c.first_key("num_attention_heads", "n_head"), most=MAX_HEADS)
    size = divide(x.width, heads, "n_head and hidden_size")
    qkv = g.linear("query_key_value", x, 3 * x.width, bias=True)
    queries, keys, values = g.split_heads(qkv, size, 3)
    cache, dropout = g.write_cache(keys, values, size), c.rate("attention_dropout")
    attended = g.attend(queries, cache, size**-0.5, alibi_slopes=_slopes(heads), dropout=dropout)
    return g.linear("dense", attended, x.width, bias=True)


def _slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two of heads; the others fall between terms."""
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = [*range(1, power_of_two + 1), *(extra + 0.5 for extra in range(heads - power_of_two))]
    return [2 ** (-8 * step / power_of_two) for step in steps]


def _mlp(g: Builder, c: Config, x: Value) -> Value:
    g = g.scope("mlp")
    h = g.activation("gelu_tanh", g.linear("dense_h_to_4h", x, 4 * x.width, bias=True))
    return g.linear("dense_4h_to_h", h, x.width, bias=True)


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    width, context = m.size("embedding_length"), m.size("context_length")
    m.require("attention.max_alibi_bias", 8.0)
    return {
        "hidden_size": width,
        "n_layer": m.layers("block_count"),
        "n_head": m.size("attention.head_count"),
        "layer_norm_epsilon": m.number("attention.layer_norm_epsilon"),
        # For a config without a length, the converter writes the width.
        "seq_length": TRAINED_CONTEXT if context == width else context,
    }


def _interleave_heads(source: WeightSource, c: Config) -> WeightSource:
    """GGUF stores all queries, then all keys, then all values."""
    rows = np.arange(source.weight.shape[0]).reshape(3, c.size("n_head"), -1)
    return source.permuted(rows.swapaxes(0, 1).ravel())


ARCHITECTURE = Architecture(
    model_type="bloom",
    class_name="BloomForCausalLM",
    build=build,
    context=lambda c: c.size("seq_length", TRAINED_CONTEXT),
    base_prefix="transformer.",
    gguf_types=("bloom",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        "transformer.word_embeddings": "token_embd",
        "transformer.word_embeddings_layernorm": "token_embd_norm",
        "transformer.h.{}.input_layernorm": "blk.{}.attn_norm",
        "transformer.h.{}.self_attention.query_key_value": "blk.{}.attn_qkv",
        "transformer.h.{}.self_attention.dense": "blk.{}.attn_output",
        "transformer.h.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "transformer.h.{}.mlp.dense_h_to_4h": "blk.{}.ffn_up",
        "transformer.h.{}.mlp.dense_4h_to_h": "blk.{}.ffn_down",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    },
    undo_gguf=dict.fromkeys(("query_key_value.weight", "query_key_value.bias"), _interleave_heads),
)
