"""Greedy decoding and sampling. Several samples fork from one pass over the prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.output_processor import OutputProcessor
from unpad.decoding.policy import Constraint, Extension
from unpad.decoding.results import Output, Piece
from unpad.errors import OptionError, UnpadError


class DraftOutput:
    """An output extended by draft tokens, with the sampler's parameters at each position."""

    def __init__(self, policy: "Sampling", index: int, first: SampleParams) -> None:
        self._policy, self._processor, self._index = policy, policy._processor, index
        self._extended = policy._outputs[index].for_draft()
        self._constraints: list[Constraint | None] = []
        self.tokens: list[int] = []
        self.params = [first]  # before each draft token, and after the last

    @property
    def room(self) -> int:
        return self._processor.max_new_tokens - len(self._extended.token_ids) - 1

    def push(self, token: int) -> bool:
        """Adds a draft token, unless it is banned, or would end the output and so needs no row."""
        extended = self._extended
        if token < 0 or not self.room or token in self._processor.options.end_ids:
            return False
        if (allowed := self.params[-1].allowed) is not None and token not in allowed:
            return False
        if constraint := extended.constraint:
            try:
                constraint = constraint.after(token)
                constraint.allowed()
            except UnpadError:  # raised again if the model does sample this token
                return False
            if constraint.complete:
                return False
        extended.constraint = constraint
        extended.budget = extended.budget and extended.budget.after(token)
        extended.token_ids.append(token)
        self._constraints.append(constraint)
        self.tokens.append(token)
        self.params.append(self._processor.params(extended, self._index))
        return True

    def accept(self, position: int, sample: SampleOutput) -> bool:
        """Appends a draft token to the real output if it was sampled. True if that goes on."""
        output = self._policy._outputs[self._index]
        if self._processor.closes(output, sample.logprob, sample.top_logprobs):
            return False  # the later positions were sampled under the open constraint
        agrees = sample.token == self.tokens[position]
        return agrees and self._policy._append(self._index, sample, self._constraints[position])


class Sampling:
    def __init__(
        self, processor: OutputProcessor, on_piece: Callable[[Piece], None] | None = None
    ) -> None:
        self._processor = processor
        self._on_piece = on_piece
        first = processor.begin(with_text=on_piece is not None)
        self._outputs = [first, *(first.fork() for _ in range(processor.options.width - 1))]
        self._active = list(range(len(self._outputs)))  # each sequence's output
        self._first_step = len(self._outputs) > 1

    def params(self, sequence: int) -> SampleParams:
        index = self._active[sequence]
        if self._first_step:
            draws = np.array([self._processor.draw(sample, 0) for sample in self._active])
            return self._processor.params(self._outputs[0], 0, draws=draws)
        return self._processor.params(self._outputs[index], index)

    def params_after_next(self, sequence: int) -> SampleParams | None:
        """For overlap: the params of the token after the next. None if they depend on the next."""
        index = self._active[sequence]
        output = self._outputs[index]
        if (
            len(output.token_ids) + 1 >= self._processor.max_new_tokens
            or output.constraint
            or (output.budget and output.budget.left < 2)
            or self._processor.penalties
        ):
            return None
        return self._processor.params(replace(output, token_ids=[*output.token_ids, 0]), index)

    def draft_room(self, sequence: int) -> int:
        """The longest useful draft. The output's last token needs no row."""
        output = self._outputs[self._active[sequence]]
        return self._processor.max_new_tokens - len(output.token_ids) - 1

    def start_draft(self, sequence: int, first: SampleParams) -> DraftOutput:
        return DraftOutput(self, self._active[sequence], first)

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        extensions, active = [], []
        for sequence, index in enumerate(self._active):
            parent = 0 if self._first_step else sequence
            sample = samples[parent]
            if self._first_step and sample.candidates:  # one independent draw for each output
                if index >= len(sample.candidates.ids) or sample.candidates.ids[index] < 0:
                    raise OptionError("the options ban every token that could come next")
                logprobs = sample.candidate_logprobs
                logprob = sample.logprob if logprobs is None else float(logprobs[index])
                sample = replace(sample, token=int(sample.candidates.ids[index]), logprob=logprob)
            stopped = self._outputs[index].finish_reason  # by an accepted draft token
            if not stopped and self._append(index, sample):
                extensions.append(Extension(parent, sample.token))
                active.append(index)
        self._active, self._first_step = active, False
        return extensions

    def outputs(self) -> list[Output]:
        return [self._processor.result(output) for output in self._outputs]

    def _append(self, index: int, sample: SampleOutput, after: Constraint | None = None) -> bool:
        """True if the output goes on."""
        output, token = self._outputs[index], sample.token
        text = self._processor.append(output, token, sample.logprob, sample.top_logprobs, after)
        if self._on_piece:
            logprobs = output.logprobs[-1:] or None, output.top_logprobs[-1:] or None
            self._on_piece(Piece(text, [token], index, output.finish_reason, None, *logprobs))
        return not output.finish_reason
