"""Looks into the folder of a prefix cache on disk, and fills one without a model."""

import time
import zlib
from itertools import accumulate

import numpy as np

from tests.support.engines import engine_of
from unpad.ragged import PAGE_TOKENS
from unpad.state import KVCacheManager, PrefixKey, StateStore
from unpad.state.disk import DiskCache, Folder, Writer
from unpad.state.pool import Pool


def stored_files(cache_dir):
    """Pages and slots, oldest first. Not the unfinished file, nor the hashes of weights."""
    files = [it for it in cache_dir.glob("*/*.unpad") if len(it.stem) not in (10, 64)]
    return sorted(files, key=lambda it: it.stat().st_mtime_ns)


def stored_bytes(cache_dir):
    return sum(it.stat().st_size for it in cache_dir.rglob("*") if it.is_file())


def wait_until_written(llm):
    while engine_of(llm)._thread is not None:
        time.sleep(0.001)
    for unwritten in engine_of(llm)._scheduler.cache.disk._unwritten:
        assert unwritten.job.done.wait(20)


class Hashing:
    """A KV cache manager whose back end stores, for each token, a hash of all tokens up to it."""

    identity = ""

    def __init__(self, cache_dir, windows, recurrent, limit=1 << 30, units=200):
        slots = Pool(units, 4) if recurrent else None
        store = StateStore([Pool(units, 4 * PAGE_TOKENS) for _ in windows], windows, slots)
        self.memory = [np.zeros((units, it.unit_bytes // 4), "<u4") for it in store.pools]
        self.cache = KVCacheManager(store, 1 << 30)
        writer = Writer(Folder(str(cache_dir), limit), rests=True)
        self.cache.disk = DiskCache(store, self, writer, b"hashing")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cache.close()

    def read(self, pool, unit):
        yield self.memory[pool][unit].view(np.uint8).data

    def write(self, pool, unit, fill):
        fill(next(self.read(pool, unit)))

    def run(self, tokens, namespace=b""):
        """Returns how many tokens were cached."""
        state = self.cache.lookup_or_read(key := PrefixKey.of(tokens, namespace))
        self.check(state, tokens[: (found := state.length)])
        while state.length < len(tokens):
            self.compute(state, tokens[: state.length + 50])
        self.cache.cache_prefix(key, state)
        self.cache.store.release(state)
        return found

    def flush(self):
        while self.cache.disk.finish_oldest():
            pass

    def compute(self, state, tokens):
        store, hashes = self.cache.store, _hashes(tokens)
        assert self.cache.allocate(state, len(tokens) - state.length)
        for memory, table in zip(self.memory, store.map([state]).tables, strict=False):
            for source, target in table.copies.reshape(-1, 2):
                memory[target] = memory[source]
            for at in range(state.length, len(tokens)):
                memory[table.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = hashes[at]
        if store.slots:
            self.memory[-1][state.next_slot] = hashes[-1]
        store.commit(state, len(tokens) - state.length)

    def check(self, state, tokens):
        store, hashes = self.cache.store, _hashes(tokens)
        for memory, table, window in zip(self.memory, state.tables, store.windows, strict=False):
            for at in range(max(len(tokens) - window + 1, 0) if window else 0, len(tokens)):
                assert memory[table[at // PAGE_TOKENS], at % PAGE_TOKENS] == hashes[at]
        if store.slots and tokens:
            assert self.memory[-1][state.slot] == hashes[-1]


def _hashes(tokens):
    return list(accumulate(tokens, lambda h, it: zlib.crc32(b"%d," % it, h), initial=0))[1:]
