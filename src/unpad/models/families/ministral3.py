"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from dataclasses import replace
from typing import Any

from unpad.graph import Graph
from unpad.models import blocks, rope
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.families import llama

_ORIGINAL = "original_max_position_embeddings"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    _ORIGINAL: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def build(c: Config) -> Graph:
    c.require("attention_bias", False)
    c.require("mlp_bias", False)
    c.require("layer_types", None)
    c = c.changed(rope_parameters=c.get("rope_parameters", _DEFAULT_ROPE))
    heads, parameters = blocks.Heads.of(c), rope.parameters(c)
    beta = parameters.number("llama_4_scaling_beta", 0.0, zero=True)
    temperature = beta, parameters.size(_ORIGINAL, most=2**31 - 1)
    g, x = blocks.embedding(c)
    attention = replace(
        blocks.Attention.of(c, heads, rope.rotary_angles(g, c, heads.size)),
        # RoPE is linear and covers the whole head, so scaling its angles scales the queries.
        query_angles=rope.rotary_angles(g, c, heads.size, temperature=temperature),
        window=blocks.window(c),
    )
    for index in range(c.layers("num_hidden_layers")):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attention, blocks.dense(c))
    return blocks.head(g, c, x)


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("expert_count", 0)
    multiplier = "rope.scaling.yarn_log_multiplier"
    config = llama.config_from_gguf(m.changed(**{m.prefix + multiplier: None}), tensors)
    if mscale_all_dim := m.number(multiplier, 0.0, zero=True):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
    beta = m.number("attention.temperature_scale", 0.0, zero=True)
    if not beta:  # Mistral Small 3 has this GGUF type too
        return {"sliding_window": None} | config | {"model_type": "mistral"}
    context = config["max_position_embeddings"]
    original = m.size("rope.scaling.original_context_length", context, most=2**31 - 1)
    config["rope_parameters"] |= {"llama_4_scaling_beta": beta, _ORIGINAL: original}
    return config | {"model_type": "ministral3"}


ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    model_type="ministral3",
    class_name="Ministral3ForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 262144),
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
    },
    gguf_types=("mistral3",),
    config_from_gguf=config_from_gguf,
)
