"""The ops of a graph. Docstrings read (inputs) -> output; nn/reference.py has the definitions."""

from dataclasses import dataclass
from typing import Literal

from unpad.graph.ir import Input as Input
from unpad.graph.ir import KVCache, Op, RecurrentState, Weight
from unpad.graph.ir import Output as Output

# "relu2" is the square of ReLU.
ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity"]


@dataclass(frozen=True)
class Embed(Op):
    """() -> the table's row for each token id or position."""

    table: Weight
    index: Literal["tokens", "positions"] = "tokens"
    offset: int = 0  # the row of position 0


@dataclass(frozen=True)
class ImageFeatures(Op):
    """(x) -> x, with the batch's image rows replaced by their features, or added to if `add`.

    The features have several slots as wide as x, if later layers take some too.
    """

    slot: int = 0
    add: bool = False


@dataclass(frozen=True)
class Linear(Op):
    """(x) -> x W' + b."""

    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class HeadLinear(Op):
    """(x) -> each head of x times a matrix of its own, side by side.

    Read as [heads, rows, columns], the weight gives head h the matrix W = weight[h, start:stop].
    The result is x W', or x W if `transposed`. A head may have more columns than W takes: the
    rest follow the head's result, unchanged.
    """

    weight: Weight  # [heads * rows, columns], or stacked: [heads, rows, columns]
    heads: int
    start: int
    stop: int
    transposed: bool = False

    @property
    def inputs(self) -> int:
        return self.stop - self.start if self.transposed else self.weight.inputs

    @property
    def outputs(self) -> int:
        return self.weight.inputs if self.transposed else self.stop - self.start


@dataclass(frozen=True)
class Norm(Op):
    """(x) -> RMS norm, or layer norm if `centred`, over each `group` columns.

    The weight covers one group or the whole row, and scales by `offset + weight`.
    """

    weight: Weight | None
    eps: float
    group: int
    centred: bool = False
    bias: Weight | None = None
    offset: float = 0.0

    def init(self) -> dict[Weight, float]:
        return {self.weight: 1 - self.offset} if self.weight else {}


@dataclass(frozen=True)
class Activation(Op):
    """(x) -> function(x)."""

    function: ActivationName


@dataclass(frozen=True)
class Gate(Op):
    """(gate, x) -> function(gate) * x. The gate is as wide as x, or one column for all of it."""

    function: ActivationName


@dataclass(frozen=True)
class Add(Op):
    """(a, b) -> a + b."""


@dataclass(frozen=True)
class Scale(Op):
    """(x) -> factor * x, times the scalar weight if there is one."""

    factor: float
    weight: Weight | None = None

    def init(self) -> dict[Weight, float]:
        return {self.weight: 1} if self.weight else {}


@dataclass(frozen=True)
class Clamp(Op):
    """(x) -> x, limited to the range between two scalar weights."""

    low: Weight
    high: Weight


@dataclass(frozen=True)
class Slice(Op):
    """(x) -> x[:, start:stop], without a copy."""

    start: int
    stop: int


@dataclass(frozen=True)
class SliceHeads(Op):
    """(x) -> columns start to stop of each head of x, side by side."""

    start: int
    stop: int
    head_size: int


@dataclass(frozen=True)
class Concat(Op):
    """(a, b) -> the columns of a, then those of b."""


@dataclass(frozen=True)
class Dropout(Op):
    """(x) -> x, except in training."""

    rate: float


@dataclass(frozen=True)
class RotaryAngles(Op):
    """() -> scale * (cosines, then sines) of position x frequency. Computed at each step.

    With a `temperature` of (beta, period), the scale is also multiplied by
    1 + beta log(1 + position // period), and so is whatever the angles rotate.

    With `axes` (M-RoPE), each frequency takes that one of the row's three rotary positions.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    temperature: tuple[float, int] | None = None
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rope(Op):
    """(x, angles) -> x with columns i and i + n of each head rotated, for n frequencies.

    Columns are counted from the head's column `start`. If `interleaved`, the pairs are columns
    2i and 2i + 1, and stay there. Passes fuse only a rotation that has neither option.
    """

    head_size: int
    start: int = 0
    interleaved: bool = False


@dataclass(frozen=True)
class WriteCache(Op):
    """(keys, values) -> nothing. Once fused, (keys, values, angles) rotates the keys first.

    For a latent cache, `values` is a slice of `keys`, and only the keys are stored.
    """

    cache: KVCache


@dataclass(frozen=True)
class RelativeBias(Op):
    """A part of Attend: a learned term of each score, by the key's position minus the query's.

    `buckets` has the table's row for each distance from -n to n. Longer ones count as -n or n.
    """

    table: Weight  # [buckets, query heads]
    buckets: tuple[int, ...]


AttentionKind = Literal["causal", "full", "cross"]


@dataclass(frozen=True)
class Attend(Op):
    """(queries) -> attention within each sequence, over the cache's window.

    "full" attention sees the whole sequence, so its prefill cannot be chunked. "cross" attention
    sees all of the sequence's source. Once fused, (queries, angles) rotates the queries first.
    Each head of the result has the cache's `value_size`. A head's sink is one more score in its
    softmax, not multiplied by `scale`, whose value is zero. With `within_images`, an image row of
    causal attention also sees the later rows of its picture.
    """

    cache: KVCache
    scale: float
    alibi_slopes: tuple[float, ...] = ()  # per query head
    dropout: float = 0.0  # in training only
    kind: AttentionKind = "causal"
    bias: RelativeBias | None = None
    sinks: Weight | None = None  # [query heads]
    within_images: bool = False


@dataclass(frozen=True)
class StoreHidden(Op):
    """(x) -> nothing. Stores each row in a KV cache: one half as the key, one as the value."""

    cache: KVCache


@dataclass(frozen=True)
class LoadHidden(Op):
    """() -> the row that StoreHidden stored at the previous position; zeros at position 0."""

    cache: KVCache


@dataclass(frozen=True)
class CausalConv(Op):
    """(x) -> the function of each column's convolution over its own sequence.

    The weight is [columns, 1, taps], and the state the last taps - 1 inputs.
    """

    weight: Weight
    bias: Weight | None
    state: RecurrentState
    function: Literal["silu", "identity"] = "silu"


@dataclass(frozen=True)
class SelectiveScan(Op):
    """(x, dt, B, C) -> Mamba's scan. The state h is [columns, size].

    With d = softplus(dt): h = exp(-d exp(a_log)) h + d x B, and y = h C + skip x.
    """

    a_log: Weight  # [columns, size]
    skip: Weight  # [columns]
    state: RecurrentState


@dataclass(frozen=True)
class Mamba2Scan(Op):
    """(x, dt, B, C) -> Mamba-2's scan. The state is [heads, head size, size].

    As SelectiveScan, but with one dt, a_log and skip per head, B and C per group of heads, and
    d = clamp(softplus(dt + dt_bias), *dt_limits).
    """

    a_log: Weight
    skip: Weight
    dt_bias: Weight
    dt_limits: tuple[float, float]
    groups: int
    state: RecurrentState


@dataclass(frozen=True)
class GatedDeltaRule(Op):
    """(q, k, v, a, b) -> Gated DeltaNet's scan. The state S is [heads, key size, value size].

    a and b have a column for each head of v. q and k may have fewer heads, each shared by adjacent
    heads of v; with `tiled`, head h of v uses head h % key heads. Each head of q and k is divided
    by sqrt(its sum of squares + 1e-6), and q also by sqrt(key size). Then, row by row:
    S *= exp(-exp(a_log) softplus(a + dt_bias)); S += k' sigmoid(b) (v - k S); y = q S.
    """

    a_log: Weight  # [heads]
    dt_bias: Weight  # [heads]
    state: RecurrentState
    tiled: bool = False  # the order of the heads in a GGUF file


@dataclass(frozen=True)
class Route(Op):
    """(scores) -> the ids of each row's top `active` experts, then their shares, in float32.

    With "softmax", experts are ranked by score. Shares are the softmax of the scores, over the
    chosen experts only if `normalise`.

    With "sigmoid", they are ranked by sigmoid(score) + bias. They form `groups` runs of equal
    length, and only the `active_groups` whose two best experts have the highest sum are chosen
    from. Shares are sigmoid(score), divided if `normalise` by the chosen experts' sum + eps.

    Ids are in order of rank, and ties go to the lower id or group. Last, shares are multiplied by
    `factor` and by each expert's `scale`.
    """

    active: int
    normalise: bool
    scale: Weight | None = None  # [experts]
    balance: float = 0.0  # in training only: the weight of the load-balancing loss
    function: Literal["softmax", "sigmoid"] = "softmax"
    bias: Weight | None = None  # [experts]
    groups: int = 1
    active_groups: int = 1
    factor: float = 1.0
    eps: float = 1e-20

    def init(self) -> dict[Weight, float]:
        return {self.scale: 1} if self.scale else {}


@dataclass(frozen=True)
class Experts(Op):
    """(x, routes) -> down(function(gate x) * up x), summed over a row's experts by share.

    If not `gated`, an expert is down(function(up x)), and `gate_up` has only the up rows. With a
    `clamp` of (alpha, limit), down is given g sigmoid(alpha g) (u + 1), where g is gate x capped at
    limit, and u is up x clamped to [-limit, limit]. Each of the three maps may add a bias.
    """

    # Either may be `transposed`, which swaps the last two axes of its shape.
    gate_up: Weight  # [experts, 2 * hidden, width]: each expert's gate rows, then its up rows
    down: Weight  # [experts, width, hidden]
    function: ActivationName
    gated: bool = True
    interleaved: bool = False  # gate and up rows alternate, gate first, and so do their biases
    gate_up_bias: Weight | None = None  # [experts, 2 * hidden]
    down_bias: Weight | None = None  # [experts, width]
    clamp: tuple[float, float] | None = None
    # On the torch back end, up rows that cannot be stored with the gates. `gate_up` then has only
    # those, and there is no clamp and no bias for either.
    up: Weight | None = None

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return (self.gate_up, self.up, self.down) if self.up else (self.gate_up, self.down)

    @property
    def count(self) -> int:
        return self.down.shape[0]

    @property
    def width(self) -> int:
        return self.gate_up.inputs

    @property
    def hidden(self) -> int:
        return self.down.inputs

    def init(self) -> dict[Weight, float]:
        return {bias: 0 for bias in (self.gate_up_bias, self.down_bias) if bias}


@dataclass(frozen=True)
class LMHead(Op):
    """(x) -> logits. Back ends compute them a few rows at a time and sample them at once."""

    weight: Weight
    cap: float | None = None  # the logits become cap * tanh(logits / cap)
    bias: Weight | None = None


# Only passes create the ops below.


@dataclass(frozen=True)
class SelectRows(Op):
    """(x) -> the output rows of x."""


@dataclass(frozen=True)
class Projection(Op):
    """(x) or (x, residual) -> several linear maps of norm(x), side by side.

    With a function, the result is function(first) * second for two maps and function(first) for
    one. The residual is added last.
    """

    linears: tuple[Linear, ...]
    norm: Norm | None = None
    function: ActivationName | None = None
    in_place: bool = False  # the result may overwrite the residual

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(linear.weight for linear in self.linears)

    @property
    def gated(self) -> bool:
        return self.function is not None and len(self.linears) == 2


@dataclass(frozen=True)
class FullAttention(Op):
    """(queries, keys, values) -> an encoder's attention, without its KV cache."""

    head_size: int
    scale: float


Scan = SelectiveScan | Mamba2Scan | GatedDeltaRule


def writes_state(op: Op) -> bool:
    """Whether later tokens depend on the op, so that it must run on every row of a step."""
    return isinstance(op, WriteCache | StoreHidden) or any(op.find(RecurrentState))
