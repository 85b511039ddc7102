"""Decides nothing: a round's logits go to the caller, who chooses the next round."""

from collections.abc import Sequence

from unpad.arrays import Floats
from unpad.backends.base import Reading, Readout
from unpad.decoding.policy import Move

_KEEP_LOGITS = Readout(keep_logits=True, target=0)


class HandingOver:
    def __init__(self) -> None:
        self.logits: list[Floats] = []

    def readout(self, sequence: int) -> Readout:
        return _KEEP_LOGITS

    def advance(self, readings: Sequence[Reading]) -> list[Move]:
        self.logits = [reading.logits for reading in readings if reading.logits is not None]
        return []
