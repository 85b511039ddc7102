from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unpad.graph import Builder, Rows, ops, passes
from unpad.graph.arena import ALIGNMENT, Buffer, lay_out, lay_out_by_size
from unpad.models.config import Config
from unpad.models.families import llama

CONFIG = Config(
    dict(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=2,
    )
)


def optimised(graph, merge_key=lambda weight: None):
    return passes.optimise({"main": graph}, merge_key)["main"]


def test_a_block_becomes_four_projections_and_attention():
    graph = optimised(llama.build(CONFIG))
    block = [node.op for node in graph.nodes if node.scope.startswith("model.layers.1")]
    kinds = Counter(type(op) for op in block if not isinstance(op, ops.Slice))
    assert kinds == {ops.Projection: 4, ops.WriteCache: 1, ops.Attend: 1}


def test_the_last_block_computes_only_keys_and_values_for_every_row():
    graph = optimised(llama.build(CONFIG))
    on_all_rows = [
        linear.weight.name.split(".")[-2]
        for node in graph.nodes
        if node.scope.startswith("model.layers.2") and isinstance(node.op, ops.Projection)
        for linear in node.op.linears
        if node.output.rows is Rows.TOKENS
    ]
    assert on_all_rows == ["k_proj", "v_proj"]


def test_matrices_of_different_types_are_not_merged():
    graph = optimised(llama.build(CONFIG), lambda w: "v_proj" in w.name or "up_proj" in w.name)
    block = [node.op for node in graph.nodes if node.scope.startswith("model.layers.0")]
    assert [len(op.linears) for op in block if isinstance(op, ops.Projection)] == [2, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("layout", [lay_out, lay_out_by_size])
@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_buffers_that_live_together_never_overlap(layout, shapes):
    buffers = [Buffer(83 * size, start, start + life) for size, start, life in shapes]
    total = layout(buffers)
    assert all(b.offset % ALIGNMENT == 0 and b.offset + b.size <= total for b in buffers)
    for a, b in combinations(buffers, 2):
        if a.first_use <= b.last_use and b.first_use <= a.last_use:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_laid_out_by_size_only_equal_buffers_share_space():
    buffers = [Buffer(size, time, time) for time, size in enumerate([64, 128, 64, 128])]
    assert lay_out_by_size(buffers) == 192
    assert [it.offset for it in buffers] == [0, 64, 0, 64]


def test_dead_buffers_are_reused():
    assert lay_out([Buffer(640, time, time + 1) for time in range(50)]) == 2 * 640


def test_a_named_output_is_not_fused_away_and_unused_nodes_are_dropped():
    g = Builder()
    g.output("before", x := g.linear("a", g.input("x", 8), 8))
    g.output("after", g.activation("relu", x))
    g.linear("unused", x, 8)
    graph = optimised(g.graph())
    kinds = [ops.Input, ops.Projection, ops.Output, ops.Activation, ops.Output]
    assert [type(node.op) for node in graph.nodes] == kinds
    assert {value.rows for value in graph.outputs.values()} == {Rows.OUTPUTS}


def test_matrices_that_two_graphs_share_are_merged_alike_in_both():
    def graph_of(names):
        g = Builder()
        x = g.input("x", 8)
        for name in names:
            g.output(name, g.linear(name, x, 8))
        return g.graph()

    graphs = passes.optimise({"a": graph_of("kv"), "b": graph_of("qkv")}, lambda w: None)
    merged = {
        name: [len(node.op.linears) for node in graph.nodes if isinstance(node.op, ops.Projection)]
        for name, graph in graphs.items()
    }
    assert merged == {"a": [2], "b": [1, 2]}
