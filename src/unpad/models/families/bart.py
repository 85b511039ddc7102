"""BART, with learned positions, and Marian, with sinusoidal ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from unpad.graph import Builder, Graph, Value, Weight
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config, divide
from unpad.models.seq2seq import EPSILON, Layers, Side

AddPositions = Callable[[Builder, Config, Value], Value]

_BIAS = "final_logits_bias"


def build_encoder(add_positions: AddPositions, c: Config) -> Graph:
    g, x = _embed(add_positions, c, "encoder")
    return Layers(c).write_source(g, Layers(c).encode(g, x))


def build(add_positions: AddPositions, c: Config) -> Graph:
    g, x = _embed(add_positions, c, "decoder")
    vocab_size, tied = c.size("vocab_size"), c.flag("tie_word_embeddings", True)
    bias = Weight(_BIAS, (1, vocab_size)) if c.flag(_BIAS, False) else None
    x = Layers(c).decode(g, x)
    return Builder(nodes=g.nodes).head("lm_head", x, vocab_size, tied=tied, bias=bias)


def _embed(add_positions: AddPositions, c: Config, side: Side) -> tuple[Builder, Value]:
    c.require("share_encoder_decoder_embeddings", True)
    model, width = Builder("model"), c.size("d_model")
    x = model.embed("shared", c.size("vocab_size"), width)
    x = model.scale(x, width**0.5 if c.flag("scale_embedding", False) else 1)
    return model.scope(side), add_positions(model.scope(side), c, x)


def _learned(g: Builder, c: Config, x: Value) -> Value:
    x = g.add(x, g.positions("embed_positions", _context(c), x.width, offset=2))
    return g.layer_norm("layernorm_embedding", x, EPSILON)


def _sinusoidal(g: Builder, c: Config, x: Value) -> Value:
    half = divide(x.width, 2, "d_model")
    angles = g.rotary_angles([10000 ** (-index / half) for index in range(half)])
    cosines, sines = g.split(angles, half, half)
    return g.add(x, g.concat(sines, cosines))


def _context(c: Config) -> int:
    return c.size("max_position_embeddings", 1024)


def _from_tensors(c: Config, tensors: Tensors) -> dict[str, Any]:
    return {_BIAS: _BIAS in tensors}


BART = Architecture(
    model_type="bart",
    class_name="BartForConditionalGeneration",
    build=partial(build, _learned),
    build_encoder=partial(build_encoder, _learned),
    context=_context,
    config_from_tensors=_from_tensors,
    stored_as={"shared.weight": "decoder.embed_tokens.weight|encoder.embed_tokens.weight"},
)

MARIAN = replace(
    BART,
    model_type="marian",
    class_name="MarianMTModel",
    build=partial(build, _sinusoidal),
    build_encoder=partial(build_encoder, _sinusoidal),
)
