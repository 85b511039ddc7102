"""The gguf package, imported at first use. A GPU's machine may lack it, and then the test skips."""

import pytest


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(pytest.importorskip("gguf"), name)
