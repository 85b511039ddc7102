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
    return llama.build(c, blocks.window(c))


ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    model_type="mistral",
    class_name="MistralForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 131072),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    multimodal_types=("mistral3",),
    gguf_types=(),
)
