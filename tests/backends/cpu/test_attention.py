from unittest import mock

import numpy as np
import pytest

from tests.support.graphs import LOGITS, Bench
from unpad.backends.cpu import state_layout

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS = 700
# The first is int16 on most x86 processors, and the second IEEE halves everywhere.
CACHES = [
    dict(kv_dtype="float16"),
    dict(kv_dtype="float16", dtype="float32"),
    dict(kv_dtype="q8_0"),
]
# Arm's type, which the other sets can run too. A latent cache never has it.
BF16 = dict(kv_dtype="float16", bf16=True)


def attention(
    heads,
    kv_heads,
    size,
    *,
    window=None,
    alibi=False,
    rotary=0,
    fill=None,
    kind="causal",
    sinks=False,
    bf16=False,
    **arguments,
):
    generator, bench = np.random.default_rng(0), Bench()
    g = bench.g
    tables = [generator.standard_normal((ROWS, n * size)) for n in (heads, kv_heads, kv_heads)]
    if fill:
        fill(*tables)
    q, k, v = (bench.input(name, table) for name, table in zip("qkv", tables, strict=True))
    if rotary:
        angles = g.rotary_angles([0.7**index for index in range(rotary // 2)], 1.1)
        q, k = g.rope(q, angles, size), g.rope(k, angles, size)
    slopes = [2.0 ** -(head + 1) for head in range(heads)] if alibi else ()
    cache = g.write_cache(k, v, size, window)
    bench.set("sinks", 3 * generator.standard_normal(heads))
    sinks = "sinks" if sinks else None
    attended = g.attend(q, cache, size**-0.5, alibi_slopes=slopes, kind=kind, sinks=sinks)
    kind = (lambda *_, **__: "bfloat16") if bf16 else state_layout.kv_cache_type
    with mock.patch.object(state_layout, "kv_cache_type", kind):
        return bench.start(attended, **{"rows": ROWS, **arguments})


SHAPES = [
    dict(heads=6, kv_heads=2, size=16, rotary=16),
    dict(heads=3, kv_heads=3, size=80, alibi=True),
    dict(heads=50, kv_heads=1, size=6, rotary=2),
    dict(heads=2, kv_heads=1, size=33, window=4),
    dict(heads=4, kv_heads=2, size=64, window=270, rotary=32),
    dict(heads=6, kv_heads=2, size=8, sinks=True),
    dict(heads=4, kv_heads=2, size=20, window=9, sinks=True),
]


@pytest.mark.parametrize("shape", SHAPES + [dict(shape, kind="full") for shape in SHAPES[:3]])
def test_attention_matches_the_reference(shape):
    sequences = [range(300), range(300, 301), range(301, 340)]
    exact = attention(**shape)
    expected = exact.reference([list(sequence) for sequence in sequences])
    np.testing.assert_allclose(exact.step(sequences), expected, atol=2e-5)
    for cache, tolerance in zip([*CACHES, BF16], (1e-3, 1e-3, 1.5e-2, 5e-3), strict=True):
        error = attention(**shape, **cache).step(sequences) - expected
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("cache", [*CACHES, BF16])
@pytest.mark.parametrize("shape", [*SHAPES, dict(heads=10, kv_heads=10, size=4)])
def test_splitting_keys_and_sharing_pages_change_no_bit(shape, cache):
    whole = attention(**shape, **cache)
    bench = attention(**shape, **cache, threads=4)
    prefix = bench.store.new()
    parts = [bench.step([range(*edges)], [prefix]) for edges in [(0, 255), (255, 257), (257, 600)]]
    assert np.array_equal(np.concatenate(parts), whole.step([range(600)]))

    forks = [bench.store.fork(prefix) for _ in range(3)]
    bench.step([[601], [602, 603], [604]], forks)
    together = bench.step([[650]] * 3, forks)
    for row, own in zip(together, [[601], [602, 603], [604]], strict=True):
        assert np.array_equal(row, whole.step([[*range(600), *own, 650]])[-1])


def test_partitions_that_overflow_the_partial_results_are_merged_in_waves():
    shape = dict(heads=150, kv_heads=1, size=2, pages=128)
    ids = [row % ROWS for row in range(1600)]
    results = []
    for threads in (1, 2):
        bench = attention(**shape, threads=threads)
        state = bench.store.new()
        for start in range(0, 1600, 400):
            bench.step([ids[start : start + 400]], [state])
        results.append(bench.step([[1, 2]], [state]))
    assert np.array_equal(*results)


@pytest.mark.parametrize("threads", [2, 7])
def test_prefills_and_decodes_in_one_step_keep_their_own_bits(threads):
    shape = dict(heads=9, kv_heads=3, size=8, kv_dtype="float16")
    alone, bench = attention(**shape), attention(**shape, threads=threads)
    generator = np.random.default_rng(threads)
    for _ in range(4):
        count = generator.integers(1, 5)
        earlier, new = generator.integers(1, 400, count), generator.choice([1, 1, 4, 17, 40], count)
        states = [bench.store.new() for _ in earlier]
        for state, length in zip(states, earlier, strict=True):
            bench.step([range(length)], [state])
        chunks = [range(start, start + rows) for start, rows in zip(earlier, new, strict=True)]
        expected = [alone.step([range(chunk.stop)])[chunk.start :] for chunk in chunks]
        assert np.array_equal(bench.step(chunks, states), np.concatenate(expected))


def test_a_window_of_four_sees_three_tokens_back_and_not_four():
    bench = attention(2, 1, 16, window=4)
    ids = list(range(40))
    for row in (31, 32, 35, 36):
        before = bench.step([ids])[row]
        for back, reacts in ((4, False), (3, True)):
            changed = [*ids[: row - back], 99, *ids[row - back + 1 :]]
            assert np.array_equal(bench.step([changed])[row], before) != reacts


@pytest.mark.parametrize("size", [4, 64, 256])
@pytest.mark.parametrize("cache", CACHES[:2])
def test_the_largest_products_overflow_no_sum(cache, size):
    def fill(q, k, v):
        q[:], k[:], v[:, ::2] = 40, 40, 5

    bench = attention(2, 1, size, fill=fill, **cache)
    np.testing.assert_allclose(
        bench.step([range(300)]), bench.reference([list(range(300))]), atol=2e-3
    )


def test_sixteen_bit_integers_are_as_accurate_as_halves_beside_outliers_and_a_sink():
    def fill(q, k, v):
        k[:, 5] += 60
        q[:, 0], k[0, 0], v[0] = 3, 25, v[0] / 100

    expected = attention(1, 1, 128, fill=fill).reference([list(range(600))])
    integers, halves = (
        np.linalg.norm(attention(1, 1, 128, fill=fill, **cache).step([range(600)]) - expected)
        for cache in CACHES[:2]
    )
    assert integers <= halves


@pytest.mark.parametrize("cache", [dict(kv_dtype="float32"), *CACHES, BF16])
@pytest.mark.parametrize("kind", ["causal", "full"])
def test_nan_left_in_a_freed_page_affects_no_later_sequence(kind, cache):
    def fill(q, k, v):
        k[0], v[0] = np.nan, np.nan

    bench = attention(2, 1, 16, fill=fill, kind=kind, pages=2, **cache)
    poisoned = bench.store.new()
    samples = bench.step([[0] * 64], [poisoned], [LOGITS] * 64)
    assert {sample.token for sample in samples} == {-1}
    bench.store.release(poisoned)
    fresh = attention(2, 1, 16, fill=fill, kind=kind, **cache)
    assert np.array_equal(bench.step([range(1, 36)]), fresh.step([range(1, 36)]))
