"""A made-up card: torch.cuda gives set answers, and tensors stay on the CPU."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tests.support.devices import GPU
from unpad.backends.torch import capture, device, rank
from unpad.backends.torch.sampler import top_p_threshold
from unpad.nn import registry


class Card:
    """Stands for torch.cuda."""

    def __init__(self):
        self.free = 24 << 30
        self.is_available, self.device_count = lambda: True, lambda: 1
        self.get_device_name, self.get_device_capability = lambda _: "Card", lambda _: (9, 0)
        self.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=4)
        self.mem_get_info = lambda _: (self.free, 1 << 40)
        self.memory_reserved = self.memory_allocated = lambda _: 0
        self.Stream = self.graph_pool_handle = self.empty_cache = lambda *_: None
        self.device = self.stream = contextlib.nullcontext


class _Torch:
    """PyTorch as the back end sees it. Other libraries must not see the card."""

    def __init__(self, card):
        self.cuda, self.device = card, lambda *_: torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def insert_card(monkeypatch, *, interpreted=False):
    """Unless `interpreted`, which is slow, Triton's kernels become copies of their references."""
    if GPU:
        pytest.skip("there is a real GPU")
    kernels = pytest.importorskip("unpad.backends.torch.kernels")
    card = Card()
    for module in (capture, device, rank):
        monkeypatch.setattr(module, "torch", _Torch(card))
    monkeypatch.setattr("unpad.machine.has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    if interpreted:
        return card
    monkeypatch.setattr(kernels.TritonKernels, "sample", None)
    monkeypatch.setattr(kernels.TritonKernels, "top_p_threshold", staticmethod(top_p_threshold))
    for key in [key for key in registry._KERNELS if key[1] == "triton"]:
        replace_kernel(monkeypatch, key[0], lambda *given: plain(*given))
    return card


def plain(op, *arguments):
    return registry.find_kernel(op, "torch")(op, *arguments)


def replace_kernel(monkeypatch, op_type, kernel):
    monkeypatch.setitem(registry._KERNELS, (op_type, "triton"), kernel)
