"""Every op against its reference: in plain torch, and in Triton on a GPU or its interpreter."""

import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support import encoder_zoo
from tests.support.devices import GPU, needs_gpu
from tests.support.drafts import check_rollback
from tests.support.encoder_zoo import ENCODER_DECODERS, source_ids
from tests.support.op_graphs import LARGE, SMALL, model_of, run_steps
from tests.support.zoo import variant
from unpad.backends.torch.backend import TorchBackend
from unpad.config import EngineConfig
from unpad.graph import Builder, Value
from unpad.nn.context import Context
from unpad.nn.registry import find_kernel
from unpad.ragged import PAGE_TOKENS


@pytest.mark.parametrize("name", SMALL)
def test_paged_steps_match_whole_sequences(name):
    np.testing.assert_allclose(*run_steps(model_of(SMALL[name]), 100), atol=1e-4)


@pytest.mark.parametrize("name", SMALL)
def test_triton_kernels_match_the_reference(name, triton_device):
    # Attention needs two tiles of queries, and enough keys to split. The interpreter is slow.
    length = 150 if GPU else {"attention": 72, "window-alibi": 40, "sinks": 40}.get(name, 9)
    found, expected = run_steps(model_of(SMALL[name]), length, **triton_device)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_triton_latent_attention_at_a_published_size(triton_device):
    """More heads than one program takes, and a key whose two blocks are both full."""
    block = partial(LARGE["latent-attention-20"], heads=17, plain=8, value=8)
    np.testing.assert_allclose(*run_steps(model_of(block), 7, **triton_device), atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_triton_routes_break_ties_as_the_reference_and_survive_nan(seed, triton_device):
    pytest.importorskip("unpad.backends.torch.kernels")  # registers them
    draw, place = random.Random(seed), "cuda" if GPU else "cpu"
    groups, size = draw.choice([1, 3, 4]), draw.choice([2, 5, 8])
    options = dict(groups=groups, active_groups=(kept := draw.randint(1, groups)), factor=1.5)
    g, count = Builder(), groups * size
    active, normalise = draw.randint(1, min(kept * size, 6)), draw.random() < 0.5
    g.route(Value(count), active, normalise=normalise, function="sigmoid", bias="b", **options)
    torch.manual_seed(seed)
    # The sigmoids are exactly 0.5 or 1, so that many ranks tie.
    scores = 200.0 * torch.randint(2, (5, count), device=place)
    bias, op = torch.randint(-2, 2, (count,), device=place) / 2, g.nodes[0].op
    scores[4] = torch.nan
    ctx = Context(lambda weight: bias, scores, scores, scores, training=False)
    found, expected = (find_kernel(op, *kind)(op, ctx, scores) for kind in (["triton"], []))
    torch.testing.assert_close(found[:4], expected[:4])
    assert len(set(found[4, :active].tolist()) & set(range(count))) == active


def test_a_latent_cache_stores_its_keys_alone():
    config = EngineConfig(dtype="float32", kv_dtype="float16")
    backend = TorchBackend(model_of(LARGE["latent-attention-20"]), config, "", None)
    assert backend.footprint.page_bytes == (576 * 2 * PAGE_TOKENS,)


def test_triton_full_and_cross_attention_with_relative_biases(triton_device):
    name, config = ENCODER_DECODERS["flan-t5"]
    auto, small = transformers.AutoModelForSeq2SeqLM, dict(num_layers=1, num_decoder_layers=1)
    model = encoder_zoo.build(auto, name, config, **small, num_heads=2)
    # Two tiles of queries, and enough keys to split; and a source that is shorter than a tile.
    sources, options = [source_ids(130), source_ids(2)], dict(max_new_tokens=3, logprobs=True)
    with model.llm(backend="torch", device="cuda" if GPU else "cpu", memory="4GiB") as llm:
        found = llm.generate(sources, **options)
    with model.llm() as llm:
        for ours, expected in zip(found, llm.generate(sources, **options), strict=True):
            assert ours.outputs[0].logprobs == pytest.approx(expected.outputs[0].logprobs, abs=1e-4)


def test_triton_kernels_replay_the_accepted_draft_tokens(triton_device):
    check_rollback(variant("mamba", num_hidden_layers=1), 6)


def test_attention_in_float16_and_over_the_whole_context(triton_device):
    options = dict(triton_device, dtype="float16", kv_dtype="float16", unbucketed=True)
    np.testing.assert_allclose(*run_steps(model_of(SMALL["attention"]), 9, **options), atol=0.02)


def with_exact_routing(model):
    """The router's scores become bfloat16 embedding columns, so rounding picks no other expert."""
    changes = {
        "embed.weight": lambda values: torch.tensor(values).bfloat16().float().numpy(),
        "router.weight": lambda values: np.eye(*values.shape),
    }
    for weight, source in model.weights.items():
        if weight.name in changes:
            model.weights[weight] = source.with_values(changes[weight.name])
    return model


@needs_gpu
@pytest.mark.parametrize(("dtype", "error"), [("float32", 2e-5), ("bfloat16", 0.015)])
@pytest.mark.parametrize("name", LARGE)
def test_published_sizes_match_the_reference(name, dtype, error):
    kv_dtype = "float32" if dtype == "float32" else "float16"
    options = dict(gpu=0, dtype=dtype, kv_dtype=kv_dtype)
    model = model_of(LARGE[name], 256)
    found, expected = run_steps(
        with_exact_routing(model) if "experts" in name else model, 300, **options
    )
    wrong = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert wrong.max() < error


@pytest.mark.skipif(GPU, reason="the other tests compile them")
def test_every_kernel_compiles():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines()[-1] == "not compiled: []"
