"""Quantised folders, packed and unpacked by transformers and compressed-tensors."""

import copy
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.zoo import WEIGHTS, scratch_folder, variant
from unpad.checkpoint import open_checkpoint
from unpad.checkpoint.repacking import repack

WIDTHS = dict(hidden_size=128, intermediate_size=192, num_attention_heads=4, head_dim=16)


@cache
def base(name="llama"):
    """Rows are of 64, 128 and 192 weights, and so not always whole groups of 128."""
    experts = dict(moe_intermediate_size=64, num_experts=4) if "moe" in name else {}
    return variant(name, **WIDTHS, **experts)


@dataclass(frozen=True)
class Quantised:
    folder: Path
    weights: dict  # each quantised weight, as its own library dequantises it

    def repacked(self, **arguments):
        return repack(open_checkpoint(self.folder), **arguments)

    def edited(self, tensors=None, **settings):
        config = json.loads((self.folder / "config.json").read_text())
        config["quantization_config"] |= settings
        stored = load_file(self.folder / WEIGHTS)
        if tensors:
            tensors(stored)
        return Quantised(write(config, stored), self.weights)

    def dequantised(self):
        """The folder of the same model in float32."""
        config = json.loads((self.folder / "config.json").read_text())
        del config["quantization_config"]
        layers = tuple(name.removesuffix("weight") for name in self.weights)
        stored = load_file(self.folder / WEIGHTS)
        kept = {k: v for k, v in stored.items() if k.endswith("bias") or not k.startswith(layers)}
        return write(config, kept | self.weights)


def write(config, tensors):
    folder = scratch_folder()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: it.contiguous().clone() for name, it in tensors.items()}, folder / WEIGHTS)
    return folder


def quantised(tiny, settings, quantise):
    """`quantise(name, weight)` gives the tensors that replace a projection, and their meaning."""
    torch.manual_seed(0)
    stored, weights = load_file(tiny.folder / WEIGHTS), {}
    for name in [name for name in stored if name.endswith("_proj.weight") or ".c_" in name]:
        if stored[name].ndim == 2:
            parts, weights[name] = quantise(name, stored.pop(name))
            stored |= parts
    return Quantised(write(tiny.config | {"quantization_config": settings}, stored), weights)


def fp8_parts(name, weight, block, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    rows, columns = weight.shape[-2:]
    extent = block or (rows, columns)
    padded = torch.nn.functional.pad(weight, (0, -columns % extent[1], 0, -rows % extent[0]))
    parts = Fp8Quantize(SimpleNamespace(quantization_config=config))._quantize_one(name, padded)
    meaning = Fp8Dequantize(None)._dequantize_one(*parts.values(), torch.float32)
    parts[name] = parts[name][..., :rows, :columns]
    return parts, meaning[..., :rows, :columns]


def fp8(block=(128, 128), scale_fmt="float", tiny=None):
    settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}
    return quantised(tiny or base(), settings, lambda *it: fp8_parts(*it, block, scale_fmt))


def _rounded(weight, bits, groups, symmetric):
    """Unsigned values, and [groups, outputs] zero points and scales, given each input's group."""
    top = 2**bits - 1
    columns = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([f(it, 1) for it in columns]) for f in (torch.amin, torch.amax))
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1))
    if not symmetric:
        zeros = (-low / scales).round().clamp(0, top)
        zeros[0, 1], zeros[-1, -2] = 0, top
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, top)
    return values, zeros, scales, ((values - zeros[groups]) * scales[groups].float()).T


def _words(values, bits, axis):
    pytest.importorskip("compressed_tensors")  # a GPU's machine may lack it
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    return pack_to_int32((values - 2 ** (bits - 1)).to(torch.int8), bits, axis)


def gptq_parts(name, weight, bits=4, group=32, sym=True, desc_act=False, form="gptq"):
    inputs = weight.shape[1]
    places = torch.randperm(inputs) if desc_act else torch.arange(inputs)
    groups = places // (group if group > 0 else inputs)
    values, zeros, scales, meaning = _rounded(weight, bits, groups, sym)
    parts = {
        "qweight": _words(values, bits, 0),
        "qzeros": _words((zeros - int(form == "gptq")) % 2**bits, bits, 1),
        "scales": scales,
        "g_idx": groups.int(),
    }
    return {name.removesuffix("weight") + leaf: it for leaf, it in parts.items()}, meaning


def gptq(bits=4, group=32, sym=True, desc_act=False, form="gptq", tiny=None):
    settings = dict(quant_method="gptq", bits=bits, group_size=group, sym=sym, desc_act=desc_act)
    arguments = bits, group, sym, desc_act, form
    settings["checkpoint_format"] = form
    return quantised(tiny or base(), settings, lambda *it: gptq_parts(*it, *arguments))


def awq(group=64, tiny=None):
    """Any words are a valid layer, so these are random, and compressed-tensors says what of."""
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    def quantise(name, weight):
        outputs, inputs = weight.shape
        words, zeros = (
            torch.randint(256, (rows, outputs // 2), dtype=torch.uint8).view(torch.int32)
            for rows in (inputs, inputs // group)
        )
        scales = (torch.rand(inputs // group, outputs) * 0.03).half()
        unpacked = AutoAWQConverter.unpack_awq(words, zeros, 4)
        values, points = (it & 15 for it in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
        groups, layer = torch.arange(inputs) // group, name.removesuffix("weight")
        parts = {f"{layer}qweight": words, f"{layer}qzeros": zeros, f"{layer}scales": scales}
        return parts, ((values - points[groups]) * scales[groups].float()).T

    settings = dict(quant_method="awq", bits=4, group_size=group, version="GEMM", zero_point=True)
    return quantised(tiny or base(), settings, quantise)


def compressed(*groups, ignore=("lm_head",), tiny=None, scale_type=torch.bfloat16):
    """Each group is the arguments of its weights, and perhaps `targets`."""
    import compressed_tensors.quantization as ct
    from compressed_tensors import ModelCompressor

    tiny, weights = tiny or base(), {}
    model = copy.deepcopy(tiny.model).to(scale_type)
    schemes = {
        f"group_{n}": {"targets": it.pop("targets", ["Linear"]), "weights": it}
        for n, it in enumerate(map(dict, groups))
    }
    config = ct.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    ct.apply_quantization_config(model, config, show_progress=False)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weights[f"{name}.weight"] = _calibrate(layer)
    compressor, folder = ModelCompressor.from_pretrained_model(model), scratch_folder()
    compressor.compress_model(model)
    (folder / "config.json").write_text(json.dumps(tiny.config))
    compressor.update_config(str(folder))
    stored = {name: it.detach().contiguous().clone() for name, it in model.state_dict().items()}
    if tiny.config.get("tie_word_embeddings"):
        del stored["lm_head.weight"]
    save_file(stored, folder / WEIGHTS)
    return Quantised(folder, weights)


@torch.no_grad()
def _calibrate(layer):
    """Sets a layer's scales from its extremes. Returns the weight that it will then stand for."""
    import compressed_tensors.quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight, overall = layer.quantization_scheme.weights, layer.weight, None
    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height, width = (rows, columns) if args.strategy == "tensor" else (height, width)
    width = columns if width < 0 else width
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    scale = layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
    zero = layer.weight_zero_point.copy_(zero.reshape(scale.shape))
    values = ct.quantize(weight, scale, zero, args, global_scale=overall).float()
    return ct.dequantize(values, scale.float(), zero, args, torch.float32, overall)
