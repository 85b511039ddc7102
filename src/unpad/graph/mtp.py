"""Joins a model's "main" graph to its multi-token-prediction head's "mtp" graph.

At position p the head takes token p and the model's hidden state at p - 1, and predicts token p + 1
without the model. So what it stores at p depends on no later token, and is forked, cached and
truncated like the model's own keys and values.

The "mtp" graph proposes draft tokens. It stores its hidden state in place of the model's, for the
next draft token to read. The step that verifies the draft overwrites all that it stored.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from unpad.graph import ops
from unpad.graph.ir import Graph, Node


def for_training(graphs: Mapping[str, Graph]) -> Graph:
    """One graph that ends in two LM heads, the model's and then the MTP head's, if there is one."""
    return Graph((*graphs["main"].nodes, *_on_main_hidden_state(graphs)))


def for_inference(graphs: Mapping[str, Graph]) -> dict[str, Graph]:
    """Extends the main graph, so that every step of the model also fills the head's KV cache.

    All of the head but its logits is added, since tensor parallelism shards a cache by the
    attention that reads it. `passes.drop_unused` then removes what follows the cache write.
    """
    *body, lm_head = graphs["main"].nodes
    return {**graphs, "main": Graph((*body, *_on_main_hidden_state(graphs)[:-1], lm_head))}


def relative_cost(graphs: Mapping[str, Graph]) -> float:
    """The cost of a draft token over that of a decode step, by the weights that each reads."""
    return _weights_read(graphs["mtp"]) / _weights_read(graphs["main"])


def _weights_read(graph: Graph) -> float:
    total = 0.0
    for node in graph.nodes:
        match op := node.op:
            case ops.Linear() | ops.LMHead():
                total += prod(op.weight.shape)
            case ops.Experts():
                total += node.inputs[1].width // 2 * (2 + op.gated) * op.width * op.hidden
            case ops.HeadLinear():
                total += op.heads * op.inputs * op.outputs
    return total


def _on_main_hidden_state(graphs: Mapping[str, Graph]) -> list[Node]:
    """The head's nodes, storing the model's hidden state instead of their own."""
    if "mtp" not in graphs:
        return []
    nodes, hidden = graphs["mtp"].nodes, graphs["main"].nodes[-1].inputs
    store = next(node for node in nodes if isinstance(node.op, ops.StoreHidden))
    return [replace(store, inputs=hidden), *(node for node in nodes if node is not store)]
