import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from tests.support.checkpoint_files import (
    assert_holds_sample,
    sample_arrays,
    write_folder,
    write_gguf,
)
from tests.support.graphs import gguf_values
from unpad.checkpoint import dequantize, open_checkpoint, row_bytes
from unpad.checkpoint.dtypes import DECODERS
from unpad.errors import CheckpointError, UnsupportedError

Type = gguf.GGMLQuantizationType


@pytest.mark.parametrize("dtype", DECODERS)
def test_any_bytes_dequantize_as_in_the_gguf_package(dtype):
    raw = np.random.default_rng(1).integers(0, 256, (200, row_bytes(dtype, 512)), np.uint8)
    expected = gguf_values(raw, dtype)
    if dtype == "mxfp4":  # its two subnormal scales count as 0
        expected.reshape(-1, 32)[raw.reshape(-1, 17)[:, 0] < 2] = 0
    np.testing.assert_array_equal(dequantize(raw, dtype), expected, strict=True)
    np.testing.assert_array_equal(dequantize(raw[::3], dtype), expected[::3], strict=True)
    assert dequantize(raw[:0], dtype).shape == (0, 512)


def test_rows_that_are_not_whole_blocks_are_refused():
    with pytest.raises(UnsupportedError, match="multiple of 32"):
        row_bytes("q8_0", 48)
    with pytest.raises(UnsupportedError, match="whole q4_0 blocks"):
        dequantize(np.zeros((1, 20), np.uint8), "q4_0")


def test_an_unsupported_type_opens_but_names_itself_when_converted(tmp_path):
    raw = np.zeros((2, 292), np.uint8)
    path = write_gguf(tmp_path / "m.gguf", lambda w: w.add_tensor("w", raw, raw_dtype=Type.Q8_K))
    tensor = open_checkpoint(path).tensors["w"]
    assert (tensor.shape, tensor.read().shape) == ((2, 256), (2, 292))
    with pytest.raises(UnsupportedError, match=r"'w'.*q8_k"):
        tensor.to_float32()


def test_rows_are_sliced_like_a_list_from_any_thread(tmp_path):
    tensors = open_checkpoint(write_folder(tmp_path)).tensors
    expected = sample_arrays()["first"].view(np.uint8)
    spans = [(start, stop) for start in range(8) for stop in [*range(8), None]]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda span: tensors["first"].read(*span), spans)
    for rows, (start, stop) in zip(found, spans, strict=True):
        np.testing.assert_array_equal(rows, expected[start:stop], strict=True)
    assert tensors["second"].read(1).shape == (1, 48)
    assert tensors["third"].read().shape == (1, 32)


def test_the_opened_file_is_read_after_its_path_changes(tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    checkpoint = open_checkpoint("model")
    monkeypatch.chdir(folder)
    (folder / "other").write_bytes(b"other")
    (folder / "other").replace(folder / "model.safetensors")
    assert checkpoint.path == folder
    assert_holds_sample(checkpoint)


def test_a_file_cut_short_after_opening_is_an_error(tmp_path):
    tensor = open_checkpoint(write_folder(tmp_path)).tensors["first"]
    os.truncate(tensor.path, tensor.offset + 5)
    with pytest.raises(CheckpointError, match=r"model.safetensors is cut off: tensor 'first'"):
        tensor.read()


def test_files_close_with_their_last_tensor(tmp_path):
    write_folder(tmp_path, sharded=True)
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        open_checkpoint(tmp_path)
    assert len(os.listdir("/dev/fd")) <= before
