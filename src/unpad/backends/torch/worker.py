"""Ranks 1 and up of tensor parallelism: each loads its shard, then runs rank 0's commands."""

import json
import os
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

from unpad.backends.torch.communicator import (
    Command,
    Communicator,
    RankNotReadyError,
    unflatten_step,
)
from unpad.backends.torch.device import Device
from unpad.backends.torch.rank import Rank
from unpad.backends.torch.self_check import check_kernels
from unpad.config import EngineConfig
from unpad.errors import UnpadError
from unpad.models.loading import load_for_worker
from unpad.ragged import Replay


def serve(rank: Rank, device: Device, comm: Communicator) -> bool:
    """Runs until rank 0 closes. If this rank fails, tells rank 0 why and returns False."""
    failure = ""
    try:
        _run_commands(rank, device, comm)
    except RankNotReadyError:
        pass
    except Exception as error:
        failure = str(error) if isinstance(error, UnpadError) else repr(error)
    comm.send_exit_status(failure)
    if not failure:
        comm.close()
    return not failure


def _run_commands(rank: Rank, device: Device, comm: Communicator) -> None:
    command, (pages, sizes) = comm.receive_command()
    slots, context, replay_rows = sizes.tolist()
    try:
        runner = rank.load(pages.tolist(), slots, context, replay_rows, device, comm)
        if device.is_gpu:
            check_kernels(rank, runner, context)
    except Exception:
        comm.barrier(ready=False)
        raise
    comm.barrier()
    graphs = [(name, sorted(graph.inputs)) for name, graph in rank.model.graphs.items()]
    with device.active():
        if rank.config.warm_up:
            runner.warm_up()
        while command is not Command.CLOSE:
            command, arrays = comm.receive_command()
            if command is Command.REPLAY:
                runner.replay([Replay(*array.tolist()) for array in arrays])
            elif command is not Command.CLOSE:
                graph, batch, state = unflatten_step(arrays, graphs)
                tokens = None
                if command is Command.OVERLAPPED_STEP:
                    tokens = torch.empty(len(batch.tokens), dtype=torch.int64, device=device.place)
                runner.launch(graph, batch, state, None, tokens)
    device.synchronize()


def exit_now(*_: Any) -> None:
    """For when rank 0 is gone. No exception would reach a thread that is blocked in NCCL."""
    os._exit(1)


def main() -> None:
    """Rank 0 writes one line of JSON to standard input, and keeps that open as long as it lives."""
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: exit_now(os.read(0, 1)), daemon=True).start()
    config, rank, gpu = EngineConfig(**job["config"]), job["rank"], job["gpu"]
    model = load_for_worker(job["source"], config, job["graphs"])
    device = Device(None if gpu is None else gpu + rank, config.threads)
    store = dist.FileStore(job["store"], -1)
    store.set(f"ready/{rank}", "")
    comm = Communicator(store, rank, config.tensor_parallel, device, exit_now, one_machine=True)
    os._exit(0 if serve(Rank(model, config, rank, on_gpu=device.is_gpu), device, comm) else 1)


if __name__ == "__main__":
    main()
