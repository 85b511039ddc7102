"""Makes transformers' recurrent and hybrid models honour the boundaries of packed sequences.

The model's `forward` reads the boundaries once, and they travel to each mixer as an argument, so a
layer that is recomputed for checkpointing sees its own batch's. `forward` is replaced rather than
hooked because PEFT calls it directly.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from unpad.errors import OptionError, UnsupportedError
from unpad.hf.families import FAMILIES, Family
from unpad.nn import to_cu_seqlens
from unpad.nn.mixers import State
from unpad.nn.packed import attention

Model = TypeVar("Model", bound=nn.Module)

# transformers' names for the boundaries, and those of unpad.nn.
_BOUNDARIES = {
    "position_ids": "position_ids",
    "seq_idx": "seq_idx",
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seqlens": "cu_seqlens",
}
_CACHE_NAMES = "cache", "cache_params", "past_key_values"
_LAYER_KINDS = "full_attention", "linear_attention", "attention", "mamba", "conv"
_TOKENWISE_KINDS = "mlp", "moe"  # Nemotron-H's layers that mix no tokens
_SILU = "silu", "swish"
_NO_LABEL = -100


@dataclass(frozen=True)
class _Packing:
    offsets: Tensor | None  # None: the layers are left to transformers
    mask: Tensor | None = None
    packed: bool = False  # whether any row may hold several sequences
    real: tuple[Tensor, Tensor] | None = None  # the tokens that are not padding, and their offsets


def enable_packing(model: Model) -> Model:
    """Runs a transformers Mamba or hybrid, such as Qwen3.5, on unpad's kernels, in place.

    >>> model = unpad.hf.enable_packing(transformers.AutoModelForCausalLM.from_pretrained(name))
    >>> Trainer(model, arguments, DataCollatorWithFlattening(), dataset).train()

    The model then keeps packed sequences apart. Their boundaries come from `position_ids`,
    `seq_idx` or `cu_seq_lens_q`. Parameters and saved checkpoints are unchanged. Returns the model,
    or raises UnsupportedError for any other kind.
    """
    config: Any = getattr(model, "config", None)
    kind, name = getattr(config, "model_type", None), type(model).__name__
    if not isinstance(model, nn.Module) or kind not in FAMILIES:
        raise UnsupportedError(
            f"enable_packing cannot keep packed sequences apart in {name} (model type {kind!r}); "
            f"it supports transformers' {', '.join(FAMILIES)}"
        )
    config, family = getattr(config, "text_config", config), FAMILIES[kind]
    if (key := family.activation) and (found := getattr(config, key, None)) not in _SILU:
        raise UnsupportedError(f"enable_packing needs {key} 'silu', not {found!r}")
    classes = [*family.mixers, *family.attention]
    entries = [part for part in model.modules() if type(part).__name__ in family.entries]
    layers = [part for part in model.modules() if type(part).__name__ in classes]
    outermost = next(
        (part for part in model.modules() if hasattr(type(part), "config_class")), None
    )
    tokenwise = sum(it in _TOKENWISE_KINDS for it in getattr(config, "layer_types", None) or ())
    if outermost not in entries or len(layers) + tokenwise != config.num_hidden_layers:
        raise UnsupportedError(
            f"enable_packing cannot keep packed sequences apart in {name}: it is not one of "
            f"{', '.join(family.entries)} with a {' or '.join(classes)} in every layer"
        )
    for entry in entries:
        _replace_forward(entry, partial(_model_forward, family), _BOUNDARIES)
    for layer in layers:
        is_mixer = type(layer).__name__ in family.mixers
        _replace_forward(layer, partial(_mixer_forward if is_mixer else _attention_forward, family))
    return model


def _replace_forward(module: Any, function: Callable[..., Any], added: Iterable[str] = ()) -> None:
    """`function` takes the module, its own `forward`, and a call's arguments by name."""
    if getattr(module, "_unpad_packs", False):
        return
    signature = inspect.signature(module.forward)
    # Trainer drops the columns of a dataset that the signature does not name.
    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
    new = [keyword(name) for name in added if name not in signature.parameters]
    parameters = sorted([*signature.parameters.values(), *new], key=lambda one: one.kind)
    names = tuple(one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)
    # Unlike a closure, a partial follows its module through deepcopy and pickle.
    forward: Any = partial(_call_by_name, function, module, module.forward, names)
    forward.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    module.forward, module._unpad_packs = forward, True


def _call_by_name(
    function: Any, module: Any, original: Any, names: tuple[str, ...], /, *args: Any, **kwargs: Any
) -> Any:
    return function(module, original, dict(zip(names, args, strict=False), **kwargs))


def _model_forward(family: Family, model: Any, original: Any, given: dict[str, Any]) -> Any:
    kwarg, hybrid = family.kwarg, bool(family.attention)
    tokens = given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if tokens is None:
        return original(**given)
    if isinstance(packing := given.get("attention_mask"), _Packing):
        given["attention_mask"] = packing.mask
        given[kwarg] = packing
    elif not isinstance(given.get(kwarg), _Packing):
        given[kwarg] = _take_boundaries(given, tokens, hybrid)
    runs_layers = type(model).__name__ == family.entries[-1]
    if not hybrid and not runs_layers:
        # Mamba's head gives its backbone no unknown argument, nor does Mamba-2's in 5.17.
        given["attention_mask"] = given.pop(kwarg)
    elif hybrid and runs_layers and given[kwarg].packed:
        # Given a mask for each kind of layer, transformers builds none.
        given["attention_mask"] = dict.fromkeys(_LAYER_KINDS)
        if given.get("position_ids") is None:
            given["position_ids"] = _positions(given[kwarg].offsets, *tokens.shape[:2])
    return original(**given)


def _take_boundaries(given: dict[str, Any], tokens: Tensor, hybrid: bool) -> _Packing:
    """Takes the boundaries out of `given`, and adjusts its labels and cache for packed rows."""
    batch, length = tokens.shape[:2]
    cached = given.get("use_cache") or _cache(given) is not None
    forms = {new: x for old, new in _BOUNDARIES.items() if (x := given.pop(old, None)) is not None}
    if hybrid and "position_ids" in forms:
        given["position_ids"] = forms["position_ids"]
    mask = given.get("attention_mask")
    if mask is not None:
        shape = list(mask.shape) if isinstance(mask, Tensor) else []
        if hybrid and len(shape) != 2 and _cache(given) is not None:
            return _Packing(None)  # `generate` has built the masks of a static cache
        if len(shape) != 2 or shape[0] != batch or shape[1] < length:
            found = shape or f"a {type(mask).__name__}"
            raise OptionError(f"attention_mask must be [{batch}, {length}], not {found}")
        mask = mask[:, -length:]  # while generating, it covers the cached tokens too
    if hybrid:
        _keep_text_positions(forms, mask)
    offsets = to_cu_seqlens(batch, length, **forms, mask=mask, device=tokens.device)

    if torch.compiler.is_compiling():  # the number of sequences is not known while tracing
        packed = bool(forms) and not cached
        if cached:
            torch._check(offsets.shape[0] == batch + 1)
    else:
        packed = len(offsets) > batch + 1
    if not packed:
        return _Packing(offsets, mask)
    if cached:
        raise OptionError("a cache has one state for each row, so packed rows cannot use one")
    given["use_cache"] = False
    if (labels := given.get("labels")) is not None:
        # No token is predicted from the end of the sequence before it.
        starts = offsets[:-1].long().clamp(max=batch * length - 1).to(labels.device)
        given["labels"] = labels.flatten().index_fill(0, starts, _NO_LABEL).view(labels.shape)
    if not hybrid or mask is None:
        return _Packing(offsets, mask, packed)
    rows = mask.flatten().to(offsets.device).nonzero()[:, 0]
    return _Packing(offsets, mask, packed, (rows, torch.searchsorted(rows, offsets.long()).int()))


def _keep_text_positions(forms: dict[str, Tensor], mask: Tensor | None) -> None:
    """Qwen3.5's positions may have three planes for images, and before them one for the text."""
    planes = forms.get("position_ids")
    if not isinstance(planes, Tensor) or planes.dim() != 3:
        return
    if len(planes) == 4:
        forms["position_ids"] = planes[0]
        return
    del forms["position_ids"]
    real = torch.ones_like(planes[0]).bool() if mask is None else mask != 0
    if (
        not forms
        and planes.shape[2] > 1
        and ((planes == 0).all(0) & real & (real.cumsum(1) > 1)).any()
    ):
        raise OptionError(
            "position_ids return to 0 but have no plane for the text: "
            "give four planes, or seq_idx or cu_seq_lens_q beside them"
        )


def _positions(offsets: Tensor, batch: int, length: int) -> Tensor:
    rows = torch.arange(batch * length, device=offsets.device)
    return (rows - offsets[torch.searchsorted(offsets, rows, right=True) - 1]).view(batch, length)


def _require_packing(layer: Any, packing: object) -> _Packing:
    if not isinstance(packing, _Packing):
        raise UnsupportedError(
            f"the boundaries did not reach {type(layer).__name__}: call the model and not its "
            "layers, and use a version of transformers that unpad supports"
        )
    return packing


def _attention_forward(family: Family, layer: Any, original: Any, given: dict[str, Any]) -> Any:
    packing, x = _require_packing(layer, given.pop(family.kwarg, None)), given["hidden_states"]
    if packing.offsets is None or not packing.packed:
        return original(**given)
    q, k, v, gate = family.attention[type(layer).__name__](layer, x)
    if (angles := given.get("position_embeddings")) is not None:
        q, k = _rope(q, *angles), _rope(k, *angles)
    # Under autocast, norms and rotation leave q and k wider than v.
    q, k, v = (part.to(v.dtype).flatten(2).flatten(0, 1) for part in (q, k, v))
    dropout = getattr(layer, "attention_dropout", 0.0) if layer.training else 0.0
    attend = partial(attention, head_size=layer.head_dim, scale=layer.scaling, dropout=dropout)
    if packing.real is None:
        y = attend(q, k, v, packing.offsets.to(x.device))
    else:
        rows, offsets = (part.to(x.device) for part in packing.real)
        y = torch.zeros_like(q).index_copy(0, rows, attend(q[rows], k[rows], v[rows], offsets))
    y = torch.unflatten(y, 0, x.shape[:2])
    y = y if gate is None else y * gate.flatten(2).sigmoid()
    return getattr(layer, family.output)(y), None


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The angles [batch, length, columns] may cover only the start of each head."""
    half = cos.shape[2] // 2
    first, second, rest = x.split_with_sizes([half, half, x.shape[3] - 2 * half], 3)
    cos, sin = cos[:, :, None, :half], sin[:, :, None, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 3)


def _mixer_forward(family: Family, layer: Any, original: Any, given: dict[str, Any]) -> Any:
    packing, x = _require_packing(layer, given.pop(family.kwarg, None)), given["hidden_states"]
    cache, index = _cache(given), layer.layer_idx
    # An older kind of cache, or one that can roll back. Rows with a cache are never packed.
    other_cache = cache is not None and (
        not hasattr(cache, "get_recurrent_state") or cache.is_recording_past(index)
    )
    if other_cache or packing.offsets is None:
        return original(**{"attention_mask": packing.mask, **given})

    mask = None if packing.mask is None else packing.mask.reshape(-1, 1).to(x.device)
    state = None if cache is None else _read_state(cache, index)
    mix = family.mixers[type(layer).__name__]
    y, state = mix(layer, x.flatten(0, 1), packing.offsets.to(x.device), state, mask)
    if state is not None:
        assert state.conv is not None
        taps = state.conv.shape[2]
        # The cache counts the tokens that it is given, and keeps the last few.
        latest = functional.pad(state.conv.detach(), (x.shape[1] - taps, 0))
        cache.update_conv_state(latest, index, conv_kernel_size=taps)
        if (scan := state.scan) is not None:
            by_head = layer.A_log.dim() == 1
            scan = torch.unflatten(scan, 1, (layer.A_log.shape[0], -1)) if by_head else scan
            cache.update_recurrent_state(scan.detach(), index)
    return y.view(x.shape)


def _cache(given: Mapping[str, Any]) -> Any:
    return next((given[name] for name in _CACHE_NAMES if given.get(name) is not None), None)


def _read_state(cache: Any, index: int) -> State:
    conv, scan = cache.get_conv_state(index), cache.get_recurrent_state(index)
    states = conv, None if scan is None else scan.flatten(1, -2)
    # The cache is about to be overwritten, and backward reads the states as they were.
    return State(*(x.clone() if x is not None and torch.is_grad_enabled() else x for x in states))
