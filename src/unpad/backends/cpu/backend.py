"""Runs a step as one native call, without the GIL."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from unpad import _native, machine
from unpad.backends.base import Footprint, SampleOutput, SampleParams, StepOutput, TopK
from unpad.backends.cpu.lowering import Lowering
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
        *,
        quant: str | None,
        kv_dtype: str,
        threads: int,
        step_tokens: int,
        share_pages: bool = True,
        beside: "NativeBackend | None" = None,
    ) -> None:
        """It runs on the threads of `beside`, which loads first: two pools would fight."""
        self._lowering: Lowering | None = Lowering(model, quant, kv_dtype, step_tokens, share_pages)
        self._instruction_set = machine.instruction_set()
        self._threads = threads
        self._rows = step_tokens
        self._beside = beside
        self._processor: Any = None
        self.program: Any = None
        self._mtp_program: Any = None
        self.seconds = 0.0
        self.description = (
            f"native, {self._instruction_set}, {threads} thread{'s' if threads > 1 else ''}"
        )
        self.footprint = Footprint(
            weights=self._lowering.weight_bytes,
            compute=self._lowering.arena_bytes + threads * self._lowering.scratch_bytes,
            page_bytes=tuple(self._lowering.state.page_bytes),
            windows=tuple(self._lowering.state.windows),
            slot_bytes=self._lowering.state.slot_bytes,
            available=machine.free_memory(),
            replay_row_bytes=self._lowering.state.replay_row_bytes,
        )

    def load(self, pages: Sequence[int], slots: int, context: int, replay_rows: int = 0) -> None:
        lowering, self._lowering = self._lowering, None
        assert lowering is not None, "a back end loads once"
        footprint = self.footprint
        try:
            shared = self._beside and self._beside._processor
            processor = shared or _native.CpuContext(self._instruction_set, self._threads)
        except RuntimeError as error:
            raise OptionError(f"cannot start {self._threads} threads: {error}") from None
        try:
            program = _native.Program(
                processor, self._rows, lowering.arena_bytes, lowering.scratch_bytes
            )
            for size, count, window in zip(
                footprint.page_bytes, pages, footprint.windows, strict=True
            ):
                program.add_page_pool(_native.Memory(size * count), size, count, window or 0)
            if size := footprint.slot_bytes:
                program.set_slot_pool(_native.Memory(size * slots), size, slots)
            if replay_rows and (size := footprint.replay_row_bytes):
                program.set_replay_buffer(_native.Memory(size * replay_rows), size, replay_rows)
            lowering.matrices.load(processor)
        except MemoryError:
            raise MemoryBudgetError(
                "the system refused to reserve the planned memory; set a lower memory="
            ) from None
        lowering.emit(program)
        self._mtp_program = lowering.mtp_program(program)
        self.program, self._processor = program, processor

    def launch(
        self,
        graph: str,
        batch: RaggedBatch,
        state: StateMap,
        params: Sequence[SampleParams],
        *,
        fed: bool = False,
    ) -> Callable[[], StepOutput]:
        program = self.program if graph == "main" else self._mtp_program
        start = perf_counter()
        rows = program.run(batch, state, params)
        self.seconds += perf_counter() - start
        samples = [
            SampleOutput(token, logprob, top and TopK(*top), best and TopK(*best), *rest)
            for token, logprob, top, best, *rest in rows or ()
        ]
        return lambda: StepOutput(samples, interrupted=rows is None)

    def replay(self, replays: Sequence[Replay]) -> None:
        start = perf_counter()
        for replay in replays:
            self.program.replay(*replay)
        self.seconds += perf_counter() - start

    def interrupt(self, wanted: bool = True) -> None:
        if program := self.program:
            program.interrupt(wanted)

    def close(self) -> None:
        self.program = self._mtp_program = self._processor = None
