"""Mamba: a convolution and a selective scan in place of attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unpad.graph import Builder, Graph, Value
from unpad.models.architecture import Architecture, Tensors
from unpad.models.config import Config
from unpad.models.weights import WeightSource

# The state does not grow, so only the user's `context` limits a sequence.
CONTEXT = 1 << 20


def build(c: Config) -> Graph:
    return backbone(c, _mixer, tied_by_default=True)


def backbone(
    c: Config, mixer: Callable[[Builder, Config, Value], Value], *, tied_by_default: bool
) -> Graph:
    c.require("hidden_act", "silu", "swish")
    vocab_size, eps = c.size("vocab_size"), c.number("layer_norm_epsilon", 1e-5)
    root = Builder()
    model = root.scope("backbone")
    x = model.embed("embeddings", vocab_size, c.size("hidden_size"))
    for layer in range(c.layers("num_hidden_layers")):
        g = model.scope(f"layers.{layer}")
        x = g.add(x, mixer(g.scope("mixer"), c, g.rms_norm("norm", x, eps)))
    x = model.rms_norm("norm_f", x, eps)
    return root.head("lm_head", x, vocab_size, tied=c.flag("tie_word_embeddings", tied_by_default))


def _mixer(g: Builder, c: Config, x: Value) -> Value:
    inner = c.size("intermediate_size", int(c.number("expand", 2) * x.width))
    state, bias = c.size("state_size", 16), c.flag("use_bias", False)
    automatic = c.get("time_step_rank", "auto") == "auto"
    rank = math.ceil(x.width / 16) if automatic else c.size("time_step_rank")

    h, gate = g.split(g.linear("in_proj", x, 2 * inner, bias=bias), inner, inner)
    h = g.causal_conv("conv1d", h, c.size("conv_kernel", 4), bias=c.flag("use_conv_bias", True))
    dt, ssm_b, ssm_c = g.split(g.linear("x_proj", h, rank + 2 * state), rank, state, state)
    h = g.selective_scan(h, g.linear("dt_proj", dt, inner, bias=True), ssm_b, ssm_c)
    return g.linear("out_proj", g.gate("silu", gate, h), x.width, bias=bias)


def shared_config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    width = m.size("embedding_length")
    return {
        "hidden_size": width,
        "expand": m.size("ssm.inner_size") // width,
        "num_hidden_layers": m.layers("block_count"),
        "state_size": m.size("ssm.state_size"),
        "conv_kernel": m.size("ssm.conv_kernel"),
        "layer_norm_epsilon": m.number("attention.layer_norm_rms_epsilon"),
        "use_bias": "blk.0.ssm_in.bias" in tensors,
        "use_conv_bias": "blk.0.ssm_conv1d.bias" in tensors,
    }


def config_from_gguf(m: Config, tensors: Tensors) -> dict[str, Any]:
    m.require("ssm.dt_b_c_rms", False)  # Falcon Mamba
    return {**shared_config_from_gguf(m, tensors), "time_step_rank": m.size("ssm.time_step_rank")}


def a_log_from_gguf(source: WeightSource, c: Config) -> WeightSource:
    """GGUF stores -exp(A_log)."""
    return source.with_values(lambda a: np.log(np.maximum(-a, np.finfo(np.float32).tiny)))


GGUF_NAMES = {
    "backbone.embeddings": "token_embd",
    "backbone.layers.{}.norm": "blk.{}.attn_norm",
    "backbone.layers.{}.mixer.in_proj": "blk.{}.ssm_in",
    "backbone.layers.{}.mixer.conv1d": "blk.{}.ssm_conv1d",
    "backbone.layers.{}.mixer.x_proj": "blk.{}.ssm_x",
    "backbone.layers.{}.mixer.dt_proj": "blk.{}.ssm_dt",
    "backbone.layers.{}.mixer.A_log": "blk.{}.ssm_a",
    "backbone.layers.{}.mixer.D": "blk.{}.ssm_d",
    "backbone.layers.{}.mixer.out_proj": "blk.{}.ssm_out",
    "backbone.norm_f": "output_norm",
    "lm_head": "output",
}

ARCHITECTURE = Architecture(
    model_type="mamba",
    class_name="MambaForCausalLM",
    build=build,
    context=lambda c: CONTEXT,
    base_prefix="backbone.",
    gguf_types=("mamba",),
    config_from_gguf=config_from_gguf,
    gguf_names=GGUF_NAMES,
    undo_gguf={"A_log": a_log_from_gguf},
)
