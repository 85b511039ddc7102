"""Mamba-2: a scalar decay for each head, and a gated RMSNorm after the scan."""

import math
from typing import Any

from unpad.graph import Builder, Graph, Value
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config, divide
from unpad.models.families import mamba


def build(c: Config) -> Graph:
    c.require("rms_norm", True)
    return mamba.backbone(c, mixer, tied_by_default=False)


def mixer(g: Builder, c: Config, x: Value) -> Value:
    heads, groups = c.size("num_heads", 128), c.size("n_groups", 8)
    divide(heads, groups, "n_groups and num_heads")
    inner, state = heads * c.size("head_dim", 64), groups * c.size("state_size", 128)
    bias = c.flag("use_bias", False)

    projected = g.linear("in_proj", x, 2 * inner + 2 * state + heads, bias=bias)
    gate, h, dt = g.split(projected, inner, inner + 2 * state, heads)
    h = g.causal_conv("conv1d", h, c.size("conv_kernel", 4), bias=c.flag("use_conv_bias", True))
    h, ssm_b, ssm_c = g.split(h, inner, state, state)
    h = g.mamba2_scan(h, dt, ssm_b, ssm_c, groups, _time_step_limits(c))
    eps = c.number("layer_norm_epsilon", 1e-5)
    h = g.rms_norm("norm", g.gate("silu", gate, h), eps, group=inner // groups)
    return g.linear("out_proj", h, x.width, bias=bias)


def _time_step_limits(c: Config) -> tuple[float, float]:
    try:
        # transformers writes infinity as {"__float__": "Infinity"}.
        low, high = (
            float(limit["__float__"] if isinstance(limit, dict) else limit)
            for limit in c.get("time_step_limit", (0.0, math.inf))
        )
    except (TypeError, ValueError, KeyError):
        raise c.error("time_step_limit", "two numbers") from None
    return low, high


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    heads = m.size("ssm.time_step_rank")
    return {
        **mamba.shared_config_from_gguf(m, tensors),
        "num_heads": heads,
        "head_dim": divide(m.size("ssm.inner_size"), heads, "heads and ssm.inner_size"),
        "n_groups": m.size("ssm.group_count", 1),
    }


ARCHITECTURE = Architecture(
    model_type="mamba2",
    class_name="Mamba2ForCausalLM",
    build=build,
    context=lambda c: mamba.CONTEXT,
    base_prefix="backbone.",
    gguf_types=("mamba2",),
    config_from_gguf=config_from_gguf,
    gguf_names={
        **mamba.GGUF_NAMES,
        "backbone.layers.{}.mixer.dt_bias": "blk.{}.ssm_dt.bias",
        "backbone.layers.{}.mixer.norm": "blk.{}.ssm_norm",
    },
    undo_gguf={"A_log": mamba.a_log_from_gguf},
)
