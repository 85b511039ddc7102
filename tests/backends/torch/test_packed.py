"""Quantised weights stay packed on the torch back end, and give their exact values."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import optional_gguf as gguf
from tests.support.adapters import adapt
from tests.support.devices import GPU, backend_of
from tests.support.fake_gpu import insert_card
from tests.support.graphs import gguf_values, random_blocks
from tests.support.op_graphs import (
    CLAMPED,
    experts,
    model_of,
    norms_and_gates,
    quantised,
    run_steps,
)
from tests.support.zoo import random_ids, variant
from unpad.backends.torch.device import Device
from unpad.backends.torch.packed import LAYOUTS, PackedMatrix
from unpad.backends.torch.storage import Packing
from unpad.backends.torch.weights import Weights
from unpad.checkpoint.dtypes import QUANTISED
from unpad.errors import UnsupportedError
from unpad.graph import Weight, ops
from unpad.graph.sharding import WeightShard
from unpad.models import WeightSource

PLACE = "cuda" if GPU else "cpu"
# Every way that a unit's runs lie, and both kinds of byte.
MULTIPLIED = list(LAYOUTS) if GPU else ["q4_0", "q4_k", "q6_k", "q3_k", "fp8_scaled"]


def loaded(dtype, outputs, columns):
    """A rank's part of random blocks, and its values as the gguf package decodes them."""
    whole, part = Weight("w", (outputs, 512)), Weight("w", (outputs, len(columns)))
    blocks = random_blocks(dtype, outputs, 512, np.random.default_rng(0))
    sources = {whole: WeightSource(whole, dtype, lambda: lambda start, stop: blocks[start:stop])}
    shards, packings = (
        {part: WeightShard(whole, None, np.array(columns))},
        {part: Packing(dtype, columns)},
    )
    device = Device(0 if GPU else None)
    weights = Weights(sources, shards, device, torch.float32, random=False, packings=packings)
    weights.load(ops.LMHead(part))
    return weights.matrices[part,], torch.tensor(gguf_values(blocks, dtype)[:, columns]).to(PLACE)


def test_every_block_type_has_a_layout():
    assert set(LAYOUTS) == {*QUANTISED, "fp8_scaled"}


@pytest.mark.parametrize("dtype", LAYOUTS)
def test_each_type_unpacks_to_the_gguf_packages_values(dtype):
    """From columns that start and end inside a block."""
    kernels = pytest.importorskip("unpad.backends.torch.kernels.quantised")
    matrix, values = loaded(dtype, 9, range(50, 490))
    ids = torch.tensor([8, 0, 3, 3, 5, 1, 7], dtype=torch.int32, device=PLACE)
    assert torch.equal(matrix.gather(ids), values[ids])
    error = 1e-5 if dtype == "nvfp4_scaled" else 0  # its two scales are multiplied first
    found = kernels.unpack(matrix, torch.empty_like(values[ids]), ids)
    torch.testing.assert_close(found, values[ids], atol=error, rtol=0)


@pytest.mark.parametrize("dtype", MULTIPLIED)
@pytest.mark.parametrize(("rows", "floats"), [(1, "float32"), (5, "float16"), (130, "float32")])
def test_each_matmul_gives_the_product_of_those_values(dtype, rows, floats, monkeypatch):
    kernels = pytest.importorskip("unpad.backends.torch.kernels.quantised")
    monkeypatch.setattr(kernels, "TILE_ELEMENTS", 2000)
    matrix, values = loaded(dtype, 7, range(50, 490))
    wide = torch.randn(rows, 450, generator=torch.Generator().manual_seed(0))
    wide[:, :5], wide[:, -5:] = (
        torch.nan,
        torch.nan,
    )  # which a read past the row's ends would spread
    x = wide.to(PLACE, getattr(torch, floats))[:, 5:-5]
    found, expected = kernels.multiply(matrix, x, torch.float32, 4), x.float() @ values.T
    assert (found - expected).norm() / expected.norm() < (1e-5 if floats == "float32" else 1e-3)
    torch.testing.assert_close(matrix.matmul(x.float()), expected, atol=1e-3, rtol=1e-5)


GRAPHS = {
    "projections": partial(norms_and_gates, hidden=160),
    "experts": partial(experts, count=2, hidden=96, bias=True),
    "experts-clamped": partial(experts, count=2, hidden=32, **CLAMPED),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_triton_kernels_run_a_packed_model(name, triton_device, monkeypatch):
    from unpad.backends.torch.kernels import quantised as kernels
    from unpad.backends.torch.kernels import rowwise

    monkeypatch.setattr(rowwise, "FUSED_ROWS", 6)  # so that the prompt unpacks by tile
    if not GPU:  # fewer programs, for the interpreter
        monkeypatch.setattr(kernels, "_MATVEC_ROWS", 64)
        monkeypatch.setattr(kernels, "_BLOCK_OUT", 256)
    model = quantised(model_of(GRAPHS[name], 32), "q4_0")
    np.testing.assert_allclose(*run_steps(model, 9, **triton_device), atol=1e-4)


@pytest.mark.parametrize("name", GRAPHS)
def test_two_ranks_may_split_a_block(name, ranks_as_threads):
    ranks_as_threads(model := quantised(model_of(GRAPHS[name], 32), "q8_0"))
    np.testing.assert_allclose(*run_steps(model, 9, tensor_parallel=2), atol=1e-4)


def allocated(weights):
    """The bytes of every distinct allocation."""
    held = [*weights.tensors.values(), *weights.codebooks.values()]
    for it in (*weights.matrices.values(), *weights.stacks.values()):
        packed = isinstance(it, PackedMatrix)
        held += [it.quants, it.headers] if packed else [getattr(it, "weight", it)]
    stores = {it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in held}
    return sum(stores.values())


def rounded(model, quant):
    """A transformers model's copy, with the weights that the gguf package rounds its own to."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0 and not name.endswith(".gate.weight"):
            dtype = quant if ".layers." in name else "q8_0"
            kind = gguf.GGMLQuantizationType[dtype.upper()]
            blocks = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.tensor(gguf.dequantize(blocks, kind))
    return model


EXACT = dict(backend="torch", context=64, dtype="float32", kv_dtype="float32")
SIZES = dict(hidden_size=96, intermediate_size=64, num_hidden_layers=1)


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_quant_rounds_as_the_gguf_package_and_takes_what_the_plan_says(quant):
    base, ids = variant("mixtral", **SIZES), random_ids(12)
    with torch.no_grad():
        expected = rounded(base.model, quant)(torch.tensor([ids])).logits[0]
    with base.llm(quant=quant, device="cpu", **EXACT) as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, atol=5e-4)
        weights = backend_of(llm).runner.programs["main"]._weights
        assert allocated(weights) == llm.plan.weights
        assert {it.dtype for it in weights.stacks.values()} == {quant}


def test_an_adapter_applies_on_top_of_packed_weights(triton_device):
    base, ids = variant("llama", **SIZES), random_ids(3)
    adapter = adapt(rounded(base.model, "q4_0"))
    with base.llm(quant="q4_0", device=PLACE, adapters={"a": adapter.folder}, **EXACT) as llm:
        np.testing.assert_allclose(llm.logits(ids, adapter="a"), adapter.logits(ids), atol=5e-4)


def test_the_check_at_load_covers_the_packed_kernels(monkeypatch):
    insert_card(monkeypatch, interpreted=True)
    from unpad.backends.torch.kernels import quantised as kernels

    monkeypatch.setattr(kernels, "_MATVEC_ROWS", 64)
    monkeypatch.setattr(kernels, "_BLOCK_OUT", 256)
    load = partial(variant("llama", **SIZES).llm, device="cuda", quant="q4_0", step_tokens=2)
    load(dtype="float16", kv_dtype="float16").close()
    monkeypatch.setattr(kernels, "matmul", lambda matrix, x, out, *rest: out.zero_())
    with pytest.raises(UnsupportedError, match="the Projection kernel is wrong"):
        load(dtype="float16", kv_dtype="float16")
