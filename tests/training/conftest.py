import functools

import pytest
import torch

from tests.support.batch_jobs import write_rows
from tests.training.reading import Reader
from tests.training.setups import pair_rows, save_model
from unpad.training import folder, run


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Drawing and waiting for the disk outlast a tiny run. The command's tests do both."""
    torch.set_num_threads(1)
    monkeypatch.setattr(run, "loss_plot", lambda history: b"")
    monkeypatch.setattr(folder, "_fsync", lambda path: None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(kind, **changes):
        return save_model(tmp_path_factory.mktemp(kind), kind, **changes)

    return make


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", pair_rows(24))


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    return Reader(tmp_path_factory.mktemp("reader"))
