"""What this process may really use: cores, memory, instruction sets and GPUs."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from unpad.errors import OptionError

INSTRUCTION_SET_VARIABLE = "UNPAD_INSTRUCTION_SET"
_ROOT = Path("/")
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is Windows', under WSL
_THREAD_ADDRESS_SPACE = 512 << 20  # for the stacks and heaps of threads yet to start
# Past memory.high the kernel throttles the process, and past the others it kills it.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# What the kernel cannot reclaim. Shared memory is listed as page cache, but has no file to go to.
_USED = ("anon", "shmem", "slab_unreclaimable", "kernel_stack", "pagetables", "percpu", "sock")
_USED_IN_V1 = ("total_rss", "total_shmem")


def instruction_set(*, bf16: bool = True) -> str:
    """The best instruction set that the processor has, unless the environment forces another.

    Without `bf16`, one that rounds activations to bfloat16 gives way to the next best.
    """
    from unpad import _native

    usable: list[str] = _native.instruction_sets()
    forced = os.environ.get(INSTRUCTION_SET_VARIABLE)
    if forced and forced not in usable:
        raise OptionError(
            f"{INSTRUCTION_SET_VARIABLE} is {forced!r}, but this processor runs {', '.join(usable)}"
        )
    candidates = usable[usable.index(forced) :] if forced else usable
    return next(name for name in candidates if bf16 or not name.endswith("_bf16"))


def has_nvidia_driver() -> bool:
    return any(map(os.path.exists, _NVIDIA_DEVICES))


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores in the affinity mask, capped by the cgroup's CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        # SMT siblings share one core's vector units, so they count once.
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and all(part.isdigit() and int(part) for part in quota):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping or passing a cgroup's or ulimit's limit."""
    available = _read_numbers(root / "proc/meminfo").get("MemAvailable:")
    if available is None:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        free = available * 1024
    for folder in _cgroup_folders(root, "memory"):
        stat = _read_numbers(folder / "memory.stat")
        used = sum(stat.get(name, 0) for name in (_USED if "anon" in stat else _USED_IN_V1))
        limits = [_read(folder / name) for name in _MEMORY_LIMITS]
        limits.append(str(stat.get("hierarchical_memory_limit")))  # of ancestors outside the mount
        free = min([free, *(int(limit) - used for limit in limits if limit.isdigit())])
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        mapped = 1024 * _read_numbers(root / "proc/self/status").get("VmSize:", 0)
        free = min(free, address_space - mapped - _THREAD_ADDRESS_SPACE)
    return max(free, 0)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup version 2 and version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for part in (path, *path.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / part


def _read_numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, UnicodeDecodeError):
        return ""
