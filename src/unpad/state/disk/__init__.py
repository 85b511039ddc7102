"""The prefix cache on disk: a file for each page and slot, named by the tokens that made it."""

from unpad.state.disk.cache import DiskCache, Restore
from unpad.state.disk.folder import Folder
from unpad.state.disk.writer import DiskThread, Writer

__all__ = ["DiskCache", "DiskThread", "Folder", "Restore", "Writer"]
