"""Decides nothing: a round's logits go to the caller, who chooses the next round."""

from collections.abc import Sequence

from unpad.arrays import Floats
from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.policy import Extension

_KEEP_LOGITS = SampleParams(keep_logits=True, target=0)


class ExternalPolicy:
    def __init__(self) -> None:
        self.logits: list[Floats] = []

    def readout(self, sequence: int) -> SampleParams:
        return _KEEP_LOGITS

    def advance(self, readings: Sequence[SampleOutput]) -> list[Extension]:
        self.logits = [reading.logits for reading in readings if reading.logits is not None]
        return []
