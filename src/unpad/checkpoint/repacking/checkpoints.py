"""Replaces the parts of each quantised weight in a checkpoint with one tensor."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from unpad.checkpoint.dtypes import GROUPED, row_bytes
from unpad.checkpoint.open import Checkpoint
from unpad.checkpoint.repacking.gguf_scales import gguf_matrices
from unpad.checkpoint.repacking.gptq import gptq_matrices
from unpad.checkpoint.repacking.matrices import ROUNDED, Matrix, Rows, damaged
from unpad.checkpoint.repacking.parts import Parts
from unpad.checkpoint.repacking.scaled import scaled_matrices
from unpad.checkpoint.repacking.settings import CONFIG_KEYS, read_settings
from unpad.checkpoint.tensors import StoredTensor
from unpad.errors import UnsupportedError

_CHUNK_WEIGHTS = 1 << 20  # repacked at a time, which bounds the temporary arrays
# What a quantised layer may hold besides. Activations and the KV cache are not quantised as the
# checkpoint's own kernels would, so their scales are not needed.
_HARMLESS = ("bias", "input_", "output_", "activation_scale", "q_", "k_", "v_", "kv_")
_PARTS = (".qweight", ".qzeros", ".scales", ".weight_packed", ".weight_scale_inv")


@dataclass(frozen=True)
class Conversion:
    stored: str  # such as "FP8"
    dtype: str
    loss: str | None = None


def for_joining(dtypes: Collection[str], *, exact: bool) -> Conversion:
    """Of tensors that differ in type and make up one matrix, such as the experts' gate and up."""
    stored = f"joined {' and '.join(sorted(set(map(_shown, dtypes))))}"
    if exact:
        return Conversion(stored, "f32")
    return Conversion(stored, "q8_0", f"{ROUNDED} and takes 8.5 bits a weight")


def _shown(dtype: str) -> str:
    return (GROUPED[dtype].name if dtype in GROUPED else dtype.removesuffix("_scaled")).upper()


def describe(conversions: Collection[Conversion]) -> str:
    types: dict[tuple[str, str | None], list[str]] = {}
    for it in conversions:
        types.setdefault((it.stored, it.loss), []).append(_shown(it.dtype))
    return "; ".join(
        f"{stored} weights are {'converted to' if loss else 'read as'} {' and '.join(dtypes)}, "
        + (loss or "without loss")
        for (stored, loss), dtypes in types.items()
    )


def repack(
    checkpoint: Checkpoint,
    *,
    exact: bool = False,
    for_torch: bool = False,
    own_scales: Collection[str] = (),
) -> tuple[Checkpoint, tuple[Conversion, ...]]:
    """The checkpoint as if it had been saved in our types, and what that does to its weights.

    With `exact`, weights that would be rounded become float32 instead. So do they `for_torch`, and
    such a tensor then has a `packed` form too, where a `Grouped` type is exact and no larger.
    `own_scales` names the GGUF scales that the architecture applies itself.
    """
    parts = Parts(checkpoint.tensors, has_values=not checkpoint.headers_only)
    if checkpoint.format == "gguf":
        matrices = dict(gguf_matrices(parts, own_scales))
    elif settings := read_settings(checkpoint.name, checkpoint.config):
        find = gptq_matrices if settings.method in ("gptq", "gptq_v2", "awq") else scaled_matrices
        matrices = dict(find(parts, settings))
        _refuse_unused(checkpoint, parts, matrices)
        checkpoint = replace(checkpoint, config=_without_settings(checkpoint.config))
    else:
        return checkpoint, ()
    conversions = []
    for name, matrix in matrices.items():
        if name in parts.left:
            raise damaged(matrix.tensor, f"is also stored as {name:.200}")
        packed = _packed(name, matrix, parts.has_values) if for_torch else None
        # Rounding only the scales to float16 costs less than holding the weights in 16 bits would.
        if packed or (exact and matrix.loss) or (for_torch and matrix.loss == ROUNDED):
            parts.left[name] = replace(_tensor(name, matrix, "f32", matrix.floats), packed=packed)
            conversion = Conversion(matrix.kind, GROUPED[packed.dtype].name if packed else "f32")
        else:
            parts.left[name] = _tensor(name, matrix, matrix.dtype, matrix.blocks)
            conversion = Conversion(matrix.kind, matrix.dtype, matrix.loss)
        conversions.append(conversion)
    return replace(checkpoint, tensors=parts.left), tuple(dict.fromkeys(conversions))


def _packed(name: str, matrix: Matrix, has_values: bool) -> StoredTensor | None:
    if not (dtype := matrix.grouped_type(has_values=has_values)):
        return None
    *outputs, inputs = matrix.shape
    filled = replace(matrix, shape=(*outputs, matrix.filled(dtype)))
    if not matrix.loss and row_bytes(matrix.dtype, inputs) < row_bytes(dtype, filled.shape[-1]):
        return None
    tensor = _tensor(name, filled, dtype, partial(matrix.grouped_blocks, dtype))
    return replace(tensor, order=matrix.order(has_values=has_values))


def _refuse_unused(checkpoint: Checkpoint, parts: Parts, matrices: Mapping[str, Matrix]) -> None:
    for name in parts.left:
        layer, _, leaf = name.rpartition(".")
        if name.endswith(_PARTS) or (
            f"{layer}.weight" in matrices
            and name not in matrices
            and not leaf.startswith(_HARMLESS)
        ):
            raise UnsupportedError(
                f"{checkpoint.name} has the tensor {name:.200}, for which its quantization_config "
                "gives unpad no use; the output would be wrong without it"
            )


def _without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = _without_settings(text)
    return plain


def _tensor(name: str, matrix: Matrix, dtype: str, rows: Rows) -> StoredTensor:
    *outputs, inputs = matrix.shape
    contents = _RepackedRows(rows, row_bytes(dtype, inputs), max(1, _CHUNK_WEIGHTS // inputs))
    size = prod(outputs) * contents.row_bytes
    return StoredTensor(name, dtype, matrix.shape, matrix.tensor.path, 0, size, contents, True)


@dataclass(frozen=True)
class _RepackedRows:
    """Stands in for a file that holds the repacked rows one after another."""

    rows: Rows
    row_bytes: int
    chunk_rows: int

    def read_into(self, target: memoryview, offset: int, what: str) -> None:
        left = np.frombuffer(target, np.uint8)
        while len(left):
            start, skipped = divmod(offset, self.row_bytes)
            count = min(self.chunk_rows, -(-(skipped + len(left)) // self.row_bytes))
            data = self.rows(start, start + count).reshape(-1).view(np.uint8)[skipped:][: len(left)]
            left[: len(data)] = data
            left, offset = left[len(data) :], offset + len(data)
