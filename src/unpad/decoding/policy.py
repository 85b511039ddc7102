"""The interfaces of a decoding method and of a constraint. Neither sees the KV cache."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from unpad.backends.base import SampleOutput, SampleParams
from unpad.ragged import Indices


class Extension(NamedTuple):
    """A sequence of the next step: one of this step's sequences, and its next token."""

    parent: int
    token: int


class Policy(Protocol):
    """A decoding method, for one request. It starts with one sequence: the prompt."""

    def params(self, sequence: int) -> SampleParams:
        """How to sample the next token of one of the current sequences."""

    def advance(self, samples: Sequence[SampleOutput]) -> list[Extension]:
        """Takes each sequence's sample, and returns the next sequences; none ends the request.

        A parent that is named twice forks, and one that is left out ends.
        """


class Constraint(Protocol):
    """A state of a grammar or choice trie. It is immutable, so sequences can share it."""

    def allowed(self) -> Indices | None:
        """The ids that may come next, ascending; None for any."""

    def after(self, token: int) -> "Constraint": ...

    @property
    def complete(self) -> bool:
        """Whether no token may follow."""

    @property
    def text(self) -> str | None:
        """The output's exact text, if the constraint is complete and knows it."""
