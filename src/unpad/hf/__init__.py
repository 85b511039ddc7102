"""Bridges to transformers. Each is imported when it is first used.

`AutoModelForCausalLM` runs transformers' `generate` on unpad's engine. `enable_packing` lets
transformers' recurrent models train on packed sequences.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unpad.extras import require_extra

if TYPE_CHECKING:
    from unpad.hf.model import AutoModelForCausalLM
    from unpad.hf.packing import enable_packing

__all__ = ["AutoModelForCausalLM", "enable_packing"]

_MODULES = {"AutoModelForCausalLM": "model", "enable_packing": "packing"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("hf", f"unpad.hf.{name}", "torch", "transformers")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
