"""Architectures, and the weights that a checkpoint holds for them."""

from unpad.models.loading import load_model
from unpad.models.model import Model
from unpad.models.weights import WeightSource

__all__ = ["Model", "WeightSource", "load_model"]
