import os

import pytest

from unpad import _native, machine
from unpad.errors import OptionError
from unpad.sizes import parse_bytes


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},x"
                for cpu in range(8)
            },
            4,
        ),
    ],
)
def test_cores_respect_affinity_quota_and_siblings(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores(system(tmp_path, files)) == cores


def test_free_memory_respects_the_cgroup(tmp_path):
    assert machine.free_memory(system(tmp_path, {"proc/meminfo": "MemAvailable: 900 kB"})) == 921600
    limited = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "500000",
        "sys/fs/cgroup/memory.stat": "anon 100000\nfile 300000",
    }
    assert machine.free_memory(system(tmp_path, limited)) == 400000


@pytest.mark.parametrize(
    ("group", "files", "free"),
    [
        ("0::/", {"memory.max": "max", "memory.high": "500", "memory.stat": "anon 100"}, 400),
        ("0::/", {"memory.max": "300", "memory.high": "500", "memory.stat": "anon 100"}, 200),
        ("0::/a/b", {"a/b/memory.max": "900", "a/memory.high": "500"}, 500),
        ("0::/", {"memory.high": "50", "memory.stat": "anon 100"}, 0),
        ("0::/", {"memory.max": "900", "memory.stat": "anon 100\nfile 700\nshmem 600"}, 200),
        ("0::/", {"memory.max": "900", "memory.stat": "anon 0\npagetables 9\nfile 800"}, 891),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.stat": "shmem 5\ntotal_rss 100\ntotal_shmem 600",
            },
            200,
        ),
        ("4:memory:/", {"memory/memory.stat": "hierarchical_memory_limit 500\ntotal_rss 1"}, 499),
    ],
)
def test_free_memory_is_the_lowest_limit_less_what_cannot_be_reclaimed(
    tmp_path, group, files, free
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert machine.free_memory(system(tmp_path, files | {"proc/self/cgroup": group})) == free


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(machine.INSTRUCTION_SET_VARIABLE, "mmx")
    with pytest.raises(OptionError, match=r"'mmx'.*portable"):
        machine.instruction_set()


def test_float32_activations_pass_over_a_bf16_instruction_set(monkeypatch):
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["x_bf16", "x_vnni", "portable"])
    assert (machine.instruction_set(), machine.instruction_set(bf16=False)) == ("x_bf16", "x_vnni")
    monkeypatch.setenv(machine.INSTRUCTION_SET_VARIABLE, "x_bf16")
    assert machine.instruction_set(bf16=False) == "x_vnni"


def test_sizes_are_read_as_people_write_them():
    sizes = [123, "123", "6GiB", "6 gb", "1.5G", "512MiB", 6e9]
    assert list(map(parse_bytes, sizes)) == [
        123,
        123,
        6 << 30,
        6 * 10**9,
        3 << 29,
        1 << 29,
        6 * 10**9,
    ]
