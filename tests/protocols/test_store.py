import random
import tracemalloc

from unpad.protocols.store import Store


def test_the_least_recently_used_go_first():
    store = Store(3500)
    for key in "abc":
        assert store.put(key, [key.encode() * 600])
    store.get("a")
    store.put("d", [b"d" * 600])
    assert not store.put("e", [b"e" * 3500])
    assert [key for key in "abcde" if store.get(key)] == ["a", "c", "d"]


def test_a_conversation_that_grows_is_held_once():
    store, items = Store(), [bytes([at]) * 10_000 for at in range(100)]
    for count in range(1, 101):
        store.put(str(count), map(bytes, map(bytearray, items[:count])))
    assert store.bytes < 1.1 * sum(map(len, items))
    assert all(store.delete(str(count)) for count in range(1, 100)) and not store.delete("1")
    assert store.get("100") == items and store.delete("100") and store.bytes == 0


def test_the_limit_bounds_real_memory():
    rng, store = random.Random(0), Store(1 << 19)
    tracemalloc.start()
    try:
        for _ in range(3000):
            parts = [rng.randbytes(rng.choice([1, 9, 300])) for _ in range(rng.randrange(6))]
            key = f"resp_{rng.randrange(2000):032x}"
            assert store.put(key, parts) and store.get(key) == parts
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert store.max_bytes // 2 < held < 1.2 * store.max_bytes
