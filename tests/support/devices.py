"""Tests of the torch back end run on the CPU, and again on a GPU if there is one."""

import torch

from tests.support.zoo import tiny

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def on_torch(name, device="cpu", **arguments):
    """A zoo model that runs ahead on the CPU too, as it does on a GPU."""
    small = dict(context=1024, memory="2GiB" if device == "cuda" else None)
    llm = tiny(name).llm(backend="torch", device=device, **{**small, **arguments})
    backend_of(llm).overlaps = True
    return llm


def backend_of(llm):
    return llm._engine._backend
