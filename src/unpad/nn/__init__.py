"""Mamba layers and sequence ops for PyTorch that honour the boundaries of packed sequences."""
