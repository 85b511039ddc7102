"""Rotary frequencies under each kind of scaling, in float32 as transformers computes them."""

import math
from typing import Any

import numpy as np

from unpad.arrays import Floats
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Builder, Value
from unpad.models.architecture import Tensors
from unpad.models.blocks import FULL, SLIDING
from unpad.models.config import MAX_HEADS, Config


def rotary_angles(
    g: Builder,
    config: Config,
    head_size: int,
    *,
    partial: bool = False,
    default_theta: float = 10000.0,
    temperature: tuple[float, int] | None = None,
) -> Value:
    """The angles that rotate each head, or with `partial` its `partial_rotary_factor`."""
    rope = parameters(config)
    kind, fraction = rope.get("rope_type"), rope.number("partial_rotary_factor", 1.0)
    if fraction > 1:
        raise rope.error("partial_rotary_factor", "at most 1")
    if not partial and kind != "proportional":
        rope.require("partial_rotary_factor", 1.0)
    rotated = int(head_size * fraction + 1e-9)  # the fraction may have come from a division
    size = head_size if kind == "proportional" else rotated
    if size % 2 or not size:
        raise CheckpointError(f"config: RoPE needs an even number of columns in a head, not {size}")
    theta = rope.number("rope_theta", default_theta)
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    # Through float64: numpy's float32 power is not correctly rounded on every processor.
    frequencies: Floats = np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))
    scale = 1.0
    match kind:
        case "default":
            pass
        case "linear":
            frequencies = frequencies / np.float32(rope.number("factor"))
        case "proportional":  # the lowest frequencies are not rotated
            frequencies = frequencies / np.float32(rope.number("factor", 1.0))
            frequencies[rotated // 2 :] = 0
        case "llama3":
            frequencies = _llama3(frequencies, rope)
        case "yarn":
            frequencies, scale = _yarn(frequencies, rope, theta)
        case "longrope":
            frequencies, scale = _longrope(frequencies, rope, config.context)
        case _:
            raise UnsupportedError(
                f"RoPE scaling {kind!r:.80} is not supported; "
                "unpad has linear, llama3, yarn, longrope and proportional"
            )
    return g.rotary_angles(frequencies.tolist(), scale, temperature)


def for_layer_type(config: Config, kind: str, theta: object) -> Config:
    """The config with one kind of layer's RoPE. Older ones scale it in the global layers alone."""
    by_kind = Config(config.section("rope_parameters"))
    if not set(by_kind.values) <= {FULL, SLIDING}:
        raise config.error("rope_parameters", f"split into {FULL} and {SLIDING}")
    scaling = config.section("rope_scaling") if kind == FULL else {}
    if "type" in scaling:
        scaling = {"rope_type": scaling["type"], **scaling}
    return config.changed(
        rope_scaling={**by_kind.section(kind), **scaling}, rope_parameters=None, rope_theta=theta
    )


def scaled_context(config: Config, default: int) -> int:
    """max_position_embeddings, or YaRN's scaled context if that is longer."""
    context = config.size("max_position_embeddings", default, most=2**31 - 1)
    rope = parameters(config)
    if rope.get("rope_type") == "yarn":
        original = rope.size("original_max_position_embeddings", context)
        context = max(context, int(min(original * rope.number("factor", 1.0), 2**31 - 1)))
    return context


def parameters_from_gguf(metadata: Config, tensors: Tensors) -> dict[str, Any]:
    """Like llama.cpp, ignores yarn_attn_factor, which may hold a key that transformers ignores."""
    metadata.require("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    metadata.require("rope.scaling.yarn_log_multiplier", 0.0)
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear")
    kind = metadata.get("rope.scaling.type", "linear" if factor else "none")
    original = metadata.get("rope.scaling.original_context_length")
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": metadata.number("rope.freq_base", 10000.0),
        "factor": None if kind == "none" else factor or 1.0,
        "original_max_position_embeddings": original if kind == "yarn" else None,
        "beta_fast": metadata.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": metadata.get("rope.scaling.yarn_beta_slow"),
        "truncate": metadata.get("rope.scaling.yarn_truncate"),
    }
    # Llama 3's scaling comes as a divisor for each frequency, which is LongRoPE with one set.
    divisors = _vector(tensors, "rope_freqs.weight")
    short = _vector(tensors, "rope_factors_short.weight") or divisors
    if long := _vector(tensors, "rope_factors_long.weight") or divisors:
        metadata.require("rope.scaling.type", "none", "longrope")
        if factor:
            metadata.require("rope.scaling.factor", 1.0)
            metadata.require("rope.scale_linear", 1.0)
        context = metadata.size("context_length", 2048, most=2**31 - 1)
        original = metadata.size("rope.scaling.original_context_length", context, most=2**31 - 1)
        rope |= {
            "rope_type": "longrope",
            "factor": context / original,
            "original_max_position_embeddings": original,
            "attention_factor": metadata.number("rope.scaling.attn_factor", 1.0),
            "short_factor": short,
            "long_factor": long,
        }
    else:
        metadata.require("rope.scaling.attn_factor", 1.0)
    return {key: value for key, value in rope.items() if value is not None}


def proportional_from_gguf(metadata: Config, tensors: Tensors) -> dict[str, Any]:
    """The converter marks the dimensions that are not rotated with a frequency divisor of 1e30."""
    metadata.require("rope.scaling.type", "none")
    divisors = _vector(tensors, "rope_freqs.weight") or [1.0]
    rotating = divisors.count(1.0)
    if not all(divisor > 1e20 for divisor in divisors[rotating:]):
        raise UnsupportedError("rope_freqs.weight that scales Gemma 4's RoPE is not supported")
    return {
        "rope_type": "proportional",
        "rope_theta": metadata.number("rope.freq_base"),
        "partial_rotary_factor": rotating / len(divisors),
    }


def _vector(tensors: Tensors, name: str) -> list[float] | None:
    if name not in tensors:
        return None
    if math.prod(tensors[name].shape) > MAX_HEADS:
        raise CheckpointError(f"the tensor {name} is far longer than a head")
    values: list[float] = tensors[name].to_float32().ravel().tolist()
    return values


def parameters(config: Config) -> Config:
    """The RoPE parameters, from wherever any version of transformers puts them in the config."""
    rope = dict(config.section("rope_scaling") or config.section("rope_parameters"))
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta"))
    rope.setdefault("partial_rotary_factor", config.get("partial_rotary_factor"))
    rope["max_position_embeddings"] = config.get("max_position_embeddings")
    original = "original_max_position_embeddings"
    rope[original] = config.get(original, rope.get(original, rope["max_position_embeddings"]))
    return Config(rope)


def _llama3(frequencies: Floats, rope: Config) -> Floats:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    rotations = rope.size("original_max_position_embeddings") / (2 * math.pi / frequencies)
    smooth = np.clip((rotations - low) / max(high - low, 1e-9), 0, 1)
    blended = (1 - smooth) * frequencies / rope.number("factor") + smooth * frequencies
    return blended.astype(np.float32)


def _yarn(frequencies: Floats, rope: Config, theta: float) -> tuple[Floats, float]:
    if theta <= 1:
        raise rope.error("rope_theta", "above 1")
    original = rope.size("original_max_position_embeddings")
    factor = rope.number("factor", rope.size("max_position_embeddings", original) / original)
    pairs = len(frequencies)

    def correction_dim(rotations: float) -> float:
        return pairs * math.log(original / (rotations * 2 * math.pi)) / math.log(theta)

    low = correction_dim(rope.number("beta_fast", 32, zero=True) or 32)
    high = correction_dim(rope.number("beta_slow", 1, zero=True) or 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    blended: Floats = frequencies / factor * ramp + frequencies * (1 - ramp)

    scale = mscale(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = mscale(factor, rope.number("mscale"))
        scale /= mscale(factor, rope.number("mscale_all_dim"))
    return blended, rope.number("attention_factor", scale)


def mscale(factor: float, multiplier: float) -> float:
    """YaRN's scale on queries and keys, for a context that is `factor` times longer."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _longrope(frequencies: Floats, rope: Config, context: int) -> tuple[Floats, float]:
    """The context picks short or long factors, once: a switch would invalidate the KV cache."""
    for option in ("short_mscale", "long_mscale"):
        rope.require(option, None)
    original = rope.size("original_max_position_embeddings")
    key = "long_factor" if context > original else "short_factor"
    scaled = frequencies / np.array(rope.numbers(key, len(frequencies)), np.float32)
    factor = rope.number("factor", rope.size("max_position_embeddings", original) / original)
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return scaled.astype(np.float32), rope.number("attention_factor", scale)
