"""Packs sequences into steps and micro-batches. The order depends only on the seed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus, Counts

# A sequence that does not fit one batch may go into one of the next few, so that all fill up.
_OPEN_BATCHES = 8
_FEW_STEPS, _ENOUGH_STEPS, _USUAL_EPOCHS, _SMALL_BATCH = 10, 40, 3, 256


class Batch(NamedTuple):
    """A ragged batch on a device. A tuple, because DDP and FSDP2 look inside their arguments."""

    tokens: Tensor
    positions: Tensor
    offsets: Tensor
    output_rows: Tensor  # the rows that predict a target
    targets: Tensor  # one for each output row
    parents: Tensor | None = None  # with shared prefixes, the segment that each one continues

    @classmethod
    def of(cls, corpus: Corpus, indices: Sequence[int], device: torch.device) -> "Batch":
        """Without indices, gives one token and no target: an idle rank must join collectives."""
        sequences = [corpus.sequence(index) for index in indices] or [corpus.sequence(0)[:1]]
        records, lengths = np.concatenate(sequences), [len(sequence) for sequence in sequences]
        tokens = records["token"].astype(np.int64)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        positions = np.arange(len(tokens)) - np.repeat(offsets[:-1], lengths)
        targets = np.flatnonzero(records["target"])
        arrays = tokens, positions, offsets, targets - 1, tokens[targets]
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))


def pack(lengths: Counts, order: Iterable[int], budget: int) -> Iterator[list[int]]:
    """First-fit packing of whole sequences. One that is over the budget gets its own batch."""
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
    """Every step of a run. The schedule does not depend on the world size."""

    def __init__(
        self, lengths: Counts, budget: int, seed: int, *, epochs: int | None, steps: int | None
    ) -> None:
        self._lengths, self._budget, self._seed = lengths, budget, seed
        self.steps = steps or sum(1 for epoch in range(epochs or 1) for _ in self._epoch(epoch))

    def remaining(self, done: int) -> Iterator[tuple[int, list[int]]]:
        """The epoch, from 1, and the sequences of each step that is left."""
        endless = ((epoch + 1, batch) for epoch in count() for batch in self._epoch(epoch))
        return islice(endless, done, self.steps)

    def _epoch(self, epoch: int) -> Iterator[list[int]]:
        # RandomState's stream is frozen, so the order survives an upgrade of numpy.
        order = np.random.RandomState([self._seed, epoch]).permutation(len(self._lengths))
        return pack(self._lengths, map(int, order), self._budget)


def advice_on_few_steps(steps: int, lengths: Counts, config: TrainConfig) -> str | None:
    """Packing puts a small data set into a step or two. Smaller steps cost no more than large."""
    if steps > _FEW_STEPS:
        return None
    # A batch below the longest sequence would cut it, through the default of --max-length.
    least = max(int(lengths.max()), config.max_length or 0, _SMALL_BATCH)
    wanted = max(least, int(lengths.sum()) * _USUAL_EPOCHS // _ENOUGH_STEPS)
    budget = min(1 << (wanted - 1).bit_length(), config.batch_tokens)
    flags = [f"--batch-tokens {budget}"] if budget < config.batch_tokens else []
    if config.steps:
        flags.append(f"--steps {_ENOUGH_STEPS}")
    else:
        each = BatchSchedule(lengths, budget, config.seed, epochs=1, steps=None).steps
        flags.append(f"--epochs {math.ceil(_ENOUGH_STEPS / each)}")
    if config.lora_rank and not config.learning_rate:
        flags.append("--learning-rate 1e-3")  # the default is for runs of hundreds of steps
    return (
        f"this run has only {'1 step' if steps == 1 else f'{steps} steps'}, too few to learn much: "
        f"the data has {lengths.sum():,} tokens, and a step takes up to {config.batch_tokens:,}. "
        f"For about {_ENOUGH_STEPS} steps, pass {' '.join(flags)}"
    )


def split_between_ranks(
    lengths: Counts, indices: Iterable[int], world_size: int, micro_batch_tokens: int
) -> list[list[list[int]]]:
    """Each rank's micro-batches: about equal in tokens, and exactly equal in number."""
    shards: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for index in sorted(indices, key=lambda index: -lengths[index]):
        lightest = loads.index(min(loads))
        shards[lightest].append(index)
        loads[lightest] += int(lengths[index])
    micro_batches = [list(pack(lengths, shard, micro_batch_tokens)) for shard in shards]
    longest = max(map(len, micro_batches))
    return [batches + [[] for _ in range(longest - len(batches))] for batches in micro_batches]
