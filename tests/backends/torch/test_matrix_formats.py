"""A new weight format for the torch back end is one Matrix class."""

import numpy as np
import pytest
import torch

from tests.support.op_graphs import SMALL, model_of, run_steps
from unpad.backends.torch import rank
from unpad.backends.torch.weights import Weights


class Int8Matrix:
    """One scale for each output."""

    def __init__(self, dense):
        self.scales = dense.abs().amax(1) / 127
        self.values = (dense / self.scales[:, None]).round().to(torch.int8)
        self.nbytes = self.values.nbytes + self.scales.nbytes

    def matmul(self, x):
        return x @ self.values.T.to(x.dtype) * self.scales


def on_the_int8_grid(source):
    """So that quantising loses nothing, and the float32 reference is the exact answer."""

    def rounded(values):
        matrix = Int8Matrix(torch.tensor(values).flatten(0, -2))
        return (matrix.values * matrix.scales[:, None]).view(values.shape).numpy()

    return source.with_values(rounded) if source.weight.is_matrix else source


@pytest.mark.parametrize("name", ["attention", "norms-and-gates", "experts"])
@pytest.mark.parametrize("triton", [False, True])
def test_projections_experts_and_the_head_run_in_a_new_format(name, triton, monkeypatch, request):
    model, loaded = model_of(SMALL[name]), []
    model.weights.update({w: on_the_int8_grid(source) for w, source in model.weights.items()})

    def load(*arguments, **keywords):
        loaded.append(Weights(*arguments, **keywords, matrix_format=Int8Matrix))
        return loaded[0]

    monkeypatch.setattr(rank, "Weights", load)
    # The experts' reference, which a new format falls back to, cannot be captured.
    options = dict(request.getfixturevalue("triton_device"), max_graphs=0) if triton else {}
    np.testing.assert_allclose(*run_steps(model, 9, **options), atol=1e-4)
    weights = loaded[0]
    held = [*weights.matrices.values(), *(m for each in weights.experts.values() for m in each)]
    assert sum(not isinstance(matrix, Int8Matrix) for matrix in held) == 1
    assert [weight.name for weight in weights.tensors if weight.is_matrix] == ["embed.weight"]
