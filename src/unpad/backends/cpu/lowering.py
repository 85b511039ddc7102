"""Lowers a model's graphs to the native executor's instructions.

Sizes are computed first, from shapes alone, so that memory is known before any weight is read. Each
node becomes a function that adds its instruction once the arena is laid out and the weights loaded.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from unpad import _native
from unpad.arrays import Floats
from unpad.backends.cpu.adapters import Adapters
from unpad.backends.cpu.expert_cache import ExpertCache, ExpertLayer
from unpad.backends.cpu.matrices import Matrices, MergedWeight, choose_formats, format_of
from unpad.backends.cpu.stacks import Part, expert_parts, head_matrices
from unpad.backends.cpu.state_layout import StateLayout, kv_cache_type, whole_groups
from unpad.backends.encoders import EncoderLimits
from unpad.checkpoint.dtypes import QUANTISED
from unpad.config import EngineConfig
from unpad.errors import UnsupportedError
from unpad.graph import Graph, Node, Rows, Value, Weight, ops, passes
from unpad.graph.arena import Buffer, aligned, lay_out, lay_out_by_size
from unpad.models import Model

_NOTHING = np.empty(0, np.float32)

# Logits are computed in tiles of about this size, but of enough rows that the LM head's matmul is
# compute-bound.
_HEAD_TILE_BYTES = 7 << 20
_HEAD_TILE_ROWS = range(24, 97, 12)

# Called with the program, then views of the node's inputs and output.
Emit = Callable[..., None]


@dataclass(frozen=True)
class _Location:
    """Where a value is in the arena."""

    value: Value
    buffer: Buffer
    column: int
    stride: int

    def view(self, start: int = 0, width: int | None = None) -> Any:
        offset, per_output = self.buffer.offset, self.value.rows is Rows.OUTPUTS
        offset += 4 * (self.column + start)
        return _native.View(offset, width or self.value.width, self.stride, per_output)


class Lowering:
    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        rows: Mapping[str, int],
        isa: str,
        share_pages: bool,
    ) -> None:
        """`rows` is the most that a step of each graph has."""
        self._sources = dict(model.weights)
        unfused = Graph.union(model.graphs.values())
        self._formats = choose_formats(unfused, model.weights, config.quant, isa)
        self._quant, self._isa = config.quant, isa
        self._rows = 0  # of the graph being lowered
        self._sequences = 0  # the most in an encoder's step
        self._share_pages = share_pages
        self._locations: dict[Value, _Location] = {}  # in the graph being lowered
        self._buffers: list[Buffer] = []
        self._now = 0  # counts on through all graphs, so that each reuses the others' memory
        self.scratch_bytes = 0  # for each thread

        graphs = passes.optimise(
            model.graphs, lambda weight: (self._formats[weight], self._sources[weight].dtype)
        )
        self.matrices = Matrices(self._sources)
        self._adapters = Adapters(model.adapters)
        self._expert_layers: list[ExpertLayer] = []
        self._expert_cache: ExpertCache | None = None
        # An encoder's attention is rounded beside a file's quantised weights, as with quant=.
        if any(source.dtype in QUANTISED for source in model.weights.values()):
            config = replace(config, quant="q8_0")
        # A bf16 KV cache would be the largest error beside weights whose activations stay float32.
        linears = (node.op for node in model.graph.nodes if isinstance(node.op, ops.Linear))
        rounded = any(self._formats[op.weight] not in ("f32", "f16") for op in linears)
        self.state = StateLayout(graphs, config, isa, bf16=rounded)
        if (encoder := EncoderLimits.of(model, config)) and kv_cache_type(
            config, isa, one_step=True
        ) == "int16":
            fused = passes.fuse_full_attention(graphs[encoder.graph], _native.MAX_FULL_HEAD_SIZE)
            graphs[encoder.graph], self._sequences = fused, encoder.step_pages
        self._emits = {name: self._lower_graph(it, rows[name]) for name, it in graphs.items()}
        # An encoder alone has small buffers, and is slowed most by traffic between cores.
        is_encoder_only = encoder is not None and len(graphs) == 1
        self.arena_bytes = (lay_out_by_size if is_encoder_only else lay_out)(self._buffers)
        vectors = (weight for weight in model.weights if weight not in self._formats)
        self.weight_bytes = self.matrices.size + sum(4 * math.prod(v.shape) for v in vectors)
        self.weight_bytes += self._adapters.size

    def cache_experts(self, weight_bytes: int) -> None:
        """Leaves experts in the checkpoint, so that the weights take `weight_bytes` if they can."""
        if not self._expert_layers:
            return
        experts = [merged for layer in self._expert_layers for merged in (layer.up, layer.down)]
        rest = self.matrices.without(experts)
        fixed = self.weight_bytes - self.matrices.size + rest.size
        cache = ExpertCache(self._sources, self._expert_layers, weight_bytes - fixed)
        if fixed + cache.size < self.weight_bytes:
            self.matrices, self._expert_cache, self.weight_bytes = rest, cache, fixed + cache.size

    def load(self, cpu: Any) -> None:
        self._adapters.load()
        self.matrices.load(cpu)
        if self._expert_cache:
            self._expert_cache.load(cpu)

    def emit(self, graph: str, program: Any) -> None:
        for emit, locations in self._emits[graph]:
            emit(program, *(location.view() for location in locations))

    def _lower_graph(self, graph: Graph, rows: int) -> list[tuple[Emit, list[_Location]]]:
        emits, self._locations, self._rows = [], {}, rows
        in_place = _in_place(graph)
        for node in graph.nodes:
            self._allocate(node, in_place=node in in_place)
            if not isinstance(node.op, ops.Slice):
                values = (v for v in (*node.inputs, node.output) if v in self._locations)
                emits.append((self._lower(node), [self._locations[value] for value in values]))
            self._now += 1
        return emits

    def _allocate(self, node: Node, *, in_place: bool) -> None:
        for value in node.inputs:
            self._locations[value].buffer.last_use = self._now
        if node.output is None or isinstance(node.op, ops.LMHead):
            return
        if in_place or isinstance(node.op, ops.Slice):
            whole = self._locations[node.inputs[0]]
            start = node.op.start if isinstance(node.op, ops.Slice) else 0
            buffer, column, stride = whole.buffer, whole.column + start, whole.stride
        else:
            column, stride = 0, aligned(4 * node.output.width) // 4
            if stride % 512 == 0:
                stride += 16  # otherwise a column's elements all map to one or two CPU cache sets
            buffer = self._buffer(4 * stride * self._rows)
        self._locations[node.output] = _Location(node.output, buffer, column, stride)

    def _buffer(self, size: int) -> Buffer:
        self._buffers.append(Buffer(size, self._now, self._now))
        return self._buffers[-1]

    def _need_scratch(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, aligned(size))

    def _floats(self, weight: Weight | None) -> Floats:
        return self._sources[weight].to_float32().ravel() if weight else _NOTHING

    def _lower(self, node: Node) -> Emit:
        width = node.inputs[0].width if node.inputs else 0
        match op := node.op:
            case ops.Input():
                return lambda p, out: p.add_input(op.name, out)
            case ops.Output():
                return lambda p, x: p.add_output(op.name, x)
            case ops.Embed():
                table = self._merge(op.table)
                by_position = op.index == "positions"
                return lambda p, out: p.add_embed(self.matrices[table], by_position, out, op.offset)
            case ops.ImageFeatures():
                return lambda p, x, out: p.add_image_features(op.slot, op.add, x, out)
            case ops.Projection():
                return self._projection(op, width)
            case ops.HeadLinear():
                return self._head_linear(op)
            case ops.LMHead():
                return self._lm_head(op)
            case ops.Norm():
                return lambda p, x, out: p.add_norm(self._norm(op, width), x, out)
            case ops.Activation():
                return lambda p, x, out: p.add_elementwise(x, out, _function(op.function))
            case ops.Gate():
                return lambda p, a, b, out: p.add_elementwise(
                    a, out, _function(op.function), times=b
                )
            case ops.Add():
                return lambda p, a, b, out: p.add_elementwise(a, out, plus=b)
            case ops.Scale():
                return lambda p, x, out: p.add_elementwise(
                    x, out, factor=op.factor * self._floats(op.weight).prod()
                )
            case ops.Clamp():
                return lambda p, x, out: p.add_clamp(
                    self._floats(op.low)[0], self._floats(op.high)[0], x, out
                )
            case ops.SliceHeads():
                settings = op.start, op.stop - op.start, op.head_size
                return lambda p, x, out: p.add_slice_heads(*settings, x, out)
            case ops.Concat() if node.output:
                return partial(_concat, self._locations[node.output], width)
            case ops.StoreHidden():
                return lambda p, x: p.add_store_hidden(*self.state.hidden_states[op.cache], x)
            case ops.LoadHidden():
                return lambda p, out: p.add_load_hidden(*self.state.hidden_states[op.cache], out)
            case ops.Route():
                return self._route(op, width)
            case ops.Experts():
                return self._experts(op, active=node.inputs[1].width // 2)
            case ops.SelectRows():
                return lambda p, x, out: p.add_select_rows(x, out)
            case ops.RotaryAngles():
                frequencies = np.array(op.frequencies, np.float32)
                temperature = op.temperature or ()
                return lambda p, out: p.add_rotary_angles(
                    frequencies, op.scale, out, *temperature, axes=op.axes
                )
            case ops.Rope():
                return lambda p, *views: p.add_rope(op.head_size, op.start, op.interleaved, *views)
            case ops.WriteCache():
                cache = self.state.caches[op.cache]
                return lambda p, k, v, angles=None: p.add_write_cache(
                    cache, k, v, angles or _native.View()
                )
            case ops.Attend():
                return self._attend(op, width)
            case ops.FullAttention():
                return self._full_attention(op, width // op.head_size)
            case ops.CausalConv():
                return partial(self._convolution, op)
            case ops.SelectiveScan():
                return partial(self._selective_scan, op)
            case ops.Mamba2Scan():
                return partial(self._mamba2_scan, op)
            case ops.GatedDeltaRule():
                return partial(self._gated_delta_rule, op)
        raise UnsupportedError(
            f'the native back end has no kernel for {type(op).__name__}; use backend="torch"'
        )

    def _merge(self, *weights: Weight, gated: bool = False) -> MergedWeight:
        merged = MergedWeight(weights, self._formats[weights[0]], gated)
        self.matrices.add(merged)
        return merged

    def _packed_input(self, merged: MergedWeight, rows: int) -> Buffer:
        """The buffer that a matmul packs, and may quantise, its input rows into."""
        _, row_bytes, scratch_bytes = _native.matrix_sizes(*merged.shape)
        self._need_scratch(scratch_bytes)
        return self._buffer(rows * row_bytes)

    def _norm(self, op: ops.Norm, width: int) -> Any:
        weight = self._floats(op.weight) + op.offset if op.weight else np.ones(1, np.float32)
        bias = np.resize(self._floats(op.bias), width) if op.bias else _NOTHING
        return _native.Norm(op.group, op.eps, op.centred, np.resize(weight, width), bias)

    def _projection(self, op: ops.Projection, width: int) -> Emit:
        merged = self._merge(*(linear.weight for linear in op.linears), gated=op.gated)
        packed_x = self._packed_input(merged, self._rows)
        if loras := self._adapters.add(merged):
            self._need_scratch(_native.lora_scratch_bytes(width))
        hidden = loras and self._buffer(4 * loras.rank * self._rows)

        def emit(program: Any, x: Any, *views: Any) -> None:
            biases = [self._floats(linear.bias) for linear in op.linears]
            program.add_projection(
                self.matrices[merged],
                norm=op.norm and self._norm(op.norm, width),
                bias=merged.by_channel(biases) if any(map(len, biases)) else _NOTHING,
                function=_function(op.function),
                gated=op.gated,
                x=x,
                residual=views[0] if len(views) > 1 else _native.View(),
                out=views[-1],
                packed_x=packed_x.offset,
                adapters=loras.packed if loras else [],
                lora_hidden=hidden.offset if hidden else 0,
            )

        return emit

    def _lm_head(self, op: ops.LMHead) -> Emit:
        merged = self._merge(op.weight)
        row_bytes, scratch_bytes = _native.sampler_sizes(op.weight.outputs)
        self._need_scratch(scratch_bytes)
        fitting = [rows for rows in _HEAD_TILE_ROWS if rows * row_bytes <= _HEAD_TILE_BYTES]
        rows = min(max(fitting, default=_HEAD_TILE_ROWS[0]), self._rows)
        logits, packed_x = self._buffer(rows * row_bytes), self._packed_input(merged, rows)
        outliers = self._buffer(rows * _native.OUTLIER_ROW_BYTES)

        def emit(program: Any, x: Any) -> None:
            bias = merged.by_channel([self._floats(op.bias)]) if op.bias else None
            buffers = rows, logits.offset, packed_x.offset, outliers.offset
            program.add_lm_head(self.matrices[merged], x, *buffers, op.cap or 0.0, bias)

        return emit

    def _head_linear(self, op: ops.HeadLinear) -> Emit:
        source = head_matrices(op, self._sources[op.weight])
        self._sources[source.weight] = source
        self._formats[source.weight] = format_of(source, self._quant and "q8_0", self._isa)
        merged = self._merge(source.weight)
        loras = self._adapters.add_heads(op, merged.format)
        rank = loras.rank if loras else 0
        self._need_scratch(_native.head_linear_scratch_bytes(merged.shape[0], op.inputs, rank))

        def emit(program: Any, x: Any, out: Any) -> None:
            adapters = [heads or [] for heads in loras.packed] if loras else []
            program.add_head_linear(self.matrices[merged], op.heads, x, out, adapters)

        return emit

    def _route(self, op: ops.Route, count: int) -> Emit:
        self._need_scratch(_native.route_scratch_bytes(count, op.groups))

        def emit(program: Any, *views: Any) -> None:
            choice = op.function == "sigmoid", self._floats(op.bias), op.groups, op.active_groups
            scale = self._floats(op.scale)
            program.add_route(op.normalise, scale, *views, *choice, op.factor, op.eps)

        return emit

    def _stack(self, weight: Weight, parts: list[Part]) -> MergedWeight:
        sources = {it.weight: it for it in (part.of(self._sources[weight]) for part in parts)}
        self._sources |= sources
        merged = MergedWeight(tuple(sources), self._formats[weight], gated=len(parts) == 2)
        self.matrices.add(merged)
        return merged

    def _stack_bias(self, bias: Weight | None, parts: list[Part], merged: MergedWeight) -> Floats:
        if bias is None:
            return _NOTHING
        values, rows = self._floats(bias), np.arange(merged.weights[0].outputs)
        by_part = [values[part.stored_rows(rows, len(values))] for part in parts]
        return np.asarray(merged.by_channel(by_part))

    def _experts(self, op: ops.Experts, active: int) -> Emit:
        up_parts, down_parts = expert_parts(op)
        up, down = self._stack(op.gate_up, up_parts), self._stack(op.down, down_parts)
        shared_bytes, scratch_bytes = _native.experts_sizes(
            up.shape[0], down.shape[0], op.width, op.hidden, op.count, active, self._rows
        )
        self._need_scratch(scratch_bytes)
        shared = self._buffer(shared_bytes)
        index = len(self._expert_layers)
        most_used = min(op.count, active * self._rows)
        self._expert_layers.append(ExpertLayer(up, down, op.count, most_used))

        def emit(program: Any, *views: Any) -> None:
            if cache := self._expert_cache:
                program.add_expert_fetch(op.count, partial(cache.fetch, index), views[1])
            matrices = cache.matrices(index) if cache else (self.matrices[up], self.matrices[down])
            program.add_experts(
                *(*matrices, op.count, _function(op.function)),
                *(shared.offset, *views, op.gated),
                self._stack_bias(op.gate_up_bias, up_parts, up),
                self._stack_bias(op.down_bias, down_parts, down),
                *(op.clamp or (0.0, 0.0)),
            )

        return emit

    def _attend(self, op: ops.Attend, width: int) -> Emit:
        cache, head_size = self.state.caches[op.cache], op.cache.head_size
        gqa_ratio = width // (op.cache.heads * head_size)
        shape = head_size, gqa_ratio, self._rows, op.cache.latent
        shared_bytes, scratch_bytes = _native.attention_sizes(*shape)
        self._need_scratch(scratch_bytes)
        shared = self._buffer(shared_bytes)

        def emit(program: Any, queries: Any, *views: Any) -> None:
            values = queries, views[0] if len(views) > 1 else _native.View(), views[-1]
            settings = op.scale, np.array(op.alibi_slopes, np.float32), self._share_pages
            bias = None
            kind = _native.AttentionKind["within_images" if op.within_images else op.kind]
            if op.bias:  # [head, distance]
                bias = self._sources[op.bias.table].to_float32()[list(op.bias.buckets)].T.ravel()
            sinks = self._floats(op.sinks) if op.sinks else None
            program.add_attend(cache, *settings, *values, shared.offset, kind, bias, sinks)

        return emit

    def _full_attention(self, op: ops.FullAttention, heads: int) -> Emit:
        shape, sequences = (heads, op.head_size), self._sequences
        shared = self._buffer(_native.full_attention_bytes(*shape, self._rows, sequences))
        return lambda p, *views: p.add_full_attention(
            *shape, op.scale, sequences, shared.offset, *views
        )

    def _convolution(self, op: ops.CausalConv, program: Any, *views: Any) -> None:
        state, taps = self.state.states[op.state], op.weight.shape[-1]
        by_tap = self._floats(op.weight).reshape(-1, taps).T.ravel()
        bias, silu = self._floats(op.bias), op.function == "silu"
        program.add_convolution(state, taps, by_tap, bias, silu, *views)

    def _selective_scan(self, op: ops.SelectiveScan, program: Any, *views: Any) -> None:
        state, (channels, size) = self.state.states[op.state], op.state.shape
        rates = np.zeros((whole_groups(channels), size), np.float32)
        rates[:channels] = self._decay_rates(op.a_log).reshape(channels, size)
        in_state_order = rates.reshape(-1, _native.CHANNEL_GROUP, size).swapaxes(1, 2).ravel()
        program.add_selective_scan(state, in_state_order, self._floats(op.skip), *views)

    def _mamba2_scan(self, op: ops.Mamba2Scan, program: Any, *views: Any) -> None:
        state = self.state.states[op.state]
        by_head = self._decay_rates(op.a_log), self._floats(op.skip), self._floats(op.dt_bias)
        program.add_mamba2_scan(state, op.groups, *by_head, *op.dt_limits, *views)

    def _gated_delta_rule(self, op: ops.GatedDeltaRule, program: Any, *views: Any) -> None:
        state, key_size = self.state.states[op.state], op.state.shape[1]
        by_head = self._decay_rates(op.a_log), self._floats(op.dt_bias)
        program.add_gated_delta_rule(state, key_size, op.tiled, *by_head, *views)

    def _decay_rates(self, a_log: Weight) -> Floats:
        return -np.exp(self._floats(a_log))


def _in_place(graph: Graph) -> set[Node]:
    """The nodes that put image features into their input, so that text costs them no copy."""
    producers, consumers = graph.producers(), graph.consumers()
    return {
        node
        for node in graph.nodes
        if isinstance(node.op, ops.ImageFeatures) and consumers[node.inputs[0]] == [node]
        if not isinstance(producers[node.inputs[0]].op, ops.Slice)
    }


def _concat(out: _Location, left_width: int, program: Any, left: Any, right: Any, _: Any) -> None:
    program.add_elementwise(left, out.view(0, left_width))
    program.add_elementwise(right, out.view(left_width, out.value.width - left_width))


def _function(name: ops.ActivationName | None) -> Any:
    return _native.Function[name or "identity"]
