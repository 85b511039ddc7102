"""GLM-4.7-Flash: DeepSeek-V3 with a list of its dense layers. Its GGUF files call it DeepSeek."""

from dataclasses import replace

from unpad.graph import Graph
from unpad.models import rope
from unpad.models.config import Config
from unpad.models.families import deepseek_v3


def build(c: Config) -> Graph:
    if c.get("mlp_layer_types") is None:
        return deepseek_v3.build(c)
    kinds = c.choices("mlp_layer_types", c.layers("num_hidden_layers"), ("dense", "sparse"))
    return deepseek_v3.decoder(c, [kind == "sparse" for kind in kinds])


ARCHITECTURE = replace(
    deepseek_v3.ARCHITECTURE,
    model_type="glm4_moe_lite",
    class_name="Glm4MoeLiteForCausalLM",
    build=build,
    context=lambda c: rope.scaled_context(c, 202752),
    defaults={
        "first_k_dense_replace": 1,
        "q_lora_rank": 768,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
    },
    gguf_types=(),
)
