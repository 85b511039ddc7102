"""Opens hub models from their headers, so that they can be refused before their download."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from unpad.checkpoint import Checkpoint, Opener, needs_download, open_checkpoint
from unpad.checkpoint.headers import HeadersOnly, NoHeadersError
from unpad.checkpoint.open import read_config
from unpad.config import Source
from unpad.models.loading import load_model


@contextmanager
def previews(*, will_download: bool = True) -> Iterator[Opener]:
    """Gives an `open_checkpoint` that downloads no weights.

    Local and cached models open as usual. Others are `headers_only`, and last as long as the block.
    """
    with ExitStack() as folders:

        def preview(source: Source, *, weights: bool = True) -> Checkpoint:
            if not needs_download(source, weights=weights):
                return open_checkpoint(source, weights=weights)
            try:
                folder = Path(folders.enter_context(TemporaryDirectory(prefix="unpad-headers-")))
                headers = HeadersOnly(folder, partial(_check_config, str(source)), will_download)
                return open_checkpoint(source, weights=weights, headers_dir=headers)
            except (NoHeadersError, OSError):
                if not will_download:
                    raise
            # A mirror that refuses ranges, or a read-only /tmp, must not stop the download.
            return open_checkpoint(source, weights=weights)

        yield preview


def _check_config(name: str, path: Path) -> None:
    checkpoint = Checkpoint(name, "safetensors", path.parent, read_config(path), {}, {})
    with muted_log():
        load_model(checkpoint, random_weights=True)


@contextmanager
def muted_log() -> Iterator[None]:
    """Drops this thread's messages, for a check whose work will be done again."""
    logger, thread = logging.getLogger("unpad"), threading.get_ident()

    def from_other_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(from_other_thread)
