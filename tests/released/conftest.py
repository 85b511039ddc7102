"""What release 0.1.0 offered and wrote. The samples here are never edited or made again."""

import json
import shutil
from pathlib import Path

import pytest

from unpad.cli.app import run

JOB = "--threads 1 --max-new-tokens 3 --temperature 0.5 --seed 1 --regex [a-z]+ --system Hi"


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """A copy of this folder, as the working directory."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent, tmp_path / "samples"))
    return Path.cwd()


@pytest.fixture
def command(capsys):
    def call(line):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run(line.split())
        return ending.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def resume_batch(samples, command):
    return lambda out: command(f"batch model rows.csv --out {out} {JOB}")


@pytest.fixture
def resume_training(samples, command, monkeypatch):
    """The samples stopped after two steps of four."""
    monkeypatch.setattr("unpad.training.run.loss_plot", lambda history: b"")  # it is slow
    flags = "--steps 4 --batch-tokens 32 --learning-rate 3e-3 --threads 1 --device cpu"
    return lambda out: command(f"train model rows.csv {flags} --resume --json --out {out}")


@pytest.fixture
def hub_listing(samples, monkeypatch):
    """The model in the hub's cache, with no hub to ask. Returns our list of its files."""
    home, commit = samples / "hub/models--owner--model", "c0ffee00" * 5
    shutil.copytree("model", home / "snapshots" / commit)
    for folder in ("refs", "unpad"):
        (home / folder).mkdir()
    (home / "refs/main").write_text(commit)
    names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    listing = home / f"unpad/{commit}.json"
    listing.write_text(json.dumps({"format_version": 1, "files": [".gitattributes", *names]}))
    monkeypatch.setenv("HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return listing
