"""Greedy decoding and sampling. Several samples fork from one pass over the prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from unpad.backends.base import Reading, Readout
from unpad.decoding.policy import Move
from unpad.decoding.results import Output, Piece
from unpad.decoding.writing import Writer


class Sampling:
    def __init__(self, writer: Writer, on_piece: Callable[[Piece], None] | None = None) -> None:
        self._writer = writer
        self._on_piece = on_piece
        first = writer.begin(with_text=on_piece is not None)
        self._drafts = [first, *(first.fork() for _ in range(writer.options.width - 1))]
        self._active = list(range(len(self._drafts)))  # the output that each sequence writes
        self._forking = len(self._drafts) > 1

    def readout(self, sequence: int) -> Readout:
        index = self._active[sequence]
        if self._forking:
            draws = np.array([self._writer.draw(sample, 0) for sample in self._active])
            return self._writer.readout(self._drafts[0], 0, draws=draws)
        return self._writer.readout(self._drafts[index], index)

    def foresee(self, sequence: int) -> Readout | None:
        """Next round's readout, if it may be needed and does not depend on this round's token."""
        index, options = self._active[sequence], self._writer.options
        draft = self._drafts[index]
        if (
            len(draft.token_ids) + 1 >= self._writer.max_new_tokens
            or draft.constraint
            or options.repetition_penalty != 1
            or options.presence_penalty
            or options.frequency_penalty
            or options.no_repeat_ngram_size
        ):
            return None
        return self._writer.readout(replace(draft, token_ids=[*draft.token_ids, 0]), index)

    def advance(self, readings: Sequence[Reading]) -> list[Move]:
        moves, active = [], []
        for sequence, index in enumerate(self._active):
            parent = 0 if self._forking else sequence
            reading = readings[parent]
            token, logprob = reading.token, reading.logprob
            if self._forking and reading.candidates:
                token = int(reading.candidates.ids[index])
                if reading.candidate_logprobs is not None:
                    logprob = float(reading.candidate_logprobs[index])
            draft = self._drafts[index]
            text = self._writer.append(draft, token, logprob, reading.likeliest)
            if self._on_piece:
                logprobs = draft.logprobs[-1:] or None, draft.top_logprobs[-1:] or None
                self._on_piece(Piece(text, [token], index, draft.finish_reason, None, *logprobs))
            if not draft.finish_reason:
                moves.append(Move(parent, token))
                active.append(index)
        self._active, self._forking = active, False
        return moves

    def outputs(self) -> list[Output]:
        return [self._writer.output(draft) for draft in self._drafts]
