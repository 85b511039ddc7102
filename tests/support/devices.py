"""Tests of the torch back end run on the CPU, and again on a GPU if there is one."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.engines import engine_of
from tests.support.zoo import tiny
from unpad.frontend.client import Client

GPU = torch.cuda.is_available()
DEVICES = ["cpu", "cuda"] if GPU else ["cpu"]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def on_torch(name, device="cpu", unbucketed=False, **arguments):
    """A zoo model that overlaps its steps on the CPU too, as it does on a GPU."""

    def client(source, config):
        return Client(source, replace(config, unbucketed=unbucketed))

    small = dict(context=1024, memory="2GiB" if device == "cuda" else None)
    with mock.patch("unpad.llm.Client", client):
        llm = tiny(name).llm(backend="torch", device=device, **{**small, **arguments})
    backend_of(llm).overlaps = True
    return llm


def backend_of(llm):
    return engine_of(llm)._backend
