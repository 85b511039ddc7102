"""Mamba layers and sequence ops for PyTorch that honour the boundaries of packed sequences."""

from unpad.extras import require_extra

require_extra("torch", "unpad.nn", "torch")

from unpad.nn.boundaries import to_cu_seqlens, to_position_ids, to_seq_idx
from unpad.nn.channels_first import causal_conv1d_fn, selective_scan_fn
from unpad.nn.modules import InferenceParams, Mamba, Mamba2

__all__ = [
    "InferenceParams",
    "Mamba",
    "Mamba2",
    "causal_conv1d_fn",
    "selective_scan_fn",
    "to_cu_seqlens",
    "to_position_ids",
    "to_seq_idx",
]
