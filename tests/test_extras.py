"""Without an extra, each feature that needs it gives the command that installs it."""

import shlex
import sys
import tomllib
from importlib import import_module, reload
from pathlib import Path

import pytest

from unpad import UnpadError
from unpad.cli.app import build_app
from unpad.datafiles import open_data

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
USES = {
    "layers": ("torch", lambda data: reload(import_module("unpad.nn"))),
    "training": ("torch", lambda data: build_app(["train"])(["train", "m", str(data), "--out=o"])),
    "generate": ("hf", lambda data: import_module("unpad.hf").AutoModelForCausalLM),
    "packing": ("hf", lambda data: import_module("unpad.hf").enable_packing),
    "parquet": ("parquet", open_data),
    "ray": ("ray", lambda data: import_module("unpad.jobs.ray").process(None, "model")),
}


@pytest.mark.parametrize(("extra", "use"), USES.values(), ids=USES)
def test_the_message_ends_with_the_command(extra, use, monkeypatch, tmp_path):
    monkeypatch.setattr("unpad.extras.find_spec", lambda name: None)
    (data := tmp_path / "rows.parquet").touch()
    with pytest.raises(UnpadError) as raised:
        use(data)
    assert isinstance(raised.value, ImportError) and extra in PROJECT["optional-dependencies"]
    command = shlex.split(str(raised.value).rpartition(": ")[2])
    assert command == [sys.executable, "-m", "pip", "install", f"unpad[{extra}]"]
