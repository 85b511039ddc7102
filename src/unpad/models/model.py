"""A model as back ends take it: its graphs, and where each weight is read from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from unpad.checkpoint.repacking import Conversion
from unpad.errors import UnsupportedError
from unpad.graph import Graph, Weight, ops
from unpad.graph.mtp import for_inference
from unpad.models.lora import Adapter
from unpad.models.pooling import PoolingHead
from unpad.models.weights import WeightSource

if TYPE_CHECKING:
    from unpad.models.vision import Vision


@dataclass(frozen=True)
class Model:
    config: Mapping[str, Any]  # as in a text model's config.json, for a GGUF file too
    # Unfused, and with dropout. "main" gives the model's results; any others share its weights,
    # KV cache and recurrent state by name.
    graphs: Mapping[str, Graph]
    weights: Mapping[Weight, WeightSource]
    context: int
    pooling: PoolingHead | None = None  # if it embeds or reranks
    source_rows: int | None = None  # if every input of its encoder has the same length
    conversions: tuple[Conversion, ...] = ()  # of weights that are not stored in our types
    vision: "Vision | None" = None  # its vision tower
    # Why a checkpoint that is made for images has no `vision`, as a sentence.
    vision_fault: str | None = None
    adapters: tuple[Adapter, ...] = ()  # a batch chooses one for each sequence

    @property
    def graph(self) -> Graph:
        return self.graphs["main"]

    @property
    def vocab_size(self) -> int:
        if isinstance(head := self.graph.nodes[-1].op, ops.LMHead):
            return head.weight.outputs
        embeds = (node.op for node in self.graph.nodes if isinstance(node.op, ops.Embed))
        return next((op.table.outputs for op in embeds if op.index == "tokens"), 0)

    @property
    def encoder(self) -> str | None:
        """The name of the graph that takes each input whole, if there is one."""
        return next((name for name, it in self.graphs.items() if it.has_lifetime("step")), None)

    @property
    def calls(self) -> tuple[str, ...]:
        """The methods of LLM that it supports, without their async twins."""
        pooled = (self.pooling.call,) if self.pooling else ()
        if self.source_rows:
            return ("transcribe",)
        if not isinstance(self.graph.nodes[-1].op, ops.LMHead):
            return pooled
        scoring = () if self.encoder else ("score", "logits")
        return *pooled, "generate", "chat", "stream", "classify", *scoring

    def require_vision(self) -> "Vision":
        if self.vision is None:
            raise UnsupportedError(self.vision_fault or "this model takes no images, only text")
        return self.vision

    def main_only(self) -> "Model":
        weights = {weight: self.weights[weight] for weight in self.graph.find(Weight)}
        return replace(self, graphs={"main": self.graph}, weights=weights)

    def for_inference(self) -> "Model":
        """What a back end takes: graphs that can each be launched alone."""
        return replace(self, graphs=for_inference(self.graphs))
