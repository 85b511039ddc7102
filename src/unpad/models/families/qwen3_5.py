"""Qwen3.5: Gated DeltaNet in most layers, and attention with a gated output in the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpad.errors import UnsupportedError
from unpad.graph import Builder, Graph, Value, Weight
from unpad.graph.sharding import WeightShard
from unpad.models import blocks, rope
from unpad.models.architecture import Architecture, Tensors, Undo
from unpad.models.config import MAX_HEADS, Config, divide
from unpad.models.families import llama, mamba
from unpad.models.weights import WeightSource

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    key_size: int
    heads: int
    size: int

    @classmethod
    def of(cls, c: Config) -> "DeltaSizes":
        key_heads = c.size("linear_num_key_heads")
        heads = c.size("linear_num_value_heads", most=MAX_HEADS)
        divide(heads, key_heads, "linear_num_key_heads and linear_num_value_heads")
        return cls(key_heads, c.size("linear_key_head_dim"), heads, c.size("linear_value_head_dim"))

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.heads * self.size


DeltaNet = Callable[[Builder, Config, Value], Value]


def build(c: Config) -> Graph:
    return decoder(c, blocks.dense(c))


def build_mtp(c: Config) -> Graph:
    return mtp_head(c, blocks.dense(c))


def decoder(c: Config, mlp: blocks.Block, delta_net: DeltaNet | None = None) -> Graph:
    c.require("hidden_act", "silu", "swish")  # the convolution's too
    c.require("output_gate_type", "swish", "silu")
    c.require("attn_output_gate", True)
    c.require("mlp_only_layers", [])
    g, x = blocks.embedding(c)
    mixers: dict[str, blocks.Block] = {
        blocks.FULL: _attention(g, c),
        blocks.LINEAR: lambda g, x: (delta_net or _delta_net)(g.scope("linear_attn"), c, x),
    }
    kinds = blocks.layer_types(c, blocks.LINEAR, c.size("full_attention_interval", 4))
    for index, kind in enumerate(kinds):
        x = blocks.layer(g.scope(f"layers.{index}"), c, x, mixers[kind], mlp, offset=1)
    return blocks.head(g, c, x, offset=1)


def mtp_head(c: Config, mlp: blocks.Block) -> Graph:
    """One more layer of attention, between the model's own embedding and output matrix."""
    c.require("mtp_num_hidden_layers", 1)
    c.require("mtp_use_dedicated_embeddings", False)
    model, x = blocks.embedding(c)
    if x.width % 2:
        raise UnsupportedError(f"an MTP head needs an even hidden_size, not {x.width}")
    g, eps = Builder("mtp", model.nodes), blocks.epsilon(c)
    x = g.rms_norm("pre_fc_norm_embedding", x, eps, offset=1)
    hidden, kept = g.load_hidden(x.width)
    hidden = g.rms_norm("pre_fc_norm_hidden", hidden, eps, offset=1)
    x = g.linear("fc", g.concat(x, hidden), x.width)
    x = blocks.layer(g.scope("layers.0"), c, x, _attention(g, c), mlp, offset=1)
    x = g.rms_norm("norm", x, eps, offset=1)
    g.store_hidden(x, kept)
    return blocks.logits(g, c, x)


def _attention(g: Builder, c: Config) -> blocks.Block:
    heads = blocks.Heads.of(c)
    # For text, the three position axes of its multimodal RoPE are equal, which is plain RoPE.
    attention = blocks.Attention.of(c, heads, rope.rotary_angles(g, c, heads.size, partial=True))
    return replace(attention, norm_eps=blocks.epsilon(c), norm_offset=1, gated=True)


def _delta_net(g: Builder, c: Config, x: Value) -> Value:
    sizes = DeltaSizes.of(c)
    joined = g.linear("in_proj_qkv", x, sum(sizes.widths))
    gate = g.linear("in_proj_z", x, sizes.widths[2])
    b, a = g.linear("in_proj_b", x, sizes.heads), g.linear("in_proj_a", x, sizes.heads)
    return g.linear("out_proj", scan(g, c, joined, gate, a, b, tiled=c.gguf_order), x.width)


def scan(
    g: Builder, c: Config, joined: Value, gate: Value, a: Value, b: Value, *, tiled: bool
) -> Value:
    """Gated DeltaNet between its projections. `joined` is the queries, keys and values."""
    sizes = DeltaSizes.of(c)
    joined = g.causal_conv("conv1d", joined, c.size("linear_conv_kernel_dim"), bias=False)
    q, k, v = g.split(joined, *sizes.widths)
    h = g.gated_delta_rule(q, k, v, a, b, sizes.key_size, tiled=tiled)
    return g.gate("silu", gate, g.head_norm("norm", h, blocks.epsilon(c), sizes.size))


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    config, blocks_stored = llama.shape_from_gguf(m), m.layers("block_count")
    layers = llama.main_layers(m)
    if m.get("attention.recurrent_layers") is not None:
        recurrent = m.choices("attention.recurrent_layers", blocks_stored, (False, True))
        config["layer_types"] = [blocks.LINEAR if r else blocks.FULL for r in recurrent[:layers]]
    heads = m.size("ssm.time_step_rank")
    share = m.size("rope.dimension_count") / config["head_dim"]
    return config | {
        "num_hidden_layers": layers,
        "full_attention_interval": m.size("full_attention_interval", 4),
        "attention_bias": llama.has_attention_bias(tensors),
        "rope_parameters": rope.parameters_from_gguf(m, tensors) | {"partial_rotary_factor": share},
        "linear_conv_kernel_dim": m.size("ssm.conv_kernel"),
        "linear_key_head_dim": m.size("ssm.state_size"),
        "linear_value_head_dim": divide(m.size("ssm.inner_size"), heads, "ssm.inner_size"),
        "linear_num_key_heads": m.size("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _regrouped(axis: int, *, whole_heads: bool = True, then: Undo | None = None) -> Undo:
    """GGUF deals the value heads out to the key heads in turn; transformers keeps runs of them.

    They stay as they are for inference, since a quantised block of out_proj can span two heads.
    """

    def undo(source: WeightSource, c: Config) -> WeightSource:
        source = then(source, c) if then else source
        if c.gguf_order:
            return source
        order = _places_in_gguf(c, source.weight.shape[axis], whole_heads)
        return source.with_values(lambda stored: stored.take(order, axis))

    return undo


def _places_in_gguf(c: Config, length: int, whole_heads: bool) -> NDArray[np.intp]:
    size = c.size("linear_value_head_dim") if whole_heads else 1
    order: NDArray[np.intp] = np.arange(length)
    values = order[-c.size("linear_num_value_heads") * size :]  # they follow queries and keys
    values[:] = values.reshape(-1, c.size("linear_num_key_heads"), size).swapaxes(0, 1).flatten()
    return order


def _gguf_layout(weight: Weight, c: Config) -> WeightShard | None:
    if ".linear_attn." not in weight.name:
        return None
    if weight.name.endswith("out_proj.weight"):
        return WeightShard(weight, columns=_places_in_gguf(c, weight.inputs, True).argsort())
    whole_heads = weight.name.endswith(("qkv.weight", "in_proj_z.weight"))
    return WeightShard(weight, _places_in_gguf(c, weight.outputs, whole_heads).argsort())


def subtract_one(source: WeightSource, c: Config) -> WeightSource:
    """GGUF stores a norm's whole scale, where transformers stores its distance from 1."""
    return source.with_values(lambda scale: scale - 1)


_NORMS = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "model.norm.weight")
_MTP_NORMS = ("mtp.norm.weight", "pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight")
UNDO_NORMS: dict[str, Undo] = dict.fromkeys(_NORMS + _MTP_NORMS, subtract_one)

ARCHITECTURE = Architecture(
    model_type="qwen3_5_text",
    class_name="Qwen3_5ForCausalLM",
    build=build,
    build_mtp=build_mtp,
    context=lambda c: rope.scaled_context(c, 32768),
    defaults=DEFAULTS,
    multimodal_types=("qwen3_5",),
    gguf_types=("qwen35",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **llama.GGUF_NAMES,
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.linear_attn.in_proj_qkv": "blk.{}.attn_qkv",
        "model.layers.{}.linear_attn.in_proj_z": "blk.{}.attn_gate",
        "model.layers.{}.linear_attn.in_proj_b": "blk.{}.ssm_beta",
        "model.layers.{}.linear_attn.in_proj_a": "blk.{}.ssm_alpha",
        "model.layers.{}.linear_attn.conv1d": "blk.{}.ssm_conv1d",
        "model.layers.{}.linear_attn.A_log": "blk.{}.ssm_a",
        "model.layers.{}.linear_attn.dt_bias": "blk.{}.ssm_dt.bias",
        "model.layers.{}.linear_attn.norm": "blk.{}.ssm_norm",
        "model.layers.{}.linear_attn.out_proj": "blk.{}.ssm_out",
        "mtp.fc": "blk.{}.nextn.eh_proj",
        "mtp.pre_fc_norm_embedding": "blk.{}.nextn.enorm",
        "mtp.pre_fc_norm_hidden": "blk.{}.nextn.hnorm",
        "mtp.norm": "blk.{}.nextn.shared_head_norm|output_norm",
    },
    undo_gguf={
        **UNDO_NORMS,
        **dict.fromkeys(("qkv.weight", "in_proj_z.weight", "conv1d.weight"), _regrouped(0)),
        **dict.fromkeys(("_a.weight", "_b.weight", "dt_bias"), _regrouped(0, whole_heads=False)),
        "A_log": _regrouped(0, whole_heads=False, then=mamba.a_log_from_gguf),
        "out_proj.weight": _regrouped(1),
    },
    gguf_layout=_gguf_layout,
    unused_in_gguf=llama.is_in_mtp_head,
)
