"""Run and train language models without computing what nobody asked for.

>>> llm = unpad.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> llm.chat("Name three rivers.").text

`help(unpad.LLM)` describes every call and option.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from unpad import errors as errors
from unpad.errors import UnpadError

__version__ = "0.1.0"
__all__ = ["LLM", "Classification", "Piece", "Result", "Transcription", "UnpadError"]

if TYPE_CHECKING:
    from unpad.decoding.results import Classification, Piece, Result, Transcription
    from unpad.llm import LLM
else:  # hidden from type checkers, for which it would make any misspelt name valid

    def __getattr__(name: str) -> object:
        if name in __all__:  # imported on first use, so that importing unpad is instant
            module = "unpad.llm" if name == "LLM" else "unpad.decoding.results"
            return getattr(import_module(module), name)
        raise AttributeError(f"module 'unpad' has no attribute {name!r}")
