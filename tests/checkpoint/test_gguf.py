import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from tests.support.checkpoint_files import add_sample_arrays, assert_holds_sample, write_gguf
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnpadError, UnsupportedError

Type = gguf.GGMLQuantizationType


def text(value):
    return struct.pack("<Q", len(value)) + value


def entry(key, kind, payload):
    return text(key) + struct.pack("<I", kind) + payload


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def tensor(name, axes, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)


def raw_file(entries=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(entries))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*entries, *tensors])


def fill_sample(writer):
    writer.add_array("words", ["a", "żółw", ""])
    writer.add_array("numbers", [1, 2, 3])
    writer.add_float32("general.sampling.temp", 0.6)
    writer.add_uint32("tokenizer.ggml.eos_token_id", 2)
    add_sample_arrays(writer)


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_every_tensor_type_is_found_where_the_gguf_package_finds_it(tmp_path, alignment):
    rng = np.random.default_rng(0)

    def fill(writer):
        if alignment:
            writer.add_custom_alignment(alignment)
        for kind in Type:
            if kind != Type.Q8_1 and kind <= 41:  # Q8_1 is for activations, and never stored
                raw = rng.integers(0, 256, (2, 3, 5 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
                writer.add_tensor(kind.name, raw, raw_dtype=kind)

    path = write_gguf(tmp_path / "m.gguf", fill)
    tensors = open_checkpoint(path).tensors
    expected = gguf.GGUFReader(path).tensors
    assert len(tensors) == len(expected) > 30
    for other in expected:
        ours = tensors[other.name]
        assert ours.dtype == other.tensor_type.name.lower()
        assert ours.shape == tuple(reversed(other.shape.tolist()))
        assert (ours.offset, ours.nbytes) == (other.data_offset, other.n_bytes)
        assert ours.read().tobytes() == other.data.tobytes()


def test_every_kind_of_metadata_is_read(tmp_path):
    values = {
        "uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3,
        "uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.5, "float64": 0.1, "bool": True,
        "string": "żółw 🐢",
    }  # fmt: skip

    def fill(writer):
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
        writer.add_array("floats", [0.5, -2.0])
        writer.add_array("nested", [["a"], ["b", "c"]])

    config = dict(open_checkpoint(write_gguf(tmp_path / "m.gguf", fill)).config)
    assert config.pop("floats").tolist() == [0.5, -2.0]
    assert list(map(list, config.pop("nested"))) == [["a"], ["b", "c"]]
    assert config == {"general.architecture": "llama", **values}


@pytest.mark.parametrize("odd_share", [0, 0.001, 0.05, 1])
@pytest.mark.parametrize("odd", ["", "\0", "x" * 256, "é" * 300, "\1" + "\0" * 7 + "y"])
def test_long_string_arrays_survive_strings_that_look_like_lengths(tmp_path, odd, odd_share):
    rng = random.Random(0)
    count = 15_000 if odd_share < 0.01 else 1500
    words = [odd if rng.random() < odd_share else f"ż{n}" * rng.randint(1, 3) for n in range(count)]
    payload = array(8, count) + b"".join(text(word.encode()) for word in words)
    path = tmp_path / "m.gguf"
    path.write_bytes(raw_file([entry(b"words", 9, payload), entry(b"after", 8, text(b"end"))]))
    config = open_checkpoint(path).config
    assert list(config["words"]) == words
    assert (config["words"][7], config["words"][-1]) == (words[7], words[-1])
    assert config["after"] == "end"


def test_version_2_is_read(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", fill_sample)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_holds_sample(open_checkpoint(path))


HOSTILE = {
    "not a GGUF": b"GGML" + bytes(40),
    "version 1": raw_file(version=1),
    "big-endian": raw_file(version=3 << 24),
    "claims .* tensors": raw_file(counts=(2**60, 0)),
    "claims .* metadata keys": raw_file(counts=(0, 2**60)),
    "'k' claims .* bytes of text": raw_file([entry(b"k", 8, struct.pack("<Q", 2**62))]),
    "cut off: metadata 'k'": raw_file([entry(b"k", 9, array(6, 20_000_000))]),
    "'k' claims .* strings": raw_file([entry(b"k", 9, array(8, 2**40))]),
    "'k' claims .* arrays": raw_file([entry(b"k", 9, array(9, 2**40))]),
    "'k' nests arrays too deeply": raw_file([entry(b"k", 9, array(9, 1) * 5000)]),
    "'k' has the unknown value type 99": raw_file([entry(b"k", 99, b"")]),
    "'k' appears twice": raw_file([entry(b"k", 0, b"1")] * 2),
    "alignment is 0": raw_file([entry(b"general.alignment", 4, bytes(4))]),
    "alignment is 'x'": raw_file([entry(b"general.alignment", 8, text(b"x"))]),
    "'t' claims 9 dimensions": raw_file([], [tensor(b"t", [1] * 9)]),
    "'t' .* cannot have the shape": raw_file([], [tensor(b"t", [2**40, 2**40, 0])]),
    "'t' of type q8_0 cannot": raw_file([], [tensor(b"t", [33], kind=8)]),
    "'t' .* unknown type 999": raw_file([], [tensor(b"t", [1], kind=999)]),
    "'t' is not aligned": raw_file([], [tensor(b"t", [1], offset=4)]),
    "cut off: tensor 't'": raw_file([], [tensor(b"t", [1], offset=2**63)]),
    "'t' appears twice": raw_file([], [tensor(b"t", [8]), tensor(b"t", [8], offset=32)]),
    "'t' and 'u' overlap": raw_file([], [tensor(b"t", [9]), tensor(b"u", [8], offset=32)]),
}


@pytest.mark.parametrize("message", HOSTILE)
def test_a_hostile_header_is_refused_by_name_in_little_memory(tmp_path, message):
    path = tmp_path / "hostile.gguf"
    path.write_bytes(HOSTILE[message] + bytes(200))
    tracemalloc.start()
    try:
        with pytest.raises((CheckpointError, UnsupportedError), match=message) as caught:
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    assert "hostile.gguf" in str(caught.value)


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", fill_sample)
    data = path.read_bytes()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=r"m.gguf is cut off"):
            open_checkpoint(path)
    assert list(open_checkpoint(path, weights=False).config["words"]) == ["a", "żółw", ""]


def test_a_mutated_header_is_refused_or_read_as_the_gguf_package_reads_it(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", fill_sample)
    data = path.read_bytes()
    header_size = open_checkpoint(path).tensors["first"].offset
    rng = random.Random(0)
    compared = 0
    for _ in range(1500):
        mutated = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            mutated[rng.randrange(header_size)] = rng.choice([0, 1, 2, 8, 9, 65, 127, 255])
        path.unlink()
        path.write_bytes(mutated)
        try:
            tensors = open_checkpoint(path).tensors
        except UnpadError:
            continue
        ours = {name: tensor.read().tobytes() for name, tensor in tensors.items()}
        try:
            theirs = {other.name: other.data.tobytes() for other in gguf.GGUFReader(path).tensors}
        except UnicodeDecodeError:
            continue
        assert ours == theirs
        compared += 1
    assert compared > 100


def test_a_split_file_opens_from_any_part_or_its_folder(tmp_path):
    write_gguf(tmp_path / "m.gguf", fill_sample, split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for source in [*parts, tmp_path]:
        checkpoint = open_checkpoint(source)
        assert (checkpoint.path, checkpoint.config["words"][0]) == (parts[0], "a")
        assert_holds_sample(checkpoint)

    parts[2].replace(parts[1])
    with pytest.raises(CheckpointError, match="is not part 2 of 3"):
        open_checkpoint(parts[0])
    parts[1].unlink()
    with pytest.raises(CheckpointError, match="m-00002-of-00003"):
        open_checkpoint(parts[0])
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        open_checkpoint(parts[0].rename(tmp_path / "renamed.gguf"))
