"""Engines that run `benchmarks.tasks`.

A peer is a module with a `RUNNERS` table, from each kind of task that it can do to a context
manager `(task, setup) -> Sampler`, and an entry in `PEERS`. It then joins every such workload.
"""

from functools import partial

from benchmarks.engines import llama_cpp, ours
from benchmarks.tasks import Task
from benchmarks.workload import Target, Workload

PEERS = {"llama.cpp": llama_cpp.RUNNERS}


def race(name: str, task: Task, *targets: Target) -> Workload:
    """unpad against every peer that can do `task`."""
    kind = type(task)
    peers = {peer: partial(table[kind], task) for peer, table in PEERS.items() if kind in table}
    return Workload(name, "tok/s", partial(ours.RUNNERS[kind], task), peers, targets, task.demand)
