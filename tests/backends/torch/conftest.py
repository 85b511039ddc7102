import pytest

from tests.support.devices import GPU
from tests.support.fake_gpu import insert_card
from unpad.backends.torch import rank


@pytest.fixture
def triton_device(monkeypatch):
    """The options that run Triton's kernels."""
    pytest.importorskip("triton")
    if GPU:
        return {"gpu": 0}
    from unpad.backends.torch.kernels import TritonKernels

    monkeypatch.setattr(rank, "choose_kernels", lambda device: TritonKernels(processors=4))
    return {}


@pytest.fixture
def card(monkeypatch):
    return insert_card(monkeypatch)
