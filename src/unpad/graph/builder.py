"""Records a model's graph: a family's `build` function calls one method for each op."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from math import gcd
from typing import Literal

from unpad.graph import ops
from unpad.graph.ir import Graph, KVCache, Lifetime, Node, Op, RecurrentState, Value, Weight


@dataclass(frozen=True)
class Builder:
    """Appends nodes under a scope, which is a module's path in transformers' model."""

    path: str = ""
    nodes: list[Node] = field(default_factory=list)

    def scope(self, name: str) -> "Builder":
        return replace(self, path=self._child(name))

    def weight(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        return Weight(self._child(name), shape, transposed)

    def emit(self, op: Op, width: int, *inputs: Value) -> Value:
        output = Value(width)
        self.nodes.append(Node(op, inputs, output, self.path))
        return output

    def input(self, name: str, width: int) -> Value:
        """Reads `RaggedBatch.inputs[name]`."""
        if name in self.graph().inputs:
            raise ValueError(f"the graph already has an input {name!r}")
        return self.emit(ops.Input(name), width)

    def output(self, name: str, x: Value) -> None:
        """Returns x's output rows as `StepOutput.outputs[name]`."""
        if name in self.graph().outputs:
            raise ValueError(f"the graph already has an output {name!r}")
        self.nodes.append(Node(ops.Output(name), (x,), None, self.path))

    def embed(
        self, name: str, entries: int, width: int, index: Literal["tokens", "positions"] = "tokens"
    ) -> Value:
        g = self.scope(name)
        return g.emit(ops.Embed(g.weight("weight", entries, width), index), width)

    def positions(self, name: str, count: int, width: int, offset: int = 0) -> Value:
        """Learned embeddings of `count` positions, which follow `offset` unused rows."""
        g = self.scope(name)
        table = g.weight("weight", offset + count, width)
        return g.emit(ops.Embed(table, "positions", offset), width)

    def linear(
        self, name: str, x: Value, width: int, *, bias: bool = False, transposed: bool = False
    ) -> Value:
        g = self.scope(name)
        shape = (x.width, width) if transposed else (width, x.width)
        weight = g.weight("weight", *shape, transposed=transposed)
        return g.emit(ops.Linear(weight, g.weight("bias", width) if bias else None), width, x)

    def convolve_window(self, name: str, x: Value, width: int, taps: int) -> Value:
        """One output of a Conv1d with a bias. x holds the window's `taps` inputs, side by side."""
        g = self.scope(name)
        weight = Weight(g._child("weight"), (width, x.width), taps=taps)
        return g.emit(ops.Linear(weight, g.weight("bias", width)), width, x)

    def rms_norm(
        self, name: str, x: Value, eps: float, *, group: int | None = None, offset: float = 0.0
    ) -> Value:
        g = self.scope(name)
        op = ops.Norm(g.weight("weight", x.width), eps, group or x.width, offset=offset)
        return g.emit(op, x.width, x)

    def head_norm(
        self, name: str | None, x: Value, eps: float, size: int, *, offset: float = 0.0
    ) -> Value:
        """An RMS norm of each head. The heads share one weight; there is none without a name."""
        g = self.scope(name) if name else self
        weight = g.weight("weight", size) if name else None
        return g.emit(ops.Norm(weight, eps, size, offset=offset), x.width, x)

    def layer_norm(self, name: str, x: Value, eps: float) -> Value:
        g = self.scope(name)
        weight, bias = g.weight("weight", x.width), g.weight("bias", x.width)
        return g.emit(ops.Norm(weight, eps, x.width, centred=True, bias=bias), x.width, x)

    def activation(self, function: ops.ActivationName, x: Value) -> Value:
        return self.emit(ops.Activation(function), x.width, x)

    def gate(self, function: ops.ActivationName, gate: Value, x: Value) -> Value:
        width = x.width if gate.width == 1 else _same_width(gate, x)
        return self.emit(ops.Gate(function), width, gate, x)

    def multiply(self, a: Value, b: Value) -> Value:
        return self.gate("identity", a, b)

    def add(self, a: Value, b: Value) -> Value:
        return self.emit(ops.Add(), _same_width(a, b), a, b)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.emit(ops.Scale(factor), x.width, x)

    def scale_by(self, name: str, x: Value) -> Value:
        weight = Weight(self._child(name), (1,), fixed=True)
        return self.emit(ops.Scale(1.0, weight), x.width, x)

    def clamp(self, low: str, high: str, x: Value) -> Value:
        limits = (Weight(self._child(name), (1,), fixed=True) for name in (low, high))
        return self.emit(ops.Clamp(*limits), x.width, x)

    def image_features(self, x: Value, slot: int = 0, *, add: bool = False) -> Value:
        return self.emit(ops.ImageFeatures(slot, add), x.width, x)

    def dropout(self, x: Value, rate: float) -> Value:
        return self.emit(ops.Dropout(rate), x.width, x) if rate else x

    def split(self, x: Value, *widths: int) -> list[Value]:
        if sum(widths) != x.width:
            raise ValueError(f"cannot split {x.width} columns into {widths}")
        return [self.columns(x, *edges) for edges in pairwise(accumulate(widths, initial=0))]

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return self.emit(ops.Slice(start, stop), stop - start, x)

    def split_heads(self, x: Value, size: int, parts: int) -> list[Value]:
        """Splits each head into `parts` slices of `size`. Value i holds every head's slice i."""
        return self.slice_heads(x, *[size] * parts)

    def slice_heads(self, x: Value, *sizes: int) -> list[Value]:
        """As `split_heads`, for slices of these sizes."""
        heads = x.width // sum(sizes)
        return [
            self.emit(ops.SliceHeads(start, stop, sum(sizes)), heads * (stop - start), x)
            for start, stop in pairwise(accumulate(sizes, initial=0))
        ]

    def concat(self, a: Value, b: Value) -> Value:
        return self.emit(ops.Concat(), a.width + b.width, a, b)

    def load_hidden(self, width: int) -> tuple[Value, KVCache]:
        """The previous position's hidden state, and its cache. `width` must be even."""
        # A row is stored as a key and a value. With a window of 2, older pages are freed.
        size = gcd(width // 2, 128)
        cache = KVCache(self.path, width // 2 // size, size, window=2)
        return self.emit(ops.LoadHidden(cache), width), cache

    def store_hidden(self, x: Value, cache: KVCache) -> None:
        self.nodes.append(Node(ops.StoreHidden(cache), (x,), None, self.path))

    def rotary_angles(
        self,
        frequencies: Sequence[float],
        scale: float = 1.0,
        temperature: tuple[float, int] | None = None,
        axes: Sequence[int] = (),
    ) -> Value:
        op = ops.RotaryAngles(tuple(frequencies), scale, temperature, tuple(axes))
        return self.emit(op, 2 * len(frequencies))

    def rope(
        self, x: Value, angles: Value, head_size: int, *, start: int = 0, interleaved: bool = False
    ) -> Value:
        return self.emit(ops.Rope(head_size, start, interleaved), x.width, x, angles)

    def write_cache(
        self,
        keys: Value,
        values: Value,
        head_size: int,
        window: int | None = None,
        lifetime: Lifetime = "sequence",
    ) -> KVCache:
        # Layers take turns with a cache that lasts one step, so it stays in the CPU's cache.
        name = "" if lifetime == "step" else self.path
        cache = KVCache(name, _same_width(keys, values) // head_size, head_size, window, lifetime)
        self.nodes.append(Node(ops.WriteCache(cache), (keys, values), None, self.path))
        return cache

    def attend(
        self,
        queries: Value,
        cache: KVCache,
        scale: float,
        *,
        alibi_slopes: Sequence[float] = (),
        dropout: float = 0.0,
        kind: ops.AttentionKind = "causal",
        bias: ops.RelativeBias | None = None,
        sinks: str | None = None,
        within_images: bool = False,
    ) -> Value:
        if kind == "full" and cache.window:
            raise ValueError("full attention has no sliding window")
        heads = queries.width // cache.head_size
        weight = self.weight(sinks, heads) if sinks else None
        slopes = tuple(alibi_slopes)
        op = ops.Attend(cache, scale, slopes, dropout, kind, bias, weight, within_images)
        return self.emit(op, heads * cache.value_size, queries)

    def latent_attention(
        self,
        queries: Value,
        latent: Value,
        rotary_key: Value,
        angles: Value,
        *,
        heads: int,
        value_size: int,
        scale: float,
        interleaved: bool,
        split: bool = False,
        dropout: float = 0.0,
    ) -> Value:
        """DeepSeek's attention, up to `o_proj`. Only the latent and the rotary key are cached.

        Each query head ends in its rotary columns. `latent` is normed, and nothing is rotated yet.
        `kv_b_proj` is not applied to the latent: its key rows map the queries, and its value rows
        the result. With `split` they are two weights, as in GGUF files: `k_b_proj`, [heads, latent,
        key size less the rotary columns], and `v_b_proj`, [heads, value size, latent].
        """
        rank, rotary = latent.width, rotary_key.width
        plain = queries.width // heads - rotary
        if split:
            k_b = Weight(self._child("k_b_proj.weight"), (heads, rank, plain), stacked=True)
            v_b = Weight(self._child("v_b_proj.weight"), (heads, value_size, rank), stacked=True)
            to_latent = ops.HeadLinear(k_b, heads, 0, rank)
            to_values = ops.HeadLinear(v_b, heads, 0, value_size)
        else:
            both = self.weight("kv_b_proj.weight", heads * (plain + value_size), rank)
            to_latent = ops.HeadLinear(both, heads, 0, plain, transposed=True)
            to_values = ops.HeadLinear(both, heads, plain, plain + value_size)

        keys = self.concat(latent, self.rope(rotary_key, angles, rotary, interleaved=interleaved))
        cache = KVCache(self.path, 1, keys.width, latent=rank)
        values = self.columns(keys, 0, rank)
        self.nodes.append(Node(ops.WriteCache(cache), (keys, values), None, self.path))
        queries = self.rope(queries, angles, plain + rotary, start=plain, interleaved=interleaved)
        queries = self.emit(to_latent, heads * keys.width, queries)
        attended = self.attend(queries, cache, scale, dropout=dropout)
        return self.emit(to_values, heads * value_size, attended)

    def causal_conv(
        self,
        name: str,
        x: Value,
        taps: int,
        *,
        bias: bool,
        function: Literal["silu", "identity"] = "silu",
    ) -> Value:
        g = self.scope(name)
        op = ops.CausalConv(
            g.weight("weight", x.width, 1, taps),
            g.weight("bias", x.width) if bias else None,
            RecurrentState(g.path, (taps - 1, x.width)),
            function,
        )
        return g.emit(op, x.width, x)

    def selective_scan(self, x: Value, dt: Value, b: Value, c: Value) -> Value:
        shape = (_same_width(x, dt), _same_width(b, c))
        op = ops.SelectiveScan(
            self.weight("A_log", *shape),
            self.weight("D", x.width),
            RecurrentState(self.path, shape),
        )
        return self.emit(op, x.width, x, dt, b, c)

    def mamba2_scan(
        self, x: Value, dt: Value, b: Value, c: Value, groups: int, dt_limits: tuple[float, float]
    ) -> Value:
        heads = dt.width
        a_log, skip, dt_bias = (self.weight(name, heads) for name in ("A_log", "D", "dt_bias"))
        state = RecurrentState(self.path, (heads, x.width // heads, _same_width(b, c) // groups))
        op = ops.Mamba2Scan(a_log, skip, dt_bias, dt_limits, groups, state)
        return self.emit(op, x.width, x, dt, b, c)

    def gated_delta_rule(
        self, q: Value, k: Value, v: Value, a: Value, b: Value, key_size: int, *, tiled: bool
    ) -> Value:
        heads = _same_width(a, b)
        state = RecurrentState(self.path, (heads, key_size, v.width // heads))
        op = ops.GatedDeltaRule(
            self.weight("A_log", heads), self.weight("dt_bias", heads), state, tiled
        )
        return self.emit(op, v.width, q, k, v, a, b)

    def route(
        self,
        scores: Value,
        active: int,
        *,
        normalise: bool,
        scale: str | None = None,
        balance: float = 0.0,
        function: Literal["softmax", "sigmoid"] = "softmax",
        bias: str | None = None,
        groups: int = 1,
        active_groups: int = 1,
        factor: float = 1.0,
        eps: float = 1e-20,
    ) -> Value:
        """`scale` and `bias` name weights under this scope. The bias is not trained."""
        count = scores.width
        if active_groups == groups:
            groups = active_groups = 1
        if function == "softmax" and (bias or groups > 1):
            raise ValueError("only sigmoid routing has a bias or groups")
        if groups > 1 and (count % groups or count < 2 * groups):
            raise ValueError(f"{count} experts do not form {groups} groups of two or more")
        if not 0 < active_groups <= groups or active > count // groups * active_groups:
            raise ValueError(
                f"cannot choose {active} of {count} experts from {active_groups} of {groups} groups"
            )
        op = ops.Route(
            active,
            normalise,
            self.weight(scale, count) if scale else None,
            balance,
            function,
            Weight(self._child(bias), (count,), fixed=True) if bias else None,
            groups,
            active_groups,
            factor,
            eps,
        )
        return self.emit(op, 2 * active, scores)

    def experts(
        self,
        name: str,
        x: Value,
        routes: Value,
        count: int,
        hidden: int,
        function: ops.ActivationName,
        *,
        gated: bool = True,
        interleaved: bool = False,
        transposed: bool = False,
        bias: bool = False,
        clamp: tuple[float, float] | None = None,
    ) -> Value:
        """The weights are `gate_up_proj`, or `up_proj`, and `down_proj`. Biases add `_bias`."""
        if not gated and (interleaved or clamp):
            raise ValueError("only gated experts are interleaved or clamped")
        g = self.scope(name)

        def stacked(leaf: str, outputs: int, inputs: int) -> tuple[Weight, Weight | None]:
            shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
            matrices = Weight(g._child(leaf), shape, transposed, stacked=True)
            return matrices, g.weight(f"{leaf}_bias", count, outputs) if bias else None

        up, up_bias = stacked("gate_up_proj" if gated else "up_proj", hidden << gated, x.width)
        down, down_bias = stacked("down_proj", x.width, hidden)
        op = ops.Experts(up, down, function, gated, interleaved, up_bias, down_bias, clamp)
        return g.emit(op, x.width, x, routes)

    def head(
        self,
        name: str,
        x: Value,
        vocab_size: int,
        *,
        tied: bool,
        cap: float | None = None,
        bias: Weight | None = None,
    ) -> Graph:
        """Ends the graph with an LM head. A tied one reuses the first token embedding."""
        g = self.scope(name)
        weight = g.weight("weight", vocab_size, x.width)
        if tied:
            embeds = (node.op for node in self.nodes if isinstance(node.op, ops.Embed))
            weight = next(op.table for op in embeds if op.index == "tokens")
        g.emit(ops.LMHead(weight, cap, bias), vocab_size, x)
        return self.graph()

    def graph(self) -> Graph:
        """The nodes so far. A graph without an LM head ends with this."""
        return Graph(tuple(self.nodes))

    def _child(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


def _same_width(a: Value, b: Value) -> int:
    if a.width != b.width:
        raise ValueError(f"widths {a.width} and {b.width} differ")
    return a.width
