"""BERT, RoBERTa and XLM-RoBERTa: encoders with learned positions, and a norm after each block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks
from unpad.models.architecture import Architecture
from unpad.models.config import MAX_HEADS, Config, divide
from unpad.models.pooling import HIDDEN, DenseSpec


def build(root: str, first_position: Callable[[Config], int], c: Config) -> Graph:
    c.require("position_embedding_type", "absolute")
    c.require("is_decoder", False)
    width, offset = c.size("hidden_size", 768), first_position(c)
    g = Builder(f"{root}.embeddings")
    x = g.embed("word_embeddings", c.size("vocab_size"), width)
    # One-hot: which text of a pair a token belongs to.
    segments = g.input("segments", c.size("type_vocab_size", 2, most=MAX_HEADS))
    x = g.add(x, g.linear("token_type_embeddings", segments, width, transposed=True))
    x = g.add(x, g.positions("position_embeddings", _context(first_position, c), width, offset))
    x = g.layer_norm("LayerNorm", x, _epsilon(c))
    for index in range(c.layers("num_hidden_layers")):
        x = _layer(Builder(f"{root}.encoder.layer.{index}", g.nodes), c, x)
    g.output(HIDDEN, x)
    return g.graph()


def _layer(g: Builder, c: Config, x: Value) -> Value:
    heads = c.size("num_attention_heads", 12, most=MAX_HEADS)
    size = divide(x.width, heads, "num_attention_heads and hidden_size")
    attention = g.scope("attention.self")
    q, k, v = (attention.linear(name, x, x.width, bias=True) for name in ("query", "key", "value"))
    cache = attention.write_cache(k, v, size, lifetime="step")
    x = _output(
        g.scope("attention.output"), c, attention.attend(q, cache, size**-0.5, kind="full"), x
    )
    h = g.linear("intermediate.dense", x, c.size("intermediate_size", 3072), bias=True)
    h = g.activation(blocks.activation_function(c, default="gelu"), h)
    return _output(g.scope("output"), c, h, x)


def _output(g: Builder, c: Config, h: Value, residual: Value) -> Value:
    x = g.add(residual, g.linear("dense", h, residual.width, bias=True))
    return g.layer_norm("LayerNorm", x, _epsilon(c))


def _epsilon(c: Config) -> float:
    return c.number("layer_norm_eps", 1e-12)


def _context(first_position: Callable[[Config], int], c: Config) -> int:
    first = first_position(c)
    return c.size("max_position_embeddings", 512, least=first + 1) - first


def _after_padding(c: Config) -> int:
    """RoBERTa numbers its positions from past the padding token's id."""
    return c.size("pad_token_id", 1, least=0) + 1


def _classifier(first: str, second: str, c: Config) -> list[DenseSpec]:
    width = c.size("hidden_size", 768)
    return [DenseSpec(first, width, width, "Tanh"), DenseSpec(second, width, 1)]


BERT = Architecture(
    model_type="bert",
    class_name="BertModel",
    build=partial(build, "bert", lambda c: 0),
    context=partial(_context, lambda c: 0),
    classifier=partial(_classifier, "bert.pooler.dense", "classifier"),
    base_prefix="bert.",
    stored_as={"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"},
)

ROBERTA = Architecture(
    model_type="roberta",
    class_name="RobertaModel",
    build=partial(build, "roberta", _after_padding),
    context=partial(_context, _after_padding),
    classifier=partial(_classifier, "classifier.dense", "classifier.out_proj"),
    base_prefix="roberta.",
)

XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", class_name="XLMRobertaModel")
