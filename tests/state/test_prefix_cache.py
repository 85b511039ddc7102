"""The prefix cache against a list that is searched from end to end."""

import random

import pytest

from unpad.ragged import NOWHERE, PAGE_TOKENS
from unpad.state import KVCacheManager, PrefixKey, StateStore, prefix_cache
from unpad.state.pool import Pool

key_of = PrefixKey.of
KINDS = {
    "attention": ([None], False),
    "recurrent": ([], True),
    "hybrid": ([None], True),
    "windowed": ([None, 40], False),
}
# Ids whose bytes begin alike, or sort in another order than they do.
TOKENS = [1, 256, 257, 65536]


class Machine:
    """A store with a back end that writes each token itself, in place of its keys or state."""

    def __init__(self, kind):
        windows, recurrent = KINDS[kind]
        slots = Pool(10_000, 3) if recurrent else None
        self.store = StateStore([Pool(10_000, 1) for _ in windows], windows, slots)
        self.pages = [{} for _ in windows]
        self.slots = {NOWHERE: ()}

    def compute(self, state, tokens):
        store = self.store
        store.reserve(state, len(tokens))
        mapped = store.map([state])
        for pages, table in zip(self.pages, mapped.tables, strict=True):
            for source, target in table.copies.reshape(-1, 2).tolist():
                pages[target] = dict(pages[source])
            for position, token in enumerate(tokens, state.length):
                page = pages.setdefault(table.pages[position // PAGE_TOKENS], {})
                page[position % PAGE_TOKENS] = position, token
        if store.slots:
            self.slots[state.next_slot] = (*self.slots[state.slot], *tokens)
        store.commit(state, len(tokens))

    def assert_holds(self, state, tokens):
        assert state.length == len(tokens)
        for pages, table, window in zip(self.pages, state.tables, self.store.windows, strict=True):
            for at in range(max(len(tokens) - window + 1, 0) if window else 0, len(tokens)):
                assert pages[table[at // PAGE_TOKENS]][at % PAGE_TOKENS] == (at, tokens[at])
        if self.store.slots:
            assert self.slots[state.slot] == tuple(tokens)

    @property
    def cached_bytes(self):
        return sum(len(pool.cached) * pool.unit_bytes for pool in self.store.pools)


def shared(a, b):
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def variation(rng, earlier):
    base = rng.choice(earlier) if earlier else ()
    kept = base[: rng.choice([len(base), len(base), rng.randint(0, len(base))])]
    return (*kept[:150], *rng.choices(TOKENS, k=rng.choice([1, 2, PAGE_TOKENS, 45])))


def remember(machine, cache, tokens):
    state = machine.store.new()
    machine.compute(state, tokens)
    cache.cache_prefix(key_of(tokens), state)
    machine.store.release(state)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_hits_are_the_longest_and_hold_the_right_tokens_within_the_limit(kind, seed):
    rng, machine, limit = random.Random(seed), Machine(kind), [30, 10**6][seed % 2]
    store, seen = machine.store, []
    cache = KVCacheManager(store, limit)
    for _ in range(150):
        tokens = variation(rng, seen[-12:])
        most = rng.choice([len(tokens) - 1, rng.randrange(len(tokens))])
        held = [tuple(memoryview(key.tokens).cast("i")) for key in cache.prefixes._states]
        common = [shared(tokens[:most], other) for other in held]
        whole = [n for n, other in zip(common, held, strict=True) if n == len(other)]

        match = cache.prefixes.match(key_of(tokens[:most]))
        assert match.shared == max(common, default=0)
        if kind == "windowed":  # it can be rewound a little
            assert max(whole, default=0) <= match.length <= match.shared
        else:
            assert match.length == max(common if store.rewinds else whole, default=0)
        state = cache.lookup(key_of(tokens[:most]))
        machine.assert_holds(state, tokens[: match.length])
        machine.compute(state, tokens[match.length :])
        machine.assert_holds(state, tokens)
        cache.cache_prefix(key_of(tokens), state)
        store.release(state)
        seen.append(tokens)

        assert machine.cached_bytes <= limit
        assert cache.prefixes.match(key_of(tokens)).length == len(tokens)
        assert not any(pool.live for pool in store.pools)
    cache.prefixes.clear()
    assert all(pool.free == pool.capacity for pool in store.pools)


@pytest.mark.parametrize("kind", KINDS)
def test_the_least_recently_used_goes_first(kind, monkeypatch):
    monkeypatch.setattr(prefix_cache, "MAX_SNAPSHOTS", 5)
    rng, machine, recent = random.Random(0), Machine(kind), []
    cache = KVCacheManager(machine.store, 10**6)
    for _ in range(300):
        token, action = rng.randrange(9), rng.choice(["remember", "restore", "refresh"])
        key = key_of([token] * 3)
        if action == "remember":
            remember(machine, cache, [token] * 3)
        elif action == "restore":
            machine.store.release(cache.lookup(key))
        else:
            cache.prefixes.touch(key)
        if action == "remember" or token in recent:
            recent = [*(other for other in recent if other != token), token][-5:]
        assert {t for t in range(9) if cache.prefixes.match(key_of([t] * 3)).length} == set(recent)


def test_keys_have_a_limit_of_their_own(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_MAX_KEY_BYTES", 1000)
    machine = Machine("recurrent")
    cache = KVCacheManager(machine.store, 10**6)
    for token in range(5):
        remember(machine, cache, [token] * 100)
    assert [cache.prefixes.match(key_of([t] * 100)).length for t in range(5)] == [0, 0, 0, 100, 100]


def test_a_longer_snapshot_replaces_one_that_it_can_be_rewound_to():
    machine = Machine("attention")
    cache = KVCacheManager(machine.store, 10**6)
    for length in (10, 100, 50):
        remember(machine, cache, [1] * length)
    assert machine.cached_bytes == 4


def test_common_length_counts_whole_tokens():
    assert key_of([5, 1]).common_length(key_of([5, 257])) == 1
    assert key_of([5, 1]).common_length(key_of([5, 1, 0])) == 2
    assert key_of([]).common_length(key_of([5])) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_namespaces_share_nothing(kind):
    machine, tokens = Machine(kind), [1] * 50
    cache = KVCacheManager(machine.store, 10**6)
    machine.compute(state := machine.store.new(), tokens)
    cache.cache_prefix(key_of(tokens, b"b"), state)
    found = {name: cache.lookup(key_of([*tokens, 2], name)).length for name in (b"", b"b", b"c")}
    assert found == {b"": 0, b"b": 50, b"c": 0}


def test_allocating_evicts_the_last_pages_of_the_oldest_prefix_and_no_more():
    machine = Machine("attention")
    machine.store.pages[0].capacity = 10
    cache, (old, new) = (
        KVCacheManager(machine.store, 10**6),
        ([n] * 5 * PAGE_TOKENS for n in (1, 2)),
    )
    for tokens in (old, new):
        remember(machine, cache, tokens)
    assert cache.allocate(machine.store.new(), 2 * PAGE_TOKENS)
    machine.assert_holds(cache.lookup(key_of(old)), old[: 3 * PAGE_TOKENS])
    machine.assert_holds(cache.lookup(key_of(new)), new)
    # Every page is now in use, so evicting would free nothing.
    assert not cache.allocate(machine.store.new(), 1) and machine.cached_bytes == 8
