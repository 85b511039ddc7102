"""A step's SampleParams as one float64 array, which the sampling kernel reads from a static buffer.

Each row has FIELDS numbers. After all the rows come their lists, a row's together: allowed ids,
repeated ids, biased ids and biases.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpad.backends.base import SampleParams


class Field(IntEnum):
    WANTED = 0  # 0 for a row that the kernel skips
    LOGPROB = 1
    TARGET = 2  # -1 for none
    TEMPERATURE = 3
    TOP_K = 4
    TOP_P = 5
    MIN_P = 6
    DRAW = 7
    PENALTY = 8
    LISTS = 9  # where the row's lists start; 0 if it has none
    # The lengths of the lists.
    ALLOWED = 10  # -1 if every id is
    REPEATED = 11
    BIASED = 12


FIELDS = len(Field)


def pack(params: Sequence[SampleParams], rows: int, capacity: int) -> NDArray[np.float64] | None:
    """With padding up to `rows`. None if the kernel cannot do all that is asked."""
    if any(map(_needs_general_sampler, params)):
        return None
    fields: list[tuple[float, ...]] = []
    lists: list[NDArray[Any]] = []
    size = rows * FIELDS
    for it in params:
        start, lengths = 0, (-1, 0, 0)
        if it.allowed is not None or it.repeated is not None or it.biased is not None:
            own = _lists(it)
            start, size = size, size + sum(map(len, own))
            lengths = -1 if it.allowed is None else len(own[0]), len(own[1]), len(own[2])
            lists += own
        scored = it.logprobs is not None, -1 if it.target is None else it.target
        filters = it.temperature, it.top_k, it.top_p, it.min_p
        fields.append((1, *scored, *filters, it.draw, it.repetition_penalty, start, *lengths))
    if size > capacity:
        return None
    padding = np.zeros((rows - len(params)) * FIELDS)
    return np.concatenate([np.array(fields, np.float64).ravel(), padding, *lists])


def _needs_general_sampler(it: SampleParams) -> bool:
    several_ids = it.keep_logits or it.logprobs or it.candidates or it.draws is not None
    rescored = it.normalise or it.renormalise or it.timestamps_from
    return bool(several_ids or rescored or it.keep_at_least > 1)


def _lists(it: SampleParams) -> list[NDArray[Any]]:
    none = np.zeros(0)
    lists = [none if ids is None else ids for ids in (it.allowed, it.repeated)]
    if it.biased is None:
        return [*lists, none, none]
    ids, places = np.unique(it.biased, return_inverse=True)
    return [*lists, ids, np.bincount(places, it.biases)]
