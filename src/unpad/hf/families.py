"""The model types that `enable_packing` knows, and how each of their layers runs packed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unpad.nn import mixers
from unpad.nn.mixers import State

Mix = Callable[[Any, Tensor, Tensor, State | None, Tensor | None], tuple[Tensor, State | None]]
# (layer, x) -> q, k and v as [batch, length, heads, head size], and the output's gate if any.
Project = Callable[[Any, Tensor], tuple[Tensor, Tensor, Tensor, Tensor | None]]


@dataclass(frozen=True)
class Family:
    """`mixers` and `attention` name every layer class that mixes information between tokens."""

    entries: tuple[str, ...]  # classes that users call; the last one runs the layers
    mixers: Mapping[str, Mix]
    attention: Mapping[str, Project] = field(default_factory=dict)
    kwarg: str = "packing"  # carries the boundaries: the model passes it on to its layers
    activation: str | None = "hidden_act"  # the config's key for the mixers' activation
    output: str = "o_proj"  # attention's last projection


def _mamba2(layer: Any, *arguments: Any) -> tuple[Tensor, State | None]:
    options = mixers.Mamba2Options(
        layer.intermediate_size,
        layer.n_groups,
        tuple(layer.time_step_limit),
        layer.norm.variance_epsilon,
    )
    return mixers.mamba2(layer, options, *arguments)


def _plain_qkv(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    q, k, v = (torch.unflatten(project(x), 2, (-1, layer.head_dim)) for project in projections)
    return q, k, v, None


def _qwen_qkv(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    both, k, v, _ = _plain_qkv(layer, x)
    q, gate = torch.unflatten(both, 2, (-1, 2)).unbind(3)
    return layer.q_norm(q), layer.k_norm(k), v, gate


def _lfm2_qkv(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    q, k, v, _ = _plain_qkv(layer, x)
    return layer.q_layernorm(q), layer.k_layernorm(k), v, None


def _lfm2(prefix: str) -> Family:
    return Family(
        (f"{prefix}ForCausalLM", f"{prefix}Model"),
        {f"{prefix}ShortConv": mixers.short_conv},
        {f"{prefix}Attention": _lfm2_qkv},
        activation=None,
        output="out_proj",
    )


def _qwen(prefix: str) -> Family:
    entries = "ForConditionalGeneration", "ForCausalLM", "Model", "TextModel"
    return Family(
        tuple(prefix + entry for entry in entries),
        {f"{prefix}GatedDeltaNet": mixers.gated_delta_net},
        {f"{prefix}Attention": _qwen_qkv},
    )


FAMILIES = {
    "mamba": Family(
        ("MambaForCausalLM", "MambaModel"),
        {"MambaMixer": mixers.mamba},
        kwarg="attention_mask",
    ),
    "mamba2": Family(("Mamba2ForCausalLM", "Mamba2Model"), {"Mamba2Mixer": _mamba2}),
    "granitemoehybrid": Family(
        ("GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"),
        {"GraniteMoeHybridMambaLayer": _mamba2},
        {"GraniteMoeHybridAttention": _plain_qkv},
    ),
    "nemotron_h": Family(
        ("NemotronHForCausalLM", "NemotronHModel"),
        {"NemotronHMamba2Mixer": _mamba2},
        {"NemotronHAttention": _plain_qkv},
        activation="mamba_hidden_act",
    ),
    "lfm2": _lfm2("Lfm2"),
    "lfm2_moe": _lfm2("Lfm2Moe"),
    "qwen3_next": Family(
        ("Qwen3NextForCausalLM", "Qwen3NextModel"),
        {"Qwen3NextGatedDeltaNet": mixers.interleaved_delta_net},
        {"Qwen3NextAttention": _qwen_qkv},
    ),
    "qwen3_5": _qwen("Qwen3_5"),
    "qwen3_5_text": _qwen("Qwen3_5"),
    "qwen3_5_moe": _qwen("Qwen3_5Moe"),
    "qwen3_5_moe_text": _qwen("Qwen3_5Moe"),
}
