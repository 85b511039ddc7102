"""Beam search, with transformers' results.

The back end reduces each beam's vocabulary to its few best candidates; only those reach Python.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.output_processor import OutputProcessor, OutputState
from unpad.decoding.policy import Extension
from unpad.decoding.results import Output
from unpad.errors import OptionError


class BeamSearch:
    def __init__(
        self, writer: OutputProcessor, has_answer: Callable[[Output], bool] | None = None
    ) -> None:
        """`has_answer` says whether an output that was cut short got past its reasoning."""
        self._writer = writer
        self._has_answer = has_answer
        self._options = writer.options
        self._running: list[tuple[float, OutputState]] = [(0.0, writer.begin(with_text=False))]
        self._finished: list[tuple[float, OutputState]] = []  # best first, scores divided by length
        self._length = 0
        # Enough that the beams stay full even if each one's best candidates all end it.
        self._per_beam = max(2, 1 + len(self._options.end_ids))
        self._candidates = self._per_beam * self._options.num_beams

    def readout(self, sequence: int) -> SampleParams:
        return self._writer.readout(
            self._running[sequence][1],
            sequence,
            normalise=True,
            candidates=self._candidates,
            keep_at_least=self._per_beam,
        )

    def advance(self, readings: Sequence[SampleOutput]) -> list[Extension]:
        options, width = self._options, self._options.num_beams
        self._length += 1
        going_on: list[tuple[float, OutputState, Extension]] = []
        last = self._length >= self._writer.max_new_tokens
        rank, chosen = 0, set()
        for score, parent, index in self._best_candidates(readings):
            if len(going_on) == width or (last and rank == width):
                break
            reading = readings[parent]
            assert reading.candidates
            token, logprobs = int(reading.candidates.ids[index]), reading.candidate_logprobs
            passage = self._running[parent][1].fork()
            logprob = None if logprobs is None else float(logprobs[index])
            self._writer.append(passage, token, logprob, reading.likeliest)
            if choice := passage.constraint and passage.constraint.text:
                if choice in chosen:  # by another EOS token: each choice is returned once
                    continue
                chosen.add(choice)
            if not passage.finish_reason:
                going_on.append((score, passage, Extension(parent, token)))
            elif rank < width:
                self._finished.append((score / self._length**options.length_penalty, passage))
            rank += 1

        self._finished.sort(key=lambda beam: (self._shortfall(beam[1]), -beam[0]))
        del self._finished[width:]
        if not going_on or not self._can_improve(going_on[0][0]):
            if not self._finished:
                raise OptionError("the options ban every token, so no beam can finish")
            return []
        # Siblings side by side pass over their shared pages together.
        going_on.sort(key=lambda beam: beam[2].parent)
        self._running = [(score, passage) for score, passage, _ in going_on]
        return [move for _, _, move in going_on]

    def outputs(self) -> list[Output]:
        best = (self._finished or self._running)[: self._options.num_return_sequences]
        return [self._writer.output(passage, score) for score, passage in best]

    def _shortfall(self, passage: OutputState) -> int:
        """Whatever they score, beams with no answer come last, after unmet constraints."""
        if passage.finish_reason != "length":
            return 0
        if self._has_answer and not self._has_answer(self._writer.output(passage)):
            return 2
        return int(passage.constraint is not None)

    def _best_candidates(
        self, readings: Sequence[SampleOutput]
    ) -> Iterator[tuple[float, int, int]]:
        """Best first: each one's running score, its beam, and its place in that beam's ranking."""
        rankings = [reading.candidates for reading in readings if reading.candidates]
        counts = np.array([len(ranking.ids) for ranking in rankings])
        parents = np.repeat(np.arange(len(counts)), counts)
        so_far = np.array([score for score, _ in self._running], np.float32)[parents]
        keys = -(so_far + np.concatenate([ranking.keys for ranking in rankings]))
        best = np.arange(len(keys))
        if len(keys) > self._candidates:
            best = np.sort(np.argpartition(keys, self._candidates - 1)[: self._candidates])
        # When sampling, noise decides which are drawn, but scores alone decide their order.
        scores = so_far[best] + np.concatenate([ranking.scores for ranking in rankings])[best]
        order = np.argsort(-scores, kind="stable")
        best, scores = best[order], scores[order]
        places = best - (np.cumsum(counts) - counts)[parents[best]]
        return zip(scores.tolist(), parents[best].tolist(), places.tolist(), strict=True)

    def _can_improve(self, best_running: float) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        patient = options.early_stopping == "never" and options.length_penalty > 0
        length = self._writer.max_new_tokens if patient else self._length
        return bool(best_running / length**options.length_penalty > self._finished[-1][0])
