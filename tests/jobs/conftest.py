from types import SimpleNamespace

import pytest

import unpad
from tests.support.batch_jobs import save_byte_model
from unpad.cli.app import run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="session")
def llm(model):
    with unpad.LLM(model, threads=1) as llm:
        yield llm


@pytest.fixture
def batch(model, capsys):
    """Runs the command in this process."""

    def call(data, out, *flags, model=model):
        capsys.readouterr()
        arguments = ["batch", model, data, "--out", out, "--threads", 1, "--max-new-tokens", 4]
        with pytest.raises(SystemExit) as ending:
            run([*map(str, arguments), *map(str, flags)])
        stdout, err = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code, out=stdout, err=err)

    return call
