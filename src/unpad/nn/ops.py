"""The packed ops as `torch.library` operators: the seam between autograd and a device's kernels.

The bodies here are plain torch and run on any device. A device brings its own kernels with
`ops.NAME.register_kernel(device)` and `ops.NAME_backward.register_kernel(device)`, as `cpu.py`
and `cuda.py` do. `packed.py` documents and checks the shapes. What a kernel must hold to:

- Arguments have any float dtype and strides. Sums run in f32. Results are new and contiguous.
- An output has the dtype of the first argument. States and log-sums are f32; states are
  [sequences, channels, state size] (Gated DeltaNet's are [sequences, heads * key size, value
  size]), or empty without `keep_state`.
- A backward op takes the outputs' gradients, then the forward's arguments. It returns a gradient
  for each floating-point argument that is not None, in order and in that argument's dtype.
  Attention's also takes the forward's results, and returns gradients for q, k and v alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from unpad.nn import packed_reference

_CONV = "Tensor x, Tensor weight, Tensor? bias, Tensor offsets, bool silu"
_SCAN = "Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c, Tensor? skip, Tensor? dt_bias"
_SELECTIVE_SCAN = (
    f"{_SCAN}, Tensor? gate, Tensor? initial, Tensor offsets, bool softplus, bool keep_state"
)
_MAMBA2_SCAN = (
    f"{_SCAN}, Tensor? initial, Tensor offsets, int groups, float dt_min, float dt_max, "
    "bool softplus, bool keep_state"
)
_GATED_DELTA_RULE = (
    "Tensor v, Tensor q, Tensor k, Tensor dt, Tensor a, Tensor beta, Tensor? dt_bias, "
    "Tensor? initial, Tensor offsets, SymInt key_size, bool tiled, bool keep_state"
)
_GATED_NORM = "Tensor x, Tensor gate, Tensor weight, SymInt group, float eps"
# A window of 0 is none. `seed` is an int64 scalar for `packed_reference.dropout_draws`, or None.
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? slopes, Tensor? seed, "
    "SymInt head_size, float scale, SymInt window, float dropout"
)


def _operator(
    name: str, schema: str, body: Callable[..., Any], fake: Callable[..., Any]
) -> CustomOpDef:
    op: CustomOpDef = torch.library.custom_op(
        f"unpad::{name}", body, mutates_args=(), schema=schema
    )
    op.register_fake(fake)
    return op


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _has_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]


def _recomputing(
    function: Callable[..., Any], signature: str, *, scan: bool = False
) -> tuple[CustomOpDef, CustomOpDef]:
    """An op and its backward, which needs nothing but the op's own arguments."""
    outputs = 2 if scan else 1

    def scan_with_states(*arguments: Any) -> tuple[Tensor, Tensor]:
        y, finals = function(*arguments[:-1])
        return y, torch.stack(finals) if arguments[-1] else y.new_empty(0)

    body = scan_with_states if scan else function

    def forward(*arguments: Any) -> Any:
        result = packed_reference.evaluate(body, *arguments)
        y = (result[0] if scan else result).to(arguments[0].dtype).contiguous()
        return (y, result[1]) if scan else y

    def fake_forward(*arguments: Any) -> Any:
        x = arguments[0]
        if not scan:
            return _like(x)
        named = dict(
            zip((part.split()[1] for part in signature.split(",")), arguments, strict=True)
        )
        if "key_size" in named:
            heads = named["a"].shape[0]
            state = heads * named["key_size"], x.shape[1] // heads
        else:
            state = x.shape[1], named["b"].shape[1] // named.get("groups", 1)
        shape = (named["offsets"].shape[0] - 1, *state) if named["keep_state"] else (0,)
        return _like(x), x.new_empty(shape, dtype=torch.float32)

    op = _operator(
        function.__name__,
        f"({signature}) -> {'(Tensor, Tensor)' if scan else 'Tensor'}",
        forward,
        fake_forward,
    )
    backward_op = _operator(
        f"{function.__name__}_backward",
        f"(Tensor dy, {'Tensor? dfinal, ' if scan else ''}{signature}) -> Tensor[]",
        lambda *arguments: packed_reference.gradients(
            body, arguments[:outputs], *arguments[outputs:]
        ),
        lambda *arguments: [_like(x) for x in arguments[outputs:] if _has_gradient(x)],
    )

    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None = None) -> tuple[Any, ...]:
        arguments = _saved(ctx)
        upstream: list[Tensor | None] = [torch.zeros_like(arguments[0]) if dy is None else dy]
        if scan:
            upstream.append(dfinal if arguments[-1] else None)
        found = iter(backward_op(*upstream, *arguments))
        return tuple(next(found) if _has_gradient(x) else None for x in arguments)

    op.register_autograd(backward, setup_context=_save)
    return op, backward_op


causal_conv, causal_conv_backward = _recomputing(packed_reference.causal_conv, _CONV)
selective_scan, selective_scan_backward = _recomputing(
    packed_reference.selective_scan, _SELECTIVE_SCAN, scan=True
)
mamba2_scan, mamba2_scan_backward = _recomputing(
    packed_reference.mamba2_scan, _MAMBA2_SCAN, scan=True
)
gated_delta_rule, gated_delta_rule_backward = _recomputing(
    packed_reference.gated_delta_rule, _GATED_DELTA_RULE, scan=True
)
gated_norm, gated_norm_backward = _recomputing(packed_reference.gated_norm, _GATED_NORM)


def _attention(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    y, log_sums = packed_reference.evaluate(packed_reference.attention, q, *rest)
    return y.to(q.dtype), log_sums


def _fake_attention(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    head_size = rest[5]
    return _like(q), q.new_empty((q.shape[0], q.shape[1] // head_size), dtype=torch.float32)


def _attention_backward(dy: Tensor, y: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    found = packed_reference.evaluate(packed_reference.attention_backward, dy, *arguments)
    return [grad.to(x.dtype) for grad, x in zip(found, arguments[:3], strict=True)]


attention = _operator(
    "attention", f"({_ATTENTION}) -> (Tensor, Tensor)", _attention, _fake_attention
)
attention_backward = _operator(
    "attention_backward",
    f"(Tensor dy, Tensor y, Tensor log_sums, {_ATTENTION}) -> Tensor[]",
    _attention_backward,
    lambda *arguments: [_like(x) for x in arguments[3:6]],
)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, (*output, *inputs), output)
    ctx.mark_non_differentiable(output[1])


def _attention_gradients(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    saved = _saved(ctx)
    found = attention_backward(torch.zeros_like(saved[0]) if dy is None else dy, *saved)
    return *found, *[None] * (len(saved) - 5)


attention.register_autograd(_attention_gradients, setup_context=_save_attention)
