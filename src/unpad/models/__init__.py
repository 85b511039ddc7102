"""Architectures, and the weights that a checkpoint holds for them."""

from unpad.models.loading import Model, load_model
from unpad.models.weights import WeightSource

__all__ = ["Model", "WeightSource", "load_model"]
