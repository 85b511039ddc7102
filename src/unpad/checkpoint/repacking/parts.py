"""Finds the tensors that make up one quantised weight, and checks their types and shapes."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unpad.checkpoint.repacking.matrices import damaged
from unpad.checkpoint.tensors import StoredTensor

Groups = NDArray[np.intp]


class Parts:
    """A checkpoint's tensors, and which of them no quantised weight has taken."""

    def __init__(self, tensors: Mapping[str, StoredTensor], *, has_values: bool) -> None:
        self.all = tensors
        self.left = dict(tensors)
        self.has_values = has_values  # false before a download

    def take(self, name: str) -> StoredTensor:
        self.left.pop(name, None)
        return self.all[name]

    def take_if_present(self, name: str) -> StoredTensor | None:
        return self.take(name) if name in self.all else None

    def need(self, owner: StoredTensor, *names: str) -> StoredTensor:
        """Takes the first of these that is present."""
        for name in names:
            if name in self.all:
                return self.take(name)
        raise damaged(owner, f"is quantised, but the checkpoint lacks its {names[0]:.200}")


def check(
    tensor: StoredTensor, dtypes: Collection[str], shape: tuple[int, ...] | None = None
) -> None:
    if tensor.dtype not in dtypes:
        raise damaged(tensor, f"has type {tensor.dtype.upper()}, not {' or '.join(dtypes).upper()}")
    if shape is not None and tensor.shape != shape:
        raise damaged(tensor, f"has shape {list(tensor.shape)}, but should have {list(shape)}")


def read_groups(
    parts: Parts, tensor: StoredTensor, inputs: int, group: int, expected: bool
) -> Callable[[], Groups] | None:
    """A reader of each input's group from a `g_idx` tensor, or None if they are in order.

    If the config expects another order, it is believed: a layer's experts must get one type, and
    some may be in order by chance. Otherwise the values decide, once they are downloaded.
    """
    check(tensor, ("i32", "i64"), (inputs,))

    def read() -> Groups:
        stored = tensor.read().view("<i4" if tensor.dtype == "i32" else "<i8")
        groups: Groups = stored[0].astype(np.intp)
        if (groups == -1).all():  # compressed-tensors' mark for no order
            return np.arange(inputs) // group
        if groups.min() < 0 or groups.max() * group >= inputs:
            raise damaged(tensor, f"names a group that is not one of the {-(-inputs // group)}")
        return groups

    if expected:
        return read if group < inputs else None
    in_order = _in_order(inputs, group)
    if not parts.has_values or tensor.read().tobytes() == in_order.tobytes():  # the quick check
        return None
    return None if np.array_equal(read(), in_order) else read


@lru_cache(16)
def _in_order(inputs: int, group: int) -> NDArray[np.int32]:
    return np.arange(inputs, dtype=np.int32) // group
