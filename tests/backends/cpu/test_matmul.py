from functools import cache

import gguf
import numpy as np
import pytest

from tests.support.graphs import LOGITS, Bench, gguf_values, random_blocks
from unpad.checkpoint import dequantize
from unpad.checkpoint.dtypes import BLOCKS, QUANTISED

pytestmark = pytest.mark.usefixtures("instruction_set")

QUANTISED = list(QUANTISED)
FLOATS = ["f32", "f16", "bf16"]
# The bytes of a block that hold its scales' exponents, where that is not the second alone.
SCALE_BYTES = {
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (1, 3)),
    **dict.fromkeys(("q3_k", "q6_k", "tq1_0", "tq2_0", "iq1_m"), (-1,)),
    **dict.fromkeys(("nvfp4", "nvfp4_scaled"), (0, 1, 2, 3)),
    "q2_k": (81, 83),
    "mxfp4": (0,),
}


@cache
def matrix(dtype, rows=45):
    """Stored bytes, and their values according to the gguf package."""
    generator = np.random.default_rng(0)
    if dtype in FLOATS:
        values = generator.standard_normal((rows, 77), np.float32)
        raw = gguf.quantize(values, gguf.GGMLQuantizationType[dtype.upper()]).view(np.uint8)
    else:
        raw = random_blocks(dtype, rows, 512, generator)
    return raw, gguf_values(raw, dtype)


def matmul_graph(x, raw, dtype, **arguments):
    bench = Bench()
    bench.set("w.weight", raw, dtype)
    return bench.start(bench.g.linear("w", bench.input("x", x), len(raw)), **arguments)


@pytest.mark.parametrize("dtype", FLOATS + QUANTISED)
def test_weights_keep_the_values_that_the_gguf_package_reads(dtype):
    raw, values = matrix(dtype)
    assert np.array_equal(dequantize(raw, dtype), values)
    bench = Bench()
    bench.set("table.weight", raw, dtype)
    bench.start(bench.g.embed("table", *values.shape))
    assert np.array_equal(bench.step([range(len(values))]), values)


@pytest.mark.parametrize("dtype", FLOATS + QUANTISED)
def test_a_product_is_right_and_the_same_bits_for_any_number_of_rows(dtype):
    raw, values = matrix(dtype)
    x = np.random.default_rng(1).standard_normal((70, values.shape[1]), np.float32)
    bench = matmul_graph(x, raw, dtype, threads=3)
    together = bench.step([range(70)])
    # Rounding to a step of about 3 / 127 of a deviation leaves an error of that over sqrt(12).
    tolerance = 1e-6 if dtype in FLOATS else 0.008
    assert np.linalg.norm(together - x @ values.T) < tolerance * np.linalg.norm(x @ values.T)
    for rows in [*range(1, 15), 18, 19, 25]:
        assert np.array_equal(bench.step([range(rows)]), together[:rows])


@pytest.mark.parametrize("dtype", QUANTISED)
def test_extreme_operands_do_not_saturate(dtype):
    raw, _ = matrix(dtype)
    # Every level at its highest or lowest, wherever that leaves the scales finite.
    rows = np.array([np.full_like(raw[0], byte) for byte in (0xFF, 0x7F, 0x81, 0x80, 0x00)])
    blocks = rows.reshape(len(rows), -1, BLOCKS[dtype][1])
    blocks[:, :, SCALE_BYTES.get(dtype, [1])] = 0x78 if dtype == "mxfp4" else 0x20
    if dtype == "nvfp4_scaled":
        blocks[:, :, 36:] = np.float32([0.3]).view(np.uint8)
    values = gguf_values(rows, dtype).astype(np.float64)
    x = np.array([[127] * 512, [-127] * 512, [127, -127] * 256, [127, 127, -127, -127] * 128], "f4")
    scale = 127 * np.abs(values).sum(1).max()
    # Beside the widest weights, equal activations round to about 32 steps, or to 65.
    wide = dtype in ("q8_0", "iq4_nl", "iq4_xs", "q5_1", "q5_k") or dtype[:3] in ("iq2", "iq3")
    error = 0.016 if wide else 1e-6
    np.testing.assert_allclose(
        matmul_graph(x, rows, dtype).step([range(4)]), x @ values.T, atol=error * scale
    )


def test_no_activations_overflow_beside_the_weights_that_are_worst_for_them():
    generator = np.random.default_rng(3)
    powers = generator.uniform(0, 3, (64, 1))
    x = generator.choice([-1, 1], (64, 64)) * np.abs(generator.standard_normal((64, 64))) ** powers
    x[::4], x[1::4] = np.abs(x[::4]), -np.abs(x[1::4])
    for sign in (1, -1):
        raw = np.empty((64, 2, 34), np.uint8)
        raw[..., :2] = np.float16([1]).view(np.uint8)
        raw[..., 2:] = np.where(sign * x > 0, 127, -128).astype("i1").view("u1").reshape(64, 2, 32)
        raw = raw.reshape(64, -1)
        got = matmul_graph(x, raw, "q8_0").step([range(64)])
        np.testing.assert_allclose(np.diag(got), np.diag(x @ gguf_values(raw, "q8_0").T), rtol=0.03)


def test_a_massive_activation_leaves_the_other_blocks_accurate():
    raw, values = matrix("q8_0")
    raw, values = raw.copy(), values.copy()
    raw[:, :2], values[:, :32] = 0, 0
    x = np.random.default_rng(4).standard_normal((5, 512), np.float32)
    x[:, 3] = 1e4
    error = matmul_graph(x, raw, "q8_0").step([range(5)]) - x @ values.T
    assert np.linalg.norm(error) < 0.012 * np.linalg.norm(x @ values.T)


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
@pytest.mark.parametrize("stored", FLOATS)
def test_quantising_at_load_gives_the_weights_of_a_converted_file(stored, quant):
    values = np.random.default_rng(2).standard_normal((48, 96), np.float32)
    values[0], values[1, :32], values[2, :2] = 0, np.arange(32) - 16, (5, -5)
    raw = gguf.quantize(values, gguf.GGMLQuantizationType[stored.upper()]).view(np.uint8)
    converted = gguf.quantize(gguf_values(raw, stored), gguf.GGMLQuantizationType[quant.upper()])
    x = np.eye(96, dtype=np.float32)
    at_load = matmul_graph(x, raw, stored, quant=quant).step([range(96)])
    # The input table and the head are quantised too, so both sides get quant=.
    assert np.array_equal(at_load, matmul_graph(x, converted, quant, quant=quant).step([range(96)]))


def test_a_weight_that_asks_for_q5_0_gets_the_weights_of_a_converted_file():
    values = np.random.default_rng(2).standard_normal((48, 96), np.float32)
    values[0], values[1, :32], values[2, :2] = 0, np.arange(32) - 16, (5, -5)
    x, bench = np.eye(96, dtype=np.float32), Bench(quants={"w.weight": "q5_0"})
    bench.set("w.weight", values)
    bench.start(bench.g.linear("w", bench.input("x", x), len(values)))
    converted = matmul_graph(x, gguf.quantize(values, gguf.GGMLQuantizationType.Q5_0), "q5_0")
    assert np.array_equal(bench.step([range(96)]), converted.step([range(96)]))


@pytest.mark.parametrize("dtype", ["f32", "q8_0", "q4_0", "q6_k"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(dtype, bad):
    raw, values = matrix(dtype)
    x = np.ones((3, values.shape[1]), np.float32)
    x[1, 37] = bad
    samples = matmul_graph(x, raw, dtype).step([range(3)], params=[LOGITS] * 3)
    assert [sample.token for sample in samples] == [0, -1, 0]
