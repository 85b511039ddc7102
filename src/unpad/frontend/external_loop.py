"""Decoding by the caller's own loop, which sees every logit and picks every token.

Requests pause between rounds, so the loop runs on the caller's thread: it may be slow, raise, or
call the model, and holds nobody else up.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from unpad.arrays import Floats
from unpad.decoding.policy import Extension
from unpad.engine import Engine
from unpad.frontend import handle
from unpad.frontend.client import Job


class ExternalLoop:
    """Each job has as many rows as its width. Rows with equal tokens are one sequence."""

    def __init__(self, engine: Engine, jobs: Sequence[Job[list[Floats]]]) -> None:
        self._engine = engine
        self._jobs = jobs
        self._rows = [  # each one's job, and its sequence there
            (index, 0) for index, job in enumerate(jobs) for _ in range(job.request.width)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.cancel([job.request for job in self._jobs])

    def start(self) -> Floats:
        """The logits that follow the prompts: [rows, vocabulary]."""
        return self._round()

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Floats:
        """Row r becomes the last round's row `parents[r]`, of the same job, and `tokens[r]`."""
        wanted = [(*self._rows[row], token) for row, token in zip(parents, tokens, strict=True)]
        moves: list[list[Extension]] = [[] for _ in self._jobs]
        places = {}
        for job, parent, token in sorted(set(wanted)):  # siblings side by side share their reads
            places[job, parent, token] = job, len(moves[job])
            moves[job].append(Extension(parent, token))
        self._rows = [places[row] for row in wanted]
        for paused, its_moves in zip(self._jobs, moves, strict=True):
            paused.request.moves = its_moves
        return self._round()

    def _round(self) -> Floats:
        logits = handle.wait(self._engine, self._jobs)
        return np.stack([logits[job][sequence] for job, sequence in self._rows])
