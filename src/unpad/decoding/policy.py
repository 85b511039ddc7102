"""What the engine asks of a way of decoding. A policy never sees pages or slots."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from unpad.backends.base import SampleOutput, SampleParams
from unpad.ragged import Indices


class Extension(NamedTuple):
    """A sequence of the next round: one of this round's, and its next token."""

    parent: int
    token: int


class Policy(Protocol):
    """Starts with one sequence, the prompt, and goes in rounds."""

    def readout(self, sequence: int) -> SampleParams:
        """What to read from the last token of one of this round's sequences."""

    def advance(self, readings: Sequence[SampleOutput]) -> list[Extension]:
        """The next round; none ends the request. A parent named twice forks, one left out ends."""


class Constraint(Protocol):
    """A place in a grammar or catalogue. It never changes, so sequences can share it."""

    def allowed(self) -> Indices | None:
        """The ids that may come next, ascending; None for any."""

    def after(self, token: int) -> "Constraint": ...

    @property
    def complete(self) -> bool:
        """Nothing may follow."""

    @property
    def text(self) -> str | None:
        """The output's exact text, if the constraint is complete and knows it."""
