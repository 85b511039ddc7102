"""Run and train language models without computing what nobody asked for."""

from typing import TYPE_CHECKING, Any

from unpad.errors import UnpadError

if TYPE_CHECKING:
    from unpad.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "UnpadError"]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # on first use, so that importing unpad is instant
        from unpad.llm import LLM

        return LLM
    raise AttributeError(f"module 'unpad' has no attribute {name!r}")
