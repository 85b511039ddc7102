"""A workload: contenders that each yield samples of one quantity, and targets for the result."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks.workspace import Workspace


@dataclass(frozen=True)
class Setup:
    workspace: Workspace
    threads: int
    pairs: int
    text: Path | None = None
    chats: Path | None = None
    questions: Path | None = None
    clips: Path | None = None
    soak_seconds: int = 600


@dataclass(frozen=True)
class Sampler:
    sample: Callable[[], float]
    """Does the work once and returns the result, in the workload's unit. Idle between calls."""
    settings: str = ""
    beside: Mapping[str, list[float]] = field(default_factory=dict)
    """By the name of a workload in `Workload.beside`, a list to which each sample adds."""


Contender = Callable[[Setup], AbstractContextManager[Sampler]]
"""Loads and warms up on entry, so that every pair pays for neither."""

DataFlag = Literal["text", "questions", "clips"]
Resource = Literal["read", "int8", "bf16", "f32"]
Demand = Mapping[Resource, float]
"""Bytes read, or operations by type, that one unit of a rate (such as one token) needs."""


@dataclass(frozen=True)
class Target:
    measure: Literal["ratio", "share", "value"]
    bound: float
    at_most: bool = False
    peer: str | None = None
    """Whom a ratio is against; the best peer by default."""


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    ours: Contender
    peers: Mapping[str, Contender]
    targets: tuple[Target, ...] = ()
    demand: Callable[[Workspace], Demand] | None = None
    lower_is_better: bool = False
    timed: bool = True
    """False where a second sample would only repeat the first."""
    has_ratios: bool = True
    """False for a score that can be 0, which is only shown beside the peers'."""
    needs: DataFlag | None = None
    """The field of `Setup`, and the flag, without which it is skipped."""
    beside: tuple["Workload", ...] = ()
    """Other quantities that the same samples yield, each reported as a workload."""
