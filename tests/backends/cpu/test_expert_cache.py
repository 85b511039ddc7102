"""Mixtures of experts that are larger than memory."""

import os
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.support.gguf_models import write_model
from tests.support.zoo import WEIGHTS, random_ids, tight_memory, variant
from unpad import _native
from unpad.checkpoint import row_bytes
from unpad.errors import CheckpointError, MemoryBudgetError

LAYERS = 4
CONTEXT = 64
SIZES = dict(hidden_size=256, num_hidden_layers=LAYERS)


@cache
def model(name):
    if name == "gpt_oss":
        kinds = ["sliding_attention", "full_attention"] * 2
        return variant(name, **SIZES, intermediate_size=512, layer_types=kinds)
    return variant(name, **SIZES, moe_intermediate_size=512)


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("name", "stored", "quant"),
    [
        ("qwen3_moe", None, None),
        ("qwen3_moe", "bf16", None),
        ("qwen3_moe", "mxfp4", None),
        ("gpt_oss", None, "q8_0"),
    ],
)
def test_the_same_bits_in_less_memory_than_the_weights(name, stored, quant, caplog):
    tiny, ids = model(name), random_ids(20)
    if stored:
        tiny = replace(tiny, folder=write_model(tiny, quantise=stored))
    options = dict(quant=quant, step_tokens=7, draft=None, threads=2)

    def results(llm):
        beams = llm.generate(ids, max_new_tokens=6, num_beams=3)
        return llm.logits(ids), beams.token_ids

    with tiny.llm(context=CONTEXT, **options) as llm:
        expected, whole = results(llm), llm.plan.weights
    memory = tight_memory(tiny, CONTEXT, **options) - whole // 3
    with tiny.llm(context=CONTEXT, memory=memory, **options) as llm:
        np.testing.assert_equal(results(llm), expected)
        assert llm.plan.total <= memory
    assert "Experts are read from the checkpoint" in caplog.text


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's counters")
@pytest.mark.parametrize("dtype", ["f16", "q4_k", "iq2_xs", "tq1_0", "nvfp4"])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_released_panels_free_their_memory(dtype, isa):
    cpu, shape = _native.CpuContext(isa, 1), (_native.Format[dtype], 32 * 500, 2304)
    size = _native.matrix_sizes(*shape)[0]
    matrix = _native.Matrix(_native.Memory(size, False), 0, *shape)
    raw = np.full((shape[1], row_bytes(dtype, shape[2])), 0x33, np.uint8)
    matrix.fill(cpu, raw, shape[0], 0, -1)
    before = resident_bytes()
    matrix.release(cpu, 101, 300)
    assert before - resident_bytes() == pytest.approx(0.6 * size, rel=0.1)


def test_too_little_even_for_one_layer_says_what_is_needed():
    tiny = model("qwen3_moe")
    with pytest.raises(MemoryBudgetError) as refusal:
        tiny.llm(context=CONTEXT, memory="1MiB")
    needed = float(re.search(r"needs ([\d.]+) MiB", str(refusal.value))[1])
    assert needed * 2**20 < tight_memory(tiny, CONTEXT)
    tiny.check(length=40, context=CONTEXT, memory=f"{needed + 0.1:.1f}MiB")


def test_a_checkpoint_cut_short_meanwhile_fails_requests_until_it_is_restored():
    tiny = model("qwen3_moe").edited()
    memory = tight_memory(tiny, CONTEXT) - (tiny.folder / WEIGHTS).stat().st_size // 2
    with tiny.llm(context=CONTEXT, memory=memory) as llm:
        expected = llm.logits(random_ids(30))
        backup = shutil.copy(tiny.folder / WEIGHTS, tiny.folder / "backup")
        os.truncate(tiny.folder / WEIGHTS, 100_000)
        with pytest.raises(CheckpointError, match="cut off"):
            llm.logits(random_ids(30))
        shutil.copyfile(backup, tiny.folder / WEIGHTS)
        np.testing.assert_array_equal(llm.logits(random_ids(30)), expected)
