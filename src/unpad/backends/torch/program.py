"""Loads the weights of a graph, finds each node's kernel, and runs the nodes in order."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpad.backends.torch import embedding  # noqa: F401 (registers its kernels)
from unpad.backends.torch.communicator import Communicator
from unpad.backends.torch.context import StepContext
from unpad.backends.torch.paged import ReferenceKernels
from unpad.backends.torch.pools import Pools
from unpad.backends.torch.steps import Step
from unpad.backends.torch.weights import Weights
from unpad.graph import Graph, Node, RecurrentState, Rows, Value, ops
from unpad.graph.arena import Buffer, lay_out
from unpad.graph.ir import Op
from unpad.graph.sharding import AllGather, AllReduce
from unpad.nn.context import DenseMatrix
from unpad.nn.reference import projection_epilogue, soft_cap
from unpad.nn.registry import Kernel, find_kernel, kernel

HEAD_INPUT = "lm_head.input"  # among a program's outputs: what `Program.logits` takes

FLOAT32_OUTPUTS = (ops.RotaryAngles, ops.Route)  # every other output has the model's dtype
# No other live value shares memory with these ops' outputs. Any other op may return a view.
_NEVER_VIEWS = (
    ops.Embed,
    ops.Projection,
    ops.Norm,
    ops.Add,
    ops.Scale,
    ops.Gate,
    AllReduce,
    AllGather,
)


@dataclass(frozen=True)
class _Instruction:
    kernel: Kernel
    op: Op
    inputs: tuple[Value, ...]
    output: Value | None
    rows: Rows
    dead: set[Value]  # no later instruction reads these
    recurrent: bool


class Program:
    """Runs all of a graph but its LM head, which `logits` applies to a few rows at a time."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        pools: Pools,
        kernels: ReferenceKernels,
        comm: Communicator | None,
        device: torch.device,
    ) -> None:
        self._weights, self._pools, self._kernels, self._comm = weights, pools, kernels, comm
        self._consumers, self._producers = graph.consumers(), graph.producers()
        self._device = device
        self._constants: dict[int, Any] = {}
        self._replay_buffer: dict[int, list[Tensor]] = {}  # inputs, by instruction number
        self._outputs: dict[str, Value] = {}
        body = []
        for node in graph.nodes:
            weights.load(node.op)
            if isinstance(node.op, ops.LMHead):
                self._head, self._outputs[HEAD_INPUT] = node.op, node.inputs[0]
            elif isinstance(node.op, ops.Output):
                self._outputs[node.op.name] = node.inputs[0]
            else:
                body.append(node)
        self._body, self._instructions = body, [self._instruction(node) for node in body]

    def intercepted(self, wrap: Callable[[Node, Kernel], Kernel]) -> "Program":
        """The same program, with each node's kernel replaced by what `wrap` makes of it."""
        program, pairs = copy.copy(self), zip(self._body, self._instructions, strict=True)
        program._instructions = [replace(it, kernel=wrap(node, it.kernel)) for node, it in pairs]
        return program

    def run(self, step: Step) -> dict[str, Tensor]:
        """The output rows of each named output, and of HEAD_INPUT, in the model's dtype."""
        dtype, values = self._weights.dtype, dict[Value | None, Tensor]()
        has_outputs = step.output_rows is None or len(step.output_rows)
        contexts = {rows: self._context(step, rows) for rows in Rows}
        for number, it in enumerate(self._instructions):
            if it.rows is Rows.OUTPUTS and not has_outputs:
                continue
            inputs = [values[value] for value in it.inputs]
            if it.recurrent and step.replay_rows is not None:
                for x, saved in zip(inputs, self._replay_buffer[number], strict=True):
                    torch.index_select(x, 0, step.replay_rows, out=saved[: len(step.replay_rows)])
            y = it.kernel(it.op, contexts[it.rows], *inputs)
            if it.output:  # the Triton kernels need adjacent columns
                y = y if y.dtype is dtype or isinstance(it.op, FLOAT32_OUTPUTS) else y.to(dtype)
                values[it.output] = y if y.stride(1) == 1 else y.contiguous()
            for value in it.dead:
                del values[value]
        outputs = {}
        for name, value in self._outputs.items():
            if not has_outputs:
                values[value] = torch.empty(0, value.width, dtype=dtype, device=self._device)
            x = values[value]
            outputs[name] = x if value.rows is Rows.OUTPUTS else _select(step, x)
        return outputs

    def logits(self, x: Tensor) -> Tensor:
        """In float32."""
        head = self._head
        matrix = self._weights.matrices[head.weight,]
        if isinstance(matrix, DenseMatrix) and x.is_cuda and x.dtype is not torch.float32:
            logits = torch.mm(x, matrix.weight.T, out_dtype=torch.float32)
        else:
            logits = self._kernels.multiply(matrix, x, torch.float32)
        return soft_cap(
            logits + self._weights.tensors[head.bias] if head.bias else logits, head.cap
        )

    def reserve_replay_buffer(self, rows: int) -> None:
        """Once, since CUDA graphs keep its addresses."""
        zeros = partial(torch.zeros, dtype=self._weights.dtype, device=self._device)
        for number, it in enumerate(self._instructions):
            if it.recurrent:
                self._replay_buffer[number] = [zeros(rows, value.width) for value in it.inputs]

    def replay(self, step: Step) -> None:
        """Reruns the recurrent ops. `step.tokens` holds row numbers in the replay buffer."""
        ctx = self._context(step, Rows.TOKENS)
        for number, inputs in self._replay_buffer.items():
            it = self._instructions[number]
            it.kernel(it.op, ctx, *[x.index_select(0, step.tokens) for x in inputs])

    def _context(self, step: Step, rows: Rows) -> StepContext:
        tokens = step.tokens if rows is Rows.TOKENS else _select(step, step.tokens)
        positions = step.rows[rows].positions if step.rows else tokens[:0]  # a replay has none
        weight = self._weights.tensors.__getitem__
        shared = self._weights, self._pools, self._comm, self._kernels.processors, self._constants
        return StepContext(weight, tokens, positions, step.offsets, False, step, rows, *shared)

    def _instruction(self, node: Node) -> _Instruction:
        op, rows = node.op, node.output.rows if node.output else Rows.TOKENS
        if isinstance(op, ops.Projection) and len(node.inputs) > 1:
            op = replace(op, in_place=self._may_overwrite(node))
        dead = {value for value in node.inputs if self._consumers[value][-1] is node}
        dead -= set(self._outputs.values())
        found, recurrent = find_kernel(op, *self._kernels.kinds), any(op.find(RecurrentState))
        if isinstance(op, ops.Projection) and op.weights in self._weights.loras:
            norm = find_kernel(op.norm, *self._kernels.kinds) if op.norm else None
            found = partial(_adapted_projection, self._kernels, found, norm)
        elif isinstance(op, ops.HeadLinear) and op in self._weights.head_loras:
            found = partial(_adapted_heads, found)
        return _Instruction(found, op, node.inputs, node.output, rows, dead, recurrent)

    def _may_overwrite(self, node: Node) -> bool:
        """Whether a projection is the last reader of its residual, which no other value views."""
        x, residual = node.inputs
        users = [self._producers[residual], *self._consumers[residual]]
        private = all(isinstance(user.op, _NEVER_VIEWS) for user in users)
        return private and users[-1] is node and residual is not x


def _select(step: Step, x: Tensor) -> Tensor:
    return x if step.output_rows is None else x.index_select(0, step.output_rows)


def _adapted_projection(
    kernels: ReferenceKernels,
    plain: Kernel,
    norm: Kernel | None,
    op: ops.Projection,
    ctx: StepContext,
    x: Tensor,
    *residual: Tensor,
) -> Tensor:
    if (adapters := ctx.rows.adapters) is None:
        y: Tensor = plain(op, ctx, x, *residual)
        return y
    x = norm(op.norm, ctx, x).to(x.dtype) if norm else x
    y = kernels.multiply(ctx.matrix(*op.weights), x, x.dtype)
    ctx.weights.loras[op.weights].add_to(y, x, adapters)
    return projection_epilogue(op, ctx, y, *residual or (None,))


def _adapted_heads(plain: Kernel, op: ops.HeadLinear, ctx: StepContext, x: Tensor) -> Tensor:
    y: Tensor = plain(op, ctx, x)
    if (adapters := ctx.rows.adapters) is not None:
        ctx.weights.head_loras[op].add_to(y, x, adapters)
    return y


kernel(ops.SelectRows, "torch")(lambda op, ctx, x: _select(ctx.step, x))
kernel(AllReduce, "torch")(lambda op, ctx, x: ctx.comm.all_reduce(x))
kernel(AllGather, "torch")(lambda op, ctx, x: ctx.comm.all_gather(x, op.width))


@kernel(ops.Input, "torch")
def _input(op: ops.Input, ctx: StepContext) -> Tensor:
    x = ctx.step.inputs[op.name]
    return x if ctx.row_kind is Rows.TOKENS else _select(ctx.step, x)


def replay_row_bytes(graph: Graph, dtype: torch.dtype) -> int:
    recurrent = (node for node in graph.nodes if any(node.op.find(RecurrentState)))
    return sum(value.width for node in recurrent for value in node.inputs) * dtype.itemsize


def row_bytes(graph: Graph, dtype: torch.dtype) -> int:
    """The peak memory of activations, for each row of a step."""
    buffers: dict[Value, Buffer] = {}
    temporary = []
    for now, node in enumerate(graph.nodes):
        returned = isinstance(node.op, ops.LMHead | ops.Output)
        for value in node.inputs:
            last_use = len(graph.nodes) if returned else now
            buffers[value].last_use = max(buffers[value].last_use, last_use)
        if returned:
            continue
        if node.output and isinstance(node.op, ops.Slice):
            buffers[node.output] = buffers[node.inputs[0]]
        elif node.output:
            buffers[node.output] = Buffer(node.output.width * dtype.itemsize, now, now)
        temporary.append(Buffer(_temporary_width(node) * dtype.itemsize, now, now))
    return lay_out([*dict.fromkeys(buffers.values()), *temporary])


def _temporary_width(node: Node) -> int:
    """The columns that an op holds only while it runs."""
    if isinstance(op := node.op, ops.Projection):
        unactivated = sum(linear.weight.outputs for linear in op.linears) if op.function else 0
        return unactivated + (node.inputs[0].width if op.norm else 0)
    if isinstance(op, ops.Experts):
        return node.inputs[1].width // 2 * (op.width + op.hidden * (2 if op.up else 1))
    if isinstance(op, ops.HeadLinear):
        return op.heads * op.outputs
    if isinstance(op, AllGather):
        return node.inputs[0].width + op.width
    return 0
