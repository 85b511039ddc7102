"""Image rows in a language model: their features, M-RoPE, and full attention within a picture."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.backends.test_named_graphs import BACKENDS, LOGITS, Runner, model_of
from tests.support.op_graphs import VOCAB
from unpad.config import EngineConfig
from unpad.frontend.devices import create_backend
from unpad.graph import Builder
from unpad.ragged import ImageRows, RaggedBatch, indices

WIDTH, HEADS, SIZE, WINDOWS = 32, 2, 16, (None, 40)
FREQUENCIES, AXES = (1.0, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.001), (0, 1, 2, 0, 1, 2, 0, 0)


def build(sees):
    g = Builder()
    x = g.embed("embed", VOCAB, WIDTH)
    angles = g.rotary_angles(FREQUENCIES, axes=AXES if sees else ())
    for index, window in enumerate(WINDOWS):
        layer = g.scope(str(index))
        x = g.image_features(x, index, add=index > 0) if sees else x
        q, k, v = (layer.linear(name, x, WIDTH) for name in "qkv")
        cache = layer.write_cache(layer.rope(k, angles, SIZE), v, SIZE, window)
        h = layer.attend(layer.rope(q, angles, SIZE), cache, SIZE**-0.5, within_images=sees)
        x = layer.add(x, layer.linear("o", layer.clamp("low", "high", h), WIDTH))
    x = g.image_features(x, 2, add=True) if sees else x  # on the output rows alone
    model = model_of(main=g.head("head", x, VOCAB, tied=False))
    limits = {"low": np.float32([[-0.4]]), "high": np.float32([[0.3]])}
    for weight, source in model.weights.items():
        if (limit := limits.get(weight.name.rpartition(".")[2])) is not None:
            model.weights[weight] = replace(source, open=lambda x=limit: lambda *_: x.view("u1"))
    return model


MODEL = build(sees=True)
WEIGHTS = {weight.name: torch.tensor(it.to_float32()) for weight, it in MODEL.weights.items()}


class Prompt:
    def __init__(self, length, *pictures):
        generator = np.random.default_rng(length)
        self.tokens = generator.integers(VOCAB, size=length)
        self.rotary = generator.integers(50, size=(length, 3), dtype=np.int32)
        self.features = generator.standard_normal((length, 3 * WIDTH), np.float32)
        self.visible, self.is_image = np.arange(length, dtype=np.int32), np.zeros(length, bool)
        for start, stop in pictures:
            self.visible[start:stop], self.is_image[start:stop] = stop - 1, True

    def logits(self):
        is_image, at = torch.tensor(self.is_image)[:, None], torch.arange(len(self.tokens))
        first, *later = torch.tensor(self.features).chunk(3, 1)
        x = torch.where(is_image, first, WEIGHTS["embed.weight"][self.tokens])
        turn = torch.exp(1j * torch.tensor(self.rotary[:, AXES]) * torch.tensor(FREQUENCIES))
        for index, window in enumerate(WINDOWS):
            q, k, v = (x @ WEIGHTS[f"{index}.{name}.weight"].T for name in "qkv")
            q, k, v = (it.view(-1, HEADS, SIZE).transpose(0, 1) for it in (q, k, v))
            q, k = (torch.complex(*it.chunk(2, -1)) * turn for it in (q, k))
            q, k = (torch.cat([it.real, it.imag], -1) for it in (q, k))
            seen = (at <= torch.tensor(self.visible)[:, None]) & (
                at[:, None] - at < (window or 999)
            )
            h = functional.scaled_dot_product_attention(q, k, v, seen).transpose(0, 1).flatten(1)
            x = x + h.clamp(-0.4, 0.3) @ WEIGHTS[f"{index}.o.weight"].T + is_image * later[index]
        return (x @ WEIGHTS["head.weight"].T).numpy()


# One picture crosses a partition of the native kernel's keys, and one is longer than the window.
PROMPTS = [Prompt(300, (3, 30), (30, 100), (240, 290)), Prompt(9), Prompt(7, (1, 4))]


def batch_of(parts, every=1):
    """Each part is a prompt and a slice of it."""

    def joined(name):
        return np.concatenate([getattr(prompt, name)[part] for prompt, part in parts])

    rows = indices(np.flatnonzero(joined("is_image")))
    images = ImageRows(rows, joined("features")[rows], joined("visible")[rows])
    tokens, starts = [it.tokens[part].tolist() for it, part in parts], [it.start for _, it in parts]
    batch = RaggedBatch.of(tokens, starts, range(0, len(joined("tokens")), every))
    return replace(batch, images=images if len(rows) else None, rotary=joined("rotary"))


def run(runner, batch, states=None):
    lengths = np.diff(batch.offsets).tolist()
    states = states or [runner.store.new() for _ in lengths]
    for state, length in zip(states, lengths, strict=True):
        runner.store.reserve(state, length)
    params = [LOGITS] * len(batch.output_rows)
    samples = runner.backend.launch("main", batch, runner.store.map(states), params)().samples
    for state, length in zip(states, lengths, strict=True):
        runner.store.commit(state, length)
    return np.array([it.logits for it in samples])


def backend_of(model=MODEL, **options):
    plain = dict(device="cpu", dtype="float32", kv_dtype="float32", threads=1, memory=1 << 32)
    return closing(create_backend(model, EngineConfig(**plain | options), "toy"))


def check_prefill_and_decode(backend, prompts=PROMPTS):
    runner, expected = Runner(backend), [it.logits() for it in prompts]
    states = [runner.store.new() for _ in prompts]
    for part, every in ((slice(0, -1), 3), (slice(-1, None), 1)):
        parts = [(it, slice(*part.indices(len(it.tokens)))) for it in prompts]
        wanted = np.concatenate([it[part] for it in expected])[::every]
        np.testing.assert_allclose(run(runner, batch_of(parts, every), states), wanted, atol=2e-4)


@pytest.mark.parametrize("name", BACKENDS)
def test_image_rows_match_plain_torch(name, ranks_as_threads):
    ranks_as_threads(MODEL)
    with backend_of(**BACKENDS[name]) as backend:
        check_prefill_and_decode(backend)


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "q8_0"])
def test_the_same_bits_in_a_batch_or_in_chunks_between_pictures(kv_dtype):
    with backend_of(kv_dtype=kv_dtype, threads=3) as backend:
        runner = Runner(backend)
        whole = run(runner, batch_of([(it, slice(0, None)) for it in PROMPTS]))
        states, parts = [runner.store.new()], (slice(0, 30), slice(30, 240), slice(240, 300))
        chunks = [run(runner, batch_of([(PROMPTS[0], part)]), states) for part in parts]
    assert np.array_equal(np.concatenate(chunks), whole[:300])


@pytest.mark.parametrize("name", ["native", "torch"])
def test_text_has_the_bits_of_a_model_without_pictures(name):
    batch, results = RaggedBatch.of([range(20), range(3)]), []
    by_axis = replace(batch, rotary=batch.positions[:, None].repeat(3, 1))
    for model, it in ((build(sees=False), batch), (MODEL, batch), (MODEL, by_axis)):
        with backend_of(model, **BACKENDS[name]) as backend:
            results.append(run(Runner(backend), it))
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


def test_bad_image_rows_are_refused():
    good = batch_of([(PROMPTS[2], slice(0, 7))])
    rows, features = good.images.rows, good.images.features
    bad = [
        (replace(good, rotary=good.rotary[1:]), "three rotary positions"),
        (replace(good, rotary=good.rotary.ravel()), "three rotary positions"),
        (batch_of([(PROMPTS[2], slice(0, 3))]), "whole in one step"),
        (replace(good, images=ImageRows(rows + 5, features)), "outside the step"),
        (replace(good, images=ImageRows(rows, features[1:])), "wrong shape"),
        (replace(good, images=ImageRows(rows, features[:, 1:])), "wrong shape"),
        (replace(good, images=ImageRows(rows, None)), "not a matrix"),
        (replace(good, images=ImageRows(rows, features, rows[1:])), "last visible position"),
    ]
    with backend_of() as backend:
        runner = Runner(backend)
        for batch, message in bad:
            with pytest.raises(ValueError, match=message):
                run(runner, batch)
        np.testing.assert_allclose(run(runner, good), PROMPTS[2].logits(), atol=2e-4)
