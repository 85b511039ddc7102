"""GPT-2: learned positions, layer norms, and matrices stored transposed (Conv1D)."""

from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config, divide


def build(c: Config) -> Graph:
    c.require("add_cross_attention", False)
    width, vocab_size = c.size("n_embd", 768), c.size("vocab_size", 50257)
    eps, dropout = c.number("layer_norm_epsilon", 1e-5), c.rate("resid_pdrop", 0.1)

    root = Builder()
    model = root.scope("transformer")
    tokens = model.embed("wte", vocab_size, width)
    x = model.add(tokens, model.embed("wpe", context(c), width, "positions"))
    x = model.dropout(x, c.rate("embd_pdrop", 0.1))
    for layer in range(c.layers("n_layer")):
        g = model.scope(f"h.{layer}")
        h = _attention(g.scope("attn"), c, g.layer_norm("ln_1", x, eps), layer)
        x = g.add(x, g.dropout(h, dropout))
        h = _mlp(g.scope("mlp"), c, g.layer_norm("ln_2", x, eps))
        x = g.add(x, g.dropout(h, dropout))
    x = model.layer_norm("ln_f", x, eps)
    return root.head("lm_head", x, vocab_size, tied=c.flag("tie_word_embeddings", True))


def context(c: Config) -> int:
    return c.size("n_positions", 1024)


def _attention(g: Builder, c: Config, x: Value, layer: int) -> Value:
    head_size = divide(x.width, c.size("n_head", 12), "n_head and n_embd")
    scale = head_size**-0.5 if c.flag("scale_attn_weights", True) else 1.0
    if c.flag("scale_attn_by_inverse_layer_idx", False):
        scale /= layer + 1
    qkv = g.linear("c_attn", x, 3 * x.width, bias=True, transposed=True)
    queries, keys, values = g.split(qkv, x.width, x.width, x.width)
    cache = g.write_cache(keys, values, head_size)
    attended = g.attend(queries, cache, scale, dropout=c.rate("attn_pdrop", 0.1))
    return g.linear("c_proj", attended, x.width, bias=True, transposed=True)


def _mlp(g: Builder, c: Config, x: Value) -> Value:
    h = g.linear("c_fc", x, c.size("n_inner", 4 * x.width), bias=True, transposed=True)
    h = g.activation(blocks.activation_function(c, "activation_function", "gelu_new"), h)
    return g.linear("c_proj", h, x.width, bias=True, transposed=True)


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    return {
        "n_embd": m.size("embedding_length"),
        "n_inner": m.size("feed_forward_length"),
        "n_layer": m.layers("block_count"),
        "n_head": m.size("attention.head_count"),
        "n_positions": m.size("context_length"),
        "layer_norm_epsilon": m.number("attention.layer_norm_epsilon"),
    }


ARCHITECTURE = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    build=build,
    context=context,
    base_prefix="transformer.",
    gguf_types=("gpt2",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.h.{}.ln_1": "blk.{}.attn_norm",
        "transformer.h.{}.attn.c_attn": "blk.{}.attn_qkv",
        "transformer.h.{}.attn.c_proj": "blk.{}.attn_output",
        "transformer.h.{}.ln_2": "blk.{}.ffn_norm",
        "transformer.h.{}.mlp.c_fc": "blk.{}.ffn_up",
        "transformer.h.{}.mlp.c_proj": "blk.{}.ffn_down",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    },
)
