"""The native CPU back end. A step is one C++ call, without the GIL."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from unpad import _native, machine
from unpad.backends.base import (
    Footprint,
    SampleOutput,
    SampleParams,
    StateAccess,
    StepOutput,
    TopK,
    batch_checker,
)
from unpad.backends.cpu.lowering import Lowering
from unpad.backends.cpu.state_layout import NativeState
from unpad.backends.encoders import EncoderLimits
from unpad.config import EngineConfig
from unpad.errors import MemoryBudgetError, OptionError
from unpad.models import Model
from unpad.ragged import RaggedBatch, Replay, StateMap


class NativeBackend:
    batch_invariant = True
    overlaps = False
    padding_rows = 0
    failure = None

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        parent: "NativeBackend | None" = None,
        *,
        share_pages: bool = True,
    ) -> None:
        """A `parent` loads first and lends its threads, since two pools would compete for cores."""
        # A float32 KV cache asks for exact results, so "auto" then keeps float32 activations too.
        bf16 = config.dtype == "bfloat16" or (
            config.dtype == "auto" and config.kv_dtype != "float32"
        )
        self._instruction_set = machine.instruction_set(bf16=bf16)
        if config.dtype == "bfloat16" and not self._instruction_set.endswith("_bf16"):
            raise OptionError(
                f'dtype="bfloat16" needs a fast bf16 dot product, which {self._instruction_set} '
                'lacks; leave dtype as "auto", or use a GPU or backend="torch"'
            )
        self._rows = dict.fromkeys(model.graphs, config.step_tokens)
        if encoder := EncoderLimits.of(model, config):
            self._rows[encoder.graph] = encoder.rows
        lowering = Lowering(model, config, self._rows, self._instruction_set, share_pages)
        self._lowering: Lowering | None = lowering
        self._checkers = {name: batch_checker(graph) for name, graph in model.graphs.items()}
        self._threads = threads = config.threads or machine.usable_cores()
        self._parent = parent
        self._pools: list[tuple[Any, int]] = []  # the memory, and the bytes of a unit
        self._bits_depend_on = config.dtype, config.kv_dtype, config.quant, model.graph
        self._on_pause: Callable[[], None] | None = None
        self._cpu: Any = None
        self.programs: dict[str, Any] = {}
        self.seconds = 0.0
        plural = "s" if threads > 1 else ""
        self.description = f"native, {self._instruction_set}, {threads} thread{plural}"
        self.footprint = Footprint(
            weights=lowering.weight_bytes,
            compute=lowering.arena_bytes + threads * lowering.scratch_bytes,
            page_bytes=tuple(lowering.state.page_bytes),
            windows=tuple(lowering.state.windows),
            slot_bytes=lowering.state.slot_bytes,
            available=machine.free_memory(),
            replay_row_bytes=lowering.state.replay_row_bytes,
        ).with_encoder(encoder)

    def shrink_weights(self, by: int) -> None:
        """Plans to keep about `by` bytes of experts out of memory, or as many as it can."""
        assert self._lowering is not None, "the weights are loaded"
        self._lowering.cache_experts(self.footprint.weights - by)
        self.footprint = replace(self.footprint, weights=self._lowering.weight_bytes)

    def share_threads(self, lender: "NativeBackend | None", on_pause: Callable[[], None]) -> None:
        """Before `load`: takes the threads of another model, if one has loaded."""
        self._parent, self._on_pause = lender, on_pause

    def pause(self) -> None:
        """From any thread: the step on these threads calls `on_pause` after this instruction."""
        if cpu := self._cpu:
            cpu.pause()

    def check_device(self) -> None:
        pass  # choosing the instruction set has checked the processor

    def load(self, pages: Sequence[int], slots: int, context: int, replay_rows: int = 0) -> None:
        lowering, self._lowering = self._lowering, None
        assert lowering is not None, "a back end loads once"
        footprint, rows = self.footprint, self._rows
        pages = [*pages, footprint.encoder.step_pages] if footprint.encoder else pages
        try:
            shared = self._parent and self._parent._cpu
            cpu = shared or _native.CpuContext(self._instruction_set, self._threads, self._on_pause)
        except RuntimeError as error:
            raise OptionError(f"cannot start {self._threads} threads: {error}") from None
        try:
            sizes = rows["main"], lowering.arena_bytes, lowering.scratch_bytes
            program = _native.Program(cpu, *sizes)
            groups = zip(lowering.state.page_bytes, pages, lowering.state.windows, strict=True)
            for size, count, window in groups:
                program.add_page_pool(self._new_pool(size, count), size, count, window or 0)
            if size := footprint.slot_bytes:
                program.set_slot_pool(self._new_pool(size, slots), size, slots)
            if replay_rows and (size := footprint.replay_row_bytes):
                program.set_replay_buffer(_native.Memory(size * replay_rows), size, replay_rows)
            lowering.load(cpu)
        except MemoryError:
            raise MemoryBudgetError(
                "the system refused to reserve the planned memory; set a lower memory="
            ) from None
        children = (name for name in self._checkers if name != "main")
        programs = {"main": program} | {it: _native.Program(program, rows[it]) for it in children}
        for name, program in programs.items():
            lowering.emit(name, program)
        self.programs, self._cpu = programs, cpu

    def launch(
        self,
        graph: str,
        batch: RaggedBatch,
        state: StateMap,
        params: Sequence[SampleParams],
        *,
        overlapped: bool = False,
    ) -> Callable[[], StepOutput]:
        self._checkers[graph](batch)
        if encoder := self.footprint.encoder:
            state = encoder.with_step_table(graph, batch, state)
        start = perf_counter()
        result = self.programs[graph].run(batch, state, params)
        self.seconds += perf_counter() - start
        rows, outputs = result or ((), {})
        samples = [
            SampleOutput(token, logprob, top and TopK(*top), best and TopK(*best), *rest)
            for token, logprob, top, best, *rest in rows
        ]
        return lambda: StepOutput(samples, result is None, outputs)

    def replay(self, replays: Sequence[Replay]) -> None:
        start = perf_counter()
        for replay in replays:
            self.programs["main"].replay(*replay)
        self.seconds += perf_counter() - start

    def state_access(self) -> StateAccess:
        return NativeState(repr((self._instruction_set, *self._bits_depend_on)), self._pools)

    def interrupt(self, wanted: bool = True) -> None:
        for graph in ("main", "encoder"):
            if program := self.programs.get(graph):
                program.interrupt(wanted)

    def close(self) -> None:
        self.programs, self._pools, self._cpu = {}, [], None

    def _new_pool(self, size: int, count: int) -> Any:
        self._pools.append((memory := _native.Memory(size * count), size))
        return memory
