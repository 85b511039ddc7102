import pytest

from tests.support.hub import serve


@pytest.fixture
def hub(tmp_path, monkeypatch):
    yield from serve(tmp_path, monkeypatch)
