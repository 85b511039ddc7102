"""Mixtral: Mistral with routed experts in place of its MLPs. Its GGUF files call it Llama."""

from dataclasses import replace

from unpad.graph import Builder, Graph, Value
from unpad.models import blocks, rope
from unpad.models.config import Config
from unpad.models.families import llama, qwen3_moe


def build(c: Config) -> Graph:
    c.require("attention_bias", False)
    c.require("mlp_bias", False)
    heads = blocks.Heads.of(c)
    g, x = blocks.embedding(c)
    angles = rope.rotary_angles(g, c, heads.size, default_theta=1e6)
    attention = replace(blocks.Attention.of(c, heads, angles), window=blocks.window(c))

    def experts(g: Builder, x: Value) -> Value:
        return blocks.routed_experts(g.scope("mlp"), c, x, "gate", c.size("intermediate_size"))

    for index in range(c.layers("num_hidden_layers")):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, attention, experts)
    return blocks.head(g, c, x)


NUMBERED_MATRICES = {".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}

ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 131072),
    defaults={"num_key_value_heads": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5},
    stored_as={".mlp.": ".block_sparse_moe.", **NUMBERED_MATRICES},
    gguf_types=(),
    gguf_names={**llama.GGUF_NAMES, **qwen3_moe.EXPERT_GGUF_NAMES},
)
