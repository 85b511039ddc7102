"""Each example runs as its first lines say."""

import csv
import io
import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import pytest
import typer
from safetensors.numpy import load_file

import unpad
from tests.support.batch_jobs import save_byte_model
from tests.support.chat_models import thinker
from tests.support.checkpoint_files import write_gguf
from tests.support.gguf_tokenizer import add_tokenizer
from tests.support.servers import serving
from tests.support.vision_zoo import picture, seeing
from unpad.cli.app import build_app

EXAMPLES = Path(__file__).parents[1] / "examples"
TOPICS = ["billing", "shipping", "password"]


@pytest.fixture
def example(monkeypatch, capfd):
    """Returns the lines that it printed. In this process, which has already imported PyTorch."""

    def run(name, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capfd.readouterr().out.splitlines()

    return run


@pytest.fixture
def trains_here(monkeypatch):
    """A new process would spend seconds on importing PyTorch. Drawing the loss is slow too."""

    def train(command, check):
        assert command[:4] == [sys.executable, "-m", "unpad", "train"]
        monkeypatch.setattr("subprocess.run", run)
        app = typer.main.get_command(build_app(["train", "serve"]))
        app(list(map(str, command[3:])), standalone_mode=False)

    run = subprocess.run
    monkeypatch.setattr("unpad.training.run.loss_plot", lambda history: b"")
    monkeypatch.setattr("subprocess.run", train)


def add_llama(folder, writer):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 1)
    config = json.loads((folder / "config.json").read_text())
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(1024)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder, "smollm")
    for name, values in load_file(folder / "model.safetensors").items():
        writer.add_tensor(names.get_name(name, [".weight"]), values)


def test_chat_with_a_gguf_file(example, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", partial(add_llama, thinker()))
    assert example("chat_gguf.py", model, typed="Hi\nSure?\n") == ["Yes!", "Yes!"]


def test_label_a_csv_with_choices(example):
    assert [row["label"] for row in csv.DictReader(example("label_with_choices.py"))] == TOPICS


def test_label_a_csv_as_a_batch_job(example):
    assert [line.split()[0] for line in example("label_tickets.py")] == TOPICS


def test_the_8_best_rewrites_with_scores(example):
    scores, texts = zip(
        *(line.split(maxsplit=1) for line in example("best_rewrites.py")), strict=True
    )
    assert len(set(texts)) == 8 and all("meeting" in text for text in texts)
    assert list(scores) == sorted(scores, key=float, reverse=True)


def test_extract_json_through_the_openai_client(example):
    with unpad.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1) as llm, serving(llm) as live:
        [line] = example("extract_json.py", f"{live.url}/v1")
    assert json.loads(line) == {"name": "Maria Keller", "age": 34, "city": "Lisbon"}


def test_search_with_embeddings_and_a_reranker(example):
    best, *others = example("search.py")
    assert "6,650 km" in best and len(others) == 2


def test_swap_one_import_in_a_transformers_script(example):
    assert example("swap_import.py") == ["The capital of France is Paris."]


def test_tune_packed_and_serve_the_result(example, trains_here, tmp_path):
    flags = ["--learning-rate", "2e-2", "--epochs", 150, "--threads", 1]
    lines = example("tune_and_serve.py", save_byte_model(tmp_path), *flags)
    assert lines[-3:] == [
        "Who runs the shop? Odile runs it.",
        "When do you open? At seven, sharp.",
        "Do you sell bicycles? Only tandems.",
    ]


def test_an_adapter_is_scored_against_its_base(example, trains_here, tmp_path):
    (data := tmp_path / "gsm8k.jsonl").write_text('{"answer": "So <<2*3=6>>6.\\n#### 6"}\n' * 6)
    (tmp_path / "model").mkdir()
    flags = ["--learning-rate", "2e-2", "--epochs", 60, "--threads", 1]
    lines = example("tune_adapter.py", data, save_byte_model(tmp_path / "model"), *flags)
    assert lines[-3::2] == [
        "base: 0 of 1 held-out steps right (0%)",
        "tuned: 1 of 1 held-out steps right (100%)",
    ]


def test_later_questions_find_the_picture_in_the_cache(example, tmp_path):
    picture(64, 64).save(path := tmp_path / "photo.jpg")
    lines = example("ask_picture.py", path, seeing().folder)
    first, *later = (int(line.split()[-3].lstrip("(")) for line in lines)
    assert first == 0 and len(later) == 2 and min(later) > 40
