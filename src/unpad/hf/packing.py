"""Makes transformers' recurrent models honour the boundaries of packed sequences.

The model's `forward` reads the boundaries once, and they travel to each mixer as an argument, so a
layer that is recomputed for checkpointing sees its own batch's. `forward` is replaced rather than
hooked because PEFT calls it directly.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from unpad.errors import OptionError, UnsupportedError
from unpad.nn import mixers, to_cu_seqlens
from unpad.nn.mixers import State

Model = TypeVar("Model", bound=nn.Module)
Mix = Callable[[Any, Tensor, Tensor, State | None, Tensor | None], tuple[Tensor, State | None]]

# transformers' names for the boundaries, and ours.
_FORMS = {
    "position_ids": "position_ids",
    "seq_idx": "seq_idx",
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seqlens": "cu_seqlens",
}
_CACHE_NAMES = "cache", "cache_params"
_NO_LABEL = -100


@dataclass(frozen=True)
class _Packing:
    offsets: Tensor
    mask: Tensor | None


@dataclass(frozen=True)
class _Family:
    """How to pack a model type. A hybrid lists a mixer class for each kind of layer that it has."""

    entries: tuple[str, ...]  # classes that users call
    mixers: Mapping[str, Mix]  # every class that carries anything from one token to the next
    carrier: str  # an argument that reaches the mixers untouched


def _mamba2(layer: Any, *arguments: Any) -> tuple[Tensor, State | None]:
    options = mixers.Mamba2Options(
        layer.intermediate_size,
        layer.n_groups,
        tuple(layer.time_step_limit),
        layer.norm.variance_epsilon,
    )
    return mixers.mamba2(layer, options, *arguments)


_FAMILIES = {
    "mamba": _Family(
        ("MambaForCausalLM", "MambaModel"), {"MambaMixer": mixers.mamba}, "attention_mask"
    ),
    "mamba2": _Family(("Mamba2ForCausalLM", "Mamba2Model"), {"Mamba2Mixer": _mamba2}, "packing"),
}


def enable_packing(model: Model) -> Model:
    """Runs a transformers Mamba or Mamba-2 on unpad's kernels, in place, and returns it.

    It then takes `position_ids`, `seq_idx` or `cu_seq_lens_q`, as `DataCollatorWithFlattening`
    makes them. Parameters and saved checkpoints are unchanged.
    """
    config = getattr(model, "config", None)
    kind, name = getattr(config, "model_type", None), type(model).__name__
    if not isinstance(model, nn.Module) or kind not in _FAMILIES:
        raise UnsupportedError(
            f"enable_packing cannot keep packed sequences apart in {name} (model type {kind!r}); "
            f"it supports transformers' {' and '.join(_FAMILIES)}"
        )
    if (activation := getattr(config, "hidden_act", None)) not in ("silu", "swish"):
        raise UnsupportedError(f"enable_packing needs hidden_act 'silu', not {activation!r}")
    family = _FAMILIES[kind]
    entries = [part for part in model.modules() if type(part).__name__ in family.entries]
    layers = [part for part in model.modules() if type(part).__name__ in family.mixers]
    outermost = next(
        (part for part in model.modules() if hasattr(type(part), "config_class")), None
    )
    if outermost not in entries or len(layers) != getattr(config, "num_hidden_layers", None):
        raise UnsupportedError(
            f"enable_packing cannot keep packed sequences apart in {name}: it is not one of "
            f"{', '.join(family.entries)} with a {' or '.join(family.mixers)} in every layer"
        )
    for entry in entries:
        _replace_forward(entry, _enter, family.carrier, _FORMS)
    for layer in layers:
        _replace_forward(layer, _mix, family.carrier, (), family.mixers[type(layer).__name__])
    return model


def _replace_forward(
    module: Any, function: Callable[..., Any], carrier: str, added: Any, *more: Any
) -> None:
    if getattr(module, "_unpad_packs", False):
        return
    signature = inspect.signature(module.forward)
    # Trainer drops the columns of a dataset that the signature does not name.
    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
    new = [keyword(name) for name in added if name not in signature.parameters]
    parameters = sorted([*signature.parameters.values(), *new], key=lambda one: one.kind)
    names = tuple(one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)
    # Unlike a closure, a partial follows its module through deepcopy and pickle.
    forward: Any = partial(function, module, module.forward, names, carrier, *more)
    forward.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    module.forward, module._unpad_packs = forward, True


def _enter(
    model: Any,
    original: Callable[..., Any],
    names: tuple[str, ...],
    carrier: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = dict(zip(names, args, strict=False), **kwargs)
    tokens = given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if tokens is None or isinstance(given.get(carrier), _Packing):
        return original(**given)

    batch, length = tokens.shape[:2]
    forms = {ours: x for name, ours in _FORMS.items() if (x := given.pop(name, None)) is not None}
    mask = given.get("attention_mask")
    if mask is not None:
        if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < length:
            raise OptionError(f"attention_mask must be [{batch}, {length}], not {list(mask.shape)}")
        mask = mask[:, -length:]  # while generating, it covers the cached tokens too
    offsets = to_cu_seqlens(batch, length, **forms, mask=mask, device=tokens.device)

    cached = given.get("use_cache") or _cache(given) is not None
    if torch.compiler.is_compiling():  # the number of sequences is not known while tracing
        packed = bool(forms) and not cached
        if cached:
            torch._check(offsets.shape[0] == batch + 1)
    else:
        packed = len(offsets) > batch + 1
    if packed:
        if cached:
            raise OptionError("a cache has one state for each row, so packed rows cannot use one")
        given["use_cache"] = False
        if (labels := given.get("labels")) is not None:
            # No token is predicted from the end of the sequence before it.
            starts = offsets[:-1].long().clamp(max=batch * length - 1).to(labels.device)
            given["labels"] = labels.flatten().index_fill(0, starts, _NO_LABEL).view(labels.shape)
    return original(**{**given, carrier: _Packing(offsets, mask)})


def _mix(
    layer: Any,
    original: Callable[..., Any],
    names: tuple[str, ...],
    carrier: str,
    mix: Mix,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = dict(zip(names, args, strict=False), **kwargs)
    packing, x, cache = given.pop(carrier, None), given["hidden_states"], _cache(given)
    if not isinstance(packing, _Packing):
        raise UnsupportedError(
            f"the boundaries did not reach {type(layer).__name__}: call the model and not its "
            "layers, and use a version of transformers that unpad supports"
        )
    index = layer.layer_idx
    if cache is not None and (
        not hasattr(cache, "get_recurrent_state") or cache.is_recording_past(index)
    ):  # an older kind of cache, or one that can roll back; rows with a cache are never packed
        return original(**{"attention_mask": packing.mask, **given})

    mask = None if packing.mask is None else packing.mask.reshape(-1, 1).to(x.device)
    state = None if cache is None else _read(cache, index)
    y, state = mix(layer, x.flatten(0, 1), packing.offsets.to(x.device), state, mask)
    if state is not None:
        assert state.conv is not None and state.scan is not None
        taps, heads = state.conv.shape[2], layer.A_log.shape[0]
        # The cache counts the tokens that it is given, and keeps the last few.
        latest = functional.pad(state.conv.detach(), (x.shape[1] - taps, 0))
        cache.update_conv_state(latest, index, conv_kernel_size=taps)
        scan = state.scan if layer.A_log.dim() == 2 else torch.unflatten(state.scan, 1, (heads, -1))
        cache.update_recurrent_state(scan.detach(), index)
    return y.view(x.shape)


def _cache(given: Mapping[str, Any]) -> Any:
    for name in _CACHE_NAMES:
        if given.get(name) is not None:
            return given[name]
    return None


def _read(cache: Any, index: int) -> State:
    scan = cache.get_recurrent_state(index)
    if scan is None:
        return State()
    conv, scan = cache.get_conv_state(index), scan.flatten(1, -2)
    # The cache is about to be overwritten, and backward reads the states as they were.
    return State(conv.clone(), scan.clone()) if torch.is_grad_enabled() else State(conv, scan)
