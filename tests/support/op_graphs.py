"""Small graphs that between them hold every op, and a way to step one on the torch back end."""

from functools import partial

import numpy as np
import torch

from tests.support.engines import run_step
from tests.support.reference import run_reference
from unpad.backends.base import SampleParams
from unpad.backends.torch.backend import TorchBackend
from unpad.config import EngineConfig
from unpad.graph import Builder, Weight
from unpad.models import Model, WeightSource
from unpad.models.quantising import converted
from unpad.ragged import RaggedBatch
from unpad.state import StateStore
from unpad.state.pool import Pool

VOCAB = 50


def attention(g, x, *, heads=6, kv_heads=2, size=24, turned=8, window=None, alibi=False, **more):
    q, k, v = (
        g.linear(name, x, count * size)
        for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    )
    if turned:
        angles = g.rotary_angles([0.7**i for i in range(turned)], 1.1)
        q, k = g.rope(q, angles, size), g.rope(k, angles, size)
    cache = g.write_cache(k, v, size, window)
    slopes = [0.5 ** (i + 1) for i in range(heads)] if alibi else ()
    return g.linear("o", g.attend(q, cache, size**-0.5, alibi_slopes=slopes, **more), x.width)


def latent(g, x, *, heads=4, rank=20, plain=10, rotary=6, value=12, interleaved=True, split=False):
    q = g.linear(
        "q_b", g.rms_norm("q_norm", g.linear("q_a", x, 14), 1e-6), heads * (plain + rotary)
    )
    compressed, key = g.split(g.linear("kv_a", x, rank + rotary), rank, rotary)
    angles = g.rotary_angles([0.7**i for i in range(rotary // 2)], 1.1)
    options = dict(heads=heads, value_size=value, interleaved=interleaved, split=split)
    inputs = q, g.rms_norm("kv_norm", compressed, 1e-6), key, angles
    return g.linear("o", g.latent_attention(*inputs, scale=plain**-0.5, **options), x.width)


def short_conv(g, x):
    a, b, c = g.slice_heads(g.linear("in", x, 4 * 12), 3, 3, 6)
    h = g.causal_conv("conv", g.concat(a, b), 3, bias=False, function="identity")
    return g.linear("out", g.multiply(g.activation("relu2", c), h), x.width)


def norms_and_gates(g, x, *, hidden=40):
    h = g.rms_norm("norm", x, 1e-5, offset=1.0)
    gate, up = (g.linear(name, h, hidden, bias=True) for name in ("gate", "up"))
    x = g.add(x, g.linear("down", g.gate("silu", gate, up), x.width))
    h = g.activation("gelu", g.linear("fc", g.layer_norm("centred", x, 1e-5), 2 * hidden))
    a, b = g.split_heads(g.head_norm("heads", h, 1e-6, 10), 5, 2)
    h = g.linear("out", g.gate("gelu_tanh", a, g.activation("relu", b)), x.width, bias=True)
    return g.gate("sigmoid", g.linear("one", x, 1), g.scale_by("by", h))


def mamba(g, x, *, inner=40, size=6):
    h = g.causal_conv("conv", g.linear("in", x, inner), 4, bias=True)
    dt, b, c = g.split(g.linear("x", h, 3 + 2 * size), 3, size, size)
    return g.linear("out", g.selective_scan(h, g.linear("dt", dt, inner, bias=True), b, c), x.width)


def mamba2(g, x, *, heads=4, head_size=5, size=6):
    widths = heads * head_size, heads, 2 * size, 2 * size
    h = g.mamba2_scan(*g.split(g.linear("in", x, sum(widths)), *widths), 2, (0.3, 1.5))
    return g.linear("out", h, x.width)


def delta(g, x, *, heads=4, key_size=12, size=10, tiled=False):
    widths = 2 * key_size, 2 * key_size, heads * size, heads, heads
    h = g.gated_delta_rule(*g.split(g.linear("in", x, sum(widths)), *widths), key_size, tiled=tiled)
    return g.linear("out", h, x.width)


def experts(g, x, *, count=5, active=2, hidden=24, function="silu", routing=None, **options):
    routes = g.route(g.linear("router", x, count), active, **{"normalise": True, **(routing or {})})
    return g.experts("experts", x, routes, count, hidden, function, **options)


SIGMOID = dict(function="sigmoid", bias="router.correction", factor=2.5)
UNGATED = dict(function="relu2", gated=False)
CLAMPED = dict(interleaved=True, transposed=True, bias=True, clamp=(1.7, 0.8))

# Awkward sizes, small enough for Triton's interpreter.
SMALL = {
    "attention": attention,
    "window-alibi": partial(attention, heads=2, turned=0, window=5, alibi=True),
    "norms-and-gates": norms_and_gates,
    "mamba": mamba,
    "mamba2": mamba2,
    "delta": delta,
    "delta-tiled": partial(delta, tiled=True),
    "experts": experts,
    "experts-scaled": partial(experts, routing=dict(normalise=False, scale="scale")),
    "experts-grouped": partial(
        experts, count=9, active=4, routing=dict(SIGMOID, groups=3, active_groups=2, eps=0.1)
    ),
    "experts-ungated": partial(experts, routing=dict(SIGMOID, normalise=False), **UNGATED),
    "experts-clamped": partial(experts, **CLAMPED),
    "experts-biased": partial(experts, bias=True),
    "sinks": partial(attention, heads=4, sinks="sinks"),
    "latent": latent,
    "latent-split": partial(latent, heads=2, interleaved=False, split=True),
    "short-conv": short_conv,
}
# The sizes of published models.
LARGE = {
    "attention-128": partial(attention, heads=8, kv_heads=8, size=128, turned=64),
    "attention-80": partial(attention, heads=20, kv_heads=1, size=80, turned=0, alibi=True),
    "attention-256": partial(attention, heads=8, size=256, turned=32, window=100),
    "attention-512": partial(attention, heads=8, kv_heads=1, size=512, turned=256),
    "norms-and-gates-wide": partial(norms_and_gates, hidden=2560),
    "mamba-16": partial(mamba, inner=1536, size=16),
    "mamba2-128": partial(mamba2, heads=24, head_size=64, size=128),
    "delta-128": partial(delta, heads=16, key_size=128, size=128),
    "experts-128": partial(experts, count=128, active=8, hidden=192),
    "experts-256-grouped": partial(
        experts, count=256, active=8, routing=dict(SIGMOID, groups=8, active_groups=4), **UNGATED
    ),
    "experts-32-clamped": partial(experts, count=32, active=4, hidden=2880, **CLAMPED),
    "attention-64-sinks": partial(attention, heads=16, size=64, turned=32, sinks="sinks"),
    "latent-attention-20": partial(latent, heads=20, rank=512, plain=192, rotary=64, value=256),
    "latent-attention-128": partial(latent, heads=128, rank=512, plain=128, rotary=64, value=128),
}


def model_of(block, width=48):
    g = Builder()
    x = g.embed("embed", VOCAB, width)
    graph = g.head("head", g.add(x, block(g, x)), VOCAB, tied=False, cap=30.0)
    return Model({}, {"main": graph}, random_sources(graph), 4096)


def quantised(model, dtype):
    """Stores its matrices as Q8_0 or Q4_0, where their rows are whole blocks."""
    for weight, source in model.weights.items():
        if source.is_quantisable:
            blocks = converted(source, source.open()(0, source.rows), dtype)
            read = partial(lambda rows, start, stop: rows[start:stop], blocks)
            model.weights[weight] = WeightSource(weight, dtype, lambda read=read: read)
    return model


def random_sources(graph):
    generator = np.random.default_rng(0)

    def source(weight):
        spread = 1 if weight.name == "embed.weight" else weight.shape[-1] ** -0.5
        values = generator.standard_normal(weight.shape, np.float32) * np.float32(spread)
        values = np.ascontiguousarray(values.swapaxes(-1, -2) if weight.transposed else values)
        rows = values.reshape(weight.outputs if weight.is_matrix else 1, -1).view(np.uint8)
        return WeightSource(weight, "f32", lambda: lambda start, stop: rows[start:stop])

    return {weight: source(weight) for weight in graph.find(Weight)}


def run_steps(model, length, gpu=None, **options):
    """A prompt in two chunks beside two short ones, a fork, then decode with padding and alone.

    Returns the logits of some rows of each step, and the reference's.
    """
    options = {"dtype": "float32", "kv_dtype": "float32", "threads": 1, **options}
    config = EngineConfig(**options, step_tokens=length + 8, memory=1 << 32)
    backend = TorchBackend(model, config, "", gpu)
    footprint, pages = backend.footprint, length // 32 + 8
    backend.load([pages] * len(footprint.page_bytes), 8, length + 64)
    with backend.runner.device.active():
        pools = backend.runner.pools
        for pool in [*pools.states.values(), *(b for group in pools.blocks for b in group)]:
            pool.fill_(torch.nan if pool.is_floating_point() else 127)
    slots = Pool(8, 1) if footprint.slot_bytes else None
    store = StateStore([Pool(pages, 1) for _ in footprint.windows], footprint.windows, slots)
    weights = {w.name: torch.tensor(source.to_float32()) for w, source in model.weights.items()}
    generator, found, wanted = np.random.default_rng(1), [], []

    def step(*chunks):
        states, new = [], []
        for (state, tokens), count in chunks:
            new.append(generator.integers(VOCAB, size=count).tolist())
            states.append(state)
            store.reserve(state, count)
            tokens += new[-1]
            wanted.extend((tokens.copy(), back) for back in range(-min(count, 6), 0))
        ends = np.cumsum([len(tokens) for tokens in new])
        rows = [r for end, t in zip(ends, new, strict=True) for r in range(end - len(t), end)[-6:]]
        batch = RaggedBatch.of(new, [state.length for state in states], rows)
        params = [SampleParams(keep_logits=True, target=0)] * len(rows)
        found.extend(r.logits for r in run_step(backend, batch, store.map(states), params))
        for state, tokens in zip(states, new, strict=True):
            store.commit(state, len(tokens))

    long, short, single = ((store.new(), []) for _ in range(3))
    step((short, 2), (long, length - 6), (single, 1))
    step((long, 6), (short, 1))
    fork = store.fork(long[0]), long[1].copy()
    for _ in range(1 + (gpu is not None)):  # the second replays the first's graph
        step((long, 1), (fork, 1), (single, 1))
    step((fork, 1))
    backend.close()

    sequences = list(dict.fromkeys(tuple(tokens) for tokens, _ in wanted))
    expected = {s: run_reference(model.graph, weights, RaggedBatch.of([s])) for s in sequences}
    return found, np.array([expected[tuple(tokens)][back] for tokens, back in wanted])
