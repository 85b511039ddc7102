"""What a kernel may read besides its inputs: weights, the batch's layout and recurrent state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from unpad.graph import RecurrentState, Weight
from unpad.graph.ir import Op
from unpad.nn.packed_reference import checked_parents

T = TypeVar("T")


class Matrix(Protocol):
    """A weight matrix W, [outputs, inputs], in some storage format."""

    @property
    def nbytes(self) -> int: ...

    def matmul(self, x: Tensor) -> Tensor:
        """x W' for x [rows, inputs], in a new tensor of x's dtype."""


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def matmul(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


@dataclass
class Context:
    """For whole sequences, which start from empty state. The torch back end has a subclass."""

    weight: Callable[[Weight], Tensor]  # in transformers' shape
    tokens: Tensor  # one for each row of the op's output, like `positions`
    positions: Tensor
    offsets: Tensor  # [sequences + 1]: where each sequence starts among the batch's tokens
    training: bool
    # In a forest, `offsets` delimits segments, and each continues its parent. See packed.py.
    parents: Tensor | None = field(default=None, kw_only=True)

    def optional(self, weight: Weight | None) -> Tensor | None:
        return self.weight(weight) if weight else None

    def floats(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.tokens.device)

    def constant(self, op: Op, make: Callable[[], T]) -> T:
        """A value that depends only on the op and its weights. Inference keeps one for each op."""
        return make()

    def matrix(self, *weights: Weight) -> Matrix:
        """The weights' outputs, concatenated."""
        parts = [self.weight(w).T if w.transposed else self.weight(w) for w in weights]
        return DenseMatrix(torch.cat(parts))

    def experts(self, weight: Weight) -> Sequence[Matrix]:
        # Indexing in place of unbind would fill a gradient the size of all experts for each one.
        matrices = self.weight(weight).unbind()
        return [DenseMatrix(matrix.T if weight.transposed else matrix) for matrix in matrices]

    def rotary_positions(self) -> Tensor | None:
        """[rows, 3], unless all three are `positions`."""
        return None

    def image_rows(self) -> tuple[Tensor, Tensor] | None:
        """The image rows among the op's, and their features, if the batch has pictures."""
        return None

    def read_state(self, state: RecurrentState) -> Sequence[Tensor | int]:
        """Each sequence's state before its rows, read-only. Trailing padding rows have none.

        A forest gives its parents, whose final states `each_sequence` hands on.
        """
        if self.parents is not None:
            return checked_parents(self.parents, self.offsets)
        return [torch.zeros(state.shape, device=self.tokens.device)] * (len(self.offsets) - 1)

    def write_state(self, state: RecurrentState, finals: Sequence[Tensor]) -> None:
        """Keeps each sequence's state after its rows, if a later step may need it."""
