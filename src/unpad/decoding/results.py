"""What requests return."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt, taken from the prefix cache
    completion_tokens: int  # over all outputs


@dataclass(frozen=True)
class Output:
    text: str  # without the EOS token or the stop string
    token_ids: list[int]  # with the EOS token, if one was produced
    finish_reason: FinishReason
    score: float | None = None  # for beams, transformers' sequences_scores
    # With logprobs=: each token's log-probability under the model, before penalties, temperature
    # and filters, and at each position the likeliest ids with theirs.
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    # From a chat, where `text` holds neither. Calls have OpenAI's shape, with JSON `arguments`.
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def as_piece(self, index: int) -> "Piece":
        return Piece(
            self.text,
            self.token_ids,
            index,
            self.finish_reason,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            reasoning=self.reasoning or "",
            tool_calls=[{"index": place, **call} for place, call in enumerate(self.tool_calls)],
        )


@dataclass(frozen=True)
class Result:
    outputs: list[Output]  # best first
    usage: Usage

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.outputs[0].finish_reason


@dataclass(frozen=True, slots=True)
class Piece:
    """What an output gained in one step. Text can lag its tokens, and so be empty."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    index: int = 0  # which output
    finish_reason: FinishReason | None = None  # on an output's last piece
    usage: Usage | None = None  # on the request's last piece
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    reasoning: str = ""
    # As OpenAI streams them: the first entry of an `index` names the call, the rest add arguments.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Classification:
    label: str
    confidence: float
    probabilities: dict[str, float]  # in the labels' order; they sum to 1
    usage: Usage
