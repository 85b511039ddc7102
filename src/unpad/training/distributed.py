"""The process group under torchrun, or a single process, and each rank's device."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from unpad.errors import OptionError, UnpadError
from unpad.machine import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedEnv:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # processes on this machine

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(totals)
        return totals.tolist()

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0, and broadcasts its result or error, so that no rank hangs."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except UnpadError as error:
                outcome[1] = error
        if self.size > 1:
            distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result


def is_main_process() -> bool:
    return not _under_torchrun() or os.environ["RANK"] == "0"


@contextmanager
def init_distributed(device_name: str, threads: int | None) -> Iterator[DistributedEnv]:
    torchrun = _under_torchrun()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if torchrun else 1
    device = _device(device_name, int(os.environ.get("LOCAL_RANK", 0)) if torchrun else None)
    if threads and threads > 4 * (os.cpu_count() or 1):
        raise OptionError(f"--threads {threads} is far more than the {os.cpu_count()} cores here")
    torch.set_num_threads(threads or max(1, usable_cores() // local_size))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not torchrun:
        yield DistributedEnv(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        yield DistributedEnv(device, rank, world_size, local_size)
    finally:
        distributed.destroy_process_group()


def _under_torchrun() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _device(name: str, local_rank: int | None) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, colon, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or (colon and not number.isdecimal())):
        raise OptionError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}")
    if number and local_rank is not None:
        raise OptionError("under torchrun each process takes its own GPU: use --device cuda")
    index = int(number or local_rank or 0)
    if index >= (count := torch.cuda.device_count()):
        raise OptionError(f"there is no cuda:{index}: PyTorch sees {count} GPUs")
    return torch.device("cuda", index)
