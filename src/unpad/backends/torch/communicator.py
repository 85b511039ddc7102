"""What connects the ranks: rank 0's orders, the sums within a step, and news of a rank's end.

The process groups are this object's own, so a program's default group is left alone. Orders are
arrays of integers; nothing is pickled.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from unpad.backends.torch.device import Device
from unpad.graph.sharding import vocabulary_share
from unpad.ragged import Indices, PageTable, RaggedBatch, StateMap

STEP_TIMEOUT = timedelta(minutes=10)
_IDLE_TIMEOUT = timedelta(days=36500)
_NEWS_BYTES = 1024


class Command(IntEnum):
    LOAD = 0
    STEP = 1
    FED_STEP = 2  # its tokens follow from the device
    UNBUCKETED = 3
    CLOSE = 4
    REPLAY = 5
    MTP_STEP = 6


class RankNotReadyError(RuntimeError):
    """That rank sends its own news."""


class Communicator:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        device: Device,
        on_loss: Callable[[int, str], None],
        *,
        one_machine: bool,
    ) -> None:
        """`on_loss` is called from another thread, with a rank that has failed and the cause."""
        self.rank, self.size = rank, size

        def gloo(name: str) -> Any:
            named = dist.PrefixStore(f"unpad/{name}", store)
            group: Any = dist.ProcessGroupGloo
            if not one_machine:
                return group(named, rank, size, STEP_TIMEOUT)
            options = group._Options()
            options._devices = [group.create_device(hostname="127.0.0.1")]
            options._timeout = STEP_TIMEOUT
            return group(named, rank, size, options)

        self._orders, self._news = gloo("orders"), gloo("news")
        self._on_gpu = device.is_gpu
        self._data: Any = self._orders
        if device.is_gpu:
            nccl: Any = dist.ProcessGroupNCCL
            self._data = nccl(dist.PrefixStore("unpad/data", store), rank, size)
        self._peers = [0] if rank else list(range(1, size))
        self._watchers = [
            threading.Thread(target=self._watch, args=(peer, on_loss), daemon=True)
            for peer in self._peers
        ]
        for watcher in self._watchers:
            watcher.start()

    def all_reduce(self, x: Tensor) -> Tensor:
        self._data.allreduce([x]).wait()
        return x

    def share(self, x: Tensor) -> None:
        """Gives every rank rank 0's."""
        self._data.broadcast([x]).wait()

    def join_logits(self, ours: Tensor, vocab_size: int) -> Tensor:
        ours = functional.pad(ours, (0, -(-vocab_size // self.size) - ours.shape[1]))
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        self._data.allgather([parts], [ours]).wait()
        shares = (len(vocabulary_share(vocab_size, rank, self.size)) for rank in range(self.size))
        return torch.cat([part[:, :share] for part, share in zip(parts, shares, strict=True)], 1)

    def tell(self, order: Command, arrays: Sequence[Any] = ()) -> None:
        sizes = [len(array) for array in arrays]
        self._broadcast(torch.tensor([order, len(sizes), sum(sizes)]))
        if sizes:
            self._broadcast(torch.from_numpy(np.concatenate([sizes, *arrays]).astype(np.int32)))

    def hear(self) -> tuple[Command, list[Indices]]:
        order, count, total = self._broadcast(torch.zeros(3, dtype=torch.int64)).tolist()
        if not count:
            return Command(order), []
        packed = self._broadcast(torch.zeros(count + total, dtype=torch.int32)).numpy()
        return Command(order), np.split(packed[count:], np.cumsum(packed[: count - 1]))

    def meet(self, *, ready: bool = True) -> None:
        """Waits for every rank, however long that takes. Raises if another is not ready."""
        options, unready = dist.AllreduceOptions(), torch.tensor([float(not ready)])
        options.timeout = _IDLE_TIMEOUT
        self._orders.allreduce([unready], options).wait()
        if ready and unready:
            raise RankNotReadyError

    def abort(self) -> None:
        """Ends sums that wait on the GPU for a rank that is gone."""
        if self._on_gpu:
            self._data.abort()

    def sign_off(self, failure: str = "") -> None:
        news = torch.frombuffer(
            bytearray(failure.encode(errors="replace")[:_NEWS_BYTES].ljust(_NEWS_BYTES)),
            dtype=torch.uint8,
        )
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # it is gone already
                self._news.send([news], peer, 0).wait(timedelta(seconds=5))

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.join(10)
        if self._on_gpu:
            self._data.abort()

    def _broadcast(self, x: Tensor) -> Tensor:
        options = dist.BroadcastOptions()
        options.timeout = _IDLE_TIMEOUT if self.rank else STEP_TIMEOUT
        self._orders.broadcast([x], options).wait()
        return x

    def _watch(self, peer: int, on_loss: Callable[[int, str], None]) -> None:
        news = torch.zeros(_NEWS_BYTES, dtype=torch.uint8)
        try:
            self._news.recv([news], peer, 0).wait(_IDLE_TIMEOUT)
            failure = news.numpy().tobytes().decode(errors="replace").strip()
        except RuntimeError:
            failure = "its process ended, or its connection was lost"
        if failure:
            on_loss(peer, failure)


def flatten_step(batch: RaggedBatch, state: StateMap) -> list[Indices]:
    return [
        *(batch.tokens, batch.positions, batch.offsets, batch.output_rows),
        *(state.source_slots, state.target_slots, state.replay_rows),
        *(array for table in state.tables for array in (table.pages, table.offsets, table.copies)),
    ]


def unflatten_step(arrays: Sequence[Indices]) -> tuple[RaggedBatch, StateMap]:
    tables = tuple(map(PageTable, arrays[7::3], arrays[8::3], arrays[9::3]))
    return RaggedBatch(*arrays[:4]), StateMap(tables, *arrays[4:7])
