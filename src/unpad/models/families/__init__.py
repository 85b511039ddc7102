"""One module for each model family. Every top-level Architecture in them is registered here."""

from importlib import import_module
from pkgutil import iter_modules

from unpad.models.architecture import Architecture

# Keyed by config.json's model_type.
ARCHITECTURES: dict[str, Architecture] = {
    value.model_type: value
    for module in iter_modules(__path__)
    for value in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Architecture)
}
