import numpy as np
import pytest

from tests.support.graphs import LOGITS, Bench, random_blocks
from unpad.backends.base import NOT_FINITE

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS = 300


def experts(
    width,
    hidden,
    count,
    active,
    *,
    dtype="f32",
    normalise=True,
    edit=None,
    routing=(),
    form=(),
    **arguments,
):
    generator, bench = np.random.default_rng(0), Bench()
    x, scores = generator.standard_normal((ROWS, width)), generator.standard_normal((ROWS, count))
    scores[:, 1] += 3  # one expert takes most rows, and another none
    scores[:, 2] -= 9
    if edit:
        edit(scores)
    up = ("gate_up_proj", 2 * hidden) if dict(form).get("gated", True) else ("up_proj", hidden)
    for name, rows, columns in ((*up, width), ("down_proj", width, hidden)):
        if dtype == "f32":
            values = generator.standard_normal((count * rows, columns)) / columns**0.5
        else:
            values = random_blocks(dtype, count * rows, columns, generator)
        bench.set(f"experts.{name}", values, dtype)
        bench.set(f"experts.{name}_bias", generator.standard_normal((count, rows)))
    bench.set("bias", generator.uniform(-0.5, 0.5, count))
    bench.set("scale", generator.uniform(0.5, 2, count))
    routes = bench.g.route(
        bench.input("scores", scores), active, normalise=normalise, scale="scale", **dict(routing)
    )
    form = {"function": "silu", **dict(form)}
    output = bench.g.experts("experts", bench.input("x", x), routes, count, hidden, **form)
    return bench.start(output, rows=ROWS, **arguments)


GROUPED = dict(function="sigmoid", bias="bias", groups=3, active_groups=2, factor=2.5)
CLAMPED = dict(interleaved=True, transposed=True, bias=True, clamp=(1.702, 1.5))
SHAPES = [
    dict(width=33, hidden=5, count=3, active=3),
    dict(width=70, hidden=100, count=40, active=8, normalise=False),
    dict(width=600, hidden=16, count=4, active=1),
    dict(width=256, hidden=256, count=4, active=2, dtype="q4_k"),
    dict(width=40, hidden=21, count=12, active=3, routing=GROUPED, form=CLAMPED),
    dict(width=64, hidden=64, count=4, active=2, dtype="q8_0", form=dict(bias=True)),
    dict(
        width=600,
        hidden=45,
        count=5,
        active=2,
        normalise=False,
        routing=dict(function="sigmoid"),
        form=dict(gated=False, function="relu2", bias=True),
    ),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_experts_match_the_reference_with_the_same_bits_in_any_batch(shape):
    bench = experts(**shape)
    whole, expected = bench.step([range(ROWS)]), bench.reference([list(range(ROWS))])
    error = np.linalg.norm(whole - expected) / np.linalg.norm(expected)
    assert error < (0.05 if "dtype" in shape else 1e-5)
    shared = experts(**shape, threads=3)
    for rows in (range(1), range(5, 9), range(16), range(17), range(100, 229)):
        assert np.array_equal(shared.step([rows]), whole[rows])


@pytest.mark.parametrize("routing", [{}, dict(GROUPED, bias=None)])
def test_the_lowest_ids_win_a_tie(routing):
    bench = experts(8, 8, 6, 2, routing=routing, edit=lambda scores: scores.round(out=scores))
    np.testing.assert_allclose(
        bench.step([range(60)]), bench.reference([list(range(60))]), atol=1e-5
    )


@pytest.mark.parametrize("options", [{}, dict(normalise=False), dict(routing=GROUPED)])
@pytest.mark.parametrize("expert", [0, 5])
def test_a_nan_score_affects_only_its_own_row(options, expert):
    def spoil(scores):
        scores[3, expert] = np.nan

    bench = experts(8, 8, 6, 2, edit=spoil, **options)
    samples = bench.step([range(9)], params=[LOGITS] * 9)
    assert [row for row, sample in enumerate(samples) if sample.token == NOT_FINITE] == [3]
