"""OLMo 2 and 3: a norm after each block and none before, and one over all heads of the queries.

OLMo 3 adds a sliding window to three layers in four, and scales RoPE only in the fourth.
"""

from dataclasses import replace
from typing import Any

from unpad.graph import Graph
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors
from unpad.models.blocks import FULL, SLIDING
from unpad.models.config import Config
from unpad.models.families import gemma3, llama


def build(c: Config) -> Graph:
    kinds = blocks.layer_types(c, SLIDING, 4)
    return _decoder(c, kinds, {kind: _rope_config(c, kind) for kind in kinds})


def build_olmo2(c: Config) -> Graph:
    return _decoder(c, [FULL] * c.layers("num_hidden_layers"), {FULL: c})


def _decoder(c: Config, kinds: list[str], rope_configs: dict[str, Config]) -> Graph:
    heads, eps, mlp = blocks.Heads.of(c), blocks.epsilon(c), blocks.dense(c)
    g, x = blocks.embedding(c)
    attentions = {
        kind: replace(
            blocks.Attention.of(c, heads, rope.rotary_angles(g, rope_config, heads.size)),
            window=blocks.window(c) if kind == SLIDING else None,
            norm_eps=eps,
            norm="whole",
        )
        for kind, rope_config in rope_configs.items()
    }
    for index, kind in enumerate(kinds):
        layer = g.scope(f"layers.{index}")
        for name, block in (("attention", attentions[kind]), ("feedforward", mlp)):
            x = layer.add(x, layer.rms_norm(f"post_{name}_layernorm", block(layer, x), eps))
    return blocks.head(g, c, x)


def _rope_config(c: Config, kind: str) -> Config:
    shared = c.section("rope_parameters")
    if "rope_theta" in shared:  # as transformers 5.0 saved it
        c = c.changed(rope_parameters=None, rope_scaling=shared, rope_theta=shared["rope_theta"])
    return rope.for_layer_type(c, kind, c.get("rope_theta", 5e5))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config = llama.attention_from_gguf(m, tensors)
    if not (window := m.count("attention.sliding_window")):
        return config | {"model_type": "olmo2"}
    full = config["rope_parameters"]
    theta = m.number("rope.freq_base_swa", full["rope_theta"])
    return config | {
        "sliding_window": window,
        "layer_types": gemma3.layer_types_from_gguf(m, 4),
        "rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": theta}},
    }


OLMO3 = Architecture(
    model_type="olmo3",
    class_name="Olmo3ForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(_rope_config(c, FULL), 2048),
    defaults={"rms_norm_eps": 1e-5, "sliding_window": 4096},
    gguf_types=("olmo2",),
    config_from_gguf=config_from_gguf,
    gguf_names=gemma3.GGUF_NAMES,
)

OLMO2 = replace(
    OLMO3,
    model_type="olmo2",
    class_name="Olmo2ForCausalLM",
    build=build_olmo2,
    context=lambda c: rope.scaled_context(c, 2048),
    defaults={"rms_norm_eps": 1e-5},
    gguf_types=(),  # OLMO3 reads the metadata of both
)
