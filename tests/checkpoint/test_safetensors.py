import json
import random

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from tests.support.checkpoint_files import assert_holds_sample, write_folder, write_json
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnpadError, UnsupportedError


@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_opens(tmp_path, sharded):
    checkpoint = open_checkpoint(write_folder(tmp_path, sharded, hidden_size=8))
    assert (checkpoint.format, checkpoint.path) == ("safetensors", tmp_path)
    assert checkpoint.config == {"model_type": "llama", "hidden_size": 8}
    assert_holds_sample(checkpoint)


def test_scalars_empty_tensors_and_integers_are_read(tmp_path):
    arrays = {
        "f32": np.array(1.5, np.float32),
        "f16": np.zeros((0, 4), np.float16),
        "i64": np.arange(6).reshape(2, 3),
        "bool": np.ones((1, 1, 2, 2), bool),
    }
    save_file(arrays, write_folder(tmp_path) / "model.safetensors")
    tensors = open_checkpoint(tmp_path).tensors
    for name, array in arrays.items():
        assert (tensors[name].dtype, tensors[name].shape) == (name, array.shape)
        assert tensors[name].read().tobytes() == array.tobytes()
    assert tensors["f32"].to_float32() == 1.5
    assert tensors["f16"].to_float32().shape == (0, 4)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"t": entry(offsets=(0, 4))}, "'t' needs 8 bytes"),
        ({"t": entry(offsets=(8, 0))}, "'t' needs 8 bytes"),
        ({"t": entry(offsets=(-8, 0))}, "'t' has no valid"),
        ({"t": entry(offsets=(2**60, 2**60 + 8))}, "cut off: tensor 't'"),
        ({"t": entry(shape=(2.0,))}, "'t' has no valid"),
        ({"t": entry(shape=(-1, -2))}, "'t' has no valid"),
        ({"t": entry(shape=[1] * 1000)}, "'t' has no valid"),
        ({"t": entry(shape=(2**62, 0), offsets=(0, 0))}, "'t' .* cannot have the shape"),
        ({"t": entry(dtype="F3")}, "'t' .* unknown type 'F3'"),
        ({"t": None}, "'t' has no valid"),
        ({"t": entry(), "u": entry(offsets=(4, 12))}, "'t' and 'u' overlap"),
        pytest.param('{"t": 1, "t": 2}', "'t' appears twice", id="repeat"),
        pytest.param('{"t":' + "[" * 100_000, "not valid JSON", id="nesting"),
        pytest.param('{"t":' + "9" * 100_000 + "}", "not valid JSON", id="digits"),
        pytest.param(" []", "not a JSON object", id="list"),
    ],
)
def test_a_hostile_header_is_refused_by_name(tmp_path, header, message):
    data = (header if isinstance(header, str) else json.dumps(header)).encode()
    path = write_folder(tmp_path) / "model.safetensors"
    path.write_bytes(len(data).to_bytes(8, "little") + data + bytes(16))
    with pytest.raises((CheckpointError, UnsupportedError), match=message) as caught:
        open_checkpoint(tmp_path)
    assert "model.safetensors" in str(caught.value)


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    path = write_folder(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=r"model.safetensors is cut off"):
            open_checkpoint(tmp_path)


def test_a_mutated_header_is_judged_as_the_safetensors_package_judges_it(tmp_path):
    path = write_folder(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    rng = random.Random(0)
    compared = 0
    for _ in range(2000):
        mutated = bytearray(data)
        mutated[rng.randrange(8 + data[0] + 256 * data[1])] = rng.choice(b'0123489-,[]"{} x\0\xff')
        path.write_bytes(mutated)
        try:
            theirs = safetensors.deserialize(bytes(mutated))
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = {n: t.read().tobytes() for n, t in open_checkpoint(tmp_path).tensors.items()}
        except UnpadError:
            assert theirs is None
            continue
        if theirs is not None:
            assert ours == {name: bytes(tensor["data"]) for name, tensor in theirs}
            compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    "shard", ["../outside/model.safetensors", "{outside}", "a\\b.safetensors", "x.bin", "", 7, []]
)
def test_a_shard_must_be_a_safetensors_file_inside_the_folder(tmp_path, shard):
    outside = write_folder(tmp_path / "outside") / "model.safetensors"
    folder = write_folder(tmp_path / "model", sharded=True)
    shard = str(outside) if shard == "{outside}" else shard
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"first": shard}})
    with pytest.raises(CheckpointError, match=r"'first' .* not a safetensors file inside"):
        open_checkpoint(folder)


def test_a_missing_shard_tensor_or_index_is_named(tmp_path):
    first, second, _ = sorted(write_folder(tmp_path, sharded=True).glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(CheckpointError, match=r"00002-of-00003.safetensors lacks tensor 'second'"):
        open_checkpoint(tmp_path)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00003.safetensors: No such file"):
        open_checkpoint(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match=r"no model.safetensors.index.json"):
        open_checkpoint(tmp_path)
