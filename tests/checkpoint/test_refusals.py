"""Whatever the config, the headers or the options show is refused before weights are downloaded."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import unpad
from tests.support.checkpoint_files import write_json
from tests.support.gguf_models import write_model
from tests.support.hub import REPO
from tests.support.zoo import VOCAB, WEIGHTS, random_ids, tiny
from unpad.cli.app import run
from unpad.jobs.config import JobConfig
from unpad.jobs.ray import _Stage

COMMANDS = {
    "generate": ["w1 w2"],
    "chat": [],
    "serve": ["--port", "0"],
    "batch": ["rows.jsonl", "--out", "out.jsonl"],
    "perplexity": ["rows.jsonl"],
    "bench": [],
    "plan": [],
    "train": ["rows.jsonl", "--out", "tuned"],
}


@pytest.fixture
def repo(hub, tmp_path):
    """A Llama with a tokenizer and no chat template, on the hub."""
    shutil.copytree(tiny("llama").folder, hub.folder, dirs_exist_ok=True)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(hub.folder / "tokenizer.json"))
    write_json(hub.folder / "generation_config.json", {"eos_token_id": 5})
    write_json(tmp_path / "rows.jsonl", {"prompt": "w1 w2", "completion": " w3"})
    return hub.folder


def configured(**changes):
    return lambda folder: write_json(folder / "config.json", tiny("llama").config | changes)


def without(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def as_gguf(change=lambda data: data, **arguments):
    def replace(folder):
        without(WEIGHTS, "config.json", "tokenizer.json")(folder)
        data = write_model(tiny("llama"), **arguments).read_bytes()
        (folder / "m-Q8_0.gguf").write_bytes(change(data))

    return replace


def with_integer_embedding(data):
    at = data.index(b"token_embd.weight") + 37  # past its name, and its two dimensions
    return data[:at] + bytes([26]) + data[at + 1 :]


def with_tensor(name, values):
    def replace(folder):
        tensors = load_file(folder / WEIGHTS) | {name: values}
        save_file({key: it for key, it in tensors.items() if it is not None}, folder / WEIGHTS)

    return replace


def assert_no_weights_came(hub):
    assert not [name for name in hub.sent if name.endswith((".safetensors", ".gguf"))]
    assert max(hub.ranged.values(), default=0) <= 1 << 16  # the first request for a header


def refusal_of(capsys, command, *flags):
    with pytest.raises(SystemExit) as ending:
        run([command, REPO, *COMMANDS[command], "--threads", "1", *flags])
    assert ending.value.code
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "rwkv"}, "architecture 'rwkv'"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"num_key_value_heads": 4}, "does not divide"),
    ],
)
def test_the_config_is_refused_before_any_other_file_is_requested(hub, repo, changes, cause):
    configured(**changes)(repo)
    with pytest.raises(unpad.UnpadError, match=cause):
        unpad.LLM(REPO)
    assert (hub.sent, hub.ranged) == (["config.json"], {})


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        (as_gguf(lambda data: data.replace(b"llama", b"rwkv7")), {}, "architecture 'rwkv7'"),
        (as_gguf(with_integer_embedding), {}, "type I32"),
        (as_gguf(lambda data: data[:-100]), {}, "cut off"),
        (as_gguf(edit=lambda metadata, _: metadata.update(expert_count=8)), {}, "expert_used"),
        (with_tensor("model.norm.weight", None), {}, "lacks the tensor model.norm"),
        (with_tensor("model.norm.weight", np.ones(96, np.int8)), {}, "type I8"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), {}, "not a valid tokenizer"),
        (without("tokenizer.json"), {"tokenizer": REPO}, "has no tokenizer"),
        (configured(), {"tokenizer": "owner/other"}, "no such model"),
        (configured(), {"chat_template": "missing.jinja"}, "neither Jinja source nor a file"),
        (configured(), {"memory": "1MiB"}, "memory= allows"),
        (configured(), {"context": 1 << 24, "memory": "1GiB"}, "would fit"),
        (configured(), {"draft": "mtp"}, "has no MTP head"),
        (configured(), {"draft": "owner/other"}, "not a model"),
        (configured(), {"dtype": "float16", "device": "cpu"}, "does not compute in float16"),
        (configured(), {"tensor_parallel": 5, "device": "cpu"}, "does not divide"),
        (configured(), {"device": "cuda:99", "memory": "8GiB"}, "GPU"),
    ],
)
def test_headers_and_arguments_are_refused(hub, repo, change, arguments, cause):
    change(repo)
    with pytest.raises(unpad.UnpadError, match=cause):
        unpad.LLM(REPO, **arguments)
    assert_no_weights_came(hub)


def test_a_draft_model_of_another_vocabulary_is_not_downloaded(hub, repo):
    local = tiny("llama").edited(
        lambda config: config.update(vocab_size=100),
        lambda tensors: tensors.update({n: t[:100] for n, t in tensors.items() if len(t) == VOCAB}),
    )
    with pytest.raises(unpad.UnpadError, match="another vocabulary"):
        local.llm(draft=REPO)
    assert_no_weights_came(hub)


def test_a_download_that_cannot_fit_the_disk_does_not_start(hub, repo, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(unpad.UnpadError, match="HF_HUB_CACHE can name"):
        unpad.LLM(REPO)
    assert_no_weights_came(hub)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_from_the_header(hub, repo, capsys, command):
    as_gguf(with_integer_embedding)(repo)
    assert "type I32" in refusal_of(capsys, command)
    assert_no_weights_came(hub)


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "perplexity", "train"])
def test_a_command_that_reads_text_needs_a_tokenizer(hub, repo, capsys, command):
    without("tokenizer.json")(repo)
    assert "tokenizer" in refusal_of(capsys, command, *["--chat"] * (command == "batch"))
    assert_no_weights_came(hub)


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("generate", ["--top-p", "7"], "top"),
        ("generate", ["--logit-bias", "999=1"], "999"),
        ("generate", ["--json-schema", "{]"], "JSON"),
        ("generate", ["--context", "1"], "context"),
        ("generate", ["--chat"], "template"),
        ("chat", [], "template"),
        ("batch", ["--logit-bias", "999=1"], "999"),
        ("batch", ["--memory", "1MiB"], "memory"),
        ("batch", ["--out", "rows.jsonl/out.jsonl"], "rows.jsonl"),
        ("perplexity", ["--window", "2000"], "--window 2000"),
        ("bench", ["--max-input-tokens", "2000"], "do not fit"),
        ("train", ["--max-length", "2000", "--batch-tokens", "2000"], "past the context"),
        ("train", ["missing.jsonl"], "missing.jsonl"),
    ],
)
def test_a_commands_own_options_are_refused(hub, repo, capsys, command, flags, cause):
    assert cause in refusal_of(capsys, command, *flags)
    assert_no_weights_came(hub)


def test_training_that_cannot_fit_is_refused(hub, repo, capsys, monkeypatch):
    monkeypatch.setattr("unpad.training.trainer.free_memory", lambda: 1000)
    assert "needs at least" in refusal_of(capsys, "train", "--device", "cpu")
    assert_no_weights_came(hub)


@pytest.mark.parametrize("change", [configured(tie_word_embeddings=True), as_gguf()])
def test_a_model_that_passes_is_downloaded_once_and_warns_once(hub, repo, caplog, change):
    change(repo)
    ids = random_ids(20)
    with unpad.LLM(REPO, kv_dtype="float32", context=2000, threads=1) as llm:
        np.testing.assert_allclose(llm.logits(ids), tiny("llama").logits(ids), atol=2e-4)
    assert caplog.text.count("is longer than") == 1
    assert len(hub.sent) == len(set(hub.sent))
    requests = hub.requests
    unpad.LLM(REPO, threads=1).close()
    assert hub.requests == requests


def test_a_model_is_still_downloaded_where_its_headers_cannot_be(hub, repo, monkeypatch):
    hub.has_ranges = None
    unpad.LLM(REPO, threads=1).close()
    shutil.rmtree(hub.cache)
    hub.has_ranges = True
    monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
    unpad.LLM(REPO, threads=1).close()
    assert hub.sent.count(WEIGHTS) == 2


def test_training_starts_from_the_downloaded_weights(hub, repo, tmp_path):
    for source, out in ((REPO, "a"), (str(repo), "b")):
        with pytest.raises(SystemExit) as ending:
            run(["train", source, "rows.jsonl", "--out", out, "--steps", "1", "--threads", "1"])
        assert not ending.value.code
    metrics = [(tmp_path / out / "metrics.jsonl").read_text().splitlines()[0] for out in "ab"]
    assert json.loads(metrics[0])["loss"] == json.loads(metrics[1])["loss"]


def test_a_ray_stage_refuses_its_options(hub, repo):
    with pytest.raises(unpad.UnpadError, match="regex"):
        _Stage(REPO, {"threads": 1}, JobConfig(None, None, False, None, {"regex": "("}))
    assert_no_weights_came(hub)
