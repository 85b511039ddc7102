"""A model as a straight list of coarse ops."""

from unpad.graph.builder import Builder
from unpad.graph.structure import Cache, Graph, Node, Rows, State, Value, Weight

__all__ = ["Builder", "Cache", "Graph", "Node", "Rows", "State", "Value", "Weight"]
