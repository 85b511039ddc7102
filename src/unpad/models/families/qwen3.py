"""Qwen3: Qwen2 with a norm on each head of the queries and keys in place of biases."""

from dataclasses import replace

from unpad.graph import Graph
from unpad.models import blocks
from unpad.models.config import Config
from unpad.models.families import qwen2


def build(c: Config) -> Graph:
    return qwen2.decoder(c, lambda index: blocks.dense(c), norm_eps=blocks.epsilon(c))


ARCHITECTURE = replace(
    qwen2.ARCHITECTURE,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    build=build,
    defaults={**qwen2.DEFAULTS, "head_dim": 128},
    gguf_types=("qwen3",),
)

# Qwen3-VL's text model. For text its three position axes are equal, so it is saved as a Qwen3.
VL = replace(
    ARCHITECTURE,
    model_type="qwen3_vl_text",
    config_from_tensors=lambda c, tensors: {"model_type": "qwen3"},
    defaults={**ARCHITECTURE.defaults, "rope_theta": 5e5, "max_position_embeddings": 128000},
    multimodal_types=("qwen3_vl",),
    gguf_types=("qwen3vl",),
)
