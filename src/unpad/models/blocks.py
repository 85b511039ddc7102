"""Parts that several architectures share."""

from dataclasses import dataclass

from unpad.errors import UnsupportedError
from unpad.graph import Builder, Value, ops
from unpad.models.config import Config, divide

_FUNCTIONS: dict[str, ops.Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def activation_function(config: Config, key: str, default: str) -> ops.Function:
    name = config.get(key, default)
    if not isinstance(name, str) or name not in _FUNCTIONS:
        raise UnsupportedError(f"{key} = {name!r} is not supported")
    return _FUNCTIONS[name]


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, config: Config) -> "Heads":
        queries = config.size("num_attention_heads")
        keys = config.size("num_key_value_heads", queries)
        divide(queries, keys, "num_key_value_heads and num_attention_heads")
        return cls(queries, keys, config.size("head_dim", config.size("hidden_size") // queries))


def self_attention(
    g: Builder, x: Value, angles: Value, heads: Heads, *, bias: bool, dropout: float
) -> Value:
    queries = g.linear("q_proj", x, heads.queries * heads.size, bias=bias)
    keys = g.linear("k_proj", x, heads.keys * heads.size, bias=bias)
    values = g.linear("v_proj", x, heads.keys * heads.size, bias=bias)
    cache = g.write_cache(g.rope(keys, angles, heads.size), values, heads.size)
    mixed = g.attend(g.rope(queries, angles, heads.size), cache, heads.size**-0.5, dropout=dropout)
    return g.linear("o_proj", mixed, x.width, bias=bias)


def gated_mlp(g: Builder, x: Value, width: int, function: ops.Function, *, bias: bool) -> Value:
    gate = g.linear("gate_proj", x, width, bias=bias)
    up = g.linear("up_proj", x, width, bias=bias)
    return g.linear("down_proj", g.gate(function, gate, up), x.width, bias=bias)
