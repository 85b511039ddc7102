"""Opens a folder that holds only an adapter, and names the adapters that requests choose."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from unpad.checkpoint import Checkpoint, Opener, layout, open_checkpoint
from unpad.checkpoint.peft import base_model_of
from unpad.checkpoint.tensors import files_of
from unpad.config import EngineConfig, Source
from unpad.errors import CheckpointError, OptionError
from unpad.models.lora import Adapter
from unpad.options import show


def open_model(
    source: Source, config: EngineConfig, opener: Opener = open_checkpoint
) -> tuple[Checkpoint, EngineConfig]:
    """An adapter opens as its base model, and the config then has that adapter on."""
    weights = not config.random_weights
    checkpoint = opener(source, weights=weights)
    if checkpoint.format != "adapter":
        return checkpoint, config
    if config.adapter:
        raise OptionError(f"{checkpoint.name} is an adapter already; name its base model instead")
    base, config = base_model_of(checkpoint), replace(config, adapter=checkpoint.name)
    # Trainers save the tokenizer here, with the chat template that the adapter has learned.
    if config.tokenizer is None and layout.has_tokenizer(os.listdir(checkpoint.path)):
        config = replace(config, tokenizer=checkpoint.name)
    if checkpoint.base_quant and not config.quant:
        config = replace(config, quant=checkpoint.base_quant)
    try:
        opened = opener(base, weights=weights)
    except CheckpointError as error:
        raise CheckpointError(
            f"{checkpoint.name} is an adapter, whose base model does not open: {error}. "
            "Load a copy of the base model, with this as its adapter"
        ) from error
    defaults = {**opened.generation_defaults, **checkpoint.generation_defaults}
    return replace(opened, generation_defaults=defaults), config


@dataclass(frozen=True)
class AdapterChoice:
    index: int  # in Model.adapters
    digest: bytes  # keeps its state apart in the prefix cache


class AdapterNames:
    """Made before the back end reads the adapters."""

    def __init__(self, adapters: Sequence[Adapter], *, hashed: bool) -> None:
        self._files = files_of(lora.stored.down for it in adapters for lora in it.loras.values())
        self._stamps = [file.stamp() for file in self._files]
        self._choices = {
            it.name: AdapterChoice(index, it.digest if hashed else b"")
            for index, it in enumerate(adapters)
        }
        self.names = tuple(name for name in self._choices if name is not None)
        self.default = self._choices.get(None)

    def check_unchanged(self) -> None:
        """After loading, since a trainer may be writing there: digests must fit the values."""
        for file, stamp in zip(self._files, self._stamps, strict=True):
            if file.stamp() != stamp:
                raise CheckpointError(f"{file.path} changed while it was read; load it again")
        self._files, self._stamps = [], []

    def __getitem__(self, name: object) -> AdapterChoice:
        if isinstance(name, str) and name in self._choices:
            return self._choices[name]
        loaded = ", ".join(map(repr, self.names))
        has = (
            f"this model has {loaded}" if loaded else "load it first, with adapters={name: folder}"
        )
        raise OptionError(f"there is no adapter named {show(name)}; {has}")
