"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, each stored with the outputs on its last axis.

GPTQ packs a word with consecutive inputs, and AWQ with eight outputs.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unpad.arrays import Bytes, Floats
from unpad.checkpoint.repacking.bits import unpack_fields
from unpad.checkpoint.repacking.matrices import IntegerMatrix, Matrix, damaged, scale_values
from unpad.checkpoint.repacking.parts import Parts, check, read_groups
from unpad.checkpoint.repacking.scaled import integer_kind
from unpad.checkpoint.repacking.settings import Scheme, Settings
from unpad.checkpoint.tensors import StoredTensor

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs is

_recent = threading.local()


@dataclass(frozen=True)
class _Contents:
    words: NDArray[np.uint32]
    zeros: Bytes  # [groups, outputs], as are the scales
    scales: Floats


class _Layer:
    """Any output row is spread over the whole of `qweight`, so that is read at once, still packed.

    It stays in memory while it is one of the last two that a living thread has read rows of: a
    loader alternates between a gate and an up projection.
    """

    def __init__(
        self, weight: StoredTensor, zeros: StoredTensor, scales: StoredTensor, bits: int, form: str
    ) -> None:
        self._weight, self._zeros, self._scales = weight, zeros, scales
        self._bits, self._form = bits, form
        self._lock = threading.Lock()
        self._held: weakref.ref[_Contents] | None = None

    def values(self, start: int, stop: int) -> Bytes:
        words = self._contents(start, stop).words
        if self._form != "awq":
            return unpack_fields(_transposed(words, start, stop).view(np.uint8), self._bits)
        words = _transposed(words, start // 8, -(-stop // 8))
        values = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for output, nibble in enumerate(_AWQ_NIBBLES):
            np.right_shift(words, 4 * nibble, out=values[:, output], casting="unsafe")
        values &= 15
        return values.reshape(-1, words.shape[1])[start % 8 :][: stop - start]

    def zeros(self, start: int, stop: int) -> Bytes:
        return self._contents(start, stop).zeros[:, start:stop].T

    def scales(self, start: int, stop: int) -> Floats:
        return self._contents(start, stop).scales[:, start:stop].T

    def read_zeros(self, groups: int | None = None) -> Bytes:
        zeros = unpack_fields(self._zeros.read(0, groups), self._bits)
        if self._form == "awq":
            zeros = zeros.reshape(len(zeros), -1, 8)[..., _AWQ_NIBBLES].reshape(zeros.shape)
        elif self._form == "gptq":  # version 1 stores each less one, so that 0 wraps around
            zeros = zeros + np.uint8(1) & np.uint8((1 << self._bits) - 1)
        return zeros[:, : self._scales.shape[1]]

    def _contents(self, start: int, stop: int) -> _Contents:
        with self._lock:
            if not (contents := self._held and self._held()):
                scales = scale_values(self._scales, self._scales.read())
                contents = _Contents(_read_words(self._weight), self.read_zeros(), scales)
                self._held = weakref.ref(contents)
        others = [it for it in getattr(_recent, "contents", ()) if it is not contents]
        _recent.contents = [*others[-1:], contents]
        return contents


def _read_words(tensor: StoredTensor) -> NDArray[np.uint32]:
    # Not from malloc, which would keep tens of megabytes for each thread once they are freed.
    memory = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor.read_into(memoryview(memory))
    return np.frombuffer(memory, "<u4").reshape(tensor.shape)


def _transposed(words: NDArray[np.uint32], start: int, stop: int) -> NDArray[np.uint32]:
    # Copied first: rows a power of two apart would evict each other from the processor's cache.
    return np.ascontiguousarray(words[:, start:stop].copy().T)


def gptq_matrices(parts: Parts, settings: Settings) -> Iterator[tuple[str, Matrix]]:
    for name in parts.all:
        if name.endswith(".qweight"):
            module = name.removesuffix(".qweight")
            yield f"{module}.weight", _matrix(parts, settings, module)


def _matrix(parts: Parts, settings: Settings, module: str) -> Matrix:
    weight = parts.take(f"{module}.qweight")
    zeros, scales = (parts.need(weight, f"{module}.{leaf}") for leaf in ("qzeros", "scales"))
    for tensor in (weight, zeros, scales):
        check(tensor, ("f16", "bf16", "f32") if tensor is scales else ("i32",))
        if len(tensor.shape) != 2 or not tensor.nbytes:
            raise damaged(tensor, f"has shape {list(tensor.shape)}, not that of a matrix")
    scheme, shape, group = _fitting_scheme(settings, weight, zeros, scales)
    bits, middle = scheme.bits, 1 << scheme.bits - 1
    layer, symmetric = _Layer(weight, zeros, scales, bits, settings.method), scheme.symmetric
    if symmetric and parts.has_values:
        first = layer.read_zeros(1)
        symmetric = bool((first == first[0, 0]).all())  # early configs say so whatever they hold
        if symmetric and first[0, 0] != middle:
            raise damaged(
                zeros,
                f"gives the zero point {first[0, 0]}, not the symmetric {middle}; "
                'is the config\'s checkpoint_format wrong ("gptq" or "gptq_v2")?',
            )
    groups = None
    if scheme.act_order or f"{module}.g_idx" in parts.all:
        order = parts.need(weight, f"{module}.g_idx")
        groups = read_groups(parts, order, shape[1], group, scheme.act_order)
    kind = integer_kind(bits, symmetric, groups is not None)
    common = weight, shape, kind, layer.values, layer.scales, group
    return IntegerMatrix(*common, bits, layer.zeros, symmetric, middle, scales.dtype, groups)


def _fitting_scheme(
    settings: Settings, weight: StoredTensor, zeros: StoredTensor, scales: StoredTensor
) -> tuple[Scheme, tuple[int, int], int]:
    """The first scheme that the three shapes fit, the matrix's shape, and its group size."""
    errors = []
    for scheme in settings.schemes:
        bits, (rows, columns) = scheme.bits, weight.shape
        is_awq = settings.method == "awq"
        outputs, inputs = (columns * 8, rows) if is_awq else (columns, rows * 32 // bits)
        group = min(scheme.block[1] or inputs, inputs)
        groups = -(-inputs // group)
        wanted = (scales, (groups, outputs)), (zeros, (groups, -(-outputs * bits // 32)))
        if not (wrong := [(tensor, shape) for tensor, shape in wanted if tensor.shape != shape]):
            return scheme, (outputs, inputs), group
        tensor, shape = wrong[0]
        errors.append(
            damaged(
                tensor,
                f"has shape {list(tensor.shape)}, but {bits} bits in groups of {group}, and the "
                f"shape {list(weight.shape)} of its qweight, imply {list(shape)}",
            )
        )
    raise errors[0]
