"""What a CUDA graph needs of a decode step, checked without a GPU."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.adapters import adapters_of
from tests.support.devices import backend_of, on_torch
from tests.support.mtp import NAMES, headed
from tests.support.zoo import ZOO
from unpad.backends.torch import rank
from unpad.backends.torch.cuda_graphs import Bucket, Buckets, GraphCache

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


def watch(llm, *buckets):
    """Every graph of the model, its head with the sampler, and the rollback of drafts."""
    with llm, mock.patch.object(GraphCache, "launch", autospec=True) as launch:
        runner = backend_of(llm).runner
        with runner.device.active():
            for name, graphs in runner.cuda_graphs.items():
                with mock.patch.object(Buckets, "smallest_first", return_value=buckets):
                    graphs.warm_up()
                for bucket in buckets:
                    runner.heads[name]._launch(bucket.rows)
            if runner.replays:
                runner.replays.warm_up()
            found = set()
            for call in launch.call_args_list:
                compute = call.args[2]
                compute()  # as before every capture
                with Uncapturable() as seen:
                    compute()
                assert seen.calls
                found |= seen.found
    assert launch.call_count >= 2 * len(buckets)
    return found


@pytest.fixture
def launched(monkeypatch):
    """The names of Triton's kernels, which are recorded in place of running."""
    triton = pytest.importorskip("triton")
    from unpad.backends.torch.kernels import TritonKernels

    def record(kernel, grid):
        assert all(type(size) is int and size > 0 for size in grid)
        return lambda *_, **__: names.append(kernel.fn.__name__)

    names = []
    monkeypatch.setattr(rank, "choose_kernels", lambda device: TritonKernels(processors=132))
    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", record)
    return names


@pytest.mark.parametrize("name", ZOO)
def test_a_static_step_never_involves_the_host(name, launched):
    llm = on_torch(name, dtype="bfloat16", draft="ngram")
    assert not watch(llm, Bucket(1, 128), Bucket(8, 128, saves=True))
    if name in ("llama", "deepseek_v3"):
        llm = on_torch(name, dtype="bfloat16", adapter=adapters_of(name)["all"].folder)
        assert not watch(llm, Bucket(8, 128, adapted=True))
    assert "_sample" in launched


@pytest.mark.parametrize("name", NAMES)
def test_nor_does_a_step_of_an_mtp_head(name, launched):
    llm = headed(name).llm(backend="torch", device="cpu", context=128, draft="mtp")
    assert set(backend_of(llm).runner.cuda_graphs) == {"main", "mtp"}
    assert not watch(llm, Bucket(1, 128), Bucket(8, 128))


def test_the_check_catches_the_plain_torch_kernels():
    assert watch(on_torch("llama"), Bucket(8, 128)) >= {"tolist", "a mask or a list as an index"}
