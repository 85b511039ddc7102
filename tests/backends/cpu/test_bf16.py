"""bf16 weights: kept in 12 bits without loss, and multiplied in bf16 only where that is allowed."""

import gguf
import numpy as np
import pytest

from tests.support.graphs import Bench
from tests.support.zoo import random_ids, tiny
from unpad.backends.cpu import state_layout
from unpad.config import EngineConfig
from unpad.errors import OptionError

BF16 = gguf.GGMLQuantizationType.BF16


def weights(kind, rows=70, columns=288):
    generator = np.random.default_rng(0)
    values = generator.standard_normal((rows, columns), np.float32)
    if kind == "sparse":
        values *= generator.integers(2, size=values.shape)
    elif kind == "outliers":
        values *= 2.0 ** generator.choice([0, 12, -30], values.shape, p=[0.998, 0.001, 0.001])
    elif kind == "wide":
        values *= 2.0 ** generator.integers(-140, 100, values.shape)
    raw = gguf.quantize(values, BF16).view(np.uint8)
    return raw, gguf.dequantize(raw, BF16)


def linear(x, stored, stored_type, **options):
    bench = Bench()
    bench.set("w.weight", stored, stored_type)
    return bench.start(bench.g.linear("w", bench.input("x", x), len(stored)), **options)


@pytest.mark.parametrize("kind", ["normal", "sparse", "outliers", "wide"])
def test_any_weights_give_the_bits_that_their_float32_values_give(kind, instruction_set):
    raw, values = weights(kind, columns=736)  # two chunks, even for many rows
    x = np.random.default_rng(1).standard_normal((60, values.shape[1]), np.float32)
    ours, expected = linear(x, raw, "bf16", threads=2), linear(x, values, "f32")
    for rows in (1, 2, 3, 4, 5, 10, 11, 30, 60):
        assert np.array_equal(ours.step([range(rows)]), expected.step([range(rows)]))
    table = Bench()
    table.set("table.weight", raw, "bf16")
    table.start(table.g.embed("table", *values.shape))
    assert np.array_equal(table.step([range(len(values))]), values)


def test_they_take_a_quarter_less_memory_on_x86(instruction_set):
    raw, values = weights("normal", 1024, 1024)
    sizes = [linear(values[:1], raw, dtype).backend.footprint.weights for dtype in ("bf16", "f16")]
    saved = (sizes[1] - sizes[0]) / raw.nbytes
    assert saved == pytest.approx(0.24 if instruction_set.startswith("avx") else 0, abs=0.005)


@pytest.mark.parametrize("columns", [77, 288])
def test_auto_rounds_activations_only_on_a_bf16_instruction_set(columns, instruction_set):
    raw, values = weights("normal", columns=columns)
    x = np.random.default_rng(1).standard_normal((30, columns), np.float32)
    rounded = gguf.dequantize(gguf.quantize(x, BF16), BF16)
    expected = (rounded if instruction_set.endswith("_bf16") else x) @ values.T
    auto = linear(x, raw, "bf16", kv_dtype="float16")
    together = auto.step([range(30)])
    np.testing.assert_allclose(together, expected, atol=1e-4)
    for rows in (1, 4, 13):
        assert np.array_equal(auto.step([range(rows)]), together[:rows])
    exact = linear(x, raw, "bf16", kv_dtype="float16", dtype="float32").step([range(30)])
    assert np.array_equal(exact, linear(x, values, "f32").step([range(30)]))


def test_only_arm_keeps_its_default_kv_cache_in_bf16():
    def kind(instruction_set, **options):
        return state_layout.kv_cache_type(EngineConfig(**options), instruction_set, bf16=True)

    assert kind("neon_bf16") == "bfloat16"
    assert kind("neon_bf16", dtype="float32") == "float16"
    assert kind("neon_bf16", kv_dtype="q8_0") == "q8_0"
    assert kind("avx512_bf16") == "int16"


@pytest.mark.parametrize(
    ("name", "quant", "in_bf16"),
    [("llama", None, False), ("llama", "q8_0", True), ("deepseek_v3", "q8_0", False)],
)
def test_float32_weights_and_latent_attention_get_no_bf16_kv_cache(
    name, quant, in_bf16, instruction_set, monkeypatch
):
    logits = []
    for fast in ((), (instruction_set,)):
        monkeypatch.setattr(state_layout, "_FAST_BF16", fast)
        with tiny(name).llm(quant=quant, kv_dtype="float16") as llm:
            logits.append(llm.logits(random_ids(8)))
    assert np.array_equal(*logits) != in_bf16


def test_bfloat16_is_refused_without_the_instruction(instruction_set):
    if instruction_set.endswith("_bf16"):
        with tiny("llama").llm(dtype="bfloat16") as llm:
            assert instruction_set in llm.description and llm.logits(random_ids(2)).shape[0] == 2
    else:
        with pytest.raises(OptionError, match=f"which {instruction_set} lacks"):
            tiny("llama").llm(dtype="bfloat16")
