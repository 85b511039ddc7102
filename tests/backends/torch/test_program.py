"""Program on graphs with named inputs and outputs and no LM head."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.op_graphs import random_sources
from tests.support.reference import reference_outputs
from unpad.backends.torch.device import Device
from unpad.backends.torch.pools import Pools
from unpad.backends.torch.program import Program
from unpad.backends.torch.rank import choose_kernels
from unpad.backends.torch.steps import ragged_step
from unpad.backends.torch.weights import Weights
from unpad.graph import Builder, Graph, Node, ops
from unpad.graph.passes import fuse_epilogues, merge_linears
from unpad.graph.sharding import shard
from unpad.ragged import RaggedBatch
from unpad.state import StateStore
from unpad.state.pool import Pool


def encoder():
    g = Builder()
    x = g.emit(ops.Input("patches"), 16)
    q, k, v = (g.linear(name, x, 16) for name in "qkv")
    attend = ops.Attend(g.write_cache(k, v, 8), 8**-0.5, (0.1, 0.2), kind="full")
    first = g.add(x, g.linear("o", g.emit(attend, 16, q), 16))
    g.nodes.append(Node(ops.Output("first"), (first,), None))
    second = g.add(first, g.linear("mix", g.activation("relu", first), 16))
    return Graph((*g.nodes, Node(ops.Output("second"), (second,), None)))


def batch_of(lengths, output_rows=None):
    patches = np.random.default_rng(0).standard_normal((sum(lengths), 16), np.float32)
    batch = RaggedBatch.of([[0] * length for length in lengths], output_rows=output_rows)
    return replace(batch, inputs={"patches": patches})


def expected_outputs(graph, batch):
    weights = {w.name: torch.tensor(s.to_float32()) for w, s in random_sources(graph).items()}
    return reference_outputs(graph, weights, batch)


@pytest.mark.parametrize("output_rows", [None, [0, 70, 72], []])
def test_an_encoder_matches_the_reference(output_rows):
    graph, lengths, device = encoder(), (70, 3), Device(None, 1)
    batch = batch_of(lengths, output_rows)
    store = StateStore([Pool(8, 1)], (None,), None)
    states = [store.new() for _ in lengths]
    for state, length in zip(states, lengths, strict=True):
        store.reserve(state, length)
    fused = fuse_epilogues(merge_linears(graph, lambda weight: None))
    weights = Weights(random_sources(graph), {}, device, torch.float32, random=False)
    pools = Pools(fused, [8], 0, {"sequence": torch.float32}, device.place)
    program = Program(fused, weights, pools, choose_kernels(device), None, device.place)
    patches = torch.tensor(batch.inputs["patches"])
    step = replace(ragged_step(batch, store.map(states), device), inputs={"patches": patches})
    torch.testing.assert_close(program.run(step), expected_outputs(graph, batch))
    np.testing.assert_array_equal(patches, batch.inputs["patches"])


def test_full_attention_sees_later_rows_of_its_own_sequence_only():
    batch = batch_of((4, 3))
    before = expected_outputs(encoder(), batch)["first"]
    batch.inputs["patches"][3] += 1
    changed = (expected_outputs(encoder(), batch)["first"] != before).any(1)
    assert changed.tolist() == [True] * 4 + [False] * 3


def test_every_rank_has_the_whole_of_each_input_and_output():
    nodes = shard(encoder(), 1, 2).graph.nodes
    assert [node.output.width for node in nodes if isinstance(node.op, ops.Input)] == [16]
    assert [node.inputs[0].width for node in nodes if isinstance(node.op, ops.Output)] == [16, 16]
