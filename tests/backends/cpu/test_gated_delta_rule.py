from itertools import pairwise

import numpy as np
import pytest

from tests.support.graphs import Bench

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS = 120


def gated_delta_rule(key_heads, heads, key_size, size, *, tiled=False, **arguments):
    generator, bench = np.random.default_rng(0), Bench()
    widths = key_heads * key_size, key_heads * key_size, heads * size, heads, heads
    tables = [generator.standard_normal((ROWS, width)) for width in widths]
    tables[1][7] = 0  # a key whose norm is zero
    tables[3][50] = 300  # a decay that erases the whole state
    inputs = (bench.input(name, table) for name, table in zip("qkvab", tables, strict=True))
    bench.set("A_log", generator.uniform(-4, 0, heads))
    bench.set("dt_bias", generator.standard_normal(heads))
    return bench.start(bench.g.gated_delta_rule(*inputs, key_size, tiled=tiled), **arguments)


SHAPES = [
    dict(key_heads=1, heads=1, key_size=1, size=1),
    dict(key_heads=2, heads=6, key_size=13, size=37),
    dict(key_heads=2, heads=6, key_size=16, size=8, tiled=True),
    dict(key_heads=1, heads=2, key_size=128, size=128),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_scan_matches_the_reference(shape):
    sequences = [list(range(97)), [97], list(range(98, ROWS))]
    bench = gated_delta_rule(**shape)
    np.testing.assert_allclose(bench.step(sequences), bench.reference(sequences), atol=2e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_and_threads_change_no_bit(shape):
    whole, bench = (
        gated_delta_rule(**shape).step([range(ROWS)]),
        gated_delta_rule(**shape, threads=3),
    )
    state = bench.store.new()
    edges = pairwise([0, 1, 2, 35, 67, 68, 99, ROWS])
    assert np.array_equal(np.concatenate([bench.step([range(*e)], [state]) for e in edges]), whole)
