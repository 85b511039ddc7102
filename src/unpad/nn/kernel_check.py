"""Checks a device's kernels against plain torch, for the calls that a model makes.

A compiler's faults depend on sizes, strides and dtypes, not on values. So each distinct call is
repeated on a few random rows, where rounding errors are small and known, forward and backward.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unpad.errors import UnsupportedError
from unpad.nn import ops
from unpad.nn.packed_reference import is_float

DEVICES = frozenset({"cuda"})  # whose kernels are compiled on the user's machine
# The first sequence has more than one of the largest tiles.
LENGTHS = (70, 2, 24)
_PARENTS = (-1, 0, 0)
# For the error's norm relative to the result's. Known miscompiles were off by a half.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_BY_TOKEN = frozenset({"x", "dt", "b", "c", "gate", "q", "k", "v", "beta"})


class KernelCheck:
    def __init__(self, device: torch.device) -> None:
        self._enabled = device.type in DEVICES
        self._watched: set[Hashable] = set()
        self._checked: set[Hashable] = set()

    @contextmanager
    def first_pass(self, kind: Hashable) -> Iterator[None]:
        """Surrounds a forward pass. After the first of each kind, checks the ops that it called.

        Raises UnsupportedError if a kernel is wrong.
        """
        if not self._enabled or kind in self._watched:
            yield
            return
        with _Recorder() as recorder:
            yield
        for key, (op, named) in recorder.calls.items():
            if key not in self._checked:
                _check(op, named)
                self._checked.add(key)
        self._watched.add(kind)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._names = {getattr(torch.ops.unpad, name).default: name for name in ops.SIGNATURES}
        self.calls: dict[Hashable, tuple[str, dict[str, Any]]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op := self._names.get(func):
            named = ops.by_name(op, args)
            key = op, *(_signature(name, x) for name, x in named.items())
            if key not in self.calls:
                generator = torch.Generator().manual_seed(0)
                self.calls[key] = op, {n: _sample(n, x, generator) for n, x in named.items()}
        return func(*args, **kwargs or {})


def _signature(name: str, x: Any) -> Hashable:
    if not is_float(x):
        return isinstance(x, Tensor) or (x,)
    return x.dtype, x.shape[name in _BY_TOKEN :], x.stride(), x.storage_offset() % 16


def _sample(name: str, x: Any, generator: torch.Generator) -> Any:
    if not is_float(x):
        return x
    shape = (sum(LENGTHS), x.shape[1]) if name in _BY_TOKEN else x.shape
    values = torch.randn(shape, generator=generator) / 2
    if name in ("a", "slopes"):  # slow decays, so that what crosses a tile's edge counts
        values = values.abs() * (-0.05 if name == "a" else 0.05)
    if name in _BY_TOKEN and x.stride(1) == 1 and x.stride(0) > shape[1]:
        start = x.storage_offset() % 16  # Triton compiles again for a misaligned pointer
        storage = x.new_empty(start + shape[0] * x.stride(0))
        return storage.as_strided(shape, x.stride(), start).copy_(values)
    return values.to(x.device, x.dtype)


def _layouts(op: str, named: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
    if "offsets" not in named:
        yield {}
        return
    offsets = named["offsets"].new_tensor([0, *LENGTHS]).cumsum(0, dtype=torch.int32)
    if named["parents"] is not None:
        yield {"offsets": offsets, "parents": offsets.new_tensor(_PARENTS)}
        return
    yield {"offsets": offsets}
    if op == "attention":  # few long sequences take another kernel
        yield {"offsets": offsets[[0, -1]]}


def _check(op: str, named: Mapping[str, Any]) -> None:
    first = next(iter(named.values()))
    dy = torch.randn(first.shape, generator=torch.Generator().manual_seed(1)).to(first)
    tolerance = max(_TOLERANCES.get(x.dtype, 0) for x in named.values() if is_float(x))
    results = ["the result", *(f"the gradient of {name}" for name in ops.differentiable(named))]
    for layout in _layouts(op, named):
        given = [dy, *{**named, **layout}.values()]
        found = _run(op, getattr(ops, op), getattr(ops, f"{op}_backward"), *given)
        # Plain torch keeps every state of a scan, which a full GPU has no room for.
        expected = _run(op, *ops.PLAIN[op], *map(_on_host, given))
        for what, mine, theirs in zip(results, found, expected, strict=True):
            error = float((_on_host(mine) - theirs).norm() / theirs.norm().clamp(min=1e-2))
            # A head's gradient sums over all tokens, whose terms may nearly cancel.
            if not error <= tolerance * (4 if theirs.dim() == 1 else 1):
                raise UnsupportedError(_message(op, what, error, first))


def _run(op: str, forward: Any, backward: Any, dy: Tensor, *arguments: Any) -> list[Tensor]:
    with torch.no_grad():
        outputs = forward(*arguments)
        if isinstance(outputs, Tensor):
            return [outputs, *backward(dy, *arguments)]
        return [outputs[0], *backward(dy, *(outputs if op == "attention" else [None]), *arguments)]


def _on_host(x: Any) -> Any:
    return x.float().cpu() if is_float(x) else x.cpu() if isinstance(x, Tensor) else x


def _message(op: str, what: str, error: float, x: Tensor) -> str:
    device = torch.cuda.get_device_name(x.device) if x.is_cuda else x.device.type
    return (
        f"the {op} kernel is wrong on {device} in {str(x.dtype).removeprefix('torch.')}: {what} "
        f"differs from plain PyTorch's by {error:.1%}. No weight was updated with it. Try another "
        "version of Triton, another --dtype, or --device cpu"
    )
