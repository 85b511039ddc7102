"""What a CUDA graph needs of a decode step, checked without a GPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.adapters import adapters_of
from tests.support.devices import backend_of, on_torch
from tests.support.zoo import ZOO
from unpad.backends.torch import rank
from unpad.backends.torch.cuda_graphs import Bucket
from unpad.ragged import RaggedBatch

# On a GPU these read from the device, or copy from the host.
FORBIDDEN = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
FORBIDDEN |= {"nonzero", "unique", "masked_select", "bincount", "repeat_interleave"}
FORBIDDEN |= {"tensor", "as_tensor", "new_tensor"}
# These take a device, and without one make a tensor on the host.
FACTORIES = {"arange", "empty", "zeros", "ones", "full", "eye"}


class Uncapturable(TorchFunctionMode):
    def __init__(self):
        self.found, self.calls = set(), 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        self.calls += 1
        if name in FORBIDDEN or (name in FACTORIES and "device" not in keywords):
            self.found.add(name)
        if name in ("__getitem__", "__setitem__"):
            places = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            if any(isinstance(p, list) or getattr(p, "dtype", None) is torch.bool for p in places):
                self.found.add("a mask or a list as an index")
        return function(*arguments, **keywords)


def watch(name, rows, adapter=None):
    with on_torch(name, dtype="bfloat16", adapter=adapter) as llm:
        runner = backend_of(llm).runner
        bucket = Bucket(rows, 128, bool(adapter))
        with runner.device.active():
            graphs = runner.cuda_graphs["main"]
            graphs._upload(bucket, RaggedBatch.of([]), None)
            graphs._compute(graphs._step(bucket))  # as before every capture
            with Uncapturable() as seen:
                graphs._compute(graphs._step(bucket))
    assert seen.calls
    return seen.found


@pytest.mark.parametrize("name", ZOO)
def test_a_static_step_never_involves_the_host(name, monkeypatch):
    triton = pytest.importorskip("triton")
    from unpad.backends.torch.kernels import TritonKernels

    launched = []
    monkeypatch.setattr(rank, "choose_kernels", lambda device: TritonKernels(processors=132))
    monkeypatch.setattr(
        triton.runtime.KernelInterface,
        "__getitem__",
        lambda kernel, grid: lambda *_, **__: launched.append(grid),
    )
    assert not watch(name, rows=1) and not watch(name, rows=8)
    if name in ("llama", "deepseek_v3"):
        assert not watch(name, rows=8, adapter=adapters_of(name)["all"].folder)
    assert launched and all(type(size) is int and size > 0 for grid in launched for size in grid)


def test_the_check_catches_the_plain_torch_kernels():
    assert watch("llama", rows=8) >= {"tolist", "a mask or a list as an index"}
