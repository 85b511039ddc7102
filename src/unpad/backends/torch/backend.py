"""The PyTorch back end: Triton kernels and CUDA graphs on a GPU, plain torch on a CPU."""

import contextlib
import importlib.util
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from unpad import machine
from unpad.backends.base import SampleParams, StateAccess, StepOutput, batch_checker
from unpad.backends.torch import self_check, worker
from unpad.backends.torch.communicator import Command, Communicator, flatten_step
from unpad.backends.torch.device import Device, check_gpus, gpu_errors
from unpad.backends.torch.pools import TorchState
from unpad.backends.torch.rank import LaunchedStep, ModelRunner, Rank, choose_kernels
from unpad.backends.torch.worker_group import TorchrunEnv, WorkerGroup
from unpad.config import EngineConfig
from unpad.errors import MemoryBudgetError, UnsupportedError
from unpad.models import Model
from unpad.ragged import RaggedBatch, Replay, StateMap
from unpad.sizes import show_bytes


class TorchBackend:
    batch_invariant = False

    def __init__(self, model: Model, config: EngineConfig, source: str, gpu: int | None) -> None:
        """`gpu` is rank 0's, or None for the CPU. With `config.memory`, planning needs no GPU."""
        self._torchrun = torchrun = TorchrunEnv.find(config.tensor_parallel)
        self._local_ranks = torchrun.local_ranks if torchrun else config.tensor_parallel
        if gpu is None and self._local_ranks > 1 and not config.threads:
            config = replace(config, threads=max(machine.usable_cores() // self._local_ranks, 1))
        self._source, self._config, self._gpu = source, config, gpu
        self._rank = Rank(model, config, torchrun.rank if torchrun else 0, on_gpu=gpu is not None)
        self._checkers = {name: batch_checker(graph) for name, graph in model.graphs.items()}
        self._workers: WorkerGroup | None = None
        self._previous: dict[str, LaunchedStep] = {}  # by graph
        self.runner: ModelRunner | None = None
        self.seconds = 0.0
        self.padding_rows = 0
        self.overlaps = gpu is not None
        self.footprint = self._rank.footprint(config.memory or self._available(self._open_device()))
        self._describe("cpu" if gpu is None else f"cuda:{gpu}")

    def check_device(self) -> None:
        self._check_triton(self._open_device())

    def load(self, pages: Sequence[int], slots: int, context: int, replay_rows: int = 0) -> None:
        config, device = self._config, self._open_device()
        self._describe(device.name)
        if device.is_gpu:
            self._require_memory(pages, slots, self._available(device))
        self._check_triton(device)
        if (torchrun := self._torchrun) and torchrun.rank:
            group = torchrun.store(), torchrun.rank, config.tensor_parallel
            to_rank_0 = Communicator(*group, device, worker.exit_now, one_machine=False)
            if not worker.serve(self._rank, device, to_rank_0):
                worker.exit_now()
            sys.exit(0)
        if config.tensor_parallel > 1:
            self._workers = WorkerGroup(self._rank, self._source, device, torchrun)
        try:
            with self._set_up(), self._guarded():
                comm = self._workers.comm if self._workers else None
                if comm:
                    comm.send_command(Command.LOAD, [pages, [slots, context, replay_rows]])
                self.runner = self._rank.load(pages, slots, context, replay_rows, device, comm)
                if device.is_gpu:
                    self_check.check_kernels(self._rank, self.runner, context)
                if comm:
                    comm.barrier()
                if config.warm_up:
                    with device.active():
                        self.runner.warm_up()
                device.synchronize()
        except BaseException as error:
            _clear_frames(error)
            self.close()
            device.empty_cache()
            raise
        self.seconds = 0.0

    @property
    def failure(self) -> str | None:
        return workers.failure if (workers := self._workers) else None

    def launch(
        self,
        graph: str,
        batch: RaggedBatch,
        state: StateMap,
        params: Sequence[SampleParams],
        *,
        overlapped: bool = False,
    ) -> Callable[[], StepOutput]:
        runner, tokens = self.runner, None
        assert runner
        self._checkers[graph](batch)  # first, since an error within a step ends the workers
        if encoder := self.footprint.encoder:
            state = encoder.with_step_table(graph, batch, state)
        with self._guarded(), runner.device.active():
            if runner.comm:
                arrays = flatten_step(list(self._checkers).index(graph), batch, state)
                runner.comm.send_command(
                    Command.OVERLAPPED_STEP if overlapped else Command.STEP, arrays
                )
            if overlapped:
                samplers = self._previous[graph].samplers
                tokens = torch.cat([sampler.tokens for sampler in samplers]).clamp_(min=0)
            step = self._previous[graph] = runner.launch(graph, batch, state, params, tokens)
            self.padding_rows += step.padding_rows
            done = runner.device.record_event()
        return lambda: self._wait(step, done)

    def replay(self, replays: Sequence[Replay]) -> None:
        assert self.runner
        with self._guarded(), self.runner.device.active():
            if self.runner.comm:
                self.runner.comm.send_command(Command.REPLAY, replays)
            self.runner.replay(replays)

    def state_access(self) -> StateAccess:
        assert self.runner and not self._workers
        kernels = torch.__version__, torch.backends.cpu.get_cpu_capability(), self.description
        types = self._config.kv_dtype, self._config.quant
        identity = repr((*kernels, *types, self._rank.model.graph))
        return TorchState(identity, self.runner.pools, self.runner.device)

    def interrupt(self, wanted: bool = True) -> None:
        """Does nothing: launched kernels cannot be cancelled."""

    def close(self) -> None:
        device = self.runner and self.runner.device
        workers, self._workers = self._workers, None
        if device and not (workers and workers.failure):
            with contextlib.suppress(RuntimeError):  # after a kernel's fault, every call raises
                device.synchronize()
        self.runner, self._previous = None, {}
        if workers:
            workers.close()
        if device:
            device.empty_cache()

    def _wait(self, step: LaunchedStep, done: torch.cuda.Event | None) -> StepOutput:
        with self._guarded():
            while self._workers and done and not done.query():
                self._workers.check()
                time.sleep(5e-5)
            if done:
                done.synchronize()
            return step.result()

    def _open_device(self) -> Device:
        if self._gpu is None:
            return Device(None, self._config.threads)
        with gpu_errors():
            check_gpus(self._gpu, self._local_ranks)
            if importlib.util.find_spec("triton") is None:
                raise UnsupportedError("the GPU kernels need Triton: pip install triton")
            return Device(self._gpu + (self._torchrun.local_rank if self._torchrun else 0))

    def _set_up(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._gpu is None else gpu_errors()

    def _check_triton(self, device: Device) -> None:
        if device.is_gpu:
            with gpu_errors():
                self_check.check_triton(choose_kernels(device), device)

    def _available(self, device: Device) -> int:
        with self._set_up():
            return device.available_bytes() // (1 if device.is_gpu else self._local_ranks)

    def _describe(self, device: str) -> None:
        count = self._config.tensor_parallel
        ranks = f", {count} ranks" if count > 1 else ""
        self.description = f"torch, {device}, {str(self._rank.dtype).split('.')[1]}{ranks}"

    def _require_memory(self, pages: Sequence[int], slots: int, available: int) -> None:
        footprint = self.footprint
        needed = footprint.weights + footprint.compute + footprint.runtime
        needed += slots * footprint.slot_bytes
        sizes = (
            *footprint.page_bytes,
            footprint.encoder.source_page_bytes if footprint.encoder else 0,
        )
        needed += sum(count * size for count, size in zip(pages, sizes, strict=False))
        if needed > available:
            raise MemoryBudgetError(
                f"the plan takes {show_bytes(needed)} of the GPU, which has "
                f"{show_bytes(available)} free; lower memory=, or raise tensor_parallel="
            )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Counts the time, and turns a lost rank or a full GPU into unpad's own errors."""
        workers, began = self._workers, time.perf_counter()
        if workers:
            workers.check()
        try:
            yield
        except BaseException as error:
            if workers:
                workers.fail(error)
            if isinstance(error, torch.OutOfMemoryError):
                raise MemoryBudgetError(
                    "the GPU ran out of memory, perhaps to another program; lower memory="
                ) from None
            if workers and isinstance(error, RuntimeError):
                workers.check()
            raise
        finally:
            self.seconds += time.perf_counter() - began
        if workers:
            workers.check()


def _clear_frames(error: BaseException | None) -> None:
    """A traceback's variables would keep the weights on the GPU for as long as the error lives."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
