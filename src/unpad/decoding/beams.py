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
        self, processor: OutputProcessor, has_answer: Callable[[Output], bool] | None = None
    ) -> None:
        """`has_answer` says whether an output that hit the length limit got past its reasoning."""
        self._processor = processor
        self._has_answer = has_answer
        self._options = processor.options
        self._running: list[tuple[float, OutputState]] = [(0.0, processor.begin(with_text=False))]
        self._finished: list[tuple[float, OutputState]] = []  # best first, scores divided by length
        self._length = 0
        # Enough candidates to refill the beams even if each beam's best ones are EOS tokens.
        self._per_beam = max(2, 1 + len(self._options.end_ids))
        self._candidates = self._per_beam * self._options.num_beams

    def params(self, sequence: int) -> SampleParams:
        return self._processor.params(
            self._running[sequence][1],
            sequence,
            normalise=True,
            candidates=self._candidates,
            keep_at_least=self._per_beam,
        )

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        options, width = self._options, self._options.num_beams
        self._length += 1
        continuing: list[tuple[float, OutputState, Extension]] = []
        last = self._length >= self._processor.max_new_tokens
        rank, chosen = 0, set()
        for score, parent, index in self._best_candidates(samples):
            if len(continuing) == width or (last and rank == width):
                break
            sample = samples[parent]
            assert sample.candidates
            token, logprobs = int(sample.candidates.ids[index]), sample.candidate_logprobs
            output = self._running[parent][1].fork()
            logprob = None if logprobs is None else float(logprobs[index])
            self._processor.append(output, token, logprob, sample.top_logprobs)
            if choice := output.constraint and output.constraint.text:
                if choice in chosen:  # the same choice, ended by another EOS token
                    continue
                chosen.add(choice)
            if not output.finish_reason:
                continuing.append((score, output, Extension(parent, token)))
            elif rank < width:
                self._finished.append((score / self._length**options.length_penalty, output))
            rank += 1

        self._finished.sort(key=lambda beam: (self._demotion(beam[1]), -beam[0]))
        del self._finished[width:]
        if not continuing or not self._can_improve(continuing[0][0]):
            if not self._finished:
                raise OptionError("the options ban every token, so no beam can finish")
            return []
        # Attention reads a shared page once for adjacent sequences.
        continuing.sort(key=lambda beam: beam[2].parent)
        self._running = [(score, output) for score, output, _ in continuing]
        return [extension for _, _, extension in continuing]

    def outputs(self) -> list[Output]:
        best = (self._finished or self._running)[: self._options.num_return_sequences]
        return [self._processor.result(output, score) for score, output in best]

    def _demotion(self, output: OutputState) -> int:
        """Ranks before the score: 1 if a constraint ended the output before min_new_tokens, 2 for
        an unfinished constraint, 3 for having no answer."""
        if output.finish_reason != "length":
            early = len(output.token_ids) <= self._options.min_new_tokens
            return int(early and output.token_ids[-1] in self._options.end_ids)
        if self._has_answer and not self._has_answer(self._processor.result(output)):
            return 3
        return 2 * (output.constraint is not None)

    def _best_candidates(self, samples: Sequence[SampleOutput]) -> Iterator[tuple[float, int, int]]:
        """Best first: each one's running score, its beam, and its index in that beam's top-k."""
        top_ks = [sample.candidates for sample in samples if sample.candidates]
        counts = np.array([len(top_k.ids) for top_k in top_ks])
        parents = np.repeat(np.arange(len(counts)), counts)
        so_far = np.array([score for score, _ in self._running], np.float32)[parents]
        keys = -(so_far + np.concatenate([top_k.keys for top_k in top_ks]))
        best = np.arange(len(keys))
        if len(keys) > self._candidates:
            best = np.sort(np.argpartition(keys, self._candidates - 1)[: self._candidates])
        # When sampling, the noise decides which candidates are kept, but not their order.
        scores = so_far[best] + np.concatenate([top_k.scores for top_k in top_ks])[best]
        order = np.argsort(-scores, kind="stable")
        best, scores = best[order], scores[order]
        ranks = best - (np.cumsum(counts) - counts)[parents[best]]
        return zip(scores.tolist(), parents[best].tolist(), ranks.tolist(), strict=True)

    def _can_improve(self, best_running: float) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        to_the_limit = options.early_stopping == "never" and options.length_penalty > 0
        length = self._processor.max_new_tokens if to_the_limit else self._length
        return bool(best_running / length**options.length_penalty > self._finished[-1][0])
