"""Opens `cache_dir`, and works out which of its files this model, build and machine may use."""

import hashlib
import json
import logging
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import unpad
from unpad import _native, machine
from unpad.backends.base import Backend
from unpad.checkpoint import Checkpoint
from unpad.checkpoint.files import OpenFile
from unpad.checkpoint.tensors import files_of
from unpad.config import EngineConfig
from unpad.models.vision import Vision
from unpad.state import KVCacheManager
from unpad.state.disk import DiskCache, Folder, Writer, file_format

logger = logging.getLogger("unpad")

_HASH_BLOCK_BYTES = 1 << 20
_MAX_READERS = 8
# A file that changed more recently could change again without its timestamps showing it.
_SETTLED_NS = 2 * 10**9


class StoredModel:
    """A checkpoint as the disk cache knows it: by its contents, so that it may move."""

    def __init__(
        self, checkpoint: Checkpoint, vision: Vision | None, folder: Folder, random_weights: bool
    ) -> None:
        tensors = [checkpoint.tensors[name] for name in sorted(checkpoint.tensors)]
        # A tower on the hub may not be downloaded yet. Its fingerprint has its commit.
        if vision and not (tower := vision.stored.checkpoint).origin:
            tensors += (tower.tensors[name] for name in sorted(tower.tensors))
        self._files = [] if random_weights else files_of(tensors)
        self._stamps = _stamps(self._files)
        # A GGUF file's settings are in its first part, which may hold no tensor.
        settings = json.dumps([checkpoint.config, random_weights], sort_keys=True, default=_plain)
        self.identity = [settings.encode(), vision.fingerprint if vision else b""]
        self.identity += (_file_hash(file, folder) for file in self._files)

    def is_current(self) -> bool:
        """Weights are read after they are hashed, and some only when a step needs them."""
        return _stamps(self._files) == self._stamps


class DiskCaches:
    """For a model and its draft model. Made before they load, so that a bad folder fails early."""

    def __init__(
        self, config: EngineConfig, checkpoints: Sequence[Checkpoint], vision: Vision | None
    ) -> None:
        assert config.cache_dir
        self._folder = folder = Folder(config.cache_dir, config.cache_dir_size)
        self._models = [
            StoredModel(checkpoint, tower, folder, config.random_weights)
            for checkpoint, tower in zip(checkpoints, (vision, None), strict=False)
        ]
        self._readers = min(config.threads or machine.usable_cores(), _MAX_READERS)

    def attach(self, loaded: Sequence[tuple[Backend, KVCacheManager]]) -> None:
        """`loaded` is in the order of the checkpoints."""
        if not all(model.is_current() for model in self._models):
            return logger.warning(
                "The model's files changed as they loaded, so cache_dir is unused."
            )
        writer = Writer(self._folder, rests=not loaded[0][0].footprint.on_device)
        for model, (backend, manager) in zip(self._models, loaded, strict=True):
            access = backend.state_access()
            identity = _hash(_build(), access.identity.encode(), *model.identity)
            manager.disk = DiskCache(
                manager.store, access, writer, identity, self._readers, model.is_current
            )


def _stamps(files: Sequence[OpenFile]) -> list[tuple[int, int]]:
    return [file.stamp() for file in files]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


@cache
def _build() -> bytes:
    """All of unpad's code, since a version number misses local changes, and the maths it calls."""
    package = Path(unpad.__file__).parent
    files = [Path(_native.__file__), *sorted(package.rglob("*.py"))]
    versions = repr((file_format.VERSION, unpad.__version__, np.__version__, platform.libc_ver()))
    return _hash(versions.encode(), *(file.read_bytes() for file in files))


def _file_hash(file: OpenFile, folder: Folder) -> bytes:
    """Kept in the folder, under the file's inode and times. No write can hide from st_ctime."""
    status, started = file.status(), time.time_ns()
    seen = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    label = _hash(repr(seen).encode())
    name, known = label.hex(), memoryview(bytearray(hashlib.sha256().digest_size))
    folder.kept.add(name)
    if name in folder and folder.read(name, label, len(known), lambda fill: fill(known)):
        with suppress(OSError):
            folder.touch([(name, started)])
        return bytes(known)
    digest = hashlib.sha256()
    for block in _blocks(file):
        digest.update(block)
    if started - status.st_ctime_ns > _SETTLED_NS:
        with suppress(OSError):  # the first page that cannot be written reports it
            folder.write(name, label, len(known), [memoryview(digest.digest())], started)
    return digest.digest()


def _blocks(file: OpenFile) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_HASH_BLOCK_BYTES))
    for offset in range(0, file.size, len(buffer)):
        file.read_into(block := buffer[: file.size - offset], offset, "its data")
        yield block
