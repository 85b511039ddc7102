"""Run and train language models without computing what nobody asked for."""

from unpad.errors import UnpadError

__version__ = "0.1.0"
__all__ = ["UnpadError"]
