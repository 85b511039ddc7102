"""A run whose GPU fails before its first step. Tensors stay on the CPU, whatever the device."""

from types import SimpleNamespace

import pytest
import torch

from tests.training.setups import metrics, run
from unpad.errors import MemoryBudgetError, UnsupportedError
from unpad.training import run as training
from unpad.training.distributed import DistributedEnv
from unpad.training.trainer import Trainer


@pytest.fixture
def failing_gpu(monkeypatch):
    """Call it with the error that the GPU raises, and the step in which it does."""
    find, begin, on_gpu = Trainer.find_gradients, training._Run.__init__, []

    def device(name, local_rank):
        return torch.device("cpu") if name == "cpu" else SimpleNamespace(type="cuda")

    def on_the_host(self, config, callback, env, *rest):
        on_gpu.append(env.device.type == "cuda")
        begin(self, config, callback, DistributedEnv(torch.device("cpu")), *rest)

    def fail(error, at=0):
        def find_gradients(self, corpus, indices, step):
            if on_gpu[-1] and step == at:
                raise error
            return find(self, corpus, indices, step)

        monkeypatch.setattr(Trainer, "find_gradients", find_gradients)

    monkeypatch.setattr("unpad.training.distributed._device", device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(training, "gc", SimpleNamespace(collect=int))  # seconds, late in a suite
    monkeypatch.setattr(training._Run, "__init__", on_the_host)
    return fail


@pytest.mark.parametrize(
    ("error", "raised", "cause"),
    [
        (UnsupportedError("the attention kernel is wrong"), UnsupportedError, "kernel is wrong"),
        (RuntimeError("Failed to find C compiler."), UnsupportedError, "needs a C compiler"),
        (torch.OutOfMemoryError(), MemoryBudgetError, "--micro-batch-tokens"),
    ],
)
def test_auto_starts_again_on_the_cpu(
    error, raised, cause, failing_gpu, checkpoint, pairs, tmp_path
):
    failing_gpu(error)
    model = checkpoint("llama")
    with pytest.raises(raised, match=cause):
        run(model, pairs, tmp_path / "cuda", steps=2, device="cuda")
    said = run(model, pairs, tmp_path / "auto", steps=2, device="auto").messages
    assert sum("training on the CPU, since" in it and cause in it for it in said) == 1
    run(model, pairs, tmp_path / "cpu", steps=2)
    assert metrics(tmp_path / "auto") == metrics(tmp_path / "cpu")


def test_steps_that_are_done_are_never_thrown_away(failing_gpu, checkpoint, pairs, tmp_path):
    failing_gpu(torch.OutOfMemoryError(), at=2)
    arguments, options = (checkpoint("llama"), pairs, tmp_path / "out"), dict(steps=4, save_every=1)
    with pytest.raises(MemoryBudgetError):
        run(*arguments, **options, device="auto")
    failing_gpu(torch.OutOfMemoryError(), at=1)
    resumed = run(*arguments, **options, device="auto", resume=True)
    assert [it["step"] for it in resumed.entries if "loss" in it] == [2, 3, 4]
