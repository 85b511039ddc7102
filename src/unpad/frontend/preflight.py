"""Refuses a hub model before its weights are downloaded, for whatever its headers show."""

from unpad.checkpoint import needs_download, open_checkpoint
from unpad.config import DRAFT_METHODS, EngineConfig, Source
from unpad.frontend.planning import plan_checkpoint


def download_checked(source: Source, config: EngineConfig) -> None:
    """Downloads what is not cached, once the engine has been set up from the headers alone."""
    with_weights = not config.random_weights
    wanted = [(source, with_weights), (config.tokenizer, False)]
    if config.draft not in DRAFT_METHODS:
        wanted.append((config.draft, with_weights))
    missing = [(name, full) for name, full in wanted if name and needs_download(name, weights=full)]
    if not missing:
        return

    from unpad.models.preview import muted_log, previews

    with muted_log(), previews() as preview:
        plan_checkpoint(preview(source, weights=with_weights), config, opener=preview)
    for name, full in missing:
        open_checkpoint(name, weights=full)
