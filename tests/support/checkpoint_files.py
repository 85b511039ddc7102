"""Small checkpoint files, written by the formats' own packages."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file


def write_gguf(path, fill, **options):
    """`fill(writer)` adds the metadata and tensors."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def sample_arrays():
    rng = np.random.default_rng(0)
    return {
        "first": rng.standard_normal((6, 32), np.float32),
        "second": rng.standard_normal((2, 3, 8)).astype(np.float16),
        "third": rng.standard_normal(8, np.float32),
    }


def add_sample_arrays(writer):
    for name, array in sample_arrays().items():
        writer.add_tensor(name, array)


def write_folder(folder, sharded=False, **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", {"model_type": "llama", **config})
    arrays = sample_arrays()
    if not sharded:
        save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
        return folder
    weight_map = {name: f"model-{n:05}-of-00003.safetensors" for n, name in enumerate(arrays, 1)}
    for name, shard in weight_map.items():
        save_file({name: arrays[name]}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    return folder


def assert_holds_sample(checkpoint):
    assert checkpoint.tensors.keys() == sample_arrays().keys()
    for name, array in sample_arrays().items():
        found = checkpoint.tensors[name].to_float32()
        np.testing.assert_array_equal(found, array.astype(np.float32), strict=True)
