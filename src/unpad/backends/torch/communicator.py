"""Connects the ranks: rank 0's commands, the collectives within a step, and exit statuses.

The process groups are private, so a program's default group is left alone. Commands are arrays of
integers; nothing is pickled.
"""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from unpad.backends.torch.device import Device
from unpad.graph.sharding import vocabulary_share
from unpad.ragged import ImageRows, Indices, PageTable, RaggedBatch, StateMap, indices

STEP_TIMEOUT = timedelta(minutes=10)
_IDLE_TIMEOUT = timedelta(days=36500)
_CLOSE_TIMEOUT = timedelta(seconds=5)  # for each of the waits in closing
_STATUS_BYTES = 1024


class Command(IntEnum):
    LOAD = 0
    STEP = 1
    OVERLAPPED_STEP = 2  # a step whose tokens are broadcast from rank 0's device
    REPLAY = 3
    CLOSE = 4


class RankNotReadyError(RuntimeError):
    """Another rank failed to load. It reports the cause itself."""


class Communicator:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        device: Device,
        on_failure: Callable[[int, str], None],
        *,
        one_machine: bool,
    ) -> None:
        """`on_failure` is called from another thread, with a rank that has failed and the cause."""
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

        self._commands, self._statuses = gloo("commands"), gloo("statuses")
        self._on_gpu = device.is_gpu
        self._data: Any = self._commands
        if device.is_gpu:
            nccl: Any = dist.ProcessGroupNCCL
            self._data = nccl(dist.PrefixStore("unpad/data", store), rank, size)
        self._aborting: threading.Thread | None = None
        self._abort_lock = threading.Lock()
        self._peers = [0] if rank else list(range(1, size))
        self._watchers = [
            threading.Thread(target=self._watch, args=(peer, on_failure), daemon=True)
            for peer in self._peers
        ]
        for watcher in self._watchers:
            watcher.start()

    def all_reduce(self, x: Tensor) -> Tensor:
        self._data.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's."""
        self._data.broadcast([x]).wait()

    def all_gather(self, shard: Tensor, columns: int) -> Tensor:
        """Each rank has its `vocabulary_share` of the columns."""
        shard = functional.pad(shard, (0, -(-columns // self.size) - shard.shape[1]))
        parts = [torch.empty_like(shard) for _ in range(self.size)]
        self._data.allgather([parts], [shard]).wait()
        widths = (len(vocabulary_share(columns, rank, self.size)) for rank in range(self.size))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def send_command(self, command: Command, arrays: Sequence[Any] = ()) -> None:
        sizes = [len(array) for array in arrays]
        timeout = _CLOSE_TIMEOUT if command is Command.CLOSE else STEP_TIMEOUT
        self._broadcast_on_host(torch.tensor([command, len(sizes), sum(sizes)]), timeout)
        if sizes:
            packed = np.concatenate([sizes, *arrays]).astype(np.int32)
            self._broadcast_on_host(torch.from_numpy(packed))

    def receive_command(self) -> tuple[Command, list[Indices]]:
        command, count, total = self._broadcast_on_host(torch.zeros(3, dtype=torch.int64)).tolist()
        if not count:
            return Command(command), []
        packed = self._broadcast_on_host(torch.zeros(count + total, dtype=torch.int32)).numpy()
        return Command(command), np.split(packed[count:], np.cumsum(packed[: count - 1]))

    def barrier(self, *, ready: bool = True) -> None:
        """Waits for every rank, however long that takes. Raises if another is not ready."""
        options, failed = dist.AllreduceOptions(), torch.tensor([float(not ready)])
        options.timeout = _IDLE_TIMEOUT
        self._commands.allreduce([failed], options).wait()
        if ready and failed:
            raise RankNotReadyError

    def abort(self) -> None:
        """Ends the GPU collectives that are waiting for a dead rank.

        NCCL then blocks until every CUDA graph that holds a collective is destroyed, so it gets a
        thread of its own.
        """
        with self._abort_lock:
            if self._on_gpu and not self._aborting:
                self._aborting = threading.Thread(target=self._data.abort, daemon=True)
                self._aborting.start()

    def send_exit_status(self, failure: str = "") -> None:
        text = failure.encode(errors="replace")[:_STATUS_BYTES].ljust(_STATUS_BYTES)
        status = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # the peer has exited already
                self._statuses.send([status], peer, 0).wait(_CLOSE_TIMEOUT)

    def close(self) -> None:
        deadline = time.monotonic() + 2 * _CLOSE_TIMEOUT.total_seconds()
        for watcher in self._watchers:
            watcher.join(deadline - time.monotonic())
        self.abort()
        if self._aborting:
            gc.collect()  # CUDA graphs may be in reference cycles
            self._aborting.join(_CLOSE_TIMEOUT.total_seconds())

    def _broadcast_on_host(self, x: Tensor, timeout: timedelta = STEP_TIMEOUT) -> Tensor:
        options = dist.BroadcastOptions()
        options.timeout = _IDLE_TIMEOUT if self.rank else timeout
        self._commands.broadcast([x], options).wait()
        return x

    def _watch(self, peer: int, on_failure: Callable[[int, str], None]) -> None:
        status = torch.zeros(_STATUS_BYTES, dtype=torch.uint8)
        try:
            self._statuses.recv([status], peer, 0).wait(_IDLE_TIMEOUT)
            failure = status.numpy().tobytes().decode(errors="replace").strip()
        except RuntimeError:
            failure = "its process ended, or its connection was lost"
        if failure:
            on_failure(peer, failure)


def flatten_step(graph: int, batch: RaggedBatch, state: StateMap) -> list[Indices]:
    """`graph` is the graph's index in the model. Floats travel as their bits."""
    images = batch.images
    optional = images and (images.rows, images.features, images.visible)
    return [
        *(indices([graph]), batch.tokens, batch.positions, batch.offsets, batch.output_rows),
        *(state.source_slots, state.target_slots, state.replay_rows),
        *(_as_bits(it) for it in (batch.adapters, batch.rotary, *(optional or [None] * 3))),
        *(_as_bits(batch.inputs[name]) for name in sorted(batch.inputs)),
        *(array for table in state.tables for array in (table.pages, table.offsets, table.copies)),
    ]


def unflatten_step(
    arrays: Sequence[Indices], graphs: Sequence[tuple[str, Sequence[str]]]
) -> tuple[str, RaggedBatch, StateMap]:
    """`graphs` has each graph's name and its sorted input names."""
    (index,), tokens, positions, offsets, output_rows, sources, targets, replay_rows, *rest = arrays
    graph, names = graphs[index]
    adapters, rotary, rows, features, visible, *rest = rest
    images = None
    if len(rows):
        features_by_row = features.view(np.float32).reshape(len(rows), -1)
        images = ImageRows(rows, features_by_row, visible if len(visible) else None)
    inputs = {name: rest.pop(0).view(np.float32).reshape(len(tokens), -1) for name in names}
    tables = tuple(map(PageTable, rest[::3], rest[1::3], rest[2::3]))
    by_axis = rotary.reshape(-1, 3) if len(rotary) else None
    batch = RaggedBatch(
        tokens,
        positions,
        offsets,
        output_rows,
        inputs,
        images,
        by_axis,
        adapters if len(adapters) else None,
    )
    return graph, batch, StateMap(tables, sources, targets, replay_rows)


def _as_bits(array: NDArray[Any] | None) -> Indices:
    return indices(()) if array is None else array.ravel().view(np.int32)
