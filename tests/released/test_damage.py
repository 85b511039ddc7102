"""Each part of each stored file, damaged in turn: it is read, or refused with one of our errors."""

import json
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unpad
from tests.support.checkpoint_files import write_gguf
from tests.support.damage import damaged_json, works_or_is_refused
from tests.support.gguf_tokenizer import add_tokenizer
from unpad.checkpoint import open_checkpoint
from unpad.jobs.formats import JsonLines
from unpad.jobs.output import OutputFile
from unpad.text import load_tokenizer
from unpad.training.folder import Folder
from unpad.training.run import Summary

MESSAGES = [{"role": "user", "content": "żółw 🐢"}]
SETTINGS = {
    "tokenizer_class": "GPT2Tokenizer",
    "eos_token": {"content": "</s>", "lstrip": False},
    "add_prefix_space": True,
    "added_tokens_decoder": {"256": {"content": "</s>", "special": True}},
    "additional_special_tokens": ["</s>"],
    "extra_special_tokens": {"image_token": "</s>"},
    "chat_template": [{"name": "default", "template": "{{ messages[0].content + eos_token }}"}],
}
DEFAULTS = {"eos_token_id": [256], "bos_token_id": 1, "do_sample": True, "top_k": 3, "top_p": 0.9}


def use_tokenizer(checkpoint):
    if tokenizer := load_tokenizer(checkpoint):
        tokenizer.decode([0, *tokenizer.encode("a b</s>"), *tokenizer.encode_chat(MESSAGES)])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizers_files(samples, name):
    (samples / "model/tokenizer_config.json").write_text(json.dumps(SETTINGS))
    checkpoint, file = open_checkpoint("model"), samples / "model" / name
    use_tokenizer(checkpoint)
    for content in damaged_json(file.read_bytes()):
        file.write_bytes(content)
        with works_or_is_refused(content):
            use_tokenizer(checkpoint)


def test_generation_defaults(samples):
    for content in damaged_json(json.dumps(DEFAULTS).encode()):
        (samples / "model/generation_config.json").write_bytes(content)
        with works_or_is_refused(content), unpad.LLM("model", threads=1) as llm:
            llm.generate("", max_new_tokens=2)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma4"])
def test_a_gguf_files_tokenizer(samples, kind):
    def fill(writer):
        add_tokenizer(writer, samples / "model", "gpt-2")
        writer.add_token_merges(["a b"])
        writer.add_token_scores([0.0] * 257)
        writer.add_array("words", ["", "ab", "a b", "\0", "a b c"])

    vocabulary = samples / "model/tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"!": 0', '"ab": 0'))
    sound = open_checkpoint(write_gguf(samples / "m.gguf", fill))
    sound = replace(sound, config={**sound.config, "tokenizer.ggml.model": kind})
    use_tokenizer(sound)
    wrong = None, -1, 2**40, 0.5, "x", sound.config["words"], np.full(257, np.nan), np.arange(257)
    for key in sound.config:
        for value in wrong:
            with works_or_is_refused((key, value)):
                use_tokenizer(replace(sound, config={**sound.config, key: value}))


def test_a_hub_listing(hub_listing):
    for content in damaged_json(hub_listing.read_bytes()):
        hub_listing.write_bytes(content)
        with works_or_is_refused(content):
            assert open_checkpoint("owner/model").tensors


def test_a_batch_jobs_record_never_costs_its_output(samples):
    out, record = samples / "batch-1/out.jsonl", samples / "batch-1/out.jsonl.resume"
    job, before = json.loads(record.read_bytes())["job"], out.read_bytes()
    for content in damaged_json(record.read_bytes()):
        record.write_bytes(content)
        with works_or_is_refused(content), OutputFile(out, [JsonLines()], overwrite=False) as file:
            list(file.recover(job, count(), lambda record, row: True))
    assert out.read_bytes() == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_batch_jobs_output(samples, resume_batch, name):
    out = samples / "batch-1" / name
    first, second, *_ = out.read_bytes().splitlines(keepends=True)
    for noise in (b"\xff", b'"', b"\0", b"\r", b"\n", b",", b"[" * 10**5):
        for place in (0, 10, len(second) - 2):
            content = first + second[:place] + noise + second[place:]
            out.write_bytes(content)
            status, _, message = resume_batch(out)
            assert out.read_bytes().startswith(first)
            assert status in (0, 3) or (out.read_bytes() == content and "--overwrite" in message)


@pytest.mark.parametrize("name", ["training.json", "metrics.jsonl"])
def test_a_training_runs_records(samples, name):
    path = samples / "training-1"
    run = json.loads((path / "training.json").read_bytes())["run"]
    sound = (path / name).read_bytes()
    for content in damaged_json(sound if name == "training.json" else sound.splitlines()[0]):
        (path / name).write_bytes(content)
        with works_or_is_refused(content):
            Summary.of(folder := Folder(path), finished=False)
            try:
                folder.rewind(folder.start(run, {}, resume=True, overwrite=False))
            finally:
                folder.close()


@pytest.mark.parametrize("step", [None, "", "x", "-1", "3", "4" * 99])
def test_a_training_runs_step(samples, resume_training, step):
    path = samples / "training-1/model.safetensors"
    with safe_open(path, "np") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "step"}
    save_file(load_file(path), path, metadata | ({} if step is None else {"step": step}))
    status, _, message = resume_training("training-1")
    assert status == 1 and "cannot resume" in message


@pytest.mark.parametrize("damage", ["cut", "swapped", "integers"])
def test_a_training_runs_state(samples, resume_training, damage):
    path = samples / "training-1/resume/step-2.safetensors"
    before = (samples / "training-1/model.safetensors").read_bytes()
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    elif damage == "swapped":
        shutil.copyfile("training-1-lora/resume/step-2.safetensors", path)
    else:
        whole = {name: values.astype(np.int32) for name, values in load_file(path).items()}
        save_file(whole, path, {"unpad_format_version": "1"})
    assert resume_training("training-1")[0] == 1
    assert (samples / "training-1/model.safetensors").read_bytes() == before
