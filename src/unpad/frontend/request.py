"""A checked request, and the task that makes one from a prompt."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from unpad.decoding.results import Piece
from unpad.engine import EngineRequest, Outcome
from unpad.frontend.prompts import TokenizedPrompt

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Request(Generic[T_co]):
    """Submit it once."""

    prompt: TokenizedPrompt
    spec: EngineRequest | None  # what the engine runs; None if the result needs no step
    result: Callable[[Outcome], T_co]
    pieces: deque[Piece] | None = None  # if it streams: the policy appends, and the handle takes

    def prompt_logprobs(self) -> list[tuple[float | None, dict[int, float]]]:
        """With Generate.prompt_logprobs, after prefill: for each token but the first, its
        log-probability and the top alternatives."""
        samples = self.spec.scorer.samples if self.spec and self.spec.scorer else []
        return [
            (it.logprob, it.top_logprobs.as_dict() if it.top_logprobs else {}) for it in samples
        ]


class Task(Protocol[T_co]):
    """What to compute for a prompt, with options that are checked once for a whole call."""

    def request(self, prompt: TokenizedPrompt) -> Request[T_co]: ...
