"""Forests of shared prefixes against float64 definitions that see one sequence at a time."""

import random
from contextlib import ExitStack

import pytest

from tests.support.packed import assert_near, random_parents, with_gradients
from tests.support.packed_cases import LENGTHS, SEQUENCE_CASES
from unpad.nn import ops

each_op = pytest.mark.parametrize("kind", SEQUENCE_CASES)


def random_forest(kind, seed):
    """Even seeds have many segments shorter than a convolution, and odd ones a few longer."""
    draw = random.Random(seed)
    lengths = draw.choices(LENGTHS[:-1], k=5) if seed % 2 else draw.choices(LENGTHS[:5], k=10)
    return kind.forest(seed, lengths, random_parents(draw, len(lengths)))


def without_kernels():
    stack = ExitStack()
    for name in ops.SIGNATURES:
        for op in getattr(ops, name), getattr(ops, f"{name}_backward"):
            stack.enter_context(op.set_kernel_enabled("cpu", False))
    return stack


@each_op
@pytest.mark.parametrize("seed", range(8))
def test_a_forest_equals_its_sequences(kind, seed):
    case = random_forest(kind, seed)
    expected = with_gradients(case.run_alone(), case.leaves)
    assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)
    with without_kernels():
        assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)
