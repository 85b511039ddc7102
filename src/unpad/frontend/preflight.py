"""Refuses a hub model before its weights are downloaded, for whatever its headers show."""

import gc
import os
from collections.abc import Callable

from unpad.checkpoint import layout, needs_download, open_checkpoint
from unpad.checkpoint.peft import base_model_of
from unpad.config import DRAFT_METHODS, EngineConfig, Source
from unpad.frontend.client import Client
from unpad.models.adapters import adapter_sources

# Raises for what the caller is about to ask. Its client can prepare requests, but not run them.
Check = Callable[[Client], object]


def download_checked(source: Source, config: EngineConfig, check: Check | None = None) -> None:
    """Downloads what is not cached, once a client has been set up from the headers alone."""
    with_weights = not config.random_weights
    wanted = [(source, with_weights), (config.tokenizer, False)]
    wanted += [(adapter, True) for adapter in adapter_sources(config).values()]
    if base := _base_of_local_adapter(source):
        wanted.append((base, with_weights))
    if config.draft not in DRAFT_METHODS:
        wanted.append((config.draft, with_weights))
    missing = [(name, full) for name, full in wanted if name and needs_download(name, weights=full)]
    if not missing:
        return

    from unpad.models.preview import muted_log, previews

    with muted_log(), previews() as preview:
        client = Client(source, config, preview)
        if check:
            check(client)
    del client
    gc.collect()  # the client's tokenizer is large, and commands freeze whatever loading leaves
    for name, full in missing:
        open_checkpoint(name, weights=full)


def _base_of_local_adapter(source: Source) -> str | None:
    folder = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    places = (os.path.join(folder, it, layout.ADAPTER_CONFIG) for it in ("", layout.RUN_ADAPTER))
    if not any(map(os.path.isfile, places)):
        return None
    checkpoint = open_checkpoint(source, weights=False)
    return base_model_of(checkpoint) if checkpoint.format == "adapter" else None
