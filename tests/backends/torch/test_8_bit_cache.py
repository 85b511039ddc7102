"""kv_dtype="q8_0" on the torch back end."""

from functools import partial

import numpy as np
import pytest

from tests.support.devices import DEVICES, backend_of, on_torch
from tests.support.mtp import NAMES, headed
from tests.support.op_graphs import SMALL, attention, latent, model_of, run_steps
from tests.support.zoo import random_ids, tiny

BLOCKS = {
    "a partial block": SMALL["window-alibi"],
    "three blocks": partial(attention, heads=2, kv_heads=1, size=80),
    "a block shared by latent and key": partial(latent, heads=2, rank=40, rotary=30),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_plain_torch_is_near_float32_and_triton_is_nearer_to_it(name, request):
    model, length = model_of(BLOCKS[name]), 70 if name == "three blocks" else 9
    plain, exact = run_steps(model, length, kv_dtype="q8_0")
    rounding = np.linalg.norm(plain - exact)
    assert 1e-4 < rounding / np.linalg.norm(exact) < 1e-2
    options = request.getfixturevalue("triton_device")
    found, _ = run_steps(model, length, kv_dtype="q8_0", **options)
    assert np.linalg.norm(np.subtract(found, plain)) < rounding / 5


def test_two_ranks_round_as_one_does(ranks_as_threads):
    ranks_as_threads(model := model_of(SMALL["attention"]))
    whole, exact = run_steps(model, 9, kv_dtype="q8_0")
    split, _ = run_steps(model, 9, kv_dtype="q8_0", tensor_parallel=2)
    assert np.linalg.norm(np.subtract(split, whole)) < np.linalg.norm(whole - exact) / 5


@pytest.mark.parametrize("device", DEVICES)
def test_the_plan_counts_the_scales(device):
    prompt = random_ids(40)
    with on_torch("llama", device, kv_dtype="q8_0") as llm:
        backend = backend_of(llm)
        held = [sum(it[:, 0].nbytes for it in group) for group in backend.runner.pools.blocks]
        assert backend.footprint.page_bytes == tuple(held)
        found, expected = llm.logits(prompt), np.asarray(tiny("llama").logits(prompt))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_an_mtp_head_keeps_its_inputs_in_floats():
    options = dict(backend="torch", device="cpu", kv_dtype="q8_0", context=64)
    with headed(NAMES[0]).llm(draft="mtp", **options) as llm:
        caches = backend_of(llm).runner.pools.caches.values()
        assert sum(it.keys.is_floating_point() for it in caches) == 1 < len(caches)
        llm.generate(random_ids(9), max_new_tokens=4, ignore_eos=True)
