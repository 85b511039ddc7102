"""The packed ops as `torch.library` operators, which dispatch to each device's kernels.

The bodies here are plain torch and run on any device. A device brings its own kernels with
`ops.NAME.register_kernel(device)` and `ops.NAME_backward.register_kernel(device)`, as `cpu.py`
and `cuda.py` do. `packed.py` documents and checks the shapes. Every kernel follows these rules:

- Arguments have any float dtype and strides. Sums run in f32. Results are new and contiguous.
- An output has the dtype of the first argument. States and log-sums are f32; states are
  [sequences, channels, state size] (Gated DeltaNet's are [sequences, heads * key size, value
  size]), or empty without `keep_state`.
- A backward op takes the outputs' gradients, then the forward's arguments. It returns a gradient
  for each floating-point argument that is not None, in order and in that argument's dtype.
  Attention's also takes the forward's results, and returns gradients for q, k and v alone. It
  must use those results and not recompute them, since sinks change them.
- A sequence op's last argument, `parents`, reaches a kernel only when the batch is a forest. A scan
  then has neither `initial` nor `keep_state`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from unpad.nn import packed_reference

_PARENTS = "Tensor? parents=None"
_SCAN = "Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c, Tensor? skip, Tensor? dt_bias"
SIGNATURES = {
    "causal_conv": f"Tensor x, Tensor weight, Tensor? bias, Tensor offsets, bool silu, {_PARENTS}",
    "selective_scan": f"{_SCAN}, Tensor? gate, Tensor? initial, Tensor offsets, bool softplus, "
    f"bool keep_state, {_PARENTS}",
    "mamba2_scan": f"{_SCAN}, Tensor? initial, Tensor offsets, int groups, float dt_min, "
    f"float dt_max, bool softplus, bool keep_state, {_PARENTS}",
    "gated_delta_rule": "Tensor v, Tensor q, Tensor k, Tensor dt, Tensor a, Tensor beta, "
    "Tensor? dt_bias, Tensor? initial, Tensor offsets, SymInt key_size, bool tiled, "
    f"bool keep_state, {_PARENTS}",
    "gated_norm": "Tensor x, Tensor gate, Tensor weight, SymInt group, float eps",
    # A window of 0 is none. `seed` is an int64 scalar for `dropout_draws`, or None.
    "attention": "Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? slopes, Tensor? seed, "
    f"SymInt head_size, float scale, SymInt window, float dropout, {_PARENTS}",
}
# Each op's forward and backward in plain torch, whatever kernels are registered.
PLAIN: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def complete(op: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments with `parents`, which torch leaves out when it is None."""
    omitted = SIGNATURES[op].endswith(_PARENTS) and not isinstance(arguments[-1], Tensor | None)
    return (*arguments, None) if omitted else tuple(arguments)


def by_name(op: str, arguments: Sequence[Any]) -> dict[str, Any]:
    names = (part.split()[1].removesuffix("=None") for part in SIGNATURES[op].split(","))
    return dict(zip(names, complete(op, arguments), strict=True))


def differentiable(named: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: x for key, x in named.items() if packed_reference.is_float(x) and key != "slopes"}


def output_shapes(named: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    tokens, width = shape = next(iter(named.values())).shape
    if "head_size" in named:
        return {"y": shape, "log_sums": (tokens, width // named["head_size"])}
    if "keep_state" not in named:
        return {"y": shape}
    if "key_size" in named:
        state = named["a"].shape[0] * named["key_size"], width // named["a"].shape[0]
    else:
        state = width, named["b"].shape[1] // named.get("groups", 1)
    sequences = named["offsets"].shape[0] - 1
    return {"y": shape, "final": (sequences, *state) if named["keep_state"] else (0,)}


def _define(name: str, extra: str = "") -> tuple[CustomOpDef, CustomOpDef]:
    """An op and its backward op, which takes dy, the `extra` parameters and the op's arguments.

    With `extra`, the op has a second output: a scan's final states, or attention's log-sums.
    """
    is_attention, is_scan = name == "attention", "keep_state" in SIGNATURES[name]
    function, leading = getattr(packed_reference, name), 1 + extra.count(",")

    def reference(*arguments: Any) -> Any:
        if not is_scan:
            return function(*arguments)
        named = by_name(name, arguments)
        keep_state, parents = named.pop("keep_state"), named.pop("parents")
        if parents is not None:
            named["initial"] = packed_reference.checked_parents(parents, named["offsets"])
        y, finals = function(*named.values())
        return y, torch.stack(finals) if keep_state else y.new_empty(0)

    def forward(*arguments: Any) -> Any:
        result = packed_reference.in_float32(reference, *arguments)
        y = (result[0] if extra else result).to(arguments[0].dtype).contiguous()
        return (y, result[1]) if extra else y

    def fake_forward(x: Tensor, *rest: Any) -> Any:
        *_, last = output_shapes(by_name(name, (x, *rest))).values()
        y = x.new_empty(x.shape)
        return (y, x.new_empty(last, dtype=torch.float32)) if extra else y

    def backward(*given: Any) -> list[Tensor]:
        upstream, arguments = given[:leading], given[leading:]
        if not is_attention:
            return packed_reference.gradients(reference, upstream, *arguments)
        found = packed_reference.in_float32(packed_reference.attention_backward, *given)
        return [grad.to(x.dtype) for grad, x in zip(found, arguments, strict=False)]

    def fake_backward(*given: Any) -> list[Tensor]:
        inputs = differentiable(by_name(name, given[leading:]))
        return [x.new_empty(x.shape) for x in inputs.values()]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        if is_attention:
            ctx.mark_non_differentiable(output[1])
        saved = (*output, *inputs) if is_attention else inputs
        ctx.constants = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))

    def autograd(ctx: Any, dy: Tensor | None, dfinal: Tensor | None = None) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        saved = [constant if x is None else x for x, constant in pairs]
        given = [torch.zeros_like(saved[0]) if dy is None else dy, *saved]
        if is_scan:
            given.insert(1, dfinal if by_name(name, saved)["keep_state"] else None)
        named = by_name(name, given[leading:])
        found = dict(zip(differentiable(named), backward_op(*given), strict=True))
        return tuple(map(found.get, named))

    PLAIN[name] = forward, backward
    returns = "(Tensor, Tensor)" if extra else "Tensor"
    define: Callable[..., CustomOpDef] = partial(torch.library.custom_op, mutates_args=())  # type: ignore[assignment]
    op = define(f"unpad::{name}", forward, schema=f"({SIGNATURES[name]}) -> {returns}")
    schema = f"(Tensor dy, {extra}{SIGNATURES[name]}) -> Tensor[]"
    backward_op = define(f"unpad::{name}_backward", backward, schema=schema)
    op.register_fake(fake_forward)
    backward_op.register_fake(fake_backward)
    op.register_autograd(autograd, setup_context=save)
    return op, backward_op


causal_conv, causal_conv_backward = _define("causal_conv")
selective_scan, selective_scan_backward = _define("selective_scan", "Tensor? dfinal, ")
mamba2_scan, mamba2_scan_backward = _define("mamba2_scan", "Tensor? dfinal, ")
gated_delta_rule, gated_delta_rule_backward = _define("gated_delta_rule", "Tensor? dfinal, ")
gated_norm, gated_norm_backward = _define("gated_norm")
attention, attention_backward = _define("attention", "Tensor y, Tensor log_sums, ")
# The released names, under which a device may register its kernels.
head_scan, head_scan_backward = mamba2_scan, mamba2_scan_backward
delta_scan, delta_scan_backward = gated_delta_rule, gated_delta_rule_backward


class AttentionWithSinks(torch.autograd.Function):
    """(sinks, *attention's arguments) -> y. A sink only adds to the softmax's denominator, so each
    device's kernels serve as they are, given the results with the sinks added."""

    @staticmethod
    def forward(ctx: Any, sinks: Tensor, *arguments: Any) -> Tensor:
        plain, log_sums = attention(*arguments)
        y = packed_reference.add_sinks(plain, log_sums, sinks).to(plain.dtype)
        *tensors, parents = *arguments[:6], arguments[-1]
        ctx.save_for_backward(sinks, y, torch.logaddexp(log_sums, sinks), *tensors, parents)
        ctx.options = arguments[6:-1]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        sinks, y, log_sums, *tensors, parents = ctx.saved_tensors
        dq, dk, dv = attention_backward(dy, y, log_sums, *tensors, *ctx.options, parents)
        deltas = torch.unflatten(dy.float() * y, 1, (sinks.shape[0], -1)).sum(2)
        dsinks = -((sinks - log_sums).exp() * deltas).sum(0)
        return dsinks, dq, dk, dv, *[None] * 8
