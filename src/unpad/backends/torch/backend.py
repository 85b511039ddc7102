"""The PyTorch back end: Triton kernels and CUDA graphs on a GPU, plain torch on a CPU."""

import contextlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from unpad import machine
from unpad.backends.base import SampleOutput, SampleParams, StepOutput
from unpad.backends.torch import worker
from unpad.backends.torch.communicator import Command, Communicator, flatten_step
from unpad.backends.torch.device import Device, check_gpus
from unpad.backends.torch.rank import ModelRunner, Rank, TorchConfig
from unpad.backends.torch.sampler import Sampler
from unpad.backends.torch.worker_group import TorchrunEnv, WorkerGroup
from unpad.errors import MemoryBudgetError, UnsupportedError
from unpad.models import Model
from unpad.ragged import RaggedBatch, Replay, StateMap
from unpad.sizes import show_bytes


class TorchBackend:
    batch_invariant = False

    def __init__(self, model: Model, source: str, options: TorchConfig, memory: int | None) -> None:
        """With `memory`, the footprint needs no GPU, so a plan can be made on any machine."""
        self._launched = launched = TorchrunEnv.find(options.ranks)
        self._local_ranks = launched.local_ranks if launched else options.ranks
        if options.gpu is None and self._local_ranks > 1 and not options.threads:
            options = replace(options, threads=max(machine.usable_cores() // self._local_ranks, 1))
        options = replace(options, mtp=model.mtp is not None)
        self._source, self._options = source, options
        self._rank = Rank(model, options, launched.rank if launched else 0)
        self._crew: WorkerGroup | None = None
        self._latest: list[Sampler] = []
        self.runner: ModelRunner | None = None
        self.seconds = 0.0
        self.padding_rows = 0
        self.overlaps = options.gpu is not None
        self.footprint = self._rank.footprint(memory or self._available(self._open_device()))
        self._describe("cpu" if options.gpu is None else f"cuda:{options.gpu}")

    def load(self, pages: Sequence[int], slots: int, context: int, replay_rows: int = 0) -> None:
        """The ring's tensors are made as steps need them."""
        options, device = self._options, self._open_device()
        self._describe(device.name)
        if device.is_gpu:
            self._require_memory(pages, slots, self._available(device))
        if (launched := self._launched) and launched.rank:
            place = launched.store(), launched.rank, options.ranks
            to_leader = Communicator(*place, device, worker.leave, one_machine=False)
            if not worker.serve(self._rank, options, device, to_leader):
                worker.leave()
            sys.exit(0)
        if options.ranks > 1:
            self._crew = WorkerGroup(self._source, options, device, launched)
        try:
            with self._guarded():
                self._tell(Command.LOAD, [pages, [slots, context]])
                link = self._crew.link if self._crew else None
                self.runner = self._rank.load(pages, slots, context, device, link)
                if link:
                    link.meet()
                if options.warm_up:
                    with device.active():
                        self.runner.static.warm_up()
                device.finish()
        except BaseException:
            self.close()
            raise
        self.seconds = 0.0

    @property
    def failure(self) -> str | None:
        return crew.failure if (crew := self._crew) else None

    def launch(
        self,
        graph: str,
        batch: RaggedBatch,
        state: StateMap,
        params: Sequence[SampleParams],
        *,
        fed: bool = False,
    ) -> Callable[[], StepOutput]:
        runner = self.runner
        assert runner
        with self._guarded(), runner.device.active():
            if graph == "main":
                self._tell(Command.FED_STEP if fed else Command.STEP, flatten_step(batch, state))
                tokens = (
                    torch.cat([it.tokens for it in self._latest]).clamp_(min=0) if fed else None
                )
                samplers, padding_rows = runner.launch(batch, state, params, tokens)
                self._latest = samplers
                self.padding_rows += padding_rows
            else:
                self._tell(Command.MTP_STEP, flatten_step(batch, state))
                samplers = runner.launch_mtp(batch, state, params)
            done = runner.device.mark()
        return lambda: StepOutput(self._readings(samplers, done))

    def replay(self, replays: Sequence[Replay]) -> None:
        assert self.runner
        with self._guarded(), self.runner.device.active():
            self._tell(Command.REPLAY, replays)
            self.runner.replay(replays)

    def set_unbucketed(self, wanted: bool) -> None:
        """For benchmarks, between calls: decode attends over the whole context, used or not."""
        assert self.runner
        self._tell(Command.UNBUCKETED, [[wanted]])
        self.runner.static.set_unbucketed(wanted)

    def interrupt(self, wanted: bool = True) -> None:
        """A launched step cannot be called back."""

    def close(self) -> None:
        device = self.runner and self.runner.device
        crew, self._crew = self._crew, None
        if device and not (crew and crew.failure):
            device.finish()
        self.runner, self._latest = None, []
        if crew:
            crew.close()
        if device:
            device.give_back_memory()

    def _readings(
        self, reductions: list[Sampler], done: torch.cuda.Event | None
    ) -> list[SampleOutput]:
        with self._guarded():
            while self._crew and done and not done.query():
                self._crew.check()
                time.sleep(5e-5)
            if done:
                done.synchronize()
            return [reading for reduction in reductions for reading in reduction.readings()]

    def _open_device(self) -> Device:
        options = self._options
        if options.gpu is None:
            return Device(None, options.threads)
        check_gpus(options.gpu, self._local_ranks)
        if importlib.util.find_spec("triton") is None:
            raise UnsupportedError("the GPU kernels need Triton: pip install triton")
        return Device(options.gpu + (self._launched.local_rank if self._launched else 0))

    def _available(self, device: Device) -> int:
        return device.available_bytes() // (1 if device.is_gpu else self._local_ranks)

    def _describe(self, device: str) -> None:
        ranks = f", {self._options.ranks} ranks" if self._options.ranks > 1 else ""
        self.description = f"torch, {device}, {str(self._rank.dtype).split('.')[1]}{ranks}"

    def _require_memory(self, pages: Sequence[int], slots: int, available: int) -> None:
        footprint = self.footprint
        needed = footprint.weights + footprint.compute + footprint.runtime
        needed += slots * footprint.slot_bytes
        needed += sum(count * size for count, size in zip(pages, footprint.page_bytes, strict=True))
        if needed > available:
            raise MemoryBudgetError(
                f"the plan takes {show_bytes(needed)} of the GPU, which has "
                f"{show_bytes(available)} free; lower memory=, or raise tensor_parallel="
            )

    def _tell(self, order: Command, arrays: Sequence[object]) -> None:
        if self._crew:
            self._crew.link.tell(order, arrays)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        crew, began = self._crew, time.perf_counter()
        if crew:
            crew.check()
        try:
            yield
        except BaseException as error:
            if crew:
                crew.fail(error)
            if isinstance(error, torch.OutOfMemoryError):
                raise MemoryBudgetError(
                    "the GPU ran out of memory, perhaps to another program; lower memory="
                ) from None
            if crew and isinstance(error, RuntimeError):
                crew.check()
            raise
        finally:
            self.seconds += time.perf_counter() - began
        if crew:
            crew.check()
