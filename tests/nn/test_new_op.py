"""A new op is a class and a reference kernel, and a family that uses it is one Architecture."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import unpad
from tests.support.batch_jobs import write_rows
from tests.support.reference import run_reference
from tests.training.setups import run, weights
from unpad.errors import UnsupportedError
from unpad.graph import Builder, RecurrentState, Weight
from unpad.graph.ir import Op
from unpad.graph.sharding import shard
from unpad.models.architecture import Architecture
from unpad.models.families import ARCHITECTURES
from unpad.nn.packed_reference import by_token, each_sequence
from unpad.nn.registry import kernel
from unpad.ragged import RaggedBatch

VOCAB, WIDTH = 12, 32


# What would go into graph/ops.py.
@dataclass(frozen=True)
class MovingAverage(Op):
    """(x) -> h, where h = sigmoid(keep) h + x for each token."""

    keep: Weight
    state: RecurrentState

    def init(self):
        return {self.keep: 2.0}


# What would go into nn/reference.py.
@kernel(MovingAverage, "reference")
def moving_average(op, ctx, x):
    keep, initial = ctx.weight(op.keep).sigmoid(), ctx.read_state(op.state)
    step = by_token(lambda h, x: (keep * h + x,) * 2)
    y, finals = each_sequence(step, op.state.shape, initial, ctx.offsets, x)
    ctx.write_state(op.state, finals)
    return y


# What would go into models/families/toy.py.
def build(config):
    g = Builder()
    x, layer = g.embed("embed", VOCAB, WIDTH), g.scope("layers.0")
    op = MovingAverage(layer.weight("keep", WIDTH), RecurrentState(layer.path, (WIDTH,)))
    mixed = layer.emit(op, WIDTH, layer.linear("in", x, WIDTH))
    x = g.add(x, layer.linear("out", mixed, WIDTH))
    return g.head("head", g.rms_norm("norm", x, 1e-5), VOCAB, tied=False)


TOY = Architecture(
    model_type="toy",
    class_name="ToyForCausalLM",
    build=build,
    context=lambda config: 64,
    gguf_types=(),
    config_from_gguf=dict,
    gguf_names={},
)
# The token after a 0 depends on the one before it, so only the new op can learn these.
SEQUENCES = [[1, 0, 2, 0, 3, 0, 4, 0, 5], [6, 0, 7, 0, 8]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", "vocab_size": VOCAB}))
    data = write_rows(folder / "ids.jsonl", [{"input_ids": ids} for ids in SEQUENCES])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "toy", TOY)
        run(folder / "config.json", data, folder / "out", steps=120, learning_rate=1e-2)
        yield folder / "out"


def test_its_weight_starts_where_it_says_and_is_trained(trained):
    keep = weights(trained)["layers.0.keep"]
    assert 0 < (keep - 2).abs().max() < 1.2  # no step moves it by more than the learning rate


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_torch_back_end_decodes_what_was_learnt(trained, dtype):
    prompts = [SEQUENCES[0][:3], SEQUENCES[1][:1], SEQUENCES[0][:5]]  # a fourth row is padding
    with unpad.LLM(trained, backend="torch", device="cpu", dtype=dtype, threads=1) as llm:
        found = [result.token_ids for result in llm.generate(prompts, max_new_tokens=4)]
    assert found == [SEQUENCES[0][3:7], SEQUENCES[1][1:], SEQUENCES[0][5:]]


def test_its_state_carries_over_between_prefill_chunks(trained):
    ids = SEQUENCES[0] * 4
    expected = run_reference(build(None), weights(trained), RaggedBatch.of([ids]))
    with unpad.LLM(trained, backend="torch", device="cpu", step_tokens=16, threads=1) as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, atol=1e-4)


def test_the_native_back_end_refuses_it(trained):
    with pytest.raises(UnsupportedError, match='no kernel for MovingAverage; use backend="torch"'):
        unpad.LLM(trained, backend="native")


def test_every_rank_computes_all_of_it():
    whole, ours = (
        next(node for node in graph.nodes if isinstance(node.op, MovingAverage))
        for graph in (build(None), shard(build(None), 1, 2).graph)
    )
    assert (ours.op, ours.inputs[0].width, ours.output.width) == (whole.op, WIDTH, WIDTH)
