"""What sampling and beam search share: an output under way, and the rules for its next token."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unpad.backends.base import SampleParams, TopK
from unpad.decoding.options import GenerationOptions
from unpad.decoding.penalties import Penalties, TokenCounts
from unpad.decoding.policy import Constraint
from unpad.decoding.results import FinishReason, Output
from unpad.ragged import indices
from unpad.text import Detokenizer, Tokenizer

_MASK = 2**64 - 1
_COLDEST = 1e-6  # any colder is greedy anyway, and would overflow


@dataclass(slots=True)
class OutputState:
    """One output so far."""

    stream: Detokenizer | None
    constraint: Constraint | None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    tally: TokenCounts | None = None  # with penalties; it may lag behind the tokens

    def fork(self) -> "OutputState":
        return OutputState(
            self.stream and self.stream.fork(),
            self.constraint,
            self.token_ids.copy(),
            self.logprobs.copy(),
            self.top_logprobs.copy(),
            self.finish_reason,
            self.tally and self.tally.copy(),
        )

    def for_guessing(self) -> "OutputState":
        """A copy of only what the rules for the next token read."""
        tally = self.tally and self.tally.copy()
        return OutputState(None, self.constraint, self.token_ids.copy(), tally=tally)


class OutputProcessor:
    """One request's rules."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        max_new_tokens: int,
        tokenizer: Tokenizer | None,
        constraint: Constraint | None,
        markers: Sequence[str] = (),
    ) -> None:
        self.options = options
        self.max_new_tokens = max_new_tokens
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._constraint = constraint
        self._markers = markers
        self._end_ids = options.end_ids
        self._seed = int.from_bytes(os.urandom(8)) if options.seed is None else _mix(options.seed)
        self.penalties = Penalties(prompt, options) if Penalties.are_in(options) else None
        self._settings: dict[str, Any] = {"logprobs": options.logprobs}
        if options.do_sample:
            self._settings.update(
                temperature=max(options.temperature, _COLDEST),
                top_k=options.top_k,
                top_p=options.top_p,
                min_p=options.min_p,
            )

    def begin(self, *, with_text: bool) -> OutputState:
        """Text costs time at every token, so a passage has it only if it is needed as it goes."""
        return OutputState(
            self._new_stream() if with_text or self.options.stop else None, self._constraint
        )

    def draw(self, sequence: int, position: int) -> float:
        """A number in [0, 1) that nothing but the seed and the arguments decides."""
        return (_mix(self._seed + (sequence << 32) + position) >> 11) * 2.0**-53

    def readout(self, passage: OutputState, sequence: int, **extra: Any) -> SampleParams:
        options, written = self.options, passage.token_ids
        if options.do_sample:
            extra["draw"] = self.draw(sequence, len(written))
        fixed = list(options.logit_bias.items()) if options.logit_bias else []
        if len(written) < options.min_new_tokens:
            fixed += [(token, -math.inf) for token in self._end_ids]
        biases = []
        if fixed:
            biases.append((indices(token for token, _ in fixed), np.array([it for _, it in fixed])))
        if self.penalties:
            tally = passage.tally = passage.tally or TokenCounts()
            tally.follow(written)
            biases += self.penalties.biases(tally)
            if options.repetition_penalty != 1:
                extra["repeated"] = self.penalties.repeated(tally)
                extra["repetition_penalty"] = options.repetition_penalty
        if any(len(tokens) for tokens, _ in biases):
            extra["biased"] = np.concatenate([tokens for tokens, _ in biases])
            extra["biases"] = np.concatenate([it for _, it in biases], dtype=np.float32)
        if passage.constraint:
            extra["allowed"] = passage.constraint.allowed()
        return SampleParams(**self._settings, **extra)

    def append(
        self,
        passage: OutputState,
        token: int,
        logprob: float | None,
        likeliest: TopK | None,
        after: Constraint | None = None,
    ) -> str:
        """Adds a token, finishing the passage if it ends there. Returns the text that it frees.

        `after` is the constraint that follows the token, if that has been worked out already.
        """
        passage.token_ids.append(token)
        if logprob is not None:
            passage.logprobs.append(logprob)
            pairs = (likeliest.ids.tolist(), likeliest.scores.tolist()) if likeliest else ([], [])
            passage.top_logprobs.append(dict(zip(*pairs, strict=True)))
        if passage.constraint:
            passage.constraint = after or passage.constraint.after(token)
        stream, ended = passage.stream, token in self._end_ids
        text = stream.push(token) if stream and not ended else ""
        if (
            ended
            or (stream and stream.stopped)
            or (passage.constraint and passage.constraint.complete)
        ):
            passage.finish_reason = "stop"
        elif len(passage.token_ids) >= self.max_new_tokens:
            passage.finish_reason = "length"
        return text + stream.finish() if stream and passage.finish_reason else text

    def output(self, passage: OutputState, score: float | None = None) -> Output:
        text = passage.constraint.text if passage.constraint else None
        if text is None and passage.stream:
            text = passage.stream.text
        elif text is None and (stream := self._new_stream()):
            shown = (token for token in passage.token_ids if token not in self._end_ids)
            text = "".join(map(stream.push, shown)) + stream.finish()
        listed = self.options.logprobs is not None
        return Output(
            text or "",
            passage.token_ids,
            passage.finish_reason or "length",
            score,
            passage.logprobs if listed else None,
            passage.top_logprobs if listed else None,
        )

    def _new_stream(self) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(self._tokenizer, self._prompt, self.options.stop, self._markers)


def _mix(value: int) -> int:
    """SplitMix64's output for the counter `value`."""
    value = (value + 1) * 0x9E3779B97F4A7C15 & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
