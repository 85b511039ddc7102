"""Decoding by the caller's own loop, which sees every logit and picks every token.

Requests pause after each step, and the loop runs on the caller's thread. So it may be slow, raise,
or call the model, without delaying other requests.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unpad.arrays import Floats
from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.policy import Extension
from unpad.decoding.prompt_scorer import KEEP_LOGITS
from unpad.engine import EngineRequest
from unpad.frontend.client import Client
from unpad.frontend.handle import Handle
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.request import Request


class ExternalPolicy:
    """Keeps each step's logits, and chooses no token."""

    logits: list[Floats]

    def params(self, sequence: int) -> SampleParams:
        return KEEP_LOGITS

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        self.logits = [sample.logits for sample in samples if sample.logits is not None]
        return []


@dataclass(frozen=True)
class StepByStep:
    """A task whose request pauses after each step, with its sequences' logits as the result."""

    client: Client
    new_tokens: int
    width: int

    def request(self, prompt: TokenizedPrompt) -> Request[list[Floats]]:
        self.client.capacity.token_limit(len(prompt.ids), self.width, self.new_tokens)
        policy = ExternalPolicy()
        spec = EngineRequest(prompt.ids, policy, width=self.width, resumable=True)
        return Request(prompt, spec, lambda _: policy.logits)


class ExternalLoop:
    """Shows each StepByStep request as `width` rows. Rows with equal tokens share a sequence."""

    def __init__(self, handle: Handle[list[Floats]], width: int) -> None:
        self._handle = handle
        # Each row's request, and its sequence in that request.
        self._rows = [(request, 0) for request in sorted(handle.pending) for _ in range(width)]

    def logits(self) -> Floats:
        """Waits for the current step: [rows, vocabulary]."""
        logits = self._handle.results()
        return np.stack([logits[request][sequence] for request, sequence in self._rows])

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Row r becomes row `parents[r]`, of the same request, followed by `tokens[r]`."""
        wanted = [(*self._rows[row], token) for row, token in zip(parents, tokens, strict=True)]
        extensions: dict[int, list[Extension]] = {}
        rows = {}
        # Sorted, since attention reads a shared page once for adjacent sequences.
        for request, parent, token in sorted(set(wanted)):
            own = extensions.setdefault(request, [])
            rows[request, parent, token] = request, len(own)
            own.append(Extension(parent, token))
        self._rows = [rows[row] for row in wanted]
        self._handle.resume(extensions)
