"""Quantised checkpoints are read as the weights that their own libraries take them for."""

import itertools
import json
import logging
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import unpad
from tests.support import quantised_folders as q
from tests.support.checkpoint_files import write_json
from tests.support.hub import REPO
from tests.support.zoo import WEIGHTS, random_ids, variant
from unpad.backends.torch.rank import Rank
from unpad.checkpoint import dequantize, open_checkpoint
from unpad.checkpoint.repacking import bits, gptq, repack
from unpad.checkpoint.repacking.matrices import byte_values
from unpad.cli.app import run
from unpad.config import EngineConfig
from unpad.graph import Weight
from unpad.models import load_model
from unpad.models.weights import stored as stored_source

INT4 = dict(num_bits=4, strategy="group", group_size=32)
FP8 = dict(num_bits=8, type="float")
NVFP4 = dict(num_bits=4, type="float", strategy="tensor_group", group_size=16)
NVFP4 |= dict(scale_dtype=torch.float8_e4m3fn, zp_dtype=torch.float8_e4m3fn)
MX = dict(type="float", strategy="group", group_size=32)
MX |= dict(scale_dtype=torch.uint8, zp_dtype=torch.uint8)
DOWN = "model.layers.1.mlp.down_proj"


def renamed(old, new, change=lambda tensor: tensor):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith(old)]:
            tensors[name.removesuffix(old) + new] = change(tensors.pop(name))

    return edit


def modelopt_nvfp4():
    def edit(tensors):
        renamed("weight_packed", "weight")(tensors)
        renamed("weight_global_scale", "weight_scale_2", lambda it: 1 / it[0])(tensors)
        tensors[f"{DOWN}.input_scale"] = torch.tensor(0.3)

    return case("nvfp4").edited(edit, quant_method="modelopt", quant_algo="NVFP4")


def int_quantized():
    """As compressed-tensors saves weights that are meant for integer activations."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def unpacked(words):
        return unpack_from_int32(words, 8, (len(words), 4 * words.shape[1]))

    edit = renamed("weight_packed", "weight", unpacked)
    return case("int8 by channel").edited(edit, format="int-quantized")


def compressed_act_order():
    """compressed-tensors no longer writes these, so the columns of a plain folder are shuffled."""
    from compressed_tensors.compressors.pack_quantized import helpers

    plain, weights = case("int4 with zero points"), {}

    def edit(tensors):
        for name, weight in plain.weights.items():
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
            values = helpers.unpack_from_int32(tensors[f"{name}_packed"], 4, weight.shape)
            tensors[f"{name}_packed"] = helpers.pack_to_int32(values[:, order], 4)
            tensors[f"{name}_g_idx"], weights[name] = order.int() // 32, weight[:, order]

    return q.Quantised(plain.edited(edit).folder, weights)


def gptq_with_overrides():
    def quantise(name, weight):
        return q.gptq_parts(name, weight, *((8, 64) if "down" in name else (4, 32)))

    dynamic = {"+:.*down_proj": {"bits": 8, "group_size": 64}, "-:lm_head": {}}
    settings = dict(quant_method="gptq", bits=4, group_size=32, dynamic=dynamic)
    return q.quantised(q.base(), settings, quantise)


# name: (how to write it, the types that it is read as, whether that rounds the weights)
CASES = {
    "fp8 by block": (q.fp8, "q8_0", True),
    "fp8 by narrow block": (lambda: q.fp8((8, 16)), "q8_0", True),
    "fp8 with e8m0": (lambda: q.fp8((64, 32), "ue8m0"), "q8_0", True),
    "fp8 by tensor": (
        lambda: q.fp8(None).edited(renamed("_inv", "_inv", torch.squeeze)),
        "q8_0",
        True,
    ),
    "fp8 experts": (lambda: q.fp8((32, 32), tiny=q.base("qwen3_moe")), "q8_0", True),
    "fbgemm": (lambda: case("fp8 by channel").edited(quant_method="fbgemm_fp8"), "q8_0", True),
    "modelopt fp8 by block": (
        lambda: case("fp8 by block").edited(
            renamed("_inv", "", lambda it: it[:, None, :, None]), quant_method="modelopt"
        ),
        "q8_0",
        True,
    ),
    "modelopt nvfp4": (modelopt_nvfp4, "nvfp4_scaled", False),
    "fp8 by channel": (lambda: q.compressed(FP8 | dict(strategy="channel")), "q8_0", True),
    "compressed fp8 by tensor": (lambda: q.compressed(FP8 | dict(strategy="tensor")), "q8_0", True),
    "compressed fp8 by block": (
        lambda: q.compressed(FP8 | dict(strategy="block", block_structure=[32, 64])),
        "q8_0",
        True,
    ),
    "mxfp8": (lambda: q.compressed(MX | dict(num_bits=8)), "q8_0", True),
    "mxfp4": (lambda: q.compressed(MX | dict(num_bits=4)), "mxfp4", False),
    "nvfp4": (lambda: q.compressed(NVFP4), "nvfp4_scaled", False),
    "int4": (lambda: q.compressed(INT4, ignore=["lm_head", "re:.*k_proj"]), "q4_0", False),
    "int4 with zero points": (lambda: q.compressed(INT4 | dict(symmetric=False)), "q5_0", False),
    "int3 with zero points": (
        lambda: q.compressed(INT4 | dict(num_bits=3, symmetric=False), ignore=[]),
        "q4_0",
        False,
    ),
    "int6": (lambda: q.compressed(INT4 | dict(num_bits=6)), "q8_0", False),
    "int4 in groups of 16": (lambda: q.compressed(INT4 | dict(group_size=16)), "q8_0", True),
    "int4 with f32 scales": (lambda: q.compressed(INT4, scale_type=torch.float32), "q4_0", True),
    "int8 by channel": (lambda: q.compressed(dict(num_bits=8, strategy="channel")), "q8_0", False),
    "int-quantized": (int_quantized, "q8_0", False),
    # Either group's packed shapes fit the other's settings too.
    "two groups": (
        lambda: q.compressed(
            INT4 | dict(group_size=64), INT4 | dict(num_bits=8, targets=["re:.*mlp.*_proj"])
        ),
        "q4_0 q8_0",
        False,
    ),
    "compressed act-order": (compressed_act_order, "q8_0", True),
    "gptq": (q.gptq, "q4_0", False),
    "gptq with a short last group": (lambda: q.gptq(group=128, sym=False), "q5_0", False),
    "gptq v2": (lambda: q.gptq(group=-1, sym=False, form="gptq_v2"), "q5_0", False),
    "gptq in 2 bits": (lambda: q.gptq(2, sym=False), "q4_0", False),
    "gptq in 3 bits": (lambda: q.gptq(3, sym=False), "q4_0", False),
    "gptq in 8 bits": (lambda: q.gptq(8, 64), "q8_0", False),
    "gptq in 8 bits with zero points": (lambda: q.gptq(8, sym=False), "q8_0", True),
    "gptq act-order": (lambda: q.gptq(desc_act=True), "q8_0", True),
    "gptq with static groups": (
        lambda: case("gptq").edited(desc_act=True, static_groups=True),
        "q4_0",
        False,
    ),
    "gptq act-order unsaid": (lambda: case("gptq act-order").edited(desc_act=False), "q8_0", True),
    "gptq zero points unsaid": (lambda: case("gptq v2").edited(sym=True), "q5_0", False),
    "gptq with overrides": (gptq_with_overrides, "q4_0 q8_0", False),
    "gptq experts": (lambda: q.gptq(tiny=q.base("qwen3_moe")), "q4_0", False),
    "auto-round": (
        lambda: case("gptq v2").edited(quant_method="auto-round", packing_format="auto_round"),
        "q5_0",
        False,
    ),
    "awq": (q.awq, "q5_0", False),
}


@cache
def case(name):
    return CASES[name][0]()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", CASES)
def test_weights_are_those_that_their_library_reads(name):
    _, dtypes, is_rounded = CASES[name]
    plain, conversions = case(name).repacked()
    exact, _ = case(name).repacked(exact=True)
    assert {it.dtype for it in conversions} == set(dtypes.split())
    assert any(it.loss for it in conversions) == is_rounded
    assert "quantization_config" not in plain.config
    rounding = 3e-7 if "nvfp4" in name else 0  # its two scales may be multiplied in either order
    for weight, expected in case(name).weights.items():
        found, expected = plain.tensors[weight].to_float32(), expected.numpy()
        np.testing.assert_allclose(exact.tensors[weight].to_float32(), expected, rtol=rounding)
        assert relative_error(found, expected) <= (0.007 if is_rounded else rounding)


def packed_values(tensor):
    """From the form that the torch back end holds, in the inputs' order."""
    held = tensor.packed or tensor
    values = dequantize(held.as_matrix().read(), held.dtype)[:, : tensor.shape[-1]]
    return values[:, np.argsort(held.order.read())] if held.order else values


@pytest.mark.parametrize("name", CASES)
def test_the_torch_back_end_holds_exact_weights_in_blocks(name):
    plain, conversions = case(name).repacked(for_torch=True)
    assert not any(it.loss or it.dtype == "f32" for it in conversions)
    for weight, expected in list(case(name).weights.items())[:7]:
        found = packed_values(plain.tensors[weight])
        np.testing.assert_allclose(found, expected.numpy(), rtol=3e-7 if "nvfp4" in name else 0)


def fp8_layer(name, weight, kind, group):
    values = (weight * 9).to(kind)
    scales = 2.0 ** -torch.randint(9, (len(weight), -(-weight.shape[1] // group)))
    stored = (scales.log2() + 127).byte() if group == 32 else scales
    meaning = values.float() * scales.repeat_interleave(group, 1)[:, : weight.shape[1]]
    return {name: values, f"{name}_scale_inv": stored}, meaning


@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        *((1024, dict(group=group, sym=False)) for group in (32, 64, 128, -1)),
        *((1024, dict(bits=bits, group=128, desc_act=True)) for bits in (2, 4, 8)),
        (1056, dict(group=128, desc_act=True, sym=False)),
        *((inputs, (torch.float8_e4m3fn, 128)) for inputs in (168, 1000, 1056)),
        (1024, (torch.float8_e4m3fn, 32)),
        (1024, (torch.float8_e5m2, 128)),
    ],
    ids=str,
)
def test_exact_blocks_are_within_15_percent_of_the_file(inputs, settings):
    torch.manual_seed(0)
    weight = torch.randn(32, inputs)
    if isinstance(settings, dict):
        stored, expected = q.gptq_parts("w.weight", weight, **settings)
        config = dict({"bits": 4, **settings}, quant_method="gptq", group_size=settings["group"])
    else:
        stored, expected = fp8_layer("w.weight", weight, *settings)
        config = dict(quant_method="fp8", weight_block_size=[1, settings[1]])
    folder = q.Quantised(q.write({"quantization_config": config}, stored), {})
    (tensor,) = folder.repacked(for_torch=True)[0].tensors.values()
    np.testing.assert_array_equal(packed_values(tensor), expected.numpy())
    in_file = sum(it.nbytes for name, it in stored.items() if "g_idx" not in name)
    assert tensor.packed.nbytes <= in_file * (1.15 if inputs > 200 else 1.2)


def test_act_order_groups_of_unequal_sizes_are_held_as_floats():
    folder = case("gptq act-order").edited(changed("g_idx", lambda it: it.clamp(min=1)))
    tensors = folder.repacked(for_torch=True)[0].tensors
    assert [it for it in folder.weights if not tensors[it].packed] == [f"{DOWN}.weight"]
    assert tensors[f"{DOWN}.weight"].dtype == "f32"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: case("fp8 by block").edited(changed("weight", with_byte(0xFF))), "not finite"),
        (lambda: case("gptq act-order").edited(changed("qzeros", with_byte(0))), "symmetric"),
        (lambda: case("int-quantized").edited(**one_group(strategy="channel")), "than 4 bits"),
    ],
)
def test_a_damaged_tensor_is_named_on_the_torch_back_end(make, cause):
    with pytest.raises(unpad.UnpadError, match=f"model.layers.*{cause}"):
        unpad.LLM(make().folder, threads=1, backend="torch")


@pytest.mark.parametrize("name", CASES)
def test_any_range_of_rows_is_that_part_of_the_whole(name):
    tensors, rng = case(name).repacked()[0].tensors, np.random.default_rng(0)
    for weight in list(case(name).weights)[:7]:
        whole = tensors[weight].read()
        for start, stop in np.sort(rng.integers(len(whole) + 1, size=(5, 2))):
            np.testing.assert_array_equal(tensors[weight].read(start, stop), whole[start:stop])


@pytest.mark.parametrize(
    "name",
    ["fp8 experts", "gptq experts", "gptq act-order", "awq", "two groups", "mxfp4", "nvfp4"],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_logits_are_those_of_the_dequantised_model(name, backend):
    assert_same_logits(case(name).folder, case(name).dequantised(), backend)


def assert_same_logits(folder, dequantised, backend):
    ids, arguments = random_ids(40), dict(threads=1, kv_dtype="float32", dtype="float32")
    with unpad.LLM(dequantised, **arguments) as llm:
        expected = llm.logits(ids)
    with unpad.LLM(folder, backend=backend, **arguments) as llm:
        errors = np.linalg.norm(llm.logits(ids) - expected, axis=1)
    # The native back end rounds activations to 8 bits, and a token may then go to another expert.
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < (
        1e-5 if backend == "torch" else 0.05
    )


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_gpt_oss_runs_from_its_blocks_and_scales(backend):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tiny = variant("gpt_oss", hidden_size=64, intermediate_size=64)  # so that down_proj is square
    plain, stored = load_file(tiny.folder / WEIGHTS), {}
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = plain[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    stored |= {name: it for name, it in plain.items() if not name.endswith("_proj")}
    folder = q.write(tiny.config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    sources = load_model(open_checkpoint(folder)).weights.values()
    assert {it.dtype for it in sources if it.weight.stacked} == {"mxfp4"}
    assert_same_logits(folder, q.write(tiny.config, plain), backend)


def test_experts_have_one_type_even_if_one_is_in_order_by_chance():
    def quantise(name, weight):
        return q.gptq_parts(name, weight, desc_act=".experts.1." not in name)

    settings = dict(quant_method="gptq", bits=4, group_size=32, desc_act=True)
    folder = q.quantised(q.base("qwen3_moe"), settings, quantise)
    for backend in ("native", "torch"):
        assert_same_logits(folder.folder, folder.dequantised(), backend)


def test_fp8_keeps_its_larger_weights_exactly_if_scales_are_powers_of_two():
    folder = case("fp8 with e8m0")
    expected = folder.weights[f"{DOWN}.weight"].numpy().reshape(-1, 32)
    found = folder.repacked()[0].tensors[f"{DOWN}.weight"].to_float32().reshape(-1, 32)
    large = np.abs(expected) >= np.abs(expected).max(axis=1, keepdims=True) / 8
    np.testing.assert_array_equal(found[large], expected[large])
    assert relative_error(found, expected) < 0.0045  # 0.0054 with Q8_0's usual steps


@pytest.mark.parametrize(
    ("dtype", "theirs"),
    [("f8_e4m3", "float8_e4m3fn"), ("f8_e5m2", "float8_e5m2"), ("f8_e8m0", "float8_e8m0fnu")],
)
def test_every_byte_means_what_it_does_in_torch(dtype, theirs):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, theirs)).float()
    np.testing.assert_array_equal(byte_values(dtype), expected.numpy())


@pytest.mark.parametrize("width", range(1, 9))
def test_fields_of_any_width_are_unpacked(width):
    data = np.random.default_rng(width).integers(256, size=(3, 44), dtype=np.uint8)
    digits = np.unpackbits(data, axis=1, bitorder="little")[:, : 352 // width * width]
    expected = digits.reshape(3, -1, width) @ (1 << np.arange(width))
    np.testing.assert_array_equal(bits.unpack_fields(data, width), expected)


def test_mxfp4_experts_keep_their_bits():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 10, 2), dtype=torch.uint8)
    stored = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    folder = q.write({"quantization_config": {"quant_method": "mxfp4"}}, stored)
    (tensor,) = q.Quantised(folder, {}).repacked()[0].tensors.values()
    assert (tensor.name, tensor.dtype, tensor.nbytes) == ("experts.down_proj", "mxfp4", 60 * 17)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    np.testing.assert_array_equal(tensor.to_float32(), expected.numpy())


@pytest.mark.parametrize("block", [(16, 32), None])
def test_stacked_fp8_experts_have_scales_of_their_own(block):
    torch.manual_seed(0)
    weight = torch.randn(3, 40, 64) * torch.tensor([1, 10, 100])[:, None, None]
    stored, expected = q.fp8_parts("experts.down_proj", weight, block)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    (tensor,) = q.Quantised(q.write(config, stored), {}).repacked()[0].tensors.values()
    found = dequantize(tensor.as_matrix().read(35, 90), tensor.dtype)
    assert max(map(relative_error, found, expected.reshape(120, 64)[35:90].numpy())) < 0.01


def test_the_packed_form_follows_a_stack_whose_rows_are_permuted():
    torch.manual_seed(0)
    stored, expected = q.fp8_parts("experts.down_proj", torch.randn(3, 40, 72), (16, 32))
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": (16, 32)}}
    (tensor,) = (
        q.Quantised(q.write(config, stored), {}).repacked(for_torch=True)[0].tensors.values()
    )
    weight, order = Weight("w", tensor.shape, stacked=True), torch.randperm(120).numpy()
    packed = stored_source(weight, tensor, transposed=False).permuted(order).packed
    found = dequantize(packed.open()(35, 90), packed.dtype)[:, :72]
    np.testing.assert_array_equal(found, expected.reshape(120, 72)[order[35:90]])


def test_e5m2_is_converted_too():
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to(torch.float8_e5m2)
    stored = {"w.weight": weight, "w.weight_scale": torch.tensor(0.5)}
    folder = q.write({"quantization_config": {"quant_method": "fp8"}}, stored)
    (tensor,) = q.Quantised(folder, {}).repacked()[0].tensors.values()
    assert relative_error(tensor.to_float32(), weight.float().numpy() / 2) < 0.007


def test_nvfp4_rows_that_fill_no_block_of_64_are_converted():
    folder = q.compressed(NVFP4, tiny=variant("llama", intermediate_size=48))
    tensors = folder.repacked()[0].tensors
    assert {tensors[name].dtype for name in folder.weights} == {"q8_0", "f32"}
    for name, expected in folder.weights.items():
        assert relative_error(tensors[name].to_float32(), expected.numpy()) < 0.007


def test_rows_that_fill_no_whole_block_stay_exact():
    folder = q.fp8(tiny=variant("llama"))
    tensor = folder.repacked()[0].tensors[f"{DOWN}.weight"]
    assert (tensor.dtype, tensor.shape[1]) == ("f32", 168)
    np.testing.assert_array_equal(tensor.to_float32(), folder.weights[tensor.name])


def test_training_starts_from_the_exact_weights_and_saves_no_settings():
    folder = case("fp8 experts")
    model = load_model(open_checkpoint(folder.folder), for_saving=True)
    plain = load_model(open_checkpoint(folder.dequantised()), for_saving=True)
    assert model.config == plain.config
    for weight, source in plain.weights.items():
        np.testing.assert_array_equal(model.weights[weight].to_float32(), source.to_float32())


def test_fp8_weights_do_not_make_a_gpu_compute_in_float32():
    model = load_model(open_checkpoint(case("fp8 by block").folder), for_torch=True)
    assert Rank(model, EngineConfig(), 0, on_gpu=True).dtype is torch.bfloat16


def test_a_packed_layer_is_read_once_and_released_with_its_reader(monkeypatch):
    held, read_words = [], gptq._read_words

    def watched(tensor):
        held.append(weakref.ref(words := read_words(tensor)))
        return words

    monkeypatch.setattr(gptq, "_read_words", watched)
    tensors, names = case("awq").repacked()[0].tensors, list(case("awq").weights)
    with ThreadPoolExecutor(1) as pool:
        for pair, start in itertools.product(zip(names[::2], names[1::2], strict=True), (0, 8)):
            for name in pair:  # in turn, as a gate and an up projection are
                pool.submit(tensors[name].read, start, start + 8).result()
        assert len(held) == len(names)
        assert sum(it() is not None for it in held) == 2
    assert all(it() is None for it in held)


@pytest.mark.parametrize(("name", "warnings"), [("fp8 by block", 1), ("gptq", 0)])
def test_rounding_is_reported_once(name, warnings, caplog):
    with caplog.at_level(logging.WARNING, "unpad"), unpad.LLM(case(name).folder, threads=1):
        assert len(caplog.messages) == warnings
    assert all("FP8 weights are converted to Q8_0" in it for it in caplog.messages)


def planned(capsys, source, *flags):
    with pytest.raises(SystemExit) as ending:
        run(["plan", str(source), "--threads", "1", "--memory", "1GiB", *flags])
    assert not ending.value.code
    return capsys.readouterr()


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("awq", "asymmetric 4-bit weights are read as Q5_0, without loss"),
        ("gptq act-order", "act-order 4-bit weights are converted to Q8_0"),
        ("two groups", "symmetric 8-bit weights are read as Q8_0"),
    ],
)
def test_the_plan_is_the_same_before_a_download(hub, capsys, name, line):
    shutil.copytree(case(name).folder, hub.folder, dirs_exist_ok=True)
    assert " ".join(planned(capsys, REPO).err.split()).count(line) == 1
    remote, local = (json.loads(planned(capsys, it, "--json").out) for it in (REPO, hub.folder))
    assert remote["conversions"] == local["conversions"]
    assert remote["weights"] == local["weights"]
    assert WEIGHTS not in hub.sent


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(hub, name, file, settings):
    shutil.copytree(case(name).folder, hub.folder, dirs_exist_ok=True)
    write_json(hub.folder / "config.json", q.base().config)
    write_json(hub.folder / file, settings)
    with unpad.LLM(REPO, threads=1) as llm, unpad.LLM(case(name).folder, threads=1) as expected:
        np.testing.assert_array_equal(llm.logits([1, 2, 3]), expected.logits([1, 2, 3]))


def changed(leaf, change):
    def edit(tensors):
        name = f"{DOWN}.{leaf}"
        if (tensor := change(tensors.pop(name, None))) is not None:
            tensors[name] = tensor

    return edit


def removed(leaf):
    return changed(leaf, lambda tensor: None)


def with_byte(value):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("fp8 by block", removed("weight_scale_inv"), "lacks its .*weight_scale_inv"),
        ("fp8 by block", changed("weight_scale_inv", lambda it: it.repeat(3, 1)), r"\[1, 2\]"),
        ("fp8 by block", changed("weight_scale_inv", lambda it: it / 0), "not finite"),
        ("fp8 by block", changed("weight_scale_inv", lambda it: it * 1e12), "far too large"),
        ("fp8 by block", changed("weight_scale_inv", lambda it: it.int()), "type I32"),
        ("fp8 by block", changed("weight", with_byte(0xFF)), "not finite"),
        ("fp8 by block", changed("weight", lambda it: it.float()), "is not quantised, but"),
        ("fp8 by block", changed("weight", lambda it: it.flatten()), "only matrices"),
        ("fp8 by block", changed("weight", lambda it: it.view(torch.int8)), "type I8"),
        ("fp8 by block", changed("weight", lambda it: it[:100]), "the config implies"),
        ("modelopt nvfp4", removed("weight_scale_2"), "lacks its .*weight_scale_2"),
        ("modelopt nvfp4", changed("pre_quant_scale", lambda _: torch.ones(192)), "no use"),
        ("nvfp4", changed("weight_global_scale", lambda it: it * 0), "is zero"),
        ("nvfp4", changed("weight_global_scale", lambda it: it.repeat(2)), "one value"),
        ("nvfp4", changed("weight_scale", with_byte(0xB8)), "negative"),
        ("mxfp4", changed("weight_scale", with_byte(255)), "not finite"),
        ("mxfp4", changed("weight_scale", lambda it: it[:, 1:]), r"should have \[128, 6\]"),
        ("int4", removed("weight_scale"), "lacks its .*weight_scale"),
        ("int4", changed("weight_scale", lambda it: it.T), r"implies \[128, 6\]"),
        ("int4", changed("weight", lambda _: torch.ones(128, 192)), "also stored as"),
        ("int4", changed("weight_zero_point", lambda _: torch.ones(128, 6).char()), "symmetric"),
        ("int4 with zero points", removed("weight_zero_point"), "lacks its"),
        ("int4 with zero points", changed("weight_zero_point", lambda it: it[1:]), "should have"),
        ("gptq", removed("qzeros"), "lacks its .*qzeros"),
        ("gptq", removed("qweight"), "no use"),
        ("gptq", changed("scales", lambda it: it[:5]), "4 bits in groups of 32"),
        ("gptq", changed("scales", lambda it: it * torch.nan), "not finite"),
        ("gptq", changed("qweight", lambda it: it.float()), "type F32"),
        ("gptq", changed("qzeros", lambda it: it + 0x11111111), "checkpoint_format"),
        ("gptq", changed("qzeros", with_byte(0)), "calls it symmetric"),
        ("gptq", changed("g_idx", lambda it: it + 1), "not one of the 6"),
        ("gptq", changed("g_idx", lambda it: it[1:]), r"should have \[192\]"),
        ("gptq act-order", removed("g_idx"), "lacks its .*g_idx"),
        ("awq", changed("qweight", lambda it: it.T), "groups of 16"),
        ("awq", changed("act.scales", lambda _: torch.ones(192)), "no use"),
    ],
)
def test_a_damaged_tensor_is_named(name, edit, cause):
    with pytest.raises(unpad.UnpadError, match=f"{DOWN}.*{cause}"):
        unpad.LLM(case(name).edited(edit).folder, threads=1)


def one_group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4 | weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "with bitsandbytes, .* or a GGUF file"),
        ("gptq", {"quant_method": None, "load_in_8bit": True}, "with bitsandbytes"),
        ("gptq", {"quant_method": None}, "an unknown method"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the marlin format"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "zero point 7, not the symmetric 8"),
        ("gptq", {"bits": 16}, "bits in its quantization_config is 16"),
        ("gptq", {"bits": None}, "bits in its quantization_config is missing"),
        ("gptq", {"bits": 8}, "8 bits in groups of 32"),
        ("gptq", {"group_size": 0}, "group_size .* is 0"),
        ("gptq", {"group_size": 48}, "4 bits in groups of 48"),
        ("gptq", {"sym": "yes"}, "sym .* is 'yes'"),
        ("gptq", {"rotation": "hadamard"}, "rotated weights"),
        ("awq", {"version": "gemv"}, "AWQ in the gemv format"),
        ("awq", {"bits": 8}, "AWQ in 8 bits"),
        ("fp8 by block", {"weight_block_size": [128]}, r"weight_block_size .* is \[128\]"),
        ("fp8 by block", {"weight_block_size": [64, 64]}, "weight_scale_inv has shape"),
        ("modelopt nvfp4", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ("int4", {"format": "marlin-24"}, "marlin-24 format"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (
            "int4",
            {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "transforms of activations",
        ),
        ("int4", one_group(strategy="token"), "strategy .* is 'token'"),
        ("int4", one_group(group_size=64), "weight_scale has shape"),
        ("int-quantized", one_group(strategy="channel"), "more than 4 bits"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(name, settings, cause):
    with pytest.raises(unpad.UnpadError, match=cause):
        unpad.LLM(case(name).edited(**settings).folder, threads=1)


def test_mlx_is_refused_by_name():
    settings = {"group_size": 64, "bits": 4}
    config = q.base().config | {"quantization": settings, "quantization_config": settings}
    with pytest.raises(unpad.UnpadError, match="quantised with MLX"):
        unpad.LLM(q.write(config, load_file(q.base().folder / WEIGHTS)))


@pytest.mark.parametrize("name", ["gptq with overrides", "two groups", "fp8 by block", "awq"])
def test_no_value_in_the_settings_escapes_as_another_error(name):
    def mutations(value):
        yield from (None, True, -1, 0, 3, 2**70, 0.5, "", "re:(", [], [0, 0], ["re:("], {}, {"": 1})
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield from (value | {key: it} for it in mutations(inner))

    checkpoint, refused = open_checkpoint(case(name).folder), 0
    for settings in mutations(checkpoint.config["quantization_config"]):
        try:
            plain, _ = repack(replace(checkpoint, config={"quantization_config": settings}))
            for tensor in plain.tensors.values():
                tensor.read(0, 1)
        except unpad.UnpadError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("desc_act", [False, True])
def test_gptq_turns_gpt2s_matrices_round_whatever_type_they_are_read_as(desc_act):
    def quantise(name, weight):
        parts, meaning = q.gptq_parts(name, weight.T, desc_act=desc_act)
        return parts, meaning.T

    settings = dict(quant_method="gptq", bits=4, group_size=32, desc_act=desc_act)
    folder = q.quantised(variant("gpt2"), settings, quantise)
    assert_same_logits(folder.folder, folder.dequantised(), "torch")
