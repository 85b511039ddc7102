"""Checks a loaded model's Triton kernels against plain torch, on the GPU that will run them.

A compiler's faults depend on sizes, strides and types, not on values. So each distinct op runs with
the model's weights on random rows, whose rounding errors are small and known: a model's own
activations have outliers that would hide a fault, or look like one.

The kernels run a few steps first. The references then repeat those steps, with the same inputs and
in the same pages and slots. What a kernel writes there is thus judged by the ops that read it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpad.backends.base import SampleParams
from unpad.backends.torch.capture import GraphCapturer
from unpad.backends.torch.context import StepContext
from unpad.backends.torch.cuda_graphs import GraphCache
from unpad.backends.torch.device import Device
from unpad.backends.torch.head import HeadBuffers, HeadRunner
from unpad.backends.torch.paged import ReferenceKernels
from unpad.backends.torch.program import FLOAT32_OUTPUTS, Program
from unpad.backends.torch.rank import ModelRunner, Rank
from unpad.backends.torch.sampler import Sampler
from unpad.backends.torch.steps import Step, ragged_step
from unpad.errors import UnsupportedError
from unpad.graph import KVCache, Node, Weight, ops
from unpad.graph.ir import Op
from unpad.graph.sharding import AllGather, AllReduce
from unpad.nn.registry import Kernel, find_kernel
from unpad.ragged import NOWHERE, PAGE_TOKENS, PageTable, RaggedBatch, StateMap, indices, pages_for

# The rows of a long and a short sequence in each step. Matmuls have kernels for one row, up to 16,
# up to 128 and more; attention and scans have one for prefill and one for decode.
STEPS = ((130, 2), (20, 1), (3, 2), (1,))
_HEAD_ROWS = (1, 7, 20)
# Decode attention is compiled both with and without splits, which are all that it takes from a
# step's context. So the steps state these in turn, from the last.
_CONTEXTS = 4096, 1
# For a row's error relative to its norm. Known miscompiles were off by a half.
TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def check_triton(kernels: ReferenceKernels, device: Device) -> None:
    """Compiles and runs one small kernel, which shows most faults before any weight is read."""
    with device.active():
        pages = torch.arange(2 * PAGE_TOKENS * 16.0, device=device.place).view(1, 2, -1, 16)
        expected = pages[:, [1, 1]]
        kernels.copy_pages(pages, device.upload(indices([1, 0])))
        if not torch.equal(pages, expected):
            raise UnsupportedError(f"the kernel that copies pages is wrong on the {device.name}")


def check_kernels(rank: Rank, runner: ModelRunner, context: int) -> None:
    """Raises UnsupportedError if one is wrong. It uses no collective, so each rank checks alone."""
    with runner.device.active():
        for name, error in kernel_errors(rank, runner, context):
            if not error <= TOLERANCES[rank.dtype]:
                raise UnsupportedError(
                    f"the {name} kernel is wrong on the {runner.device.name} in "
                    f"{str(rank.dtype).removeprefix('torch.')}: it differs from plain PyTorch's "
                    f"result by {error:.1%}. Another version of Triton may be right"
                )


def kernel_errors(rank: Rank, runner: ModelRunner, context: int) -> Iterator[tuple[str, float]]:
    """The name and the error of each call that is checked."""
    recorder = _Recorder(rank, runner)
    # An encoder writes the keys that its decoder reads.
    for name in sorted(runner.programs, key=lambda name: name != rank.model.encoder):
        program = runner.programs[name].intercepted(recorder.intercept)
        for step in _steps(rank, runner, name, context):
            program.run(step)
    for call in recorder.calls:
        inputs = [it.tensor() for it in call.inputs]
        expected = find_kernel(call.op, "torch")(call.op, call.ctx, *inputs)
        if call.result is not None:
            yield type(call.op).__name__, _error(call.op, call.result, expected)
    for name, graph in rank.graphs.items():
        if isinstance(head := graph.nodes[-1].op, ops.LMHead) and recorder.calls:
            ctx = recorder.calls[0].ctx
            yield from _head_errors(head, runner.programs[name], ctx, rank.dtype)
            yield "sampling", _sampling_error(rank.model.vocab_size, runner.kernels, runner.device)
            break


@dataclass(frozen=True)
class _Rows:
    """Values on the host, with the layout of the tensor that they stand in for."""

    values: Tensor
    layout: tuple[Any, ...]  # shape, strides, offset
    place: torch.device

    @classmethod
    def random(cls, like: Tensor, generator: torch.Generator) -> "_Rows":
        offset = like.storage_offset() % 16  # Triton compiles for a pointer's alignment
        size = offset + (len(like) - 1) * like.stride(0) + like.shape[1]
        values = torch.randn(size, generator=generator, device="cpu").div_(2).to(like.dtype)
        return cls(values, (like.shape, like.stride(), offset), like.device)

    @classmethod
    def of(cls, x: Tensor) -> "_Rows":
        return cls(x.cpu().flatten().clone(), (x.shape, (x.shape[1], 1), 0), x.device)

    def tensor(self) -> Tensor:
        """A new one each time, since a kernel may overwrite its input."""
        return self.values.to(self.place, copy=True).as_strided(*self.layout)


@dataclass(frozen=True)
class _Call:
    op: Op
    ctx: StepContext
    inputs: list[_Rows]
    result: Tensor | None


class _Recorder:
    """Runs the first of each distinct kernel on random inputs, and leaves out its repeats."""

    def __init__(self, rank: Rank, runner: ModelRunner) -> None:
        self.calls: list[_Call] = []
        self._kinds, self._dtype = runner.kernels.kinds, rank.dtype
        self._generator = torch.Generator().manual_seed(0)
        nodes = [node for graph in rank.graphs.values() for node in graph.nodes]
        # Angles and routes are not any numbers, so they stay as their ops make them.
        self._kept = {it.output for it in nodes if isinstance(it.op, FLOAT32_OUTPUTS)}
        firsts: dict[Hashable, Node] = {}
        for node in (node for node in nodes if self._is_compiled(node.op)):
            widths = tuple(value.width for value in node.inputs)
            firsts.setdefault((_signature(node.op, rank.stored_type), widths), node)
        caches = {cache for node in firsts.values() for cache in node.op.find(KVCache)}
        users = (node for node in nodes if caches.intersection(node.op.find(KVCache)))
        self._checked = {id(node) for node in (*firsts.values(), *users)}

    def intercept(self, node: Node, kernel: Kernel) -> Kernel:
        if id(node) in self._checked:
            return partial(self._record, node, kernel)
        repeats = self._is_compiled(node.op) and node.output not in self._kept
        collective = isinstance(node.op, AllReduce | AllGather)
        return partial(self._skip, node) if repeats or collective else kernel

    def _is_compiled(self, op: Op) -> bool:
        in_body = not isinstance(op, ops.LMHead | ops.Output)
        return in_body and find_kernel(op, *self._kinds) is not find_kernel(op, "torch")

    def _record(self, node: Node, kernel: Kernel, op: Op, ctx: StepContext, *given: Tensor) -> Any:
        inputs = [
            _Rows.of(x) if value in self._kept else _Rows.random(x, self._generator)
            for value, x in zip(node.inputs, given, strict=True)
        ]
        y = kernel(op, ctx, *(it.tensor() for it in inputs))
        self.calls.append(_Call(op, ctx, inputs, y.to("cpu", copy=True) if node.output else None))
        return y

    def _skip(self, node: Node, op: Op, ctx: StepContext, *_: Tensor) -> Tensor:
        width = node.output.width if node.output else 0
        return ctx.tokens.new_zeros(len(ctx.tokens), width, dtype=self._dtype)


def _signature(it: Any, stored_type: Callable[[Weight], str]) -> Hashable:
    """All about an op but its names."""
    if isinstance(it, Weight):
        return it.shape, it.transposed, stored_type(it)
    if is_dataclass(it):
        own = (getattr(it, field.name) for field in fields(it) if field.name != "name")
        return type(it).__name__, _signature(tuple(own), stored_type)
    return tuple(_signature(part, stored_type) for part in it) if isinstance(it, tuple) else (it,)


def _steps(rank: Rank, runner: ModelRunner, name: str, context: int) -> Iterator[Step]:
    """STEPS, cut down to what the plan has room for. They use the pools' last pages and slots,
    where an offset is likeliest to overflow."""
    model, pools, generator = rank.model, runner.pools, np.random.default_rng(0)
    slots = min(map(len, pools.states.values()), default=None)
    pages = min(pools.counts, default=pages_for(context) + 1)
    count = 2 if pages > 1 and slots != 1 else 1
    longest = min(context, model.context, (pages - count + 1) * PAGE_TOKENS)
    whole = name == model.encoder  # an encoder takes each sequence in one step
    plan: list[tuple[int, ...]] = []
    for rows in reversed(STEPS[:-1] if whole else STEPS):
        room = min(longest - (0 if whole else sum(it[0] for it in plan)), rank.step_rows)
        if room > 0:
            plan.insert(0, tuple(min(it, room) for it in rows[:count]))
    sources = [min(it, longest, rank.step_rows) for it in STEPS[0][:count]]
    held = pages_for(min(longest, sum(rows[0] for rows in STEPS)))
    starts = [0, 0]
    for number, rows in enumerate(plan, 1):
        tokens = [generator.integers(model.vocab_size or 1, size=it).tolist() for it in rows]
        inputs = {
            input_name: generator.random((sum(rows), value.width), np.float32)
            for input_name, value in rank.graphs[name].inputs.items()
        }
        batch = RaggedBatch.of(tokens, starts[: len(rows)], inputs=inputs)
        tables = tuple(
            PageTable.of(_last_pages(total, held)[: len(rows)], sources[: len(rows)])
            for total in pools.counts
        )
        targets = indices(slots - 1 - it for it in range(len(rows))) if slots else indices(())
        before = targets if starts[0] else np.full_like(targets, NOWHERE)
        step = ragged_step(batch, StateMap(tables, before, targets), runner.device)
        yield replace(step, context=_CONTEXTS[(len(plan) - number) % 2])
        for sequence, added in enumerate(() if whole else rows):
            starts[sequence] += added


def _last_pages(total: int, held: int) -> list[Sequence[int]]:
    """Of the long sequence and of the short one."""
    return [range(total - 1, total - 1 - held, -1), [total - 1 - held]]


def _error(op: Op, found: Tensor, expected: Tensor) -> float:
    found, expected = found.cpu().double(), expected.cpu().double()
    if found.shape != expected.shape:
        return torch.inf
    spared = 0
    if isinstance(op, ops.Route):  # a near tie may go either way
        count, spared = int(expected.max().nan_to_num()) + 1, len(found) // 32
        found, expected = _by_expert(found, count), _by_expert(expected, count)
    sound = expected.isfinite().all(1)  # damaged weights are no fault of a kernel
    if int(sound.sum()) <= spared:
        return 0.0
    found, expected = found[sound], expected[sound]
    norms = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / norms.clamp(min=max(float(norms.mean()), 1e-3))
    return float(errors.nan_to_num(torch.inf, torch.inf).sort().values[-1 - spared])


def _by_expert(routes: Tensor, count: int) -> Tensor:
    ids, shares = routes.chunk(2, 1)
    return ((ids[..., None] == torch.arange(count, device="cpu")) * shares[..., None]).sum(1)


def _head_errors(
    head: ops.LMHead, program: Program, ctx: StepContext, dtype: torch.dtype
) -> Iterator[tuple[str, float]]:
    values = np.random.default_rng(0).normal(size=(sum(_HEAD_ROWS), head.weight.inputs)) / 2
    x = torch.from_numpy(values).to(ctx.tokens.device, dtype)
    expected = find_kernel(head, "torch")(head, ctx, x)
    for rows, wanted in zip(x.split(_HEAD_ROWS), expected.split(_HEAD_ROWS), strict=True):
        yield "LMHead", _error(head, program.logits(rows.clone()), wanted)


def _sampling_error(vocab_size: int, kernels: ReferenceKernels, device: Device) -> float:
    """The share of rows whose token differs from the host's. No draw is near a boundary."""
    generator = np.random.default_rng(0)
    params = [
        SampleParams(),
        SampleParams(temperature=1.0, draw=0.6),
        SampleParams(temperature=1.0, top_k=2, draw=0.9),
        SampleParams(temperature=1.0, top_p=0.8, draw=0.1),
        SampleParams(temperature=0.5, min_p=0.1, draw=0.5),
    ]
    logits = generator.random((len(params) + 1, vocab_size), np.float32) - 30
    likely = np.log([0.5, 0.25, 0.125, 0.125])[:vocab_size]
    for row in logits:
        row[ids := indices(generator.choice(vocab_size, len(likely), replace=False))] = likely
    # Each of these lists rules out one of the last row's likely ids.
    listed = SampleParams(allowed=np.sort(ids[1:]), repeated=ids[1:2], repetition_penalty=9.0)
    params.append(replace(listed, biased=ids[2:3], biases=-np.ones_like(ids[2:3], np.float32)))
    x, uncaptured = device.upload(logits.copy()), GraphCache[int](GraphCapturer(device), 0)
    buffers = HeadBuffers(len(x), vocab_size, device.place)
    fused = HeadRunner(torch.clone, torch.empty_like(x), buffers, uncaptured, kernels, device)
    ours = [*fused.run(x, params), Sampler(x, params, device, kernels.top_p_threshold)]
    expected = Sampler(torch.from_numpy(logits), params, Device(None)).outputs() * 2
    device.synchronize()
    pairs = zip((it for sampler in ours for it in sampler.outputs()), expected, strict=True)
    return sum(found.token != wanted.token for found, wanted in pairs) / len(expected)
