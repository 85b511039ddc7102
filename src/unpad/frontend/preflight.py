"""Refuses a hub model before its weights are downloaded, for whatever its headers show."""

import gc
from collections.abc import Callable

from unpad.checkpoint import needs_download, open_checkpoint
from unpad.config import DRAFT_METHODS, EngineConfig, Source
from unpad.frontend.client import Client

# Raises for what the caller is about to ask. Its client can prepare requests, but not run them.
Check = Callable[[Client], object]


def download_checked(source: Source, config: EngineConfig, check: Check | None = None) -> None:
    """Downloads what is not cached, once a client has been set up from the headers alone."""
    with_weights = not config.random_weights
    wanted = [(source, with_weights), (config.tokenizer, False)]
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
