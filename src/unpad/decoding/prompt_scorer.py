"""Collects logits or log-probabilities at a prompt's own positions."""

from collections.abc import Callable
from dataclasses import dataclass, field

from unpad.backends.base import SampleOutput, SampleParams

NO_SAMPLE = SampleParams(target=0)  # with a target, no token is sampled
KEEP_LOGITS = SampleParams(keep_logits=True, target=0)


@dataclass(eq=False)
class PromptScorer:
    positions: int  # it wants the first this many
    params_at: Callable[[int], SampleParams]
    samples: list[SampleOutput] = field(default_factory=list)  # appended by the scheduler

    @classmethod
    def of_next_tokens(cls, prompt: list[int], top: int) -> "PromptScorer":
        """Scores each token but the first, and lists `top` alternatives to it."""
        return cls(len(prompt) - 1, lambda at: SampleParams(logprobs=top, target=prompt[at + 1]))

    @property
    def done(self) -> bool:
        return len(self.samples) == self.positions

    def params(self, stop: int) -> list[SampleParams]:
        """For the positions before `stop` that have no sample yet."""
        return [self.params_at(at) for at in range(len(self.samples), min(stop, self.positions))]
