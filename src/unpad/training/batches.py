"""Packs sequences into steps and micro-batches. The order depends only on the seed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpad.training.bundles import BLOCK, Bundles, shared_tokens
from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus, Counts
from unpad.training.prefixes import Forest

# A sequence that does not fit one batch may go into one of the next few, so that all fill up.
_OPEN_BATCHES = 8
_FEW_STEPS, _ENOUGH_STEPS, _USUAL_EPOCHS, _SMALL_BATCH = 10, 40, 3, 256


class Batch(NamedTuple):
    """A ragged batch on a device. A tuple, because DDP and FSDP2 look inside their arguments."""

    tokens: Tensor
    positions: Tensor
    offsets: Tensor
    output_rows: Tensor  # the rows that predict a target; a shared row, once for each sequence
    targets: Tensor  # one for each output row
    parents: Tensor | None = None  # with shared prefixes, the segment that each one continues
    paths: Tensor | None = None  # with them, [2, n]: a sequence above each of its segments
    counts: Tensor | None = None  # of each sequence's targets, which follow one another
    scored: bool = False  # the LM head gives each sequence's log-probability, and no loss

    @classmethod
    def of(cls, corpus: Corpus, indices: Sequence[int], device: torch.device) -> "Batch":
        """Without indices, gives one token and no target: an idle rank must join collectives."""
        indices = list(indices)
        sequences = [corpus.sequence(index) for index in indices] or [corpus.sequence(0)[:1]]
        records, lengths = np.concatenate(sequences), [len(sequence) for sequence in sequences]
        tokens = records["token"].astype(np.int64)
        targets = np.flatnonzero(records["target"])
        tree: tuple[NDArray[Any] | None, ...] = None, None
        if shared_tokens(corpus, indices):
            forest = Forest.of([sequence["token"] for sequence in sequences])
            layout = forest.tokens, forest.positions, forest.offsets.astype(np.int32)
            rows = np.concatenate(forest.rows)[targets - 1]
            tree = forest.parents.astype(np.int32), forest.paths()
        else:
            offsets = np.cumsum([0, *lengths], dtype=np.int32)
            positions = np.arange(len(tokens)) - np.repeat(offsets[:-1], lengths)
            layout, rows = (tokens, positions, offsets), targets - 1
        arrays = *layout, rows, tokens[targets], *tree, corpus.targets[indices]
        tensors: list[Any] = [x if x is None else torch.from_numpy(x).to(device) for x in arrays]
        return cls(*tensors)._replace(scored=corpus.paired)


def pack(
    sizes: Counts, order: Iterable[int], budget: int, blocks: Callable[[int], frozenset[int]]
) -> Iterator[list[int]]:
    """First-fit packing of whole bundles. One that is over the budget gets its own batch."""
    batches: list[list[int]] = []
    free: list[int] = []
    held: list[set[int]] = []  # each batch's blocks, which take no room a second time
    for index in order:
        size, own = int(sizes[index]), blocks(index)
        for at, room in enumerate(free):
            if (needed := size - BLOCK * len(own & held[at]) if own else size) <= room:
                batches[at].append(index)
                free[at] -= needed
                held[at] |= own
                break
        else:
            if len(batches) == _OPEN_BATCHES:
                del free[0], held[0]
                yield batches.pop(0)
            batches.append([index])
            free.append(budget - size)
            held.append(set(own))
    yield from batches


class BatchSchedule:
    """Every step of a run. The schedule does not depend on the world size."""

    def __init__(
        self, corpus: Corpus, budget: int, seed: int, *, epochs: int | None, steps: int | None
    ) -> None:
        self._bundles = Bundles(corpus, range(len(corpus)), budget)
        self._budget, self._seed = budget, seed
        self.steps = steps or sum(1 for epoch in range(epochs or 1) for _ in self._epoch(epoch))

    def remaining(self, done: int) -> Iterator[tuple[int, list[int]]]:
        """The epoch, from 1, and the sequences of each step that is left."""
        endless = ((epoch + 1, batch) for epoch in count() for batch in self._epoch(epoch))
        for epoch, batch in islice(endless, done, self.steps):
            yield epoch, self._bundles.members(batch)

    def _epoch(self, epoch: int) -> Iterator[list[int]]:
        bundles = self._bundles
        # RandomState's stream is frozen, so the order survives an upgrade of numpy.
        order = np.random.RandomState([self._seed, epoch]).permutation(len(bundles))
        return pack(bundles.sizes, map(int, order), self._budget, bundles.blocks)


def advice_on_few_steps(steps: int, corpus: Corpus, config: TrainConfig) -> str | None:
    """Packing puts a small data set into a step or two. Smaller steps cost no more than large."""
    if steps > _FEW_STEPS:
        return None
    lengths = corpus.lengths
    tokens = int(lengths.sum())
    if not config.steps:  # then the data fits a few steps, and is quick to sort
        tokens -= shared_tokens(corpus, list(range(len(corpus))))
    # A batch below the longest sequence would cut it, through the default of --max-length.
    least = max(int(lengths.max()), config.max_length or 0, _SMALL_BATCH)
    wanted = max(least, tokens * _USUAL_EPOCHS // _ENOUGH_STEPS)
    budget = min(1 << (wanted - 1).bit_length(), config.batch_tokens)
    flags = [f"--batch-tokens {budget}"] if budget < config.batch_tokens else []
    if config.steps:
        flags.append(f"--steps {_ENOUGH_STEPS}")
    else:
        each = BatchSchedule(corpus, budget, config.seed, epochs=1, steps=None).steps
        flags.append(f"--epochs {math.ceil(_ENOUGH_STEPS / each)}")
    if config.lora_rank and not (config.learning_rate or corpus.paired):
        flags.append("--learning-rate 1e-3")  # the default is for runs of hundreds of steps
    return (
        f"this run has only {'1 step' if steps == 1 else f'{steps} steps'}, too few to learn much: "
        f"the data has {tokens:,} tokens, and a step takes up to {config.batch_tokens:,}. "
        f"For about {_ENOUGH_STEPS} steps, pass {' '.join(flags)}"
    )


def split_between_ranks(
    corpus: Corpus, indices: Iterable[int], world_size: int, micro_batch_tokens: int
) -> list[list[list[int]]]:
    """Each rank's micro-batches: about equal in tokens, and exactly equal in number."""
    indices = list(indices)
    bundles = Bundles(corpus, indices, micro_batch_tokens)
    if world_size > 1 and corpus.shares:  # one large group would leave the other ranks idle
        even = math.ceil(bundles.sizes.sum() / world_size)
        bundles = Bundles(corpus, indices, min(micro_batch_tokens, even))
    sizes = bundles.sizes
    shards: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for index in sorted(range(len(bundles)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shards[lightest].append(index)
        loads[lightest] += int(sizes[index])
    micro_batches = [
        list(map(bundles.members, pack(sizes, shard, micro_batch_tokens, bundles.blocks)))
        for shard in shards
    ]
    longest = max(map(len, micro_batches))
    return [batches + [[] for _ in range(longest - len(batches))] for batches in micro_batches]
