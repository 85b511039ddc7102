"""The real hub client against a small local server."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from tests.support.checkpoint_files import (
    add_sample_arrays,
    assert_holds_sample,
    write_folder,
    write_gguf,
)
from tests.support.hub import REPO
from unpad.checkpoint import open_checkpoint
from unpad.errors import CheckpointError, UnsupportedError


@contextmanager
def files_no_larger_than(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


def test_only_the_needed_files_are_downloaded(hub, capsys):
    needed = {path.name for path in write_folder(hub.folder, sharded=True).iterdir()}
    add_files(hub.folder, "tokenizer.json", "vocab.json", "merges.txt", "pytorch_model.bin")
    add_files(hub.folder, "consolidated.safetensors", "onnx/model.onnx", "m.gguf", "modeling.py")
    assert open_checkpoint(REPO, weights=False).tensors == {}
    assert sorted(hub.sent) == ["config.json", "tokenizer.json"]
    assert_holds_sample(open_checkpoint(REPO))
    assert sorted(hub.sent) == sorted({*needed, "tokenizer.json"})
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"Downloading {REPO}/model-00003-of-00003.safetensors" in printed.err


def test_a_cached_model_opens_without_the_hub_or_its_client(hub):
    write_folder(hub.folder)
    open_checkpoint(REPO)
    requests = hub.requests
    script = (
        "import sys; from unpad.checkpoint import open_checkpoint; import unpad.text;"
        f"print(len(open_checkpoint('{REPO}').tensors),"
        "{'huggingface_hub', 'jinja2', 'rich', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3 set()\n"
    assert hub.requests == requests


def test_a_tag_downloads_one_gguf_model_with_all_its_parts(hub):
    write_gguf(hub.folder / "m-Q4_0.gguf", add_sample_arrays)
    (hub.folder / "Q8_0").mkdir()
    write_gguf(hub.folder / "Q8_0/m-Q8_0.gguf", add_sample_arrays, split_max_tensors=2)
    assert_holds_sample(open_checkpoint(f"{REPO}:Q8_0"))
    assert hub.sent == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    for source in (REPO, f"{REPO}:Q5_0"):
        with pytest.raises(CheckpointError, match=r"It has Q8_0/m-Q8_0.*, m-Q4_0.gguf"):
            open_checkpoint(source)
    assert open_checkpoint(f"{REPO}:Q4_0").path.name == "m-Q4_0.gguf"


def test_pickles_and_remote_code_are_refused_before_any_weights_come(hub):
    write_folder(hub.folder, model_type="custom", auto_map={"AutoConfig": "x.X"})
    with pytest.raises(UnsupportedError, match="remote code"):
        open_checkpoint(REPO)
    shutil.rmtree(hub.cache)
    (write_folder(hub.folder) / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match=r"pytorch_model.bin"):
        open_checkpoint(REPO)
    assert set(hub.sent) == {"config.json"}


def test_an_interrupted_download_resumes(hub):
    write_folder(hub.folder, sharded=True)
    hub.refusals["model-00002-of-00003.safetensors"] = ""
    with pytest.raises(CheckpointError, match=r"could not download model-00002.*: 403"):
        open_checkpoint(REPO)
    hub.refusals.clear()
    assert_holds_sample(open_checkpoint(REPO))
    assert len(hub.sent) == len(set(hub.sent))


def test_a_cache_that_another_client_filled_in_part_is_completed(hub):
    add_files(write_folder(hub.folder), "tokenizer.json")
    tokenizer = open_checkpoint(REPO).path / "tokenizer.json"
    tokenizer.unlink()
    shutil.rmtree(next(hub.cache.glob("*/unpad")))
    open_checkpoint(REPO)
    assert tokenizer.exists()


def test_a_hub_that_does_not_answer_times_out(hub, monkeypatch):
    write_folder(hub.folder)
    open_checkpoint(REPO)
    shutil.rmtree(next(hub.cache.glob("*/unpad")))
    hub.awake.clear()
    monkeypatch.setattr("unpad.checkpoint.hub._TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("unpad.checkpoint.hub._TIMEOUT_WITH_CACHE_SECONDS", 0.1)
    assert_holds_sample(open_checkpoint(REPO))
    with pytest.raises(CheckpointError, match="hub cannot be reached"):
        open_checkpoint("owner/other")


def test_gated_missing_and_offline_each_say_so(hub, monkeypatch):
    write_folder(hub.folder)
    hub.refusals["config.json"] = "GatedRepo"
    with pytest.raises(CheckpointError, match="is gated: accept its terms"):
        open_checkpoint(REPO)
    with pytest.raises(CheckpointError, match=r"not a local file or folder.*no such model"):
        open_checkpoint("owner/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        open_checkpoint(REPO)


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        (401, "Invalid credentials in Authorization header", "rejects your token"),
        (401, "Invalid username or password.", "no such model"),
        (403, "Access to this resource is disabled.", "has disabled"),
        (429, "", "limiting your requests"),
    ],
)
def test_each_refusal_of_the_hub_is_told_apart(hub, status, message, expected):
    hub.failure = status, b"", "", message
    with pytest.raises(CheckpointError, match=expected):
        open_checkpoint(REPO)


def test_a_full_disk_names_the_cache_and_the_download_goes_on_later(hub):
    write_folder(hub.folder)
    with files_no_larger_than(500), pytest.raises(CheckpointError, match="HF_HUB_CACHE can name"):
        open_checkpoint(REPO)
    assert_holds_sample(open_checkpoint(REPO))


def test_a_typo_inside_a_local_folder_is_reported_as_a_path(hub, tmp_path):
    write_folder(tmp_path / "models/smol")
    with pytest.raises(CheckpointError, match=r"^no such file .* Did you mean models/smol\?$"):
        open_checkpoint("models/smoll")


def test_a_cache_without_mistrals_tokenizer_works_offline_and_is_completed(hub, monkeypatch):
    add_files(write_folder(hub.folder), "tekken.json")
    tekken = open_checkpoint(REPO).path / "tekken.json"
    tekken.unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_holds_sample(open_checkpoint(REPO))
    open_checkpoint(REPO)
    assert tekken.exists()


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_fetching_only_headers_caches_no_weights(hub, tmp_path, kind, has_ranges):
    hub.has_ranges = has_ranges
    table = np.ones((4096, 1024), np.float32)
    if kind == "gguf":

        def fill(writer):
            writer.add_array("long", ["word" * 10] * 40000)  # past the first megabyte
            writer.add_tensor("table", table)
            writer.add_tensor("rope_freqs.weight", np.float32([2, 3]))

        write_gguf(hub.folder / "model-F32.gguf", fill)
    else:
        (hub.folder / "config.json").write_text('{"model_type": "llama"}')
        safetensors.numpy.save_file({"table": table}, hub.folder / "model.safetensors")

    checkpoint = open_checkpoint(REPO, headers_dir=tmp_path / "headers")
    assert checkpoint.tensors["table"].shape == table.shape
    assert not checkpoint.tensors["table"].read(4095).any()
    assert not hub.cache.exists()
    if kind == "gguf":
        assert len(checkpoint.config["long"]) == 40000
        assert checkpoint.tensors["rope_freqs.weight"].to_float32().tolist() == [2, 3]
