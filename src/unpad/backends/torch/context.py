"""The kernels' view of one step of the torch back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unpad.backends.torch.communicator import Communicator
from unpad.backends.torch.pools import Pools
from unpad.backends.torch.steps import RowSet, Step
from unpad.backends.torch.weights import Weights
from unpad.graph import RecurrentState, Rows, Weight
from unpad.graph.ir import Op
from unpad.nn.context import Context, Matrix, T
from unpad.ragged import NOWHERE


@dataclass
class StepContext(Context):
    step: Step
    row_kind: Rows  # of the op's output
    weights: Weights
    pools: Pools
    comm: Communicator | None
    processors: int  # the GPU's streaming multiprocessors
    constants: dict[int, Any]  # by id(op); they outlive the step

    @property
    def rows(self) -> RowSet:
        return self.step.rows[self.row_kind]

    def constant(self, op: Op, make: Callable[[], T]) -> T:
        # A step runs once before it is captured, so `make` never runs inside a CUDA graph.
        if id(op) not in self.constants:
            self.constants[id(op)] = make()
        return self.constants[id(op)]  # type: ignore[no-any-return]

    def matrix(self, *weights: Weight) -> Matrix:
        return self.weights.matrices[weights]

    def experts(self, weight: Weight) -> Sequence[Matrix]:
        return self.weights.experts[weight]

    def rotary_positions(self) -> Tensor | None:
        return self.rows.rotary

    def image_rows(self) -> tuple[Tensor, Tensor] | None:
        return self.rows.images

    def read_state(self, state: RecurrentState) -> Sequence[Tensor]:
        slots, sources = self.pools.states[state], self.step.sources[self.step.targets != NOWHERE]
        return [torch.zeros_like(slots[0]) if s == NOWHERE else slots[s] for s in sources.tolist()]

    def write_state(self, state: RecurrentState, finals: Sequence[Tensor]) -> None:
        for target, final in zip(self.step.targets.tolist(), finals, strict=False):
            self.pools.states[state][target] = final.reshape(state.shape)
