"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and optional windows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unpad.graph import Graph
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config
from unpad.models.families import llama

DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}


def build(c: Config) -> Graph:
    return decoder(c, lambda index: blocks.dense(c), bias=True, output_bias=False)


def decoder(c: Config, mlp: Callable[[int], blocks.Block], **overrides: Any) -> Graph:
    heads = blocks.Heads.of(c)
    g, x = blocks.embedding(c)
    attention = blocks.Attention.of(c, heads, rope.rotary_angles(g, c, heads.size))
    for index, window in enumerate(_windows(c)):
        layer_attention = replace(attention, window=window, **overrides)
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, layer_attention, mlp(index))
    return blocks.head(g, c, x)


def _windows(c: Config) -> list[int | None]:
    """Each layer's window. Published configs set sliding_window, but not use_sliding_window."""
    window = blocks.window(c) if c.flag("use_sliding_window", False) else None
    if c.get("layer_types") is not None:
        kinds = blocks.layer_types(c, blocks.SLIDING, 1)
        return [window if kind == blocks.SLIDING else None for kind in kinds]
    first = c.count("max_window_layers")
    return [window if index >= first else None for index in range(c.layers("num_hidden_layers"))]


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("attention.sliding_window", 0)
    return llama.attention_from_gguf(m, tensors)


ARCHITECTURE = Architecture(
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 32768),
    defaults=DEFAULTS,
    gguf_types=("qwen2",),
    config_from_gguf=config_from_gguf,
    gguf_names=llama.GGUF_NAMES,
)
