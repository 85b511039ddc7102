"""A policy that only keeps each step's logits. The caller chooses the tokens."""

from collections.abc import Sequence

from unpad.arrays import Floats
from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.policy import Extension

KEEP_LOGITS = SampleParams(keep_logits=True, target=0)


class ExternalPolicy:
    def __init__(self) -> None:
        self.logits: list[Floats] = []

    def params(self, sequence: int) -> SampleParams:
        return KEEP_LOGITS

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        self.logits = [sample.logits for sample in samples if sample.logits is not None]
        return []
