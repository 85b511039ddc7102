"""Binds each node of a graph to a kernel and its weights, and runs them in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from unpad.backends.torch import reference
from unpad.backends.torch.plain import ReferenceKernels
from unpad.backends.torch.pools import Pages, Pools
from unpad.backends.torch.steps import Step
from unpad.backends.torch.weights import Weights
from unpad.errors import UnsupportedError
from unpad.graph import Graph, Node, RecurrentState, Rows, Value, Weight, ops
from unpad.graph.arena import Buffer, lay_out
from unpad.graph.sharding import AllReduce, ShardedEmbed
from unpad.ragged import PAGE_TOKENS

# Called with the step, then the node's inputs.
Call = Callable[..., Tensor | None]

HEAD_INPUT = "lm_head.input"  # among a program's outputs: what `Program.logits` takes

# These may return their input's own memory.
_VIEWS = (ops.Input, ops.Slice, ops.SliceHeads, ops.SelectRows)
_PLAIN = ReferenceKernels()
_SCANS = (ops.SelectiveScan, ops.Mamba2Scan, ops.GatedDeltaRule)


class Collective(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks, in place."""


@dataclass(frozen=True)
class _Instruction:
    call: Call
    inputs: tuple[Value, ...]
    output: Value | None
    dead: tuple[Value, ...]  # nothing later reads these


class Program:
    """Runs all of a graph but its head, which takes a few rows at a time."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        pools: Pools,
        kernels: ReferenceKernels,
        ranks: Collective | None,
        device: torch.device,
    ) -> None:
        self._weights, self._pools, self._kernels = weights, pools, kernels
        self._ranks, self._device = ranks, device
        self._consumers, self._producers = graph.consumers(), graph.producers()
        self._ring: dict[Call, list[Tensor]] = {}  # each recurrent op's kept inputs
        self._outputs: dict[str, Value] = {}
        body = []
        for node in graph.nodes:
            if isinstance(node.op, ops.LMHead):
                self._head, self._head_matrix = node.op, weights.matrix(node.op.weight)
                self._outputs[HEAD_INPUT] = node.inputs[0]
            elif isinstance(node.op, ops.Output):
                self._outputs[node.op.name] = node.inputs[0]
            else:
                body.append(node)
        self._returned = set(self._outputs.values())
        self._instructions = [
            _Instruction(
                self._bind_recurrent(node)
                if any(node.op.find(RecurrentState))
                else self._bind(node),
                node.inputs,
                node.output,
                tuple({v for v in node.inputs if self._consumers[v][-1] is node} - self._returned),
            )
            for node in body
        ]
        # A step with no outputs ends where only they are left.
        self._without_outputs = [
            instruction
            for instruction in self._instructions
            if instruction.output is None or instruction.output.rows is Rows.TOKENS
        ]

    def run(self, step: Step) -> dict[str, Tensor]:
        """The output rows of each named output, and of HEAD_INPUT, in the model's dtype."""
        values: dict[Value | None, Tensor | None] = {}
        wanted = step.output_rows is None or len(step.output_rows)
        for it in self._instructions if wanted else self._without_outputs:
            values[it.output] = it.call(step, *[values[value] for value in it.inputs])
            for value in it.dead:
                del values[value]
        outputs = {}
        for name, value in self._outputs.items():
            x = values.get(value)
            if x is None:
                x = step.tokens.new_empty((0, value.width), dtype=self._weights.dtype)
            outputs[name] = x if value.rows is Rows.OUTPUTS else _select(step, x)
        return outputs

    def logits(self, x: Tensor) -> Tensor:
        return reference.cap_logits(self._head, self._kernels.logits(x, self._head_matrix))

    def replay(self, step: Step) -> None:
        for call, inputs in self._ring.items():
            call(step, *[x.index_select(0, step.tokens) for x in inputs])

    def _bind_recurrent(self, node: Node) -> Call:
        call, ring = self._bind(node), self._ring

        def keeping_inputs(step: Step, *inputs: Tensor) -> Tensor | None:
            if step.replay_rows is not None:
                ring[call] = [x.index_select(0, step.replay_rows) for x in inputs]
            return call(step, *inputs)

        return keeping_inputs

    def _bind(self, node: Node) -> Call:
        k, weights = self._kernels, self._weights
        rows = node.output.rows if node.output else Rows.TOKENS
        match op := node.op:
            case ops.Input() if rows is Rows.TOKENS:
                return lambda step: step.inputs[op.name].to(weights.dtype)
            case ops.Input():
                return lambda step: _select(step, step.inputs[op.name]).to(weights.dtype)
            case ops.Embed():
                return self._embed(op, rows)
            case ops.Projection():
                loaded, reuse = weights.projection(op), self._may_overwrite(node)
                return lambda step, x, residual=None: k.project(loaded, x, residual, reuse)
            case ops.Norm():
                norm = weights.norm(op, node.inputs[0].width)
                return lambda step, x: k.norm(x, norm)
            case ops.Activation() | ops.Gate():
                return lambda step, *inputs: k.activate(op.function, *inputs)
            case ops.Add():
                return lambda step, a, b: a + b
            case ops.Scale():
                factor = op.factor * (float(weights.floats(op.weight)) if op.weight else 1)
                return lambda step, x: x * factor
            case ops.Slice():
                return lambda step, x: x[:, op.start : op.stop]
            case ops.SliceHeads():
                return lambda step, x: reference.slice_heads(op, x).contiguous()
            case ops.Concat():
                return lambda step, a, b: torch.cat([a, b], 1)
            case ops.StoreHidden():
                pages, half = self._pools.caches[op.cache], node.inputs[0].width // 2
                return lambda step, x: k.write_cache(step, pages, x[:, :half], x[:, half:], None)
            case ops.LoadHidden():
                pages, dtype = self._pools.caches[op.cache], weights.dtype
                return lambda step: _load_hidden(step, rows, pages).to(dtype)
            case ops.SelectRows():
                return lambda step, x: _select(step, x)
            case ops.RotaryAngles():
                return self._rotary_angles(op, rows)
            case ops.Rope():
                return lambda step, x, by: reference.rope(x.float(), by, op.head_size).to(x.dtype)
            case ops.WriteCache():
                pages = self._pools.caches[op.cache]
                return lambda step, keys, values, angles=None: k.write_cache(
                    step, pages, keys, values, angles
                )
            case ops.Attend():
                pages = self._pools.caches[op.cache]
                slopes = self._floats(op.alibi_slopes) if op.alibi_slopes else None
                attend = k.attend if op.kind == "causal" else partial(_PLAIN.attend, full=True)
                return lambda step, queries, angles=None: attend(
                    step, step.rows[rows], pages, op.scale, slopes, queries, angles
                )
            case ops.CausalConv():
                taps = weights.floats(op.weight)[:, 0].T.contiguous()
                slots, bias = self._pools.states[op.state], weights.optional(op.bias)
                return lambda step, x: k.convolve(step, slots, taps, bias, x)
            case ops.SelectiveScan() | ops.Mamba2Scan():
                slots, rates = self._pools.states[op.state], -weights.floats(op.a_log).exp()
                skip = weights.floats(op.skip)
                bias = weights.floats(op.dt_bias) if isinstance(op, ops.Mamba2Scan) else None
                return lambda step, *inputs: k.scan(step, slots, op, rates, skip, bias, *inputs)
            case ops.GatedDeltaRule():
                slots, rates = self._pools.states[op.state], -weights.floats(op.a_log).exp()
                dt_bias = weights.floats(op.dt_bias)
                return lambda step, *inputs: k.gated_delta_rule(
                    step, slots, op, rates, dt_bias, *inputs
                )
            case ops.Route():
                scale = weights.optional(op.scale)
                return lambda step, scores: k.route(op, scale, scores)
            case ops.Experts():
                gate_up, down = (weights.matrix(w).view(w.shape) for w in (op.gate_up, op.down))
                return lambda step, x, routes: k.experts(op.function, gate_up, down, x, routes)
            case AllReduce():
                ranks = self._ranks
                assert ranks
                return lambda step, x: ranks.all_reduce(x)
        raise UnsupportedError(f"the torch back end does not run {type(op).__name__}")

    def _may_overwrite(self, node: Node) -> bool:
        """Whether a projection's residual dies with it, and shares its memory with nothing."""
        residual = node.inputs[-1]
        users = [self._producers[residual], *self._consumers[residual]]
        private = residual not in self._returned and not any(
            isinstance(user.op, _VIEWS) for user in users
        )
        return private and users[-1] is node and residual is not node.inputs[0]

    def _floats(self, values: tuple[float, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

    def _embed(self, op: ops.Embed, rows: Rows) -> Call:
        table = self._weights.matrix(op.table)

        def embed(step: Step) -> Tensor:
            if op.index == "positions":
                return table.index_select(0, step.rows[rows].positions)
            ids = step.tokens if rows is Rows.TOKENS else _select(step, step.tokens)
            if not isinstance(op, ShardedEmbed):
                return table.index_select(0, ids)
            ours = (ids - op.first).clamp(0, len(table) - 1)
            return table.index_select(0, ours).masked_fill_((ours != ids - op.first)[:, None], 0)

        return embed

    def _rotary_angles(self, op: ops.RotaryAngles, rows: Rows) -> Call:
        frequencies = self._floats(op.frequencies)

        def angles(step: Step) -> Tensor:
            turned = step.rows[rows].positions[:, None] * frequencies
            both = torch.cat([turned.cos(), turned.sin()], 1)
            return both if op.scale == 1 else both * op.scale

        return angles


def _select(step: Step, x: Tensor) -> Tensor:
    return x if step.output_rows is None else x.index_select(0, step.output_rows)


def _load_hidden(step: Step, kind: Rows, pages: Pages) -> Tensor:
    """No shape depends on a value, so it can be captured. A filler row is at position 0."""
    rows, table = step.rows[kind], step.tables[pages.group]
    before = (rows.positions - 1).clamp_(min=0)
    page = table.pages[table.offsets[rows.sequences] + before // PAGE_TOKENS].clamp_(min=0)
    halves = [pool[:, page, before % PAGE_TOKENS] for pool in (pages.keys, pages.values)]
    found = torch.cat(halves).transpose(0, 1).flatten(1)
    return found.masked_fill((rows.positions == 0)[:, None], 0)


def weight_bytes(graph: Graph, dtype: torch.dtype) -> int:
    """Matrices are held in the model's type, and all else in float32."""
    sizes = {}
    for node in graph.nodes:
        for weight in node.op.find(Weight):
            matrix = weight.is_matrix and not isinstance(node.op, _SCANS)
            sizes[weight] = prod(weight.shape) * (dtype.itemsize if matrix else 4)
    return sum(sizes.values())


def replay_row_bytes(graph: Graph, dtype: torch.dtype) -> int:
    recurrent = (node for node in graph.nodes if any(node.op.find(RecurrentState)))
    return sum(value.width for node in recurrent for value in node.inputs) * dtype.itemsize


def row_bytes(graph: Graph, dtype: torch.dtype) -> int:
    """The most that is live at once for each row of a step."""
    buffers: dict[Value, Buffer] = {}
    passing = []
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
        passing.append(Buffer(_passing_width(node) * dtype.itemsize, now, now))
    return lay_out([*dict.fromkeys(buffers.values()), *passing])


def _passing_width(node: Node) -> int:
    """Of what an op holds only while it runs."""
    if isinstance(op := node.op, ops.Projection):
        unactivated = sum(linear.weight.outputs for linear in op.linears) if op.function else 0
        return unactivated + (node.inputs[0].width if op.norm else 0)
    if isinstance(op, ops.Experts):
        return node.inputs[1].width // 2 * sum(op.down.shape[1:])
    return 0
