"""Self-speculative decoding: a second graph, "self", runs the model on 4-bit copies of its weights.

It shares the embedding, the vectors, the KV cache and the recurrent state with the main graph.
"""

from dataclasses import replace
from math import prod

from unpad.graph import Graph, Weight, ops
from unpad.graph.ir import Op
from unpad.models.model import Model

# A draft token reads about 4.5 bits of each weight, and a step of the model 12 or more.
RELATIVE_COST = 0.4
# In a smaller model, attention and the cost of a step outweigh the bytes that drafting saves.
_MIN_PARAMETERS = 500_000_000


def with_self_draft(model: Model) -> Model:
    sources, copies = dict(model.weights), dict[Weight, Weight]()

    def copy(weight: Weight, quant: str = "q4_0") -> Weight:
        if not sources[weight].is_quantisable:
            return weight
        copied = copies[weight] = replace(weight, name=f"self_draft.{weight.name}")
        sources[copied] = replace(sources[weight], weight=copied, quant=quant)
        return copied

    def quantised(op: Op) -> Op:
        if isinstance(op, ops.Experts):
            return replace(op, gate_up=copy(op.gate_up), down=copy(op.down))
        if isinstance(op, ops.LMHead):  # in four bits, its error equals that of all the layers
            return replace(op, weight=copy(op.weight, "q5_0"))
        return replace(op, weight=copy(op.weight)) if isinstance(op, ops.Linear) else op

    graph = Graph(tuple(replace(node, op=quantised(node.op)) for node in model.graph.nodes))
    adapters = tuple(adapter.also_for(copies) for adapter in model.adapters)
    graphs = {**model.graphs, "self": graph}
    return replace(model, graphs=graphs, weights=sources, adapters=adapters)


def copied_parameters(model: Model, dtypes: tuple[str, ...]) -> int:
    """How many of the linear layers' weights can be quantised, and are stored in these types."""
    linears = (
        node.op for node in model.graph.nodes if isinstance(node.op, ops.Linear | ops.Experts)
    )
    sources = (model.weights[weight] for op in linears for weight in op.find(Weight))
    return sum(prod(it.weight.shape) for it in sources if it.is_quantisable and it.dtype in dtypes)


def is_likely_to_pay(model: Model) -> bool:
    """Not with experts: each row of a verification step reads more of them."""
    dense = not any(isinstance(node.op, ops.Experts) for node in model.graph.nodes)
    return dense and copied_parameters(model, ("f32", "f16", "bf16")) >= _MIN_PARAMETERS
