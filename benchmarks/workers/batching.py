"""Shares length-sorted batches among a peer's workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

RunBatch = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Settings:
    variant: str
    """The peer's own choice of weights or kernels."""
    batch: int
    workers: int
    """How many batches run at once. The workers divide the threads."""

    def __str__(self) -> str:
        return f"{self.variant}, batch {self.batch}, workers {self.workers}"

    @classmethod
    def parse(cls, text: str) -> "Settings":
        variant, batch, workers = text.split(", ")
        return cls(variant, int(batch.split()[1]), int(workers.split()[1]))


class BatchingPeer(ABC):
    def __init__(self, folder: str, threads: int, settings: str) -> None:
        self.folder, self.settings = folder, Settings.parse(settings)
        self.threads_each = threads // self.settings.workers
        self._pool = ThreadPoolExecutor(self.settings.workers)
        self._idle: SimpleQueue[RunBatch] = SimpleQueue()
        for replica in self.load():
            self._idle.put(replica)

    @abstractmethod
    def load(self) -> list[RunBatch]:
        """For each worker, the function that answers a batch."""

    def in_batches(self, rows: Sequence[Any], length: Callable[[Any], int] = len) -> list[Any]:
        """An answer for each row, in the rows' order."""
        # Longest first, so that the workers end close together.
        order = sorted(range(len(rows)), key=lambda index: -length(rows[index]))
        size = self.settings.batch
        batches = [[rows[i] for i in order[at : at + size]] for at in range(0, len(rows), size)]
        # With one worker, a pool's thread would start a second OpenMP team beside the loader's.
        mapped = self._pool.map if self.settings.workers > 1 else map
        answers = [answer for batch in mapped(self._answer, batches) for answer in batch]
        by_index = dict(zip(order, answers, strict=True))
        return [by_index[index] for index in range(len(rows))]

    def _answer(self, batch: list[Any]) -> Sequence[Any]:
        replica = self._idle.get()
        try:
            return replica(batch)
        finally:
            self._idle.put(replica)
