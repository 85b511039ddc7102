"""Greedy decoding and sampling. Several samples fork from one pass over the prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from unpad.backends.base import SampleOutput, SampleParams, TopK
from unpad.decoding.output_processor import OutputProcessor, OutputState
from unpad.decoding.policy import Constraint, Extension
from unpad.decoding.results import Output, Piece
from unpad.errors import UnpadError


class DraftOutput:
    """An output as it would stand after some guessed tokens, and how each row would be read."""

    def __init__(
        self, writer: OutputProcessor, output: OutputState, index: int, write: Callable[..., bool]
    ) -> None:
        self._writer, self._index, self._write = writer, index, write
        self._supposed = output.for_guessing()
        self._constraints: list[Constraint | None] = []
        self.tokens: list[int] = []
        self.readouts = [writer.readout(output, index)]  # before each token, and after the last

    @property
    def room(self) -> int:
        return self._writer.max_new_tokens - len(self._supposed.token_ids) - 1

    def push(self, token: int) -> bool:
        """False if the token cannot come next, or would end the output and so needs no row."""
        supposed = self._supposed
        if token < 0 or not self.room or token in self._writer.options.end_ids:
            return False
        if constraint := supposed.constraint:
            if (allowed := self.readouts[-1].allowed) is not None and token not in allowed:
                return False
            try:
                constraint = constraint.after(token)
            except UnpadError:  # the request hears of it if the token really comes
                return False
            if constraint.complete:
                return False
        supposed.constraint = constraint
        supposed.token_ids.append(token)
        self._constraints.append(constraint)
        self.tokens.append(token)
        self.readouts.append(self._writer.readout(supposed, self._index))
        return True

    def confirm(self, place: int, reading: SampleOutput) -> bool:
        """Writes the guess at this place if the reading agrees. True if the output goes on then."""
        return reading.token == self.tokens[place] and self._write(
            reading.token, reading.logprob, reading.likeliest, self._constraints[place]
        )


class Sampling:
    def __init__(
        self, writer: OutputProcessor, on_piece: Callable[[Piece], None] | None = None
    ) -> None:
        self._writer = writer
        self._on_piece = on_piece
        first = writer.begin(with_text=on_piece is not None)
        self._passages = [first, *(first.fork() for _ in range(writer.options.width - 1))]
        self._active = list(range(len(self._passages)))  # the output that each sequence writes
        self._forking = len(self._passages) > 1

    def readout(self, sequence: int) -> SampleParams:
        index = self._active[sequence]
        if self._forking:
            draws = np.array([self._writer.draw(sample, 0) for sample in self._active])
            return self._writer.readout(self._passages[0], 0, draws=draws)
        return self._writer.readout(self._passages[index], index)

    def foresee(self, sequence: int) -> SampleParams | None:
        """Next round's readout, if it may be needed and does not depend on this round's token."""
        index = self._active[sequence]
        passage = self._passages[index]
        if (
            len(passage.token_ids) + 1 >= self._writer.max_new_tokens
            or passage.constraint
            or self._writer.penalties
        ):
            return None
        return self._writer.readout(replace(passage, token_ids=[*passage.token_ids, 0]), index)

    def room(self, sequence: int) -> int:
        """The most tokens that are worth guessing: the last one needs no row."""
        return (
            self._writer.max_new_tokens - len(self._passages[self._active[sequence]].token_ids) - 1
        )

    def look_ahead(self, sequence: int) -> DraftOutput:
        """In any round but the first. Its confirmed guesses come before the round's own token."""
        index = self._active[sequence]
        return DraftOutput(self._writer, self._passages[index], index, partial(self._write, index))

    def advance(self, readings: Sequence[SampleOutput]) -> list[Extension]:
        moves, active = [], []
        for sequence, index in enumerate(self._active):
            parent = 0 if self._forking else sequence
            reading = readings[parent]
            token, logprob = reading.token, reading.logprob
            if self._forking and reading.candidates:
                token = int(reading.candidates.ids[index])
                if reading.candidate_logprobs is not None:
                    logprob = float(reading.candidate_logprobs[index])
            stopped = self._passages[index].finish_reason  # by a confirmed guess
            if not stopped and self._write(index, token, logprob, reading.likeliest):
                moves.append(Extension(parent, token))
                active.append(index)
        self._active, self._forking = active, False
        return moves

    def outputs(self) -> list[Output]:
        return [self._writer.output(passage) for passage in self._passages]

    def _write(
        self,
        index: int,
        token: int,
        logprob: float | None,
        likeliest: TopK | None,
        after: Constraint | None = None,
    ) -> bool:
        """True if the output goes on."""
        passage = self._passages[index]
        text = self._writer.append(passage, token, logprob, likeliest, after)
        if self._on_piece:
            logprobs = passage.logprobs[-1:] or None, passage.top_logprobs[-1:] or None
            self._on_piece(Piece(text, [token], index, passage.finish_reason, None, *logprobs))
        return not passage.finish_reason
