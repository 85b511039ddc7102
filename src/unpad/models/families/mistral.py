"""Mistral: Llama with a sliding window in every layer. Its GGUF files call it Llama."""

from dataclasses import replace

from unpad.graph import Graph
from unpad.models import blocks, rope
from unpad.models.config import Config
from unpad.models.families import llama


def build(c: Config) -> Graph:
    c.require("attention_bias", False)
    c.require("mlp_bias", False)
    c.require("layer_types", None)  # that is Ministral
    heads = blocks.Heads.of(c)
    g, x = blocks.embedding(c)
    attention = blocks.Attention.of(c, heads, rope.rotary_angles(g, c, heads.size))
    attention = replace(attention, window=blocks.window(c))
    for index in range(c.layers("num_hidden_layers")):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attention, blocks.dense(c))
    return blocks.head(g, c, x)


ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    model_type="mistral",
    class_name="MistralForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 131072),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    inside=("mistral3",),
    gguf_types=(),
)
