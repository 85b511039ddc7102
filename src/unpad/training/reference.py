"""DPO's reference: the log-probability of each answer under the model that the run began with.

It is computed before the first update and kept with the optimiser's state, so no second model is
ever loaded.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from unpad.errors import CheckpointError, NumericalError
from unpad.training.batches import BatchSchedule
from unpad.training.corpus import Corpus
from unpad.training.trainer import Trainer

_REPORT_SECONDS = 30


class Reference:
    """Fills each corpus's `reference`. Does nothing for data without pairs."""

    def __init__(self, corpus: Corpus, held_out: Corpus | None, schedule: BatchSchedule) -> None:
        self._corpus, self._schedule = corpus, schedule
        # A resumed run may have other --eval-data, so the names say which data they are of.
        self._corpora = {
            f"reference.{role}.{it.digest[:16]}": it
            for role, it in (("training", corpus), ("held_out", held_out))
            if it and it.paired
        }
        self._unknown = dict(self._corpora)

    def restore(self, read: Callable[[str], Tensor]) -> None:
        for name, corpus in self._corpora.items():
            with suppress(CheckpointError):  # it was not saved
                saved = read(name)
                if (saved.shape, saved.dtype) == (corpus.reference.shape, torch.float64):
                    corpus.reference[:] = saved.numpy()
                    del self._unknown[name]

    def compute(self, trainer: Trainer, tell: Callable[[str], None]) -> None:
        """Of the pairs that the run will use, unless restored. Needs the initial weights."""
        if not self._unknown:
            return
        total = sum(len(indices) for _, indices in self._batches()) // 2
        tell(f"scoring {total:,} pairs with the initial model, which is DPO's reference")
        done, started = 0, time.monotonic()
        told = started
        for corpus, indices in self._batches():
            corpus.reference[indices] = found = trainer.log_probabilities(corpus, indices)
            if not np.isfinite(found).all():
                raise NumericalError("the initial model gives an answer no finite log-probability")
            done += len(indices) // 2
            if (now := time.monotonic()) - told > _REPORT_SECONDS and done < total:
                left = timedelta(seconds=round((now - started) * (total - done) / done))
                tell(f"scored {done:,} of {total:,} pairs, {left} left")
                told = now
        self._unknown.clear()

    def state(self) -> Mapping[str, Tensor]:
        return {name: torch.from_numpy(corpus.reference) for name, corpus in self._corpora.items()}

    def _batches(self) -> Iterator[tuple[Corpus, list[int]]]:
        """In the passes that training will use, so that the first margins are exactly 0."""
        for corpus in self._unknown.values():
            if corpus is self._corpus:
                steps = takewhile(lambda step: step[0] == 1, self._schedule.remaining(0))
                yield from ((corpus, indices) for _, indices in steps)
            else:
                yield corpus, list(range(len(corpus)))
