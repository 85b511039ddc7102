"""Engines that run `benchmarks.tasks`.

A peer is an entry in `PEERS`: a function from a task to a contender, or to None if it cannot do it.
"""

from functools import partial

from benchmarks.engines import libraries, llama_cpp, ours
from benchmarks.tasks import Task
from benchmarks.workload import Target, Workload

PEERS = {
    "llama.cpp": llama_cpp.contender,
    "OpenVINO": libraries.OPENVINO.contender,
    "CTranslate2": libraries.CTRANSLATE2.contender,
    "transformers": libraries.TRANSFORMERS.contender,
}
PEER_NAMES = (*PEERS, "faster-whisper", "onnxruntime", "PyTorch")
"""With those that run only the workloads of `encoders`."""


def race(name: str, task: Task, *targets: Target) -> Workload:
    """unpad against every peer that can do `task`."""
    peers = {peer: contender for peer, make in PEERS.items() if (contender := make(task))}
    return Workload(name, "tok/s", partial(ours.timed, task), peers, targets, task.demand)
