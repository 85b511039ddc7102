"""Rank 0's side of tensor parallelism: starting the other ranks, and noticing when one fails."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist

from unpad.backends.torch.communicator import STEP_TIMEOUT, Command, Communicator
from unpad.backends.torch.device import Device
from unpad.backends.torch.rank import Rank
from unpad.errors import EngineClosedError, OptionError
from unpad.options import without_defaults


@dataclass(frozen=True)
class TorchrunEnv:
    """This process's rank among those that torchrun has started."""

    rank: int
    local_rank: int
    local_ranks: int

    @classmethod
    def find(cls, ranks: int) -> "TorchrunEnv | None":
        if ranks == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        if (started := int(os.environ["WORLD_SIZE"])) != ranks:
            raise OptionError(
                f"torchrun started {started} processes, but tensor_parallel is {ranks}; "
                "make them equal"
            )
        return cls(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    def store(self) -> Any:
        store, _, _ = next(dist.rendezvous("env://", timeout=STEP_TIMEOUT))
        return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


class WorkerGroup:
    def __init__(self, rank_0: Rank, source: str, device: Device, env: TorchrunEnv | None) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.failure: str | None = None
        self._failed = threading.Event()
        self._ranks = rank_0.config.tensor_parallel
        self._cleanup = contextlib.ExitStack()
        try:
            store = env.store() if env else self.start(rank_0, source, device.place.index)
            self.comm = Communicator(
                store, 0, self._ranks, device, self._on_rank_failure, one_machine=not env
            )
        except BaseException:
            self._cleanup.close()
            raise

    def start(self, rank_0: Rank, source: str, gpu: int | None) -> Any:
        """Starts the other ranks on this machine. Returns their rendezvous store."""
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="unpad-ranks-"))
        self._cleanup.callback(self._stop_processes)
        store = dist.FileStore(path := os.path.join(folder, "store"), -1)
        config, graphs = without_defaults(asdict(rank_0.config)), list(rank_0.model.graphs)
        job = {"source": source, "config": config, "graphs": graphs, "gpu": gpu, "store": path}
        for rank in range(1, self._ranks):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "unpad.backends.torch.worker"],
                stdin=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for rank 0 to handle
            )
            self.processes.append(process)
            assert process.stdin
            process.stdin.write(json.dumps(job | {"rank": rank}, default=str).encode() + b"\n")
        while not store.check([f"ready/{rank}" for rank in range(1, self._ranks)]):
            for rank, process in enumerate(self.processes, 1):
                if process.poll() is not None:
                    raise EngineClosedError(
                        f"rank {rank} of {self._ranks} ended with status {process.returncode} "
                        "while it started; its own message is on standard error"
                    )
            time.sleep(0.02)
        return store

    def check(self) -> None:
        if self.failure:
            raise EngineClosedError(self.failure)

    def fail(self, error: BaseException) -> None:
        """An error within a step is fatal, since it leaves the ranks' collectives out of step."""
        if isinstance(error, RuntimeError):
            self._failed.wait(2)  # a collective fails before the failed rank's message arrives
        self.failure = self.failure or f"rank 0 of {self._ranks} failed: {error!r}"

    def close(self) -> None:
        if not self.failure:
            try:
                self.comm.send_command(Command.CLOSE)
            except RuntimeError:  # a rank has died or hangs, and the others would wait for it
                self._stop_processes()
        self.comm.send_exit_status(self.failure or "")
        self.comm.close()
        self._cleanup.close()

    def _on_rank_failure(self, rank: int, cause: str) -> None:
        if not self._failed.is_set():
            self.failure = self.failure or (
                f"rank {rank} of {self._ranks} failed: {cause}. Make a new LLM to go on"
            )
            self._failed.set()
            self._stop_processes()
            if hasattr(self, "comm"):  # a rank can fail as soon as its watcher has started
                self.comm.abort()

    def _stop_processes(self) -> None:
        for process in self.processes:
            assert process.stdin
            process.stdin.close()
            process.kill()
            process.wait()
