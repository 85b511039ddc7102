import pytest

from unpad import _native
from unpad.machine import INSTRUCTION_SET_VARIABLE


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, request.param)
    return request.param
