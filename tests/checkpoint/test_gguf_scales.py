"""GGUF tensors with a scale beside them, as llama.cpp writes them for NVFP4 and FP8."""

import gguf
import numpy as np
import pytest
import torch

import unpad
from tests.support.checkpoint_files import write_gguf
from tests.support.gguf_models import write_model
from tests.support.zoo import random_ids, variant
from unpad.checkpoint import open_checkpoint
from unpad.checkpoint.dtypes import BLOCKS
from unpad.checkpoint.repacking import repack
from unpad.checkpoint.repacking.gguf_scales import _BLOCK_SCALES

UP = "blk.0.ffn_up_exps"
SCALES = np.float32([0.5, 2, 0.125])


def random_blocks(dtype):
    """Three experts. With two bits clear in each byte, every float16 is finite."""
    elements, size = BLOCKS[dtype]
    shape = 3, 5, 256 // elements * size
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8) & 0xBB | 0x20


def written(folder, tensors):
    def fill(writer):
        for name, (values, dtype) in tensors.items():
            writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[dtype.upper()])

    return write_gguf(folder / "model.gguf", fill)


def repacked(folder, tensors, **arguments):
    return repack(open_checkpoint(written(folder, tensors)), **arguments)


def in_the_package(dtype):
    return dtype.upper() in gguf.GGMLQuantizationType.__members__ and dtype != "q1_0"


@pytest.mark.parametrize("dtype", ["nvfp4", "iq1_m", *filter(in_the_package, _BLOCK_SCALES)])
def test_each_expert_takes_its_scale_in(tmp_path, dtype):
    raw = random_blocks(dtype)
    stored = {f"{UP}.weight": (raw, dtype), f"{UP}.scale": (SCALES, "f32")}
    plain, _ = repacked(tmp_path, stored | {f"{UP}.input_scale": (SCALES, "f32")})
    (tensor,) = plain.tensors.values()
    assert tensor.dtype == {"nvfp4": "nvfp4_scaled", "iq1_m": "q8_0"}.get(dtype, dtype)
    expected = (
        gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype.upper()]) * SCALES[:, None, None]
    )
    error = np.linalg.norm(tensor.to_float32() - expected) / np.linalg.norm(expected)
    assert error <= (0.007 if dtype == "iq1_m" else 0)


def test_nvfp4_has_one_type_whether_or_not_its_scale_is_left_out(tmp_path):
    blocks = random_blocks("nvfp4"), "nvfp4"
    stored = {"gate.weight": blocks, "up.weight": blocks, "up.scale": (np.float32([4]), "f32")}
    gate, up = repacked(tmp_path, stored)[0].tensors.values()
    assert gate.dtype == up.dtype
    np.testing.assert_array_equal(4 * gate.to_float32(), up.to_float32())


def test_a_scale_that_the_architecture_applies_is_left_to_it(tmp_path):
    stored = {f"{UP}.weight": (random_blocks("nvfp4"), "nvfp4"), f"{UP}.scale": (SCALES, "f32")}
    plain, _ = repacked(tmp_path, stored, own_scales=["blk.{}.ffn_up_exps.scale"])
    assert [tensor.dtype for tensor in plain.tensors.values()] == ["nvfp4", "f32"]


def test_a_scale_of_another_shape_is_named(tmp_path):
    stored = {f"{UP}.weight": (random_blocks("q4_0"), "q4_0"), f"{UP}.scale": (SCALES[:2], "f32")}
    with pytest.raises(unpad.UnpadError, match=rf"{UP}.scale has shape \[2\]"):
        repacked(tmp_path, stored)


def test_fp8_is_converted(tmp_path):
    torch.manual_seed(0)
    values = (100 * torch.randn(3, 5, 64)).to(torch.float8_e4m3fn)
    stored = {"w.weight": (values.view(torch.int8).numpy(), "i8"), "w.scale": (SCALES, "f32")}
    # The gguf package has no name for type 43 yet.
    path, shape = written(tmp_path, stored), np.uint64([64, 5, 3]).tobytes()
    path.write_bytes(path.read_bytes().replace(shape + bytes([24]), shape + bytes([43])))
    plain, (conversion,) = repack(open_checkpoint(path))
    expected = values.float().numpy() * SCALES[:, None, None]
    assert (conversion.stored, conversion.dtype) == ("FP8", "q8_0")
    np.testing.assert_allclose(plain.tensors["w.weight"].to_float32(), expected, atol=4)


def test_a_model_with_scales_has_the_logits_of_one_without():
    def with_scales(metadata, tensors):
        for name in [name for name in tensors if name.endswith(("exps.weight", "attn_q.weight"))]:
            scales = 2 ** np.arange(1, 1 + np.prod(tensors[name].shape[:-2]), dtype=np.float32)
            tensors[name] = tensors[name] * scales.reshape(*tensors[name].shape[:-2], 1, 1)
            tensors[name.replace("weight", "scale")] = 1 / scales
        tensors["blk.0.attn_k.k_scale"] = np.float32([3])

    tiny, ids = variant("qwen3_moe", moe_intermediate_size=32), random_ids(20)
    paths = (write_model(tiny, edit=edit, quantise="q4_0") for edit in (None, with_scales))
    with unpad.LLM(next(paths), threads=1) as plain, unpad.LLM(next(paths), threads=1) as scaled:
        np.testing.assert_array_equal(scaled.logits(ids), plain.logits(ids))
