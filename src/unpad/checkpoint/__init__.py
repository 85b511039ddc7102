"""Find, download and read checkpoints: safetensors folders and GGUF files."""

from unpad.checkpoint.dtypes import dequantize, row_bytes
from unpad.checkpoint.open import Checkpoint, Opener, needs_download, open_checkpoint
from unpad.checkpoint.tensors import StoredTensor

__all__ = [
    "Checkpoint",
    "Opener",
    "StoredTensor",
    "dequantize",
    "needs_download",
    "open_checkpoint",
    "row_bytes",
]
