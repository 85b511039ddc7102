"""A model of several graphs, with named inputs and outputs, runs through `launch` alone.

The example is a toy vision tower, whose features are added to the main graph's embeddings.
"""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.devices import GPU
from tests.support.op_graphs import VOCAB, mamba, random_sources
from tests.support.reference import reference_outputs
from unpad.backends.base import SampleParams
from unpad.config import EngineConfig
from unpad.frontend.devices import create_backend
from unpad.graph import Builder, Graph, passes
from unpad.models import Model
from unpad.ragged import RaggedBatch, StateMap, indices
from unpad.state import StateStore
from unpad.state.pool import Pool

PATCH, WIDTH, HEADS, HEAD_SIZE, LAYERS = 12, 48, 4, 8, 2
SLOPES = (0.0, 0.01, 0.1, 0.3)
LOGITS = SampleParams(keep_logits=True, target=0)
BACKENDS = {
    "native": {},
    "torch": {"backend": "torch"},
    "two ranks": {"tensor_parallel": 2},
    **({"cuda": {"device": "cuda"}} if GPU else {}),
}
each_backend = pytest.mark.parametrize("name", BACKENDS)
# The first is longer than one partition of the native kernel's keys.
PICTURES = [np.random.default_rng(n).standard_normal((n, PATCH), np.float32) for n in (300, 1, 37)]


def blocks(g, x, kind):
    for layer in (g.scope(f"layers.{index}") for index in range(LAYERS)):
        h = layer.layer_norm("norm", x, 1e-5)
        q, k, v = (layer.linear(name, h, HEADS * HEAD_SIZE) for name in "qkv")
        cache = layer.write_cache(k, v, HEAD_SIZE)
        h = layer.attend(q, cache, HEAD_SIZE**-0.5, alibi_slopes=SLOPES, kind=kind)
        x = layer.add(x, layer.linear("o", h, WIDTH))
        h = layer.activation("gelu", layer.linear("up", x, 64))
        x = layer.add(x, layer.linear("down", h, WIDTH))
    return x


def model_of(**graphs):
    return Model({}, graphs, random_sources(Graph.union(graphs.values())), 512)


def vision_language_model():
    vision, text = Builder("vision"), Builder("text")
    x = vision.linear("patch", vision.input("patches", PATCH), WIDTH)
    x = vision.add(x, vision.embed("position", 512, WIDTH, "positions"))
    vision.output("features", blocks(vision, x, "full"))
    x = text.add(text.embed("embed", VOCAB, WIDTH), text.input("image", WIDTH))
    text.output("hidden", x := blocks(text, x, "causal"))
    return model_of(main=text.head("head", x, VOCAB, tied=False), vision=vision.graph())


MODEL = vision_language_model()
WEIGHTS = {weight.name: torch.tensor(it.to_float32()) for weight, it in MODEL.weights.items()}


def plain_blocks(scope, x, causal):
    distance = (torch.arange(len(x))[:, None] - torch.arange(len(x))).float()
    bias = -torch.tensor(SLOPES)[:, None, None] * distance.abs()
    bias = bias.masked_fill(distance < 0, -torch.inf) if causal else bias
    for index in range(LAYERS):
        prefix = f"{scope}.layers.{index}."
        w = {name.removeprefix(prefix): values for name, values in WEIGHTS.items()}
        h = functional.layer_norm(x, (WIDTH,), w["norm.weight"], w["norm.bias"])
        qkv = ((h @ w[f"{name}.weight"].T).view(len(x), HEADS, -1) for name in "qkv")
        h = functional.scaled_dot_product_attention(*(it.transpose(0, 1) for it in qkv), bias)
        x = x + h.transpose(0, 1).flatten(1) @ w["o.weight"].T
        x = x + functional.gelu(x @ w["up.weight"].T) @ w["down.weight"].T
    return x


def plain_features(picture):
    x = torch.tensor(picture) @ WEIGHTS["vision.patch.weight"].T
    return plain_blocks("vision", x + WEIGHTS["vision.position.weight"][: len(x)], causal=False)


def plain_text(picture, tokens):
    """The hidden states and logits. The picture's features go to the first rows."""
    x = WEIGHTS["text.embed.weight"][tokens]
    x[: len(picture)] += plain_features(picture)
    hidden = plain_blocks("text", x, causal=True)
    return hidden, hidden @ WEIGHTS["text.head.weight"].T


class Runner:
    def __init__(self, backend):
        self.backend, footprint = backend, backend.footprint
        backend.load([64] * len(footprint.windows), 8, 512)
        slots = Pool(8, 1) if footprint.slot_bytes else None
        self.store = StateStore([Pool(64, 1) for _ in footprint.windows], footprint.windows, slots)

    def step(self, graph, sequences, states=None, output_rows=None, params=(), **inputs):
        states = states or [self.store.new() for _ in sequences]
        batch = RaggedBatch.of(sequences, [it.length for it in states], output_rows, inputs)
        for state, tokens in zip(states, sequences, strict=True):
            self.store.reserve(state, len(tokens))
        output = self.backend.launch(graph, batch, self.store.map(states), params)()
        for state, tokens in zip(states, sequences, strict=True):
            self.store.commit(state, len(tokens))
        return output

    def features(self, pictures, output_rows=None):
        rows, patches = [[0] * len(it) for it in pictures], np.concatenate(pictures)
        output = self.step("vision", rows, output_rows=output_rows, patches=patches)
        assert output.samples == []
        return output.outputs["features"]


@pytest.fixture
def running(ranks_as_threads):
    @contextmanager
    def run(name, model=MODEL, **options):
        plain = dict(device="cpu", dtype="float32", kv_dtype="float32", threads=1, memory=1 << 32)
        ranks_as_threads(model)
        config = EngineConfig(**plain | BACKENDS[name] | options)
        with closing(create_backend(model, config, "")) as backend:
            yield Runner(backend)

    return run


def test_a_graph_lists_its_inputs_and_outputs():
    vision = MODEL.graphs["vision"]
    assert {name: value.width for name, value in vision.inputs.items()} == {"patches": PATCH}
    assert {name: value.width for name, value in vision.outputs.items()} == {"features": WIDTH}


@each_backend
def test_the_towers_features_feed_the_main_graph(name, running):
    tokens = [np.random.default_rng(0).integers(VOCAB, size=len(it) + 4) for it in PICTURES]
    expected = [plain_text(*pair) for pair in zip(PICTURES, tokens, strict=True)]
    with running(name) as runner:
        features = runner.features(PICTURES)
        np.testing.assert_allclose(features, torch.cat([*map(plain_features, PICTURES)]), atol=1e-4)

        # Prefill takes each picture and three tokens of text, and then one token is decoded.
        each = np.split(features, np.cumsum([len(it) for it in PICTURES[:-1]]))
        image = np.concatenate([np.pad(it, ((0, 3), (0, 0))) for it in each])
        prompts, states = [it[:-1].tolist() for it in tokens], [runner.store.new() for _ in tokens]
        last_rows = np.cumsum([len(it) for it in prompts]) - 1
        prefill = runner.step("main", prompts, states, last_rows, [LOGITS] * 3, image=image)
        runner.features(PICTURES[2:])  # another graph's step in between changes nothing
        last, blank = [it[-1:].tolist() for it in tokens], np.zeros((3, WIDTH), np.float32)
        decode = runner.step("main", last, states, None, [LOGITS] * 3, image=blank)
    for row, output in ((-2, prefill), (-1, decode)):
        hidden, logits = ([it[row] for it in both] for both in zip(*expected, strict=True))
        np.testing.assert_allclose(output.outputs["hidden"], hidden, atol=1e-4)
        np.testing.assert_allclose([it.logits for it in output.samples], logits, atol=1e-4)


@each_backend
def test_only_the_output_rows_are_returned(name, running):
    with running(name) as runner:
        every = runner.features(PICTURES)
        for rows in ([0], [5, 299, 300, 301], []):
            np.testing.assert_allclose(runner.features(PICTURES, rows), every[rows], atol=1e-4)


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "q8_0"])
def test_a_picture_has_the_same_bits_alone_or_in_a_batch_on_any_threads(kv_dtype, running):
    with running("native", kv_dtype=kv_dtype) as runner:
        alone = np.concatenate([runner.features([picture]) for picture in PICTURES])
    with running("native", kv_dtype=kv_dtype, threads=3) as runner:
        assert np.array_equal(runner.features(PICTURES), alone)
        # With so few queries, the last layer's keys are split between the threads.
        assert np.array_equal(runner.features(PICTURES, [0, 301]), alone[[0, 301]])


@each_backend
def test_a_bad_batch_is_refused_and_the_back_end_goes_on(name, running):
    good, rows = PICTURES[2], [[0] * 37]
    with running(name) as runner:
        for inputs, message in [
            ({}, r"inputs are \['patches'\], not \[\]"),
            ({"patches": good, "image": good}, r"not \['patches', 'image'\]"),
            ({"patches": good[1:]}, r"'patches' must be a float32 \(37, 12\) array, not .*36"),
            ({"patches": good[:, 1:]}, r"not float32 \(37, 11\)"),
            ({"patches": good.astype(np.float64)}, "not float64"),
            ({"patches": good.tolist()}, "not list"),
        ]:
            with pytest.raises(ValueError, match=message):
                runner.step("vision", rows, **inputs)
        runner.step("vision", rows, states := [runner.store.new()], patches=good)
        with pytest.raises(ValueError, match="whole in one step"):
            runner.step("vision", rows, states, patches=good)

        strided = np.asfortranarray(good)
        strided.flags.writeable = False
        features = runner.step("vision", rows, patches=strided).outputs["features"]
        np.testing.assert_allclose(features, plain_features(good), atol=1e-4)


@each_backend
def test_a_second_graph_may_share_values_weights_and_recurrent_state(name, running):
    g = Builder()
    x = mamba(g, g.embed("embed", VOCAB, WIDTH))
    main = g.head("head", x, VOCAB, tied=False)
    other = Builder(nodes=list(main.nodes[:-1]))
    other.output("hidden", x)
    model = model_of(main=main, other=other.head("other_head", x, VOCAB, tied=False))
    weights = {weight.name: torch.tensor(it.to_float32()) for weight, it in model.weights.items()}
    expected = reference_outputs(model.graphs["other"], weights, RaggedBatch.of([[1, 2, 3, 4]]))
    with running(name, model) as runner, running("native", model.main_only()) as alone:
        runner.step("main", [[1, 2, 3]], states := [runner.store.new()], [])
        output = runner.step("other", [[4]], states, None, [LOGITS])
        assert runner.backend.footprint.slot_bytes <= alone.backend.footprint.slot_bytes
    np.testing.assert_allclose(output.samples[0].logits, expected["logits"][-1], atol=1e-4)
    np.testing.assert_allclose(output.outputs["hidden"], expected["hidden"][-1:], atol=1e-4)


def test_the_builder_refuses_a_name_twice_and_full_attention_in_a_window():
    g = Builder()
    g.output("y", x := g.input("x", 8))
    with pytest.raises(ValueError, match="already has an input 'x'"):
        g.input("x", 8)
    with pytest.raises(ValueError, match="already has an output 'y'"):
        g.output("y", x)
    with pytest.raises(ValueError, match="no sliding window"):
        g.attend(x, g.write_cache(x, x, 8, window=4), 1.0, kind="full")


def test_a_tower_with_rotary_angles_takes_the_fused_attention_beside_quantised_weights():
    g = Builder()
    x, angles = g.input("patches", 64), g.input("angles", 16)
    q, k, v = (g.linear(name, x, 64) for name in "qkv")
    cache = g.write_cache(g.rope(k, angles, 32), v, 32, lifetime="step")
    g.output("features", g.attend(g.rope(q, angles, 32), cache, 32**-0.5, kind="full"))
    model, generator = model_of(main=g.graph()), np.random.default_rng(0)
    turns = generator.uniform(0, 6, (90, 8)).astype(np.float32)
    inputs = {
        "patches": generator.standard_normal((90, 64), np.float32),
        "angles": np.hstack([np.cos(turns), np.sin(turns)]),
    }
    batch, results = RaggedBatch.of([[0] * 70, [0] * 20], inputs=inputs), []
    for options in ({"dtype": "float32"}, {"quant": "q8_0"}):
        config = EngineConfig(device="cpu", **options)
        with closing(create_backend(model, config, "toy")) as backend:
            backend.load([], 0, 512)
            step = backend.launch("main", batch, StateMap((), indices(()), indices(())), ())
            results.append(step().outputs["features"])
    np.testing.assert_allclose(*results, atol=0.05)
    fused = passes.fuse_full_attention(passes.optimise(model.graphs, id)["main"], 32)
    assert not fused.has_lifetime("step")
