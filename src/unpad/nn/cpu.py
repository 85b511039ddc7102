"""The C++ kernels behind the operators of `ops.py`, on as many threads as torch uses."""

import math
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpad import machine
from unpad.errors import OptionError
from unpad.nn import ops
from unpad.nn.arena import current_arena
from unpad.nn.packed_reference import is_float

_HUGE_PAGE_FLOATS = (2 << 20) // 4
_LEAST_ARENA_FLOATS = 1 << 15  # malloc keeps the memory of smaller tensors


def empty(*shape: int) -> Tensor:
    """An f32 tensor. A large one asks for huge pages, which take far fewer page faults."""
    from unpad import _native  # not at the top: the other devices need no native module

    if (arena := current_arena.get()) and math.prod(shape) >= _LEAST_ARENA_FLOATS:
        return torch.from_numpy(arena.empty(shape))
    result = torch.empty(shape, dtype=torch.float32, device="cpu")
    if result.numel() >= 2 * _HUGE_PAGE_FLOATS:
        _native.training.prefer_huge_pages(_array(result.view(-1).view(torch.uint8)))
    return result


def _forward(op: str, *arguments: Any) -> Any:
    named = ops.by_name(op, arguments)
    outputs = {name: empty(*shape) for name, shape in ops.output_shapes(named).items()}
    _run(op, named | {name: x for name, x in outputs.items() if x.dim() > 1}, None)
    y, *second = outputs.values()
    y = y.to(arguments[0].dtype)
    return (y, *second) if second else y


def _backward(op: str, dy: Tensor, *rest: Any) -> list[Tensor]:
    extra = len(ops.complete(op, rest)) - len(ops.SIGNATURES[op].split(","))
    named = ops.by_name(op, rest[extra:])
    inputs = ops.differentiable(named)
    grads = {name: empty(*x.shape) for name, x in inputs.items()}
    results = {"y": rest[0], "log_sums": rest[1]} if op == "attention" else {}
    _run(op, named | results, grads | {"y": dy, "final": rest[0] if extra == 1 else None})
    return [grads[name].to(x.dtype) for name, x in inputs.items()]


def _run(op: str, named: Mapping[str, Any], grads: Mapping[str, Any] | None) -> None:
    from unpad import _native

    threads = min(torch.get_num_threads(), _native.MAX_THREADS)
    kernel = getattr(_native.training.Kernels(machine.instruction_set(), threads), op)
    offsets = [_array(named["offsets"].contiguous())] if "offsets" in named else []
    options = _sizes_and_options(op, SimpleNamespace(**named))
    if named.get("parents") is not None:
        options += (_array(named["parents"].contiguous()),)
    try:
        kernel(_matrices(named), grads and _matrices(grads), *offsets, *options)
    except ValueError as error:
        raise OptionError(f"{op}: {error}") from None


def _sizes_and_options(op: str, it: SimpleNamespace) -> tuple[Any, ...]:
    """The native kernel's scalar arguments."""
    match op:
        case "causal_conv":
            return *it.x.shape, it.weight.shape[1], it.silu
        case "selective_scan":
            return *it.x.shape, it.a.shape[1], it.softplus
        case "mamba2_scan":
            heads = len(it.a), it.x.shape[1] // len(it.a), it.groups, it.b.shape[1] // it.groups
            return len(it.x), *heads, it.softplus, it.dt_min, it.dt_max
        case "gated_delta_rule":
            keys = it.k.shape[1] // it.key_size, it.key_size
            return len(it.v), len(it.a), *keys, it.v.shape[1] // len(it.a), it.tiled
        case "gated_norm":
            return *it.x.shape, it.group, it.eps
    heads = it.q.shape[1] // it.head_size, it.k.shape[1] // it.head_size, it.head_size, it.window
    return len(it.q), *heads, it.scale, it.dropout, 0 if it.seed is None else int(it.seed)


def _array(x: Tensor) -> Any:
    # Tensor.numpy() would forbid resizing the storage, which FSDP does to free its parameters.
    return np.from_dlpack(x.detach())


def _matrices(tensors: Mapping[str, Any]) -> dict[str, Any]:
    matrices = {}
    for name, x in tensors.items():
        if is_float(x):
            x = (x[None] if x.dim() == 1 else x.flatten(1)).float().resolve_neg()
            matrices[name] = _array(x if x.stride(1) == 1 else x.contiguous())
    return matrices


for _name in ops.SIGNATURES:
    getattr(ops, _name).register_kernel("cpu", partial(_forward, _name))
    getattr(ops, f"{_name}_backward").register_kernel("cpu", partial(_backward, _name))
