"""Opens hub models from their headers, so that they can be refused before their download."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from unpad.checkpoint import Checkpoint, Opener, open_checkpoint
from unpad.checkpoint.files import read_json
from unpad.checkpoint.headers import HeadersOnly
from unpad.config import Source
from unpad.models.loading import load_model


@contextmanager
def previews(*, will_download: bool = True) -> Iterator[Opener]:
    """Gives an `open_checkpoint` that downloads no weights.

    Local and cached models open as usual. Others are `headers_only`, and last as long as the block.
    """
    with TemporaryDirectory(prefix="unpad-headers-") as root:

        def preview(source: Source, *, weights: bool = True) -> Checkpoint:
            def check_config(path: Path) -> None:
                config = Checkpoint(
                    str(source), "safetensors", path.parent, read_json(path), {}, {}
                )
                with muted_log():
                    load_model(config, random_weights=True)

            headers = HeadersOnly(Path(mkdtemp(dir=root)), check_config, will_download)
            return open_checkpoint(source, weights=weights, headers_dir=headers)

        yield preview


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
