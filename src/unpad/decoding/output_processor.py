"""Shared by sampling and beam search: sampler parameters, stop conditions and detokenizing."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unpad.backends.base import SampleParams, TopK
from unpad.decoding.closing import Closable
from unpad.decoding.decoder_rules import DecoderRules
from unpad.decoding.options import GenerationOptions
from unpad.decoding.penalties import FixedBiases, Penalties, TokenCounts
from unpad.decoding.policy import Constraint
from unpad.decoding.results import FinishReason, Output
from unpad.decoding.thinking_budget import ThinkingBudget, start_budget
from unpad.ragged import indices
from unpad.text import Detokenizer, Tokenizer
from unpad.text.detokenizer import ChannelDetokenizer
from unpad.text.replies import ReplyFormat

_EVEN_ODDS = math.log(0.5)
_MASK = 2**64 - 1
_MIN_TEMPERATURE = 1e-6  # a lower one acts as greedy, and would overflow


@dataclass(slots=True)
class OutputState:
    """One output, while it is being generated."""

    detokenizer: Detokenizer | None
    constraint: Constraint | None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    counts: TokenCounts | None = None  # only with penalties; updated when params are made
    budget: ThinkingBudget | None = None  # None once it can have no more effect

    def fork(self) -> "OutputState":
        return OutputState(
            self.detokenizer and self.detokenizer.fork(),
            self.constraint,
            self.token_ids.copy(),
            self.logprobs.copy(),
            self.top_logprobs.copy(),
            self.finish_reason,
            self.counts and self.counts.copy(),
            self.budget,
        )

    def for_draft(self) -> "OutputState":
        """A copy of only what `OutputProcessor.params` reads."""
        tokens, counts = self.token_ids.copy(), self.counts and self.counts.copy()
        return OutputState(None, self.constraint, tokens, counts=counts, budget=self.budget)


class OutputProcessor:
    """Applies one request's generation options to its outputs."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        max_new_tokens: int,
        tokenizer: Tokenizer | None,
        constraint: Constraint | None,
        reply: ReplyFormat | None = None,
        rules: DecoderRules | None = None,
    ) -> None:
        self.options = options
        self.max_new_tokens = max_new_tokens
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._constraint = constraint
        self._end_ids = frozenset(options.end_ids)
        self._markers = reply.markers if reply else ()
        self._reasoning = reply.reasoning if reply else None
        self._channels = reply.channels if reply else None
        self._seed = int.from_bytes(os.urandom(8)) if options.seed is None else _mix(options.seed)
        self._biases = FixedBiases(options)
        self.penalties = Penalties(prompt, options) if Penalties.needed_by(options) else None
        self._budget: ThinkingBudget | None = None
        if tokenizer and options.max_thinking_tokens is not None and not rules:
            limit, constrained = options.max_thinking_tokens, constraint is not None
            self._budget = start_budget(limit, tokenizer, prompt, reply, constrained=constrained)
        self._forced: dict[int, int] = {}  # tokens, by their index in the output
        if rules and rules.first is not None:
            self._forced[0] = rules.first
        if rules and rules.last is not None and rules.last in self._end_ids and not constraint:
            self._forced[max_new_tokens - 1] = rules.last
        self._fixed_params: dict[str, Any] = {"renormalise": bool(rules and rules.renormalise)}
        if options.do_sample:
            self._fixed_params.update(
                temperature=max(options.temperature, _MIN_TEMPERATURE),
                top_k=options.top_k,
                top_p=options.top_p,
                min_p=options.min_p,
            )

    def begin(self, *, with_text: bool) -> OutputState:
        """Detokenizing token by token is slower, so only streams and what can stop early do it."""
        is_needed = with_text or self.options.stop or self._channels
        detokenizer = self._new_detokenizer() if is_needed else None
        return OutputState(detokenizer, self._constraint, budget=self._budget)

    def draw(self, sequence: int, position: int) -> float:
        """A uniform number in [0, 1) from a counter, so that batching cannot change it."""
        return (_mix(self._seed + (sequence << 32) + position) >> 11) * 2.0**-53

    def params(self, output: OutputState, sequence: int, **extra: Any) -> SampleParams:
        options, generated = self.options, output.token_ids
        if options.do_sample:
            extra["draw"] = self.draw(sequence, len(generated))
        extra["logprobs"] = options.logprobs
        forced = self._forced.get(len(generated), _closing_token(output))
        if forced is not None:  # it scores 0, in spite of bans
            extra |= {"allowed": indices([forced]), "renormalise": True}
            return SampleParams(**self._fixed_params | extra)
        allowed = output.constraint.allowed() if output.constraint else extra.get("allowed")
        extra["allowed"] = allowed
        if isinstance(output.constraint, Closable):  # which needs the likeliest token
            extra["logprobs"] = options.logprobs or 1
        biases = self._biases.at(len(generated), allowed)
        if output.budget and allowed is None and (banned := output.budget.banned) is not None:
            biases.append((indices([banned]), np.array([-np.inf])))
        if self.penalties:
            counts = output.counts = output.counts or TokenCounts()
            counts.update(generated)
            biases += self.penalties.biases(counts)
            if options.repetition_penalty != 1:
                extra["repeated"] = self.penalties.repeated(counts)
                extra["repetition_penalty"] = options.repetition_penalty
        if any(len(tokens) for tokens, _ in biases):
            extra["biased"] = np.concatenate([tokens for tokens, _ in biases])
            extra["biases"] = np.concatenate([it for _, it in biases], dtype=np.float32)
        return SampleParams(**self._fixed_params, **extra)

    def append(
        self,
        output: OutputState,
        token: int,
        logprob: float | None,
        top: TopK | None,
        after: Constraint | None = None,
    ) -> str:
        """Adds a token and checks the stop conditions. Returns the text that is now final.

        `after` is the constraint's state after the token, if the caller already has it.
        """
        forced = len(output.token_ids) in self._forced
        output.token_ids.append(token)
        if logprob is not None and (wanted := self.options.logprobs) is not None:
            output.logprobs.append(logprob)
            output.top_logprobs.append(top.as_dict() if top and wanted else {})
        if output.constraint and not forced:
            closes = self.closes(output, logprob, top)
            output.constraint = after or output.constraint.after(token)
            if closes and isinstance(output.constraint, Closable):
                output.constraint = output.constraint.close()
        output.budget = output.budget and output.budget.after(token)
        detokenizer, ended = output.detokenizer, token in self._end_ids
        text = detokenizer.push(token) if detokenizer and not ended else ""
        if (
            (ended and not (forced and len(output.token_ids) == self.max_new_tokens))
            or (detokenizer and detokenizer.stopped)
            or (output.constraint and output.constraint.complete)
        ):
            output.finish_reason = "stop"
        elif len(output.token_ids) >= self.max_new_tokens:
            output.finish_reason = "length"
        return text + detokenizer.finish() if detokenizer and output.finish_reason else text

    def closes(self, output: OutputState, logprob: float | None, top: TopK | None) -> bool:
        """Whether the next token, which has `logprob`, closes the output's constraint."""
        if not isinstance(output.constraint, Closable) or logprob is None or top is None:
            return False
        if _closing_token(output) is not None:
            return False
        if self.options.do_sample and self.options.top_k != 1:
            return logprob < _EVEN_ODDS
        return (allowed := output.constraint.allowed()) is not None and top.ids[0] not in allowed

    def result(self, output: OutputState, score: float | None = None) -> Output:
        text = output.constraint.text if output.constraint else None
        if text is None and output.detokenizer:
            text = output.detokenizer.text
        elif text is None and (detokenizer := self._new_detokenizer()):
            shown = (token for token in output.token_ids if token not in self._end_ids)
            text = "".join(map(detokenizer.push, shown)) + detokenizer.finish()
        with_logprobs = self.options.logprobs is not None
        return Output(
            text or "",
            output.token_ids,
            output.finish_reason or "length",
            score,
            output.logprobs if with_logprobs else None,
            output.top_logprobs if with_logprobs else None,
            stop_string=output.detokenizer.stop_string if output.detokenizer else None,
        )

    def _new_detokenizer(self) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        given = self._tokenizer, self._prompt, self.options.stop, self._markers
        if self._channels:
            return ChannelDetokenizer(*given, self._channels, self.options.ignore_eos)
        return Detokenizer(*given, self._reasoning)


def _closing_token(output: OutputState) -> int | None:
    """The token that the thinking budget forces next, unless the constraint bans it."""
    if not output.budget or (token := output.budget.forced) is None:
        return None
    allowed = output.constraint.allowed() if output.constraint else None
    return token if allowed is None or token in allowed else None


def _mix(value: int) -> int:
    """SplitMix64's output for the counter `value`."""
    value = (value + 1) * 0x9E3779B97F4A7C15 & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
