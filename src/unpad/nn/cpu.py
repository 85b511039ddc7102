"""The C++ kernels behind the operators of `ops.py`, on as many threads as torch uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpad import machine
from unpad.errors import OptionError
from unpad.nn import ops

Named = Mapping[str, Tensor | None]

_HUGE_PAGE_FLOATS = (2 << 20) // 4


def empty(*shape: int) -> Tensor:
    """Room for an f32 result. A large one asks for huge pages, which are far cheaper to touch."""
    from unpad import _native  # not at the top: the other devices need no native module

    result = torch.empty(shape, dtype=torch.float32, device="cpu")
    if result.numel() >= 2 * _HUGE_PAGE_FLOATS:
        _native.training.prefer_huge_pages(_array(result.view(-1).view(torch.uint8)))
    return result


@dataclass(frozen=True)
class Call:
    """A kernel with its inputs, which can run in either direction."""

    kernel: str
    inputs: Named  # those with gradients, in the operator's order
    arguments: tuple[Any, ...]
    state_shape: tuple[int, ...] = ()

    def forward(self, **others: Tensor | None) -> Tensor:
        first = next(iter(self.inputs.values()))
        assert first is not None
        y = empty(*first.shape)
        self._run({**others, "y": y}, None)
        return y.to(first.dtype)

    def backward(self, upstream: Named, **others: Tensor | None) -> list[Tensor]:
        given = {name: x for name, x in self.inputs.items() if x is not None}
        grads = {name: empty(*x.shape) for name, x in given.items()}
        self._run(others, {**grads, **upstream})
        return [grads[name].to(x.dtype) for name, x in given.items()]

    def _run(self, others: Named, grads: Named | None) -> None:
        from unpad import _native

        threads = min(torch.get_num_threads(), _native.MAX_THREADS)
        kernel = getattr(_native.training.Kernels(machine.instruction_set(), threads), self.kernel)
        arguments = (_array(x) if isinstance(x, Tensor) else x for x in self.arguments)
        try:
            kernel(_matrices({**self.inputs, **others}), grads and _matrices(grads), *arguments)
        except ValueError as error:
            raise OptionError(f"{self.kernel}: {error}") from None


def _array(x: Tensor) -> Any:
    # Tensor.numpy() would forbid resizing the storage, which FSDP does to free its parameters.
    return np.from_dlpack(x.detach())


def _matrices(tensors: Named) -> dict[str, Any]:
    matrices = {}
    for name, x in tensors.items():
        if x is not None:
            x = (x[None] if x.dim() == 1 else x.flatten(1)).float().resolve_neg()
            matrices[name] = _array(x if x.stride(1) == 1 else x.contiguous())
    return matrices


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, silu: bool
) -> Call:
    inputs = {"x": x, "weight": weight, "bias": bias}
    return Call("causal_conv", inputs, (offsets.contiguous(), *x.shape, weight.shape[1], silu))


def selective_scan(*arguments: Any) -> Call:
    *tensors, offsets, softplus, _ = arguments
    names = "x", "dt", "a", "b", "c", "skip", "dt_bias", "gate", "initial"
    inputs = dict(zip(names, tensors, strict=True))
    (tokens, width), size = inputs["x"].shape, inputs["a"].shape[1]
    arguments = offsets.contiguous(), tokens, width, size, softplus
    return Call("selective_scan", inputs, arguments, (len(offsets) - 1, width, size))


def mamba2_scan(*arguments: Any) -> Call:
    *tensors, offsets, groups, dt_min, dt_max, softplus, _ = arguments
    names = "x", "dt", "a", "b", "c", "skip", "dt_bias", "initial"
    inputs = dict(zip(names, tensors, strict=True))
    (tokens, width), heads = inputs["x"].shape, len(inputs["a"])
    size = inputs["b"].shape[1] // groups
    sizes = tokens, heads, width // heads, groups, size
    arguments = offsets.contiguous(), *sizes, softplus, dt_min, dt_max
    return Call("mamba2_scan", inputs, arguments, (len(offsets) - 1, width, size))


def gated_delta_rule(*arguments: Any) -> Call:
    *tensors, offsets, key_size, tiled, _ = arguments
    names = "v", "q", "k", "dt", "a", "beta", "dt_bias", "initial"
    inputs = dict(zip(names, tensors, strict=True))
    (tokens, width), heads = inputs["v"].shape, len(inputs["a"])
    sizes = tokens, heads, inputs["k"].shape[1] // key_size, key_size, width // heads
    state_shape = len(offsets) - 1, heads * key_size, width // heads
    return Call("gated_delta_rule", inputs, (offsets.contiguous(), *sizes, tiled), state_shape)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float) -> Call:
    return Call("gated_norm", {"x": x, "gate": gate, "weight": weight}, (*x.shape, group, eps))


def _attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *options: Any) -> Call:
    _, seed, size, scale, window, dropout = options
    sizes = len(q), q.shape[1] // size, k.shape[1] // size, size, window
    arguments = offsets.contiguous(), *sizes, scale, dropout, 0 if seed is None else int(seed)
    return Call("attention", {"q": q, "k": k, "v": v}, arguments)


def _attention_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    log_sums = empty(len(q), q.shape[1] // rest[5])
    return _attention(q, *rest).forward(log_sums=log_sums, slopes=rest[3]), log_sums


def _attention_backward(dy: Tensor, y: Tensor, log_sums: Tensor, *rest: Any) -> list[Tensor]:
    return _attention(*rest).backward({"y": dy}, y=y, log_sums=log_sums, slopes=rest[4])


def _register_simple(bind: Callable[..., Call]) -> None:
    getattr(ops, bind.__name__).register_kernel("cpu", lambda *rest: bind(*rest).forward())
    getattr(ops, f"{bind.__name__}_backward").register_kernel(
        "cpu", lambda dy, *rest: bind(*rest).backward({"y": dy})
    )


def _register_scan(bind: Callable[..., Call]) -> None:
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        call, keep_state = bind(*arguments), arguments[-1]
        if not keep_state:
            return call.forward(), empty(0)
        final = empty(*call.state_shape)
        return call.forward(final=final), final

    getattr(ops, bind.__name__).register_kernel("cpu", forward)
    getattr(ops, f"{bind.__name__}_backward").register_kernel(
        "cpu", lambda dy, dfinal, *rest: bind(*rest).backward({"y": dy, "final": dfinal})
    )


_register_simple(causal_conv)
_register_simple(gated_norm)
_register_scan(selective_scan)
_register_scan(mamba2_scan)
_register_scan(gated_delta_rule)
ops.attention.register_kernel("cpu", _attention_forward)
ops.attention_backward.register_kernel("cpu", _attention_backward)
