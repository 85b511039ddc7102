"""Qwen3-Next: Qwen3.5 with experts, but with Gated DeltaNet's projections grouped by key head."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from unpad.arrays import Floats
from unpad.graph import Builder, Graph, Value, Weight
from unpad.graph.sharding import WeightShard
from unpad.models.architecture import FindPart, Tensors
from unpad.models.config import Config
from unpad.models.families import mamba, qwen3_5, qwen3_5_moe


def build(c: Config) -> Graph:
    c.require("decoder_sparse_step", 1)
    return qwen3_5.decoder(c, qwen3_5_moe.experts(c), _delta_net)


def _delta_net(g: Builder, c: Config, x: Value) -> Value:
    sizes = qwen3_5.DeltaSizes.of(c)
    widths = (*sizes.widths, sizes.widths[2])
    if c.gguf_order and c.flag("split_qkvz", False):
        joined = g.linear("in_proj_qkv", x, sum(sizes.widths))
        gate = g.linear("in_proj_z", x, widths[3])
    else:
        grouped = g.linear("in_proj_qkvz", x, sum(widths))
        q, k, v, gate = g.slice_heads(grouped, *(width // sizes.key_heads for width in widths))
        joined = g.concat(g.concat(q, k), v)
    grouped = g.linear("in_proj_ba", x, 2 * sizes.heads)
    b, a = g.split_heads(grouped, sizes.heads // sizes.key_heads, 2)
    return g.linear("out_proj", qwen3_5.scan(g, c, joined, gate, a, b, tiled=False), x.width)


def config_from_tensors(c: Config, tensors: Tensors) -> dict[str, Any]:
    """Newer GGUF files have the gate apart, maybe of another type. Inference leaves it so."""
    split = c.gguf_order and any(name.endswith(".attn_gate.weight") for name in tensors)
    return {"split_qkvz": True} if split else {}


def _join_qkvz(find: FindPart, c: Config) -> Callable[[], Floats]:
    sizes, width = qwen3_5.DeltaSizes.of(c), c.size("hidden_size")
    joined = find("attn_qkv.weight", (sum(sizes.widths), width))
    gate = find("attn_gate.weight", (sizes.widths[2], width))

    def join() -> Floats:
        parts = *np.split(joined.to_float32(), np.cumsum(sizes.widths[:2])), gate.to_float32()
        by_head = [part.reshape(sizes.key_heads, -1, width) for part in parts]
        return np.concatenate(by_head, 1).reshape(-1, width)

    return join


def _gguf_layout(weight: Weight, c: Config) -> WeightShard | None:
    module, _, leaf = weight.name.removesuffix(".weight").rpartition(".")
    if leaf not in ("in_proj_qkv", "in_proj_z"):
        return None
    sizes = qwen3_5.DeltaSizes.of(c)
    whole = Weight(
        f"{module}.in_proj_qkvz.weight", (sum(sizes.widths) + sizes.widths[2], weight.inputs)
    )
    by_head = np.arange(whole.outputs).reshape(sizes.key_heads, -1)
    *qkv, gate = np.split(by_head, np.cumsum(sizes.widths) // sizes.key_heads, 1)
    return WeightShard(whole, np.concatenate([gate] if leaf == "in_proj_z" else qkv, None))


ARCHITECTURE = replace(
    qwen3_5_moe.ARCHITECTURE,
    model_type="qwen3_next",
    class_name="Qwen3NextForCausalLM",
    build=build,
    config_from_tensors=config_from_tensors,
    multimodal_types=(),
    gguf_types=("qwen3next",),
    gguf_names={
        **qwen3_5_moe.ARCHITECTURE.gguf_names,
        "model.layers.{}.linear_attn.in_proj_qkvz": "blk.{}.ssm_in",
        "model.layers.{}.linear_attn.in_proj_ba": "blk.{}.ssm_ba",
    },
    undo_gguf={**qwen3_5.UNDO_NORMS, "A_log": mamba.a_log_from_gguf},
    gguf_layout=_gguf_layout,
    join_gguf={"in_proj_qkvz.weight": _join_qkvz},
)
