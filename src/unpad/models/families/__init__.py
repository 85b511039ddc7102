"""A file for each family. Each Architecture at the top level of one is found here by itself."""

from importlib import import_module
from pkgutil import iter_modules

from unpad.models.architecture import Architecture

# By the model type in its config.
ARCHITECTURES: dict[str, Architecture] = {
    value.model_type: value
    for module in iter_modules(__path__)
    for value in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Architecture)
}
