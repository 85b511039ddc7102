"""A model as a straight list of coarse ops."""

from unpad.graph.builder import Builder
from unpad.graph.ir import Graph, KVCache, Node, RecurrentState, Rows, Value, Weight

__all__ = ["Builder", "Graph", "KVCache", "Node", "RecurrentState", "Rows", "Value", "Weight"]
