"""The layers that BART, Marian and Whisper share, under the names that transformers gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from unpad.graph import Builder, Graph, KVCache, Value
from unpad.models import blocks
from unpad.models.config import MAX_HEADS, Config, divide

EPSILON = 1e-5

Side = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Layers:
    c: Config
    norm_first: bool = False  # the norm comes before each block, not after its residual
    key_bias: bool = True

    def encode(self, g: Builder, x: Value) -> Value:
        for index in range(self.c.layers("encoder_layers")):
            layer = g.scope(f"layers.{index}")
            x = self._mlp(layer, self._self_attention(layer, x, "encoder"), "encoder")
        return x

    def write_source(self, g: Builder, x: Value) -> Graph:
        """Ends the encoder's graph with the keys and values of every decoder layer."""
        for index in range(self.c.layers("decoder_layers")):
            layer = Builder(f"model.decoder.layers.{index}.encoder_attn", g.nodes)
            keys, values = self._keys_and_values(layer, x)
            layer.write_cache(keys, values, self._head_size(x, "decoder"), lifetime="source")
        return g.graph()

    def decode(self, g: Builder, x: Value) -> Value:
        for index in range(self.c.layers("decoder_layers")):
            layer = g.scope(f"layers.{index}")
            x = self._cross_attention(layer, self._self_attention(layer, x, "decoder"))
            x = self._mlp(layer, x, "decoder")
        return x

    def _self_attention(self, layer: Builder, x: Value, side: Side) -> Value:
        g, size = layer.scope("self_attn"), self._head_size(x, side)

        def block(h: Value) -> Value:
            q, (k, v) = g.linear("q_proj", h, h.width, bias=True), self._keys_and_values(g, h)
            cache = g.write_cache(k, v, size, lifetime="step" if side == "encoder" else "sequence")
            mixed = g.attend(q, cache, size**-0.5, kind="full" if side == "encoder" else "causal")
            return g.linear("out_proj", mixed, h.width, bias=True)

        return self._residual(layer, "self_attn_layer_norm", x, block)

    def _cross_attention(self, layer: Builder, x: Value) -> Value:
        g, size = layer.scope("encoder_attn"), self._head_size(x, "decoder")
        cache = KVCache(g.path, x.width // size, size, lifetime="source")

        def block(h: Value) -> Value:
            q = g.linear("q_proj", h, h.width, bias=True)
            mixed = g.attend(q, cache, size**-0.5, kind="cross")
            return g.linear("out_proj", mixed, h.width, bias=True)

        return self._residual(layer, "encoder_attn_layer_norm", x, block)

    def _mlp(self, g: Builder, x: Value, side: Side) -> Value:
        function = blocks.activation_function(self.c, "activation_function", "gelu")

        def block(h: Value) -> Value:
            h = g.linear("fc1", h, self.c.size(f"{side}_ffn_dim"), bias=True)
            return g.linear("fc2", g.activation(function, h), x.width, bias=True)

        return self._residual(g, "final_layer_norm", x, block)

    def _residual(self, g: Builder, norm: str, x: Value, block: Callable[[Value], Value]) -> Value:
        if self.norm_first:
            return g.add(x, block(g.layer_norm(norm, x, EPSILON)))
        return g.layer_norm(norm, g.add(x, block(x)), EPSILON)

    def _keys_and_values(self, g: Builder, x: Value) -> tuple[Value, Value]:
        keys = g.linear("k_proj", x, x.width, bias=self.key_bias)
        return keys, g.linear("v_proj", x, x.width, bias=True)

    def _head_size(self, x: Value, side: Side) -> int:
        key = f"{side}_attention_heads"
        return divide(x.width, self.c.size(key, most=MAX_HEADS), f"{key} and d_model")
