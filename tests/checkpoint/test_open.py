import json
import os

import gguf
import numpy as np
import pytest

from tests.support.checkpoint_files import (
    add_sample_arrays,
    assert_holds_sample,
    write_folder,
    write_gguf,
    write_json,
)
from unpad.checkpoint import open_checkpoint
from unpad.checkpoint.layout import choose_gguf
from unpad.errors import CheckpointError, OptionError, UnsupportedError


@pytest.mark.parametrize("source", [None, 7, b"model", "", " ", "a\0b"])
def test_a_source_that_is_no_name_is_refused(source):
    with pytest.raises(OptionError, match="hub id, a folder"):
        open_checkpoint(source)


@pytest.mark.parametrize(
    "source", ["./modle", "modle.gguf", "a/b/c", "{tmp}/modle", "x" * 300 + "/"]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, source):
    monkeypatch.chdir(write_folder(tmp_path / "model").parent)
    monkeypatch.setattr("unpad.checkpoint.hub.fetch", lambda *_: pytest.fail("asked the hub"))
    with pytest.raises(CheckpointError, match=r"no such file or folder|too long") as caught:
        open_checkpoint(source.format(tmp=tmp_path))
    assert not source.endswith("/modle") or str(caught.value).endswith("/model?")


def test_a_tag_picks_one_of_a_folders_gguf_files(tmp_path):
    names = ["m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.q8_0.gguf", "m-f16.gguf", "m-bf16.gguf"]
    names += ["mmproj-m-f16.gguf", "m-Q6_K.gguf", "m-UD-Q6_K.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"]
    names += ["m-Q2_0.gguf", "m-TQ2_0.gguf", "m-UD-IQ2_XS.gguf", "m-IQ2_XXS.gguf", "m-mxfp4.gguf"]
    for name in names:
        write_gguf(tmp_path / name, add_sample_arrays)
    picks = {"q4_0": 0, "Q8_0": 2, "F16": 3, "m-bf16.gguf": 4, "Q6_K": 6, "UD-Q6_K": 7}
    picks |= {"Q2_0": 10, "TQ2_0": 11, "IQ2_XS": 12, "IQ2_XXS": 13, "MXFP4": 14}
    for tag, index in picks.items():
        assert open_checkpoint(f"{tmp_path}:{tag}").path.name == names[index]
    for tag, message in {"": "several GGUF", ":Q5_0": r"It has .*m-Q4_0", ":Q2_K": "fits"}.items():
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(f"{tmp_path}{tag}")


def test_a_folders_only_gguf_file_opens_unless_safetensors_are_there(tmp_path):
    write_gguf(tmp_path / "m.gguf", add_sample_arrays)
    (tmp_path / "._m.gguf").write_bytes(b"left by macOS")
    assert_holds_sample(open_checkpoint(tmp_path))
    assert open_checkpoint(write_folder(tmp_path)).format == "safetensors"


def test_pickles_are_refused_by_name(tmp_path):
    (write_folder(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(UnsupportedError, match=r"pytorch_model.bin.*convert it"):
            open_checkpoint(source)
    assert open_checkpoint(tmp_path, weights=False).tensors == {}


def test_remote_code_is_refused_unless_the_model_type_is_native(tmp_path):
    auto_map = {"AutoModelForCausalLM": "modeling_x.X"}
    assert_holds_sample(open_checkpoint(write_folder(tmp_path, auto_map=auto_map)))
    with pytest.raises(UnsupportedError, match=r"'custom'.*never runs remote code"):
        open_checkpoint(write_folder(tmp_path, auto_map=auto_map, model_type="custom"))


def test_a_config_file_opens_only_without_weights(tmp_path):
    path = write_json(tmp_path / "tiny.json", {"model_type": "llama", "eos_token_id": 3})
    checkpoint = open_checkpoint(path, weights=False)
    assert (checkpoint.path, checkpoint.config["model_type"]) == (tmp_path, "llama")
    assert checkpoint.generation_defaults == {"eos_token_id": [3]}
    with pytest.raises(CheckpointError, match="name its folder"):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "m.gguf"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html>", "web page"),
        (None, "not a regular file"),
    ],
)
def test_what_failed_downloads_leave_behind_is_named(tmp_path, name, content, message):
    path = write_folder(tmp_path) / name
    path.unlink(missing_ok=True)
    os.mkfifo(path) if content is None else path.write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{name} .*{message}"):
        open_checkpoint(path if name == "m.gguf" else tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_windows_editors_save_it(tmp_path, encoding):
    config = {"model_type": "llama", "note": "żółw"}
    text = json.dumps(config, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (write_folder(tmp_path) / "config.json").write_bytes(text.encode(encoding))
    assert open_checkpoint(tmp_path).config == config


@pytest.mark.parametrize(
    ("text", "message"),
    [('{\n"a": 1,\n}', r"line [23]"), ("[]", "JSON object"), ("[" * 5000, "not valid JSON")],
    ids=["comma", "list", "nesting"],
)
def test_a_broken_config_is_named(tmp_path, text, message):
    (write_folder(tmp_path) / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=f"config.json .*{message}"):
        open_checkpoint(tmp_path)


def test_generation_config_replaces_the_models_config(tmp_path):
    write_folder(tmp_path, top_k=5, bos_token_id=None, text_config={"bos_token_id": 1})
    assert open_checkpoint(tmp_path).generation_defaults == {"top_k": 5, "bos_token_id": 1}
    options = {"eos_token_id": [2, 7], "temperature": 0.6, "early_stopping": "never"}
    ignored = {"top_p": None, "use_cache": True, "bos_token_id": -1}
    write_json(tmp_path / "generation_config.json", options | ignored)
    assert open_checkpoint(tmp_path).generation_defaults == options


@pytest.mark.parametrize(
    "options",
    [{"top_k": 1.5}, {"top_p": "0.9"}, {"min_p": float("nan")}, {"do_sample": "false"},
     {"eos_token_id": ["</s>"]}, {"num_beams": True}],
)  # fmt: skip
def test_a_default_of_the_wrong_type_is_named(tmp_path, options):
    write_json(write_folder(tmp_path) / "generation_config.json", options)
    with pytest.raises(CheckpointError, match=f"generation_config.json: {min(options)} must be"):
        open_checkpoint(tmp_path)


def test_gguf_defaults_hold_sampling_and_every_end_of_turn(tmp_path):
    def fill(writer):
        control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
        writer.add_token_list(["<s>", "</s>", "<turn>", "<message>", "<|im_end|>", "<|end|>"])
        writer.add_token_types([control] * 5 + [normal])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_eot_token_id(2)
        writer.add_eom_token_id(3)
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(-1)
        writer.add_sampling_penalty_repeat(1.1)

    assert open_checkpoint(write_gguf(tmp_path / "m.gguf", fill)).generation_defaults == {
        "bos_token_id": 0,
        "eos_token_id": [1, 2, 3, 4, 5],
        "do_sample": True,
        "temperature": 0.6,
        "top_k": 0,
        "repetition_penalty": 1.1,
    }


@pytest.mark.parametrize(
    "companion",
    ["{}-imatrix", "{}_imatrix", "imatrix_v2", "{}.mtp", "{}-MTP-Q8_0", "MTP/{}-Q8_0"],
)
@pytest.mark.parametrize("model", ["m-Q8_0", "m-imatrix-Q8_0", "m-MTP-Q8_0"])
def test_importance_matrices_and_draft_heads_are_not_models(model, companion):
    model, companion = f"{model}.gguf", companion.format(model[:-5]) + ".gguf"
    for tag in (None, "Q8_0"):
        assert choose_gguf("repo", [model, companion, "mtp.safetensors"], tag, True) == model


@pytest.mark.parametrize("sidecar", ["mtp-m-Q8_0", "eagle3-m-Q8_0", "m-Q8_0-LoRA"])
def test_a_sidecar_is_picked_only_by_its_whole_name(tmp_path, sidecar):
    for name in ("m-Q8_0", sidecar):
        write_gguf(tmp_path / f"{name}.gguf", add_sample_arrays)
    for tag in ("", ":Q8_0"):
        assert open_checkpoint(f"{tmp_path}{tag}").path.name == "m-Q8_0.gguf"
    assert open_checkpoint(f"{tmp_path}:{sidecar}.gguf").path.stem == sidecar


@pytest.mark.parametrize(
    ("method", "value", "cause"),
    [("add_type", "adapter", "merge it"), ("add_quantization_version", 3, "version 3")],
)
def test_a_gguf_file_that_would_be_misread_says_why(tmp_path, method, value, cause):
    def fill(writer):
        getattr(writer, method)(value)
        writer.add_tensor(
            "w", np.zeros((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0
        )

    with pytest.raises(UnsupportedError, match=cause):
        open_checkpoint(write_gguf(tmp_path / "m.gguf", fill))
