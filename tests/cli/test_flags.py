import inspect
import subprocess
import sys
from dataclasses import fields

import pytest
import typer

import unpad
from unpad.cli.app import COMMANDS, build_app
from unpad.cli.flags import EngineFlags, GenerationFlags, expand_flag_groups
from unpad.decoding.options import GenerationOptions


def missing_flags(command, names):
    parameters = typer.main.get_command(build_app([command])).commands[command].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    return [name for name in names if f"--{name.replace('_', '-')}" not in flags]


@pytest.mark.parametrize(
    "command", ["generate", "chat", "embed", "transcribe", "perplexity", "bench"]
)
def test_every_llm_argument_is_a_flag(command):
    _, *parameters = inspect.signature(unpad.LLM).parameters.values()
    arguments = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    assert "threads" in arguments
    assert missing_flags(command, arguments) in ([], ["adapters"])  # --adapter NAME=PATH


@pytest.mark.parametrize("command", ["generate", "chat", "bench"])
def test_every_generation_option_is_a_flag(command):
    assert missing_flags(command, [field.name for field in fields(GenerationOptions)]) == []


def test_a_command_gets_the_given_flags_only_and_as_python_values():
    received = []

    def command(*, options: GenerationFlags, engine: EngineFlags):
        received.extend([options, engine])

    app = typer.Typer()
    app.command()(expand_flag_groups(command))
    flags = "--seed 0 --no-do-sample --stop a --stop b --logit-bias 7=-inf --early-stopping True"
    app([*flags.split(), "--memory", "1024"], standalone_mode=False)
    options = {"seed": 0, "do_sample": False, "stop": ["a", "b"], "early_stopping": True}
    assert received == [{**options, "logit_bias": {7: float("-inf")}}, {"memory": 1024}]


@pytest.mark.parametrize(
    ("flag", "expected"), [("--help", COMMANDS), ("--version", [unpad.__version__])]
)
def test_help_and_version_import_nothing_heavy(flag, expected):
    command = [sys.executable, "-X", "importtime", "-m", "unpad", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(word in done.stdout for word in expected)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "rich", "pydantic", "tokenizers", "torch", "huggingface_hub"}


def test_the_version_names_the_kernels_and_threads_that_a_model_would_get(capsys, monkeypatch):
    monkeypatch.setenv("UNPAD_INSTRUCTION_SET", "portable")
    monkeypatch.setattr("unpad.machine.usable_cores", lambda: 7)
    build_app(["plan"])(["--version"], standalone_mode=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"unpad {unpad.__version__}"
    assert "native back end: portable, 7 threads" in lines
    assert lines[-1].startswith("torch back end: torch 2.")
