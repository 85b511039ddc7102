"""Parts that several architectures share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Builder, Graph, KVCache, Value, ops
from unpad.models.config import MAX_HEADS, Config, divide

# Takes its layer's scope and the normed input.
Block = Callable[[Builder, Value], Value]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_FUNCTIONS: dict[str, ops.ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def activation_function(
    c: Config, key: str = "hidden_act", default: str = "silu"
) -> ops.ActivationName:
    name = c.get(key, default)
    if not isinstance(name, str) or name not in _FUNCTIONS:
        raise UnsupportedError(f"{key} = {name!r:.80} is not supported")
    return _FUNCTIONS[name]


def epsilon(c: Config) -> float:
    return c.number("rms_norm_eps", 1e-6)


def embedding(c: Config) -> tuple[Builder, Value]:
    """Starts a graph. Returns the scope "model" and the tokens' embeddings."""
    g = Builder().scope("model")
    return g, g.embed("embed_tokens", c.size("vocab_size"), c.size("hidden_size"))


def layer(
    g: Builder,
    c: Config,
    x: Value,
    mixer: Block,
    mlp: Block,
    *,
    offset: float = 0.0,
    factor: float = 1.0,
) -> Value:
    """Two blocks, each with a norm before it, whose outputs times `factor` join the residual."""
    for norm, block in (("input_layernorm", mixer), ("post_attention_layernorm", mlp)):
        x = g.add(x, g.scale(block(g, g.rms_norm(norm, x, epsilon(c), offset=offset)), factor))
    return x


def head(
    g: Builder, c: Config, x: Value, *, offset: float = 0.0, cap: float | None = None
) -> Graph:
    """The final norm and the LM head."""
    return logits(g, c, g.rms_norm("norm", x, epsilon(c), offset=offset), cap)


def logits(g: Builder, c: Config, x: Value, cap: float | None = None) -> Graph:
    tied = c.flag("tie_word_embeddings", False)
    return Builder(nodes=g.nodes).head("lm_head", x, c.size("vocab_size"), tied=tied, cap=cap)


def layer_types(c: Config, other: str, period: int) -> list[str]:
    """The config's list, or else full attention in every `period`-th layer."""
    count = c.layers("num_hidden_layers")
    if c.get("layer_types") is not None:
        return c.choices("layer_types", count, (FULL, other))
    return [other if (index + 1) % period else FULL for index in range(count)]


def window(c: Config) -> int | None:
    """None also for a window that no sequence can outgrow, as in Phi-4-mini's config."""
    size = c.count("sliding_window", most=2**31 - 1)
    return size if 0 < size < c.context else None


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, c: Config) -> "Heads":
        queries = c.size("num_attention_heads", most=MAX_HEADS)
        keys = c.size("num_key_value_heads", queries)
        divide(queries, keys, "num_key_value_heads and num_attention_heads")
        size = c.size("head_dim", c.size("hidden_size") // queries, most=MAX_HEADS)
        return cls(queries, keys, size)


@dataclass(frozen=True)
class Attention:
    """Llama's attention, and the ways in which its relatives differ. A Block."""

    heads: Heads
    angles: Value | None
    dropout: float
    bias: bool = False
    output_bias: bool = False
    window: int | None = None
    scale: float | None = None  # None for 1 / sqrt(head size)
    norm_eps: float | None = None  # with it, the queries and keys are normed
    norm: Literal["head", "unweighted head", "whole"] = "head"
    norm_offset: float = 0.0
    gated: bool = False  # q_proj also makes a gate for each head's output
    query_angles: Value | None = None  # for the queries, in place of `angles`
    sinks: bool = False
    names: Mapping[str, str] = field(default_factory=dict)  # of modules, where they are not Llama's

    @classmethod
    def of(cls, c: Config, heads: Heads, angles: Value | None) -> "Attention":
        bias = c.flag("attention_bias", False)
        return cls(heads, angles, c.rate("attention_dropout"), bias, bias)

    def __call__(self, g: Builder, x: Value) -> Value:
        g, heads = g.scope(self._name("self_attn")), self.heads
        queries = self.project(g, "q_proj", x, heads.queries * (1 + self.gated))
        keys, values = (self.project(g, name, x, heads.keys) for name in ("k_proj", "v_proj"))
        if self.gated:
            queries, gate = g.split_heads(queries, heads.size, 2)
        mixed = self.read(g, queries, self.write(g, keys, values))
        return self.output(g, g.gate("sigmoid", gate, mixed) if self.gated else mixed, x.width)

    def project(self, g: Builder, name: str, x: Value, heads: int) -> Value:
        return g.linear(name, x, heads * self.heads.size, bias=self.bias)

    def write(self, g: Builder, keys: Value, values: Value) -> KVCache:
        keys = self._norm_and_rope(g, "k_norm", keys, self.angles)
        return g.write_cache(keys, values, self.heads.size, self.window)

    def read(self, g: Builder, queries: Value, cache: KVCache) -> Value:
        queries = self._norm_and_rope(g, "q_norm", queries, self.query_angles or self.angles)
        scale, sinks = self.scale or self.heads.size**-0.5, "sinks" if self.sinks else None
        return g.attend(queries, cache, scale, dropout=self.dropout, sinks=sinks)

    def output(self, g: Builder, mixed: Value, width: int) -> Value:
        return g.linear(self._name("o_proj"), mixed, width, bias=self.output_bias)

    def _norm_and_rope(self, g: Builder, norm: str, x: Value, angles: Value | None) -> Value:
        if self.norm_eps and self.norm == "whole":
            x = g.rms_norm(self._name(norm), x, self.norm_eps, offset=self.norm_offset)
        elif self.norm_eps:
            name = self._name(norm) if self.norm == "head" else None
            x = g.head_norm(name, x, self.norm_eps, self.heads.size, offset=self.norm_offset)
        return g.rope(x, angles, self.heads.size) if angles else x

    def _name(self, module: str) -> str:
        return self.names.get(module, module)


def gated_mlp(
    g: Builder,
    x: Value,
    width: int,
    function: ops.ActivationName,
    *,
    bias: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Value:
    gate, up = (g.linear(name, x, width, bias=bias) for name in names[:2])
    return g.linear(names[2], g.gate(function, gate, up), x.width, bias=bias)


def joined_mlp(
    g: Builder, x: Value, width: int, function: ops.ActivationName, names: tuple[str, str]
) -> Value:
    """A gated MLP whose gate and up rows are one matrix."""
    gate, up = g.split(g.linear(names[0], x, 2 * width), width, width)
    return g.linear(names[1], g.gate(function, gate, up), x.width)


def dense(c: Config, *, bias: bool = False) -> Block:
    width, function = c.size("intermediate_size"), activation_function(c)
    return lambda g, x: gated_mlp(g.scope("mlp"), x, width, function, bias=bias)


def expert_counts(c: Config, active_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many experts a layer has, and how many each token uses."""
    key = c.first_key("num_local_experts", "n_routed_experts", "num_experts")
    count = c.size(key, most=MAX_HEADS)
    return count, c.size(active_key, most=count)


def routed_experts(
    g: Builder, c: Config, x: Value, router: str, hidden: int, *, normalise: bool = True
) -> Value:
    routes = softmax_routes(g, c, x, router, normalise=normalise)
    return g.experts("experts", x, routes, expert_counts(c)[0], hidden, activation_function(c))


def softmax_routes(
    g: Builder, c: Config, x: Value, router: str, *, normalise: bool = True, bias: bool = False
) -> Value:
    count, active = expert_counts(c)
    scores = g.linear(router, x, count, bias=bias)
    balance = c.number("router_aux_loss_coef", 0.001, zero=True)
    return g.route(scores, active, normalise=normalise, balance=balance)


def sigmoid_routes(
    g: Builder,
    c: Config,
    x: Value,
    bias: str | None = "gate.e_score_correction_bias",
    eps: float = 1e-20,
) -> Value:
    """DeepSeek-V3's routing. A bias on the choice balances the experts, in place of a loss."""
    count, active = expert_counts(c)
    groups = c.size("n_group", 1, most=count)
    active_groups = c.size("topk_group", 1, most=groups)
    size = divide(count, groups, "n_group and the number of experts")
    if active_groups < groups and (size < 2 or active > size * active_groups):
        raise CheckpointError(
            f"config: n_group and topk_group: cannot choose {active} experts "
            f"from {active_groups} groups of {size}"
        )
    return g.route(
        g.linear("gate", x, count),
        active,
        normalise=c.flag("norm_topk_prob", True),
        function="sigmoid",
        bias=bias,
        groups=groups,
        active_groups=active_groups,
        factor=c.number("routed_scaling_factor", 1.0),
        eps=eps,
    )
