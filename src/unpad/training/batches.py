"""Which sequences make up each step, and each process's passes. All follows from the seed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpad.training.corpus import Corpus, Counts

# A sequence that does not fit one batch may go into one of the next few, so that all fill up.
_OPEN_BATCHES = 8


class Batch(NamedTuple):
    """A ragged batch on a device. A tuple, because DDP and FSDP2 look inside their arguments."""

    tokens: Tensor
    positions: Tensor
    offsets: Tensor
    output_rows: Tensor  # the rows that predict a target
    targets: Tensor  # one for each of them

    @classmethod
    def of(cls, corpus: Corpus, indices: Sequence[int], device: torch.device) -> "Batch":
        """No sequences give one token and no target: an idle process must still take part."""
        parts = [corpus.sequence(index) for index in indices] or [corpus.sequence(0)[:1]]
        records, lengths = np.concatenate(parts), [len(part) for part in parts]
        tokens = records["token"].astype(np.int64)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        positions = np.arange(len(tokens)) - np.repeat(offsets[:-1], lengths)
        targets = np.flatnonzero(records["target"])
        arrays = tokens, positions, offsets, targets - 1, tokens[targets]
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))


def pack(lengths: Counts, order: Iterable[int], budget: int) -> Iterator[list[int]]:
    """Whole sequences, first fit. One that is longer than the budget goes alone."""
    batches: list[list[int]] = []
    free: list[int] = []
    for index in order:
        length = int(lengths[index])
        at = next((at for at, room in enumerate(free) if length <= room), None)
        if at is None:
            if len(batches) == _OPEN_BATCHES:
                del free[0]
                yield batches.pop(0)
            batches.append([index])
            free.append(budget - length)
        else:
            batches[at].append(index)
            free[at] -= length
    yield from batches


class BatchSchedule:
    """Every step of a run. It does not depend on how many processes share the work."""

    def __init__(
        self, lengths: Counts, budget: int, seed: int, *, epochs: int | None, steps: int | None
    ) -> None:
        self._lengths, self._budget, self._seed = lengths, budget, seed
        self.steps = steps or sum(1 for epoch in range(epochs or 1) for _ in self._epoch(epoch))

    def after(self, done: int) -> Iterator[tuple[int, list[int]]]:
        """The epoch, from 1, and the sequences of each step that is left."""
        endless = ((epoch + 1, batch) for epoch in count() for batch in self._epoch(epoch))
        return islice(endless, done, self.steps)

    def _epoch(self, epoch: int) -> Iterator[list[int]]:
        # RandomState's stream is frozen, so a run resumes alike under another numpy.
        order = np.random.RandomState([self._seed, epoch]).permutation(len(self._lengths))
        return pack(self._lengths, map(int, order), self._budget)


def share_out(
    lengths: Counts, indices: Iterable[int], processes: int, pass_tokens: int
) -> list[list[list[int]]]:
    """The passes of each process: about as many tokens for all, and exactly as many passes."""
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for index in sorted(indices, key=lambda index: -lengths[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += int(lengths[index])
    passes = [list(pack(lengths, share, pass_tokens)) for share in shares]
    most = max(map(len, passes))
    return [own + [[] for _ in range(most - len(own))] for own in passes]
