"""Writes a safetensors file in parts, so that a merged or dequantised model is never held whole."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from unpad.errors import NumericalError, OptionError
from unpad.graph import Weight
from unpad.training.matmul import Adapter, FrozenMatrix
from unpad.training.quantised import experts_of

_PART_ELEMENTS = 1 << 22
_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype  # as it is stored
    parts: Callable[[], Iterable[Tensor]]  # whose elements, in turn, are the tensor's

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype) -> "LazyTensor":
        return cls(tuple(tensor.shape), dtype, lambda: [tensor])


def merged_weights(
    weights: Mapping[Weight, Tensor | FrozenMatrix],
    adapters: Mapping[Weight, Adapter],
    dtype: torch.dtype,
) -> dict[str, LazyTensor]:
    """Under transformers' names. Buffers stay in float32, where transformers keeps them."""
    return {
        weight.name: LazyTensor(
            weight.shape,
            torch.float32 if weight.fixed else dtype,
            partial(_merged_parts, weight, values, adapters.get(weight)),
        )
        for weight, values in weights.items()
    }


def write_safetensors(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], path: Path
) -> None:
    """The safetensors library writes only tensors that are all in memory."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # for alignment
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        shape, dtype = tensors[name].shape, tensors[name].dtype
        start, end = end, end + prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for part in tensors[name].parts():
                stored = _finite(name, part, tensors[name].dtype)
                file.write(stored.flatten().contiguous().view(torch.uint8).numpy().data)


def _finite(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    # A copy: Tensor.numpy() would forbid resizing a parameter's storage, which FSDP does.
    stored = values.to("cpu", dtype, copy=True)
    if stored.isfinite().all():
        return stored
    if values.isfinite().all():
        raise OptionError(f"{name} is too large for float16; use --save-dtype bfloat16")
    raise NumericalError(f"{name} is no longer finite")


def _merged_parts(
    weight: Weight, values: Tensor | FrozenMatrix, adapter: Adapter | None
) -> Iterator[Tensor]:
    def merged(rows: Tensor, outputs: slice) -> Tensor:
        if adapter is None:
            return rows
        down, up, scale = adapter
        return rows.cpu().float() + scale * (up[outputs] @ down)

    if isinstance(values, Tensor):
        if adapter and weight.transposed:
            yield merged(values.T, slice(None)).T
        else:
            yield merged(values, slice(None))
        return
    for matrix in experts_of(weight, values) if weight.stacked else [values]:
        outputs, inputs = matrix.shape
        count = outputs if weight.transposed else max(1, _PART_ELEMENTS // inputs)
        for start in range(0, outputs, count):
            stop = min(start + count, outputs)
            rows = merged(matrix.rows(start, stop), slice(start, stop))
            yield rows.T if weight.transposed else rows
