import numpy as np
import pytest

from tests.backends.cpu.test_attention import CACHES
from tests.support.graphs import LOGITS, Bench, random_blocks

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS = 620
SHAPES = [
    dict(heads=5, rank=21, plain=7, rotary=6, value=9),
    dict(heads=20, rank=96, plain=32, rotary=34, value=4, split=True, interleaved=False),
    dict(heads=150, rank=32, plain=2, rotary=2, value=1),
]


def latent(
    heads,
    rank,
    plain,
    rotary,
    value,
    *,
    split=False,
    interleaved=True,
    stored="f32",
    fill=None,
    **options,
):
    generator, bench = np.random.default_rng(0), Bench()
    tables = [
        generator.standard_normal((ROWS, n)) for n in (heads * (plain + rotary), rank, rotary)
    ]
    if fill:
        fill(*tables)
    shapes = (
        dict(k_b=(rank, plain), v_b=(value, rank)) if split else dict(kv_b=(plain + value, rank))
    )
    for name, (rows, columns) in shapes.items():
        if stored == "f32":
            values = generator.standard_normal((heads * rows, columns)) / rank**0.5
        else:
            values = random_blocks(stored, heads * rows, columns, generator)
        bench.set(f"{name}_proj.weight", values, stored)
    attended = bench.g.latent_attention(
        *(bench.input(name, table) for name, table in zip("qck", tables, strict=True)),
        bench.g.rotary_angles([0.7**index for index in range(rotary // 2)], 1.1),
        heads=heads,
        value_size=value,
        scale=(plain + rotary) ** -0.5 * (1 if stored == "f32" else 0.05),
        interleaved=interleaved,
        split=split,
    )
    return bench.start(attended, rows=ROWS, **options)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_latent_attention_matches_the_reference(shape):
    sequences = [range(300), range(300, 301), range(301, 340)]
    exact = latent(**shape)
    expected = exact.reference([list(sequence) for sequence in sequences])
    np.testing.assert_allclose(exact.step(sequences), expected, atol=2e-5)
    for cache, tolerance in zip(CACHES, (1e-3, 1e-3, 1.5e-2), strict=True):
        assert relative_error(latent(**shape, **cache).step(sequences), expected) < tolerance


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_chunks_threads_and_shared_pages_change_no_bit(shape, cache):
    whole, bench = latent(**shape, **cache), latent(**shape, **cache, threads=3)
    prefix = bench.store.new()
    parts = [bench.step([range(*edges)], [prefix]) for edges in [(0, 255), (255, 257), (257, 319)]]
    assert np.array_equal(np.concatenate(parts), whole.step([range(319)]))

    forks, endings = [bench.store.fork(prefix) for _ in range(2)], [[601], [602, 603]]
    bench.step(endings, forks)
    for row, own in zip(bench.step([[610]] * 2, forks), endings, strict=True):
        assert np.array_equal(row, whole.step([[*range(319), *own, 610]])[-1])


@pytest.mark.parametrize("split", [False, True])
def test_quantised_maps_stay_small_and_close(split):
    shape = dict(heads=3, rank=128, plain=64, rotary=8, value=64, split=split)
    exact = latent(**shape)
    for options in (dict(stored="q4_0"), dict(quant="q4_0")):
        bench = latent(**shape, **options)
        assert relative_error(bench.step([range(70)]), bench.reference([list(range(70))])) < 0.03
    saved = (
        exact.backend.footprint.weights - latent(**shape, stored="q4_0").backend.footprint.weights
    )
    assert saved > 0.7 * 4 * 3 * 128 * 128


@pytest.mark.parametrize(("cache", "size"), list(zip(CACHES, (2, 2, 1.125), strict=True)))
def test_a_page_holds_each_latent_and_rotary_key_once(cache, size):
    (page_bytes,) = latent(2, 512, 8, 64, 8, **cache).backend.footprint.page_bytes
    assert 0 <= page_bytes / 32 - 576 * size <= 4


def test_a_large_rotary_key_costs_a_small_latent_no_accuracy():
    def fill(q, c, k):
        q[:, :32] *= 30
        q[:, 32:] /= 300
        c /= 30
        k *= 300

    shape = dict(heads=1, rank=128, plain=32, rotary=16, value=32, fill=fill)
    bench = latent(**shape, **CACHES[0])
    assert relative_error(bench.step([range(300)]), bench.reference([list(range(300))])) < 1e-3


def test_the_largest_products_overflow_no_sum():
    def fill(q, c, k):
        q[:], c[:], k[:] = 1, 40, 0

    bench = latent(2, 512, 8, 64, 8, fill=fill, **CACHES[0])
    assert relative_error(bench.step([range(300)]), bench.reference([list(range(300))])) < 1e-3


@pytest.mark.parametrize("cache", [dict(kv_dtype="float32"), *CACHES])
def test_nan_left_in_a_freed_page_affects_no_later_sequence(cache):
    def fill(q, c, k):
        c[0], k[0] = np.nan, np.nan

    bench, fresh = (latent(**SHAPES[0], fill=fill, pages=2, **cache) for _ in range(2))
    poisoned = bench.store.new()
    samples = bench.step([[0] * 64], [poisoned], [LOGITS] * 64)
    assert {sample.token for sample in samples} == {-1}
    bench.store.release(poisoned)
    assert np.array_equal(bench.step([range(1, 36)]), fresh.step([range(1, 36)]))
