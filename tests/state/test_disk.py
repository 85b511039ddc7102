"""The folder and its search, with a back end whose pages hold their own tokens' history."""

import fcntl
import os
import random
import stat
import time
from types import SimpleNamespace

import pytest

from tests.support.disk import Hashing, stored_bytes, stored_files
from unpad.errors import OptionError
from unpad.ragged import PAGE_TOKENS
from unpad.state import PrefixKey
from unpad.state.disk import Folder, folder

KINDS = {
    "attention": ([None], False),
    "recurrent": ([], True),
    "hybrid": ([None], True),
    "windowed": ([None, 40], False),
    "windows only": ([70], False),
}
FILE_BYTES = 4096


def shared(a, b):
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def prompts(seed, count):
    """Each branches off an earlier one."""
    rng, made = random.Random(seed), [[]]
    for _ in range(count):
        start = rng.choice(made)
        start = start[: rng.choice([len(start), rng.randint(0, len(start)), 32, 64])]
        made.append(start + rng.choices([1, 256, 65537, -5], k=rng.randint(1, 70)))
        yield made[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_finds_the_longest_prefix_that_the_state_allows(kind, tmp_path):
    saved = []
    for prompt in prompts(kind, 60):
        with Hashing(tmp_path, *KINDS[kind]) as model:
            found = model.run(prompt)
        whole = [len(it) for it in saved if prompt[: len(it)] == it]
        least = max(whole, default=0)
        most = max((shared(prompt, it) for it in saved), default=0)
        assert found == (most if most >= 8 else 0) or (kind != "attention" and found >= least)
        assert found <= most
        saved += [prompt] * (len(prompt) >= 8)


@pytest.mark.parametrize("kind", KINDS)
def test_two_caches_stay_within_the_limit_whatever_is_damaged(kind, tmp_path):
    rng, limit, hits = random.Random(kind), 30 * FILE_BYTES, 0
    one, two = (Hashing(tmp_path, *KINDS[kind], limit=limit, units=40) for _ in range(2))
    with one, two:
        for prompt in prompts(kind, 60):
            for model in (one, two):
                hits += model.run(prompt + rng.choice([[], [3]])) > 0
                model.flush()
                assert len(stored_files(tmp_path)) <= 30
            if rng.random() < 0.3 and (files := stored_files(tmp_path)):
                with rng.choice(files).open("r+b") as file:
                    file.seek(rng.randrange(100))
                    file.write(b"\xff")
    assert hits > 20


def test_the_least_recently_used_goes_first_and_from_its_end(tmp_path):
    first, second, third = ([token] * 4 * PAGE_TOKENS for token in range(3))
    for prompt in (first, second, first, third):
        with Hashing(tmp_path, [None], False, limit=10 * FILE_BYTES) as model:
            model.run(prompt)
    with Hashing(tmp_path, [None], False) as model:
        assert [model.run(it) // PAGE_TOKENS for it in (first, second, third)] == [4, 2, 4]


def test_a_prompt_larger_than_the_limit_keeps_its_start(tmp_path):
    for expected in (0, 3, 3):
        with Hashing(tmp_path, [None], False, limit=3 * FILE_BYTES) as model:
            assert model.run(list(range(200))) == expected * PAGE_TOKENS
    with Hashing(tmp_path, [None], False, limit=FILE_BYTES):
        pass
    assert len(stored_files(tmp_path)) == 1


def test_the_number_of_files_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_FILES", 5)
    with Hashing(tmp_path, [None], False) as model:
        for token in range(9):
            model.run([token] * 20)
    assert len(stored_files(tmp_path)) == 5


def test_namespaces_do_not_share_files(tmp_path):
    found = []
    for namespace in (b"", b"a", b"a"):
        with Hashing(tmp_path, [None], False) as model:
            found.append(model.run([5] * 40, namespace))
    assert found == [0, 0, 40]


def test_tokens_whose_digits_collide_are_a_miss(tmp_path):
    def digits(token):
        return token * 0x9E3779B1 % 2**32 >> 16

    twin = next(token for token in range(2, 10**6) if digits(token) == digits(1))
    for prompt, expected in (([1] * 20, 0), ([twin] * 20, 0), ([twin] * 20, 20)):
        with Hashing(tmp_path, [None], False) as model:
            assert model.run(prompt) == expected


def test_files_are_private_and_others_are_left_alone(tmp_path):
    umask = os.umask(0)
    try:
        own = Folder(str(tmp_path / "cache"), 1).path
        assert stat.S_IMODE(own.parent.stat().st_mode) == 0o700
        names = "notes.txt", "notes.unpad", f"{'a' * 30}.bin"
        others = [place / name for place in (own, own.parent) for name in names]
        for path in others:
            path.write_bytes(bytes(10**5))
        (link := own / f"{'b' * 30}.unpad").symlink_to(others[0])
        own.chmod(0o777)
        own.parent.chmod(0o777)
        with Hashing(own.parent, [None], False, limit=2 * FILE_BYTES) as model:
            for token in range(5):
                model.run([token] * 40)
    finally:
        os.umask(umask)
    ours = {*own.iterdir()} - {*others, link}
    assert [stat.S_IMODE(it.stat().st_mode) for it in (own, *ours)] == [0o700, 0o600, 0o600]
    assert all(path.read_bytes() == bytes(10**5) for path in (*others, link))


def test_a_folder_that_is_another_users_or_a_link_is_refused(tmp_path, monkeypatch):
    own = Folder(str(tmp_path / "one"), 1).path
    (tmp_path / own.name).symlink_to(own)
    with pytest.raises(OptionError, match="cache_dir cannot hold"):
        Folder(str(tmp_path), 1)
    monkeypatch.setattr(os, "geteuid", lambda: own.stat().st_uid + 1)
    with pytest.raises(OptionError, match="belongs to another user"):
        Folder(str(tmp_path / "one"), 1)


def test_on_a_nearly_full_disk_the_cache_turns_over_and_does_not_grow(tmp_path, monkeypatch):
    with Hashing(tmp_path, [None], False) as model:
        model.run([1] * 64)
        model.flush()
        size = stored_bytes(tmp_path)
        disk = SimpleNamespace(f_blocks=10**9, f_bavail=1000, f_frsize=4096)
        monkeypatch.setattr(os, "fstatvfs", lambda _: disk)
        model.run([2] * 64)
    with Hashing(tmp_path, [None], False) as model:
        assert (model.run([2] * 64), stored_bytes(tmp_path)) == (64, size)


def test_a_lock_that_is_never_released_stops_only_writing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.02)
    with Hashing(tmp_path, [None], False) as model:
        model.run([1] * 40)
    held = os.open(stored_files(tmp_path)[0].parent, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    with Hashing(tmp_path, [None], False) as model:
        assert model.run([1] * 70) == 40
    os.close(held)
    assert "holds the folder's lock" in caplog.text


def test_a_copy_that_waits_for_the_next_step_is_made_before_its_pages_are_reused(tmp_path):
    with Hashing(tmp_path, [None], False) as model:
        model.run([2] * 60)
    with Hashing(tmp_path, [None], False, units=3) as model:
        model.run([1] * 20)
        model.flush()
        state = model.cache.lookup(PrefixKey.of([1] * 20))
        model.cache.allocate(state, 1)
        restored = model.cache.lookup_or_read(PrefixKey.of([2] * 60))
        model.compute(state, [1] * 21)
        model.check(state, [1] * 21)
        assert restored.length == 60
        model.check(restored, [2] * 60)


def test_the_writer_rests_while_the_engine_is_busy(tmp_path, monkeypatch):
    monkeypatch.setattr("unpad.state.disk.writer._BUSY_SHARE", 1e-7)
    with Hashing(tmp_path, [None], False) as model:
        model.cache.disk.writer.set_busy(True)
        model.run([1] * 200)
        time.sleep(0.05)
        assert stored_files(tmp_path) == []
    assert len(stored_files(tmp_path)) == 7
