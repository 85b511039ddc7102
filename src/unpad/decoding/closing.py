"""A schema's two grammars: an open one that takes any valid answer, and a closed one that finishes.

A model's own valid answer must keep its order of keys, and its undeclared keys. But with that
freedom a weak model invents keys until its tokens run out. So an output changes to the closed
grammar once it is no longer the model's own: when the likeliest token is banned, or a sampled token
had less than even odds. There, required keys keep the schema's order and come before undeclared
ones, which an object with `properties` has only if the schema mentions them.
"""

from dataclasses import dataclass

from unpad.decoding.policy import Constraint
from unpad.errors import OptionError
from unpad.ragged import Indices


@dataclass(frozen=True, slots=True)
class Closable:
    """Acts as `open`, and keeps `closed` in step with it."""

    open: Constraint
    closed: Constraint

    text = None

    @property
    def complete(self) -> bool:
        return self.open.complete

    def allowed(self) -> Indices | None:
        return self.open.allowed()

    def after(self, token: int) -> "Closable":
        return Closable(self.open.after(token), self.closed.after(token))

    def close(self) -> Constraint:
        try:
            self.closed.allowed()
        except OptionError:  # the output already breaks it
            return self.open
        return self.closed
