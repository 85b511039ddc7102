"""Tests of the torch back end run on the CPU, and again on a GPU if there is one."""

import pytest
import torch

from tests.support.engines import engine_of
from tests.support.zoo import tiny

GPU = torch.cuda.is_available()
DEVICES = ["cpu", "cuda"] if GPU else ["cpu"]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def on_torch(name, device="cpu", **arguments):
    """A zoo model that runs ahead on the CPU too, as it does on a GPU."""
    small = dict(context=1024, memory="2GiB" if device == "cuda" else None)
    llm = tiny(name).llm(backend="torch", device=device, **{**small, **arguments})
    backend_of(llm).overlaps = True
    return llm


def backend_of(llm):
    return engine_of(llm)._backend
