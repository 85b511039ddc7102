"""Vision towers: from an image's pixels to rows that the language model reads."""

from unpad.models.vision.base import Layout, Run, Vision

__all__ = ["Layout", "Run", "Vision"]
