"""Quantised weights stay packed on the torch back end, and give their exact values."""

import copy
import re
import zlib
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import unpad
from tests.support import optional_gguf as gguf
from tests.support import quantised_folders as q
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
from unpad.checkpoint import dequantize, open_checkpoint
from unpad.checkpoint.dtypes import GROUPED, QUANTISED
from unpad.checkpoint.repacking.bits import narrowed
from unpad.config import EngineConfig
from unpad.errors import UnsupportedError
from unpad.graph import Weight, ops
from unpad.graph.sharding import WeightShard
from unpad.models import WeightSource, load_model
from unpad.models.adapters import with_adapters

PLACE = "cuda" if GPU else "cpu"
# Every kind of quant and of scale, and every size of block.
SOME_GROUPED = ["e4m3_f32_16", "e5m2_f32_128", "int2_f32_64", "int4_f16_128", "int8_bf16_32"]
UNPACKED = list(LAYOUTS) if GPU else [*QUANTISED, *SOME_GROUPED]
# Every way that a unit's runs lie, and every kind of byte.
MULTIPLIED = list(LAYOUTS) if GPU else ["q4_0", "q4_k", "q6_k", "q3_k", *SOME_GROUPED[:2]]


def blocks_and_values(dtype, outputs):
    """The gguf package decodes its types. test_repacking.py checks the decoder of the others."""
    generator = np.random.default_rng(0)
    if not (form := GROUPED.get(dtype)):
        blocks = random_blocks(dtype, outputs, 512, generator)
        return blocks, gguf_values(blocks, dtype)
    count = outputs * 512 // form.size
    quants = generator.integers(256, size=(count, form.quant_bytes), dtype=np.uint8)
    header = np.float32(generator.integers(1, 256, (count, 2)) * [2.0**-15, 1])
    if form.kind != "int":
        quants[quants & 127 > 123] = 0x81  # not NaN or infinity
        header = header[:, :1].copy()
    blocks = np.hstack([quants, narrowed(header, form.scale).view(np.uint8)]).reshape(outputs, -1)
    return blocks, dequantize(blocks, dtype)


def loaded(dtype, outputs, columns):
    """A rank's part of random blocks, and its values."""
    whole, part = Weight("w", (outputs, 512)), Weight("w", (outputs, len(columns)))
    blocks, values = blocks_and_values(dtype, outputs)
    sources = {whole: WeightSource(whole, dtype, lambda: lambda start, stop: blocks[start:stop])}
    shards, packings = (
        {part: WeightShard(whole, None, np.array(columns))},
        {part: Packing(dtype, columns)},
    )
    device = Device(0 if GPU else None)
    weights = Weights(sources, shards, device, torch.float32, random=False, packings=packings)
    weights.load(ops.LMHead(part))
    return weights.matrices[part,], torch.tensor(values[:, columns]).to(PLACE)


@pytest.mark.parametrize("dtype", UNPACKED)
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
    wide[:, :5] = wide[:, -5:] = torch.nan  # which a read past the row's ends would spread
    x = wide.to(PLACE, getattr(torch, floats))[:, 5:-5]
    found, expected = kernels.multiply(matrix, x, torch.float32, 4), x.float() @ values.T
    assert (found - expected).norm() / expected.norm() < (1e-5 if floats == "float32" else 1e-3)
    torch.testing.assert_close(matrix.matmul(x.float()), expected, atol=1e-3, rtol=1e-5)


GRAPHS = {
    "projections": partial(norms_and_gates, hidden=160),
    "experts": partial(experts, count=2, hidden=96, bias=True),
    "experts-clamped": partial(experts, count=2, hidden=32, **CLAMPED),
}


@pytest.fixture
def small_steps(triton_device, monkeypatch):
    from unpad.backends.torch.kernels import quantised as kernels
    from unpad.backends.torch.kernels import rowwise

    monkeypatch.setattr(rowwise, "FUSED_ROWS", 6)  # so that the prompt unpacks by tile
    if not GPU:  # fewer programs, for the interpreter
        monkeypatch.setattr(kernels, "_MATVEC_ROWS", 64)
        monkeypatch.setattr(kernels, "_BLOCK_OUT", 256)
    return triton_device


@pytest.mark.parametrize("name", GRAPHS)
def test_triton_kernels_run_a_packed_model(name, small_steps):
    model = quantised(model_of(GRAPHS[name], 32), "q4_0")
    np.testing.assert_allclose(*run_steps(model, 9, **small_steps), atol=1e-4)


@pytest.mark.parametrize("name", GRAPHS)
def test_two_ranks_may_split_a_block(name, ranks_as_threads):
    ranks_as_threads(model := quantised(model_of(GRAPHS[name], 32), "q8_0"))
    np.testing.assert_allclose(*run_steps(model, 9, tensor_parallel=2), atol=1e-4)


def allocated(weights):
    """The bytes of every distinct allocation."""
    held = [*weights.tensors.values(), *weights.codebooks.values()]
    for it in (*weights.matrices.values(), *weights.stacks.values()):
        packed = isinstance(it, PackedMatrix)
        held += [it.quants, it.headers, it.order] if packed else [getattr(it, "weight", it)]
    held = [it for it in held if it is not None]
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


def test_an_adapter_applies_on_top_of_packed_weights():
    base, ids = variant("llama", **SIZES), random_ids(3)
    adapter = adapt(rounded(base.model, "q4_0"))
    with base.llm(quant="q4_0", device=PLACE, adapters={"a": adapter.folder}, **EXACT) as llm:
        np.testing.assert_allclose(llm.logits(ids, adapter="a"), adapter.logits(ids), atol=5e-4)


@cache
def act_order(name, shared):
    """If `shared`, the projections of one input have one order, as GPTQ gives them."""

    def quantise(name, weight):
        source = re.sub("[qkv]_proj|(gate|up)_proj", "", name) if shared else name
        torch.manual_seed(zlib.crc32(source.encode()))
        return q.gptq_parts(name, weight, sym=False, desc_act=True)

    moe = dict(moe_intermediate_size=64, num_experts=2, num_experts_per_tok=2)
    base = variant(
        name, **SIZES, **(moe if "moe" in name else {}), head_dim=16, attention_bias=True
    )
    settings = dict(quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=True)
    return q.quantised(base, settings, quantise)


def logits_of(folder, ids, **arguments):
    with unpad.LLM(folder, **{"device": "cpu", "threads": 1, **EXACT, **arguments}) as llm:
        return llm.logits(ids)


def test_act_order_is_exact_in_each_kernel(small_steps):
    """Each expert's gate and up have orders of their own too, so they are two stacks."""
    folder, ids = act_order("qwen3_moe", False), random_ids(8)
    found = logits_of(folder.folder, ids, device=PLACE, step_tokens=7)  # by tile, then one row
    expected = logits_of(folder.dequantised(), ids, backend="native")
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shared", "count"),
    [("llama", True, 5), ("qwen3_moe", True, 5), ("qwen3_moe", False, 7)],
)
def test_matrices_of_one_order_are_merged_and_take_what_the_plan_says(name, shared, count):
    with unpad.LLM(act_order(name, shared).folder, device="cpu", **EXACT) as llm:
        weights = backend_of(llm).runner.programs["main"]._weights
        assert allocated(weights) == llm.plan.weights
        held = [*weights.matrices.values(), *weights.stacks.values()]
        assert sum(isinstance(it, PackedMatrix) for it in held) == count


@pytest.mark.parametrize(("name", "shared"), [("llama", True), ("qwen3_moe", False)])
def test_act_order_is_exact_on_two_ranks_under_an_adapter(name, shared, ranks_as_threads):
    folder, ids = act_order(name, shared), random_ids(8)
    adapter = adapt(AutoModelForCausalLM.from_pretrained(folder.dequantised()))
    options = dict(EXACT, adapter=adapter.folder, tensor_parallel=2, threads=1, device="cpu")
    checkpoint = open_checkpoint(folder.folder)
    model = load_model(checkpoint, for_torch=True)
    ranks_as_threads(with_adapters(model, checkpoint, EngineConfig(**options)))
    with unpad.LLM(folder.folder, **options) as llm:
        np.testing.assert_allclose(llm.logits(ids), adapter.logits(ids), atol=5e-4)
        weights = backend_of(llm).runner.programs["main"]._weights
        held = {**{it[0]: matrix for it, matrix in weights.matrices.items()}, **weights.stacks}
        floats = [it.name for it in held if not isinstance(held[it], PackedMatrix)]
    # Only the experts' down projections cannot be split by their outputs.
    assert all("experts.down" in it for it in floats if "_proj" in it)


def test_quant_rounds_fp8_on_ranks_that_split_its_blocks(ranks_as_threads):
    folder, ids = q.fp8(), random_ids(8)
    ranks_as_threads(load_model(open_checkpoint(folder.folder), for_torch=True))
    found = logits_of(folder.folder, ids, quant="q4_0", tensor_parallel=2)
    np.testing.assert_allclose(found, logits_of(folder.dequantised(), ids, quant="q4_0"), atol=1e-4)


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
