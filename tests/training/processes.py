"""Runs `unpad train` in processes of its own, which fork from one that has imported PyTorch.

That import takes far longer than a tiny run. Those processes import this module, so it is light.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import contextmanager
from multiprocessing import forkserver
from pathlib import Path
from subprocess import CompletedProcess

_IMPORTED = ["unpad.training.run", "torch._dynamo", "torch.distributed.fsdp"]


@contextmanager
def fork_server():
    multiprocessing.set_forkserver_preload(_IMPORTED)
    try:
        yield
    finally:
        forkserver._forkserver._stop()


def train(*arguments, environments=({},), signals=None, draws=False):
    """Starts a process for each environment. `signals` maps a step to a signal that follows it."""
    context, arguments = multiprocessing.get_context("forkserver"), list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        started = []
        for rank, environment in enumerate(environments):
            outputs = [Path(folder, f"{rank}.{name}") for name in ("out", "err")]
            given = arguments, environment, signals or {}, draws, outputs
            started.append((context.Process(target=_train, args=given, daemon=True), outputs))
            started[-1][0].start()
        for process, _ in started:
            process.join()
        return [
            CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))
            for process, outputs in started
        ]


def as_torchrun(store, size):
    """The environments that torchrun gives its processes. `store` is a TCPStore's server."""
    common = {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
    common |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
    return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(size)]


def _train(arguments, environment, signals, draws, outputs):
    from unpad.cli import main
    from unpad.training import run

    def log_and_signal(writer, entry, log=run.CheckpointWriter.log):
        log(writer, entry)
        if "loss" in entry and entry["step"] in signals:
            signal.raise_signal(signals[entry["step"]])

    run.CheckpointWriter.log = log_and_signal
    if not draws:
        run.loss_plot = lambda history: b""
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(environment)
    sys.argv = ["unpad", "train", *arguments]
    main()
