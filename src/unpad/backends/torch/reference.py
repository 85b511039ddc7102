"""What each op means, in plain torch. Slow on purpose: it is the oracle for every kernel.

Every sequence of the batch starts here from empty state. Autograd works through all of it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from unpad.graph import Graph, KVCache, Node, Rows, Value, Weight, ops
from unpad.ragged import RaggedBatch

FUNCTIONS: Mapping[ops.Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


def run_reference(graph: Graph, weights: Mapping[str, Tensor], batch: RaggedBatch) -> Tensor:
    """The logits. Weights go by name, in transformers' shapes."""
    return reference_outputs(graph, weights, batch)["logits"]


def reference_outputs(
    graph: Graph, weights: Mapping[str, Tensor], batch: RaggedBatch
) -> dict[str, Tensor]:
    """The named outputs, and "logits" if the graph has an LM head."""
    reference, outputs = _Reference(weights, batch), {}
    values: dict[Value | None, Tensor] = {}
    for node in graph.nodes:
        inputs = [values[value] for value in node.inputs]
        if isinstance(node.op, ops.Output):
            selected = node.inputs[0].rows is Rows.OUTPUTS
            outputs[node.op.name] = inputs[0] if selected else inputs[0][batch.output_rows]
        elif (result := reference.run(node, *inputs)) is not None:
            values[node.output] = result
            if isinstance(node.op, ops.LMHead):
                outputs["logits"] = result
    return outputs


def norm(op: ops.Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    groups: Tensor = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, op.group))
    if op.centred:
        groups = groups - groups.mean(-1, keepdim=True)
    groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + op.eps)
    if weight is not None:
        groups = groups * (op.offset + weight.to(groups.dtype)).view(-1, op.group)
    if bias is not None:
        groups = groups + bias.view(-1, op.group)
    return groups.flatten(-2).to(x.dtype)


def rotary_angles(op: ops.RotaryAngles, positions: Tensor) -> Tensor:
    angles = positions[:, None].float() * torch.tensor(op.frequencies, device=positions.device)
    return torch.cat([angles.cos(), angles.sin()], -1) * op.scale


def rope(x: Tensor, angles: Tensor, head_size: int) -> Tensor:
    cos, sin = angles[:, None].to(x.dtype).chunk(2, -1)
    half = cos.shape[-1]
    low, high, rest = x.unflatten(-1, (-1, head_size)).split([half, half, head_size - 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(-2)


def slice_heads(op: ops.SliceHeads, x: Tensor) -> Tensor:
    heads: Tensor = x.unflatten(-1, (-1, op.head_size))
    return heads[..., op.start : op.stop].flatten(-2)


def load_hidden(x: Tensor, positions: Tensor) -> Tensor:
    """For whole sequences, laid end to end."""
    return x.roll(1, 0).masked_fill((positions == 0)[:, None], 0)


def route(op: ops.Route, scores: Tensor, scale: Tensor | None) -> Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    ids = scores.argsort(dim=-1, descending=True, stable=True)[:, : op.active]
    shares = scores.gather(1, ids).softmax(1) if op.normalise else scores.softmax(1).gather(1, ids)
    return torch.cat([ids.to(shares.dtype), shares if scale is None else shares * scale[ids]], 1)


def cap_logits(op: ops.LMHead, logits: Tensor) -> Tensor:
    return torch.tanh(logits / op.cap) * op.cap if op.cap else logits


class _Reference:
    def __init__(self, weights: Mapping[str, Tensor], batch: RaggedBatch) -> None:
        self._weights, self._inputs = weights, batch.inputs
        self._tokens = torch.tensor(batch.tokens).long()
        self._positions = torch.tensor(batch.positions).long()
        self._spans = list(pairwise(batch.offsets.tolist()))
        self._rows = {
            Rows.TOKENS: torch.arange(len(batch.tokens)),
            Rows.OUTPUTS: torch.tensor(batch.output_rows).long(),
        }
        self._caches: dict[KVCache, tuple[Tensor, Tensor]] = {}
        self._kept: dict[KVCache, Tensor] = {}

    def run(self, node: Node, *inputs: Tensor) -> Tensor | None:
        rows = self._rows[node.output.rows if node.output else Rows.TOKENS]
        match op := node.op:
            case ops.Input():
                return torch.tensor(self._inputs[op.name])[rows]
            case ops.Embed():
                index = self._tokens if op.index == "tokens" else self._positions
                return self._weights[op.table.name][index[rows]]
            case ops.Linear():
                return self._linear(op, inputs[0])
            case ops.LMHead():
                return cap_logits(op, self._linear(ops.Linear(op.weight), inputs[0]))
            case ops.Projection():
                return self._projection(op, *inputs)
            case ops.Norm():
                return self._norm(op, inputs[0])
            case ops.Activation():
                return FUNCTIONS[op.function](inputs[0])
            case ops.Gate():
                return FUNCTIONS[op.function](inputs[0]) * inputs[1]
            case ops.Add():
                return inputs[0] + inputs[1]
            case ops.Scale():
                return inputs[0] * op.factor * (self._weights[op.weight.name] if op.weight else 1)
            case ops.SliceHeads():
                return slice_heads(op, inputs[0])
            case ops.Slice():
                return inputs[0][:, op.start : op.stop]
            case ops.Concat():
                return torch.cat(inputs, 1)
            case ops.StoreHidden():
                self._kept[op.cache] = inputs[0]
                return None
            case ops.LoadHidden():
                return load_hidden(self._kept[op.cache], self._positions)[rows]
            case ops.Dropout():
                return inputs[0]
            case ops.SelectRows():
                return inputs[0][rows]
            case ops.RotaryAngles():
                return rotary_angles(op, self._positions[rows])
            case ops.Rope():
                return rope(inputs[0], inputs[1], op.head_size)
            case ops.WriteCache():
                keys, values, *angles = inputs
                keys = rope(keys, angles[0], op.cache.head_size) if angles else keys
                self._caches[op.cache] = keys, values
                return None
            case ops.Attend():
                queries, *angles = inputs
                queries = rope(queries, angles[0], op.cache.head_size) if angles else queries
                return self._attend(op, queries, rows)
            case ops.CausalConv():
                return self._conv(op, inputs[0])
            case ops.SelectiveScan():
                return self._selective_scan(op, *inputs)
            case ops.Mamba2Scan():
                return self._mamba2_scan(op, *inputs)
            case ops.GatedDeltaRule():
                return self._gated_delta_rule(op, *inputs)
            case ops.Route():
                return route(op, inputs[0], self._optional(op.scale))
            case ops.Experts():
                return self._experts(op, *inputs)
        raise NotImplementedError(type(op).__name__)

    def _optional(self, weight: Weight | None) -> Tensor | None:
        return self._weights[weight.name] if weight else None

    def _norm(self, op: ops.Norm, x: Tensor) -> Tensor:
        return norm(op, x, self._optional(op.weight), self._optional(op.bias))

    def _linear(self, op: ops.Linear, x: Tensor) -> Tensor:
        weight = self._weights[op.weight.name]
        weight = weight.T if op.weight.transposed else weight
        return functional.linear(x, weight, self._optional(op.bias))

    def _projection(self, op: ops.Projection, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self._norm(op.norm, x) if op.norm else x
        parts = [self._linear(linear, x) for linear in op.linears]
        y = FUNCTIONS[op.function](parts[0]) if op.function else torch.cat(parts, -1)
        y = y * parts[1] if op.gated else y
        return y if residual is None else y + residual

    def _attend(self, op: ops.Attend, queries: Tensor, rows: Tensor) -> Tensor:
        size = op.cache.head_size
        heads = queries.shape[1] // size
        keys, values = (
            x.unflatten(-1, (-1, size)).repeat_interleave(heads // op.cache.heads, 1)
            for x in self._caches[op.cache]
        )
        slopes = torch.tensor(op.alibi_slopes or (0.0,) * heads)[:, None]
        results = [queries[:0]]
        for query, row in zip(queries, rows.tolist(), strict=True):
            start, stop = next(span for span in self._spans if row < span[1])
            seen = slice(max(start, row + 1 - (op.cache.window or row + 1)), row + 1)
            seen = slice(start, stop) if op.kind == "full" else seen
            scores = torch.einsum("hd,khd->hk", query.view(heads, size), keys[seen]) * op.scale
            scores = scores - slopes * (torch.arange(seen.start, seen.stop) - row).abs()
            mixed = torch.einsum("hk,khd->hd", scores.softmax(-1), values[seen])
            results.append(mixed.reshape(1, -1))
        return torch.cat(results)

    def _conv(self, op: ops.CausalConv, x: Tensor) -> Tensor:
        weight, bias = self._weights[op.weight.name], self._optional(op.bias)
        columns, _, taps = weight.shape
        padded = (functional.pad(x[start:stop].T, (taps - 1, 0)) for start, stop in self._spans)
        results = [functional.conv1d(part, weight, bias, groups=columns).T for part in padded]
        return functional.silu(torch.cat(results))

    def _selective_scan(
        self, op: ops.SelectiveScan, x: Tensor, dt: Tensor, b: Tensor, c: Tensor
    ) -> Tensor:
        rate, skip = -self._weights[op.a_log.name].exp(), self._weights[op.skip.name]
        return self._recur(x, functional.softplus(dt), rate, b[:, None], c[:, None]) + skip * x

    def _mamba2_scan(
        self, op: ops.Mamba2Scan, x: Tensor, dt: Tensor, b: Tensor, c: Tensor
    ) -> Tensor:
        step = functional.softplus(dt + self._weights[op.dt_bias.name]).clamp(*op.dt_limits)
        step, rate, skip = (
            per_head.repeat_interleave(op.state.shape[1], -1)
            for per_head in (step, -self._weights[op.a_log.name].exp(), self._weights[op.skip.name])
        )
        b, c = (
            per_group.unflatten(-1, (op.groups, -1)).repeat_interleave(x.shape[1] // op.groups, 1)
            for per_group in (b, c)
        )
        return self._recur(x, step, rate[:, None], b, c) + skip * x

    def _gated_delta_rule(
        self, op: ops.GatedDeltaRule, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor
    ) -> Tensor:
        heads, key_size, _ = op.state.shape
        key_heads, head = k.shape[1] // key_size, torch.arange(heads)
        key_head = head % key_heads if op.tiled else head // (heads // key_heads)
        q, k = (x.unflatten(-1, (-1, key_size))[:, key_head] for x in (q, k))
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        v = v.unflatten(-1, (heads, -1))
        step = functional.softplus(a + self._weights[op.dt_bias.name])
        decay = torch.exp(-self._weights[op.a_log.name].exp() * step)
        results = []
        for start, stop in self._spans:
            state = v.new_zeros(op.state.shape)
            for row in range(start, stop):
                state = state * decay[row, :, None, None]
                error = v[row] - torch.einsum("hk,hkv->hv", k[row], state)
                state = state + k[row, :, :, None] * (error * b[row, :, None].sigmoid())[:, None]
                results.append(torch.einsum("hk,hkv->hv", q[row], state).flatten())
        result: Tensor = torch.stack(results) * key_size**-0.5
        return result

    def _experts(self, op: ops.Experts, x: Tensor, routes: Tensor) -> Tensor:
        gate_up, down = self._weights[op.gate_up.name], self._weights[op.down.name]
        ids, shares = routes.chunk(2, 1)
        result = torch.zeros_like(x)
        for expert in range(len(down)):
            gate, up = functional.linear(x, gate_up[expert]).chunk(2, 1)
            y = functional.linear(FUNCTIONS[op.function](gate) * up, down[expert])
            result = result + y * (shares * (ids == expert)).sum(1, keepdim=True)
        return result

    def _recur(self, x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor) -> Tensor:
        results = []
        for start, stop in self._spans:
            state = x.new_zeros(x.shape[1], b.shape[-1])
            for row in range(start, stop):
                decay = torch.exp(step[row, :, None] * rate)
                state = decay * state + (step[row] * x[row])[:, None] * b[row]
                results.append((state * c[row]).sum(-1))
        return torch.stack(results)
