"""Presents weights that are stored as several tensors as plain tensors of GGUF's block types.

Rows are repacked as they are read, so nothing above this package knows how they were stored.
"""

from unpad.checkpoint.repacking.checkpoints import Conversion, describe, for_joining, repack

__all__ = ["Conversion", "describe", "for_joining", "repack"]
