"""GGUF files made from others in seconds, where llama.cpp's own tools would take an hour."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from unpad.arrays import Bytes

Type = gguf.GGMLQuantizationType

_BLOCK_TENSOR = re.compile(r"blk\.(\d+)\.(.*)")
_DRAWN_BLOCKS = 1 << 17


def with_layers(source: Path, target: Path, layers: Sequence[int]) -> None:
    """Layer i of the copy is layer `layers[i]` of the source."""
    reader, count = gguf.GGUFReader(source), max(layers) + 1

    def changed(key: str, value: object) -> object:
        if key.endswith(".block_count"):
            return len(layers)
        per_layer = isinstance(value, list) and len(value) == count
        return [value[layer] for layer in layers] if per_layer else value  # type: ignore[index]

    writer = _with_metadata(reader, target, changed)
    for tensor in reader.tensors:
        names = [tensor.name]
        if found := _BLOCK_TENSOR.fullmatch(tensor.name):
            names = [f"blk.{i}.{found[2]}" for i, old in enumerate(layers) if old == int(found[1])]
        for name in names:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    _write(writer)


def with_random_matrices(source: Path, target: Path, dtype: str) -> None:
    """The layers' matrices become random blocks of `dtype`, and the others of Q6_K."""
    reader = gguf.GGUFReader(source)
    writer = _with_metadata(reader, target, lambda key, value: value)
    generator = np.random.default_rng(0)
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if len(tensor.shape) > 1:
            kind = Type[dtype.upper() if _BLOCK_TENSOR.match(tensor.name) else "Q6_K"]
            blocks, count = _blocks(kind), tensor.n_elements // gguf.GGML_QUANT_SIZES[kind][0]
            data = blocks[generator.integers(len(blocks), size=count)].reshape(len(data), -1)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    _write(writer)


@cache
def _blocks(kind: Type) -> Bytes:
    """Random bytes whose scales give weights of a usual size."""
    shape = _DRAWN_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        size = np.abs(gguf.dequantize(blocks, kind)).mean(axis=1)
    usual: Bytes = blocks[(size > 0.005) & (size < 0.05)]
    return usual


def _with_metadata(
    reader: gguf.GGUFReader, target: Path, changed: Callable[[str, object], object]
) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changed(key, field.contents()), *field.types)
    return writer


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
