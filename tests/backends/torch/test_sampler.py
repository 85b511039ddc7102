"""Sampling on the device against the native back end, which is tested against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, GPU, backend_of, needs_gpu
from tests.support.zoo import random_ids, variant
from unpad.backends.base import ALL_BANNED, NOT_FINITE, SampleParams
from unpad.backends.torch import head, rank
from unpad.backends.torch.capture import GraphCapturer
from unpad.backends.torch.cuda_graphs import GraphCache
from unpad.backends.torch.device import Device
from unpad.backends.torch.sampler import Sampler, top_p_threshold
from unpad.ragged import indices

VOCAB = 300


def sample_rows(logits, params, device_name="cpu"):
    device = Device(0 if device_name == "cuda" else None)
    with device.active():
        sampler = Sampler(device.upload(logits), params, device)
    device.synchronize()
    return sampler.outputs()


def random_params(generator):
    def maybe(chance, **fields):
        return fields if generator.random() < chance else {}

    def ids(most):
        return np.unique(generator.integers(VOCAB, size=generator.integers(1, most))).astype("i4")

    biased = generator.integers(VOCAB, size=40).astype("i4")
    biases = np.where(generator.random(40) < 0.2, -np.inf, generator.normal(size=40)).astype("f4")
    row_params = SampleParams(
        **maybe(0.2, keep_logits=True),
        **maybe(0.5, logprobs=int(generator.choice([0, 3, 20]))),
        **maybe(0.1, target=int(generator.integers(VOCAB))),
        **maybe(0.3, normalise=True),
        **maybe(0.3, repeated=ids(100), repetition_penalty=1.7),
        **maybe(0.3, biased=biased, biases=biases),
        **maybe(0.2, allowed=ids(12)),
        **maybe(0.2, timestamps_from=int(generator.integers(VOCAB - 70, VOCAB))),
        **maybe(0.2, renormalise=True),
        **maybe(0.7, temperature=generator.uniform(0.3, 2), draw=generator.random()),
        **maybe(0.4, top_k=int(generator.choice([1, 7, 50, 1000]))),
        **maybe(0.4, top_p=generator.uniform(0.1, 1)),
        **maybe(0.3, min_p=generator.uniform(0, 0.4)),
        **maybe(0.3, keep_at_least=3),
    )
    if row_params.target is not None:
        return row_params
    if row_params.temperature and generator.random() < 0.2:
        return replace(row_params, draws=generator.random(generator.integers(2, 6)))
    return replace(row_params, **maybe(0.3, candidates=int(generator.integers(2, 9))))


def random_cases(seed, count):
    generator = np.random.default_rng(seed)
    logits = 2 * generator.standard_normal((count, VOCAB), np.float32)
    logits[::3] = np.round(logits[::3] * 4) / 4  # with ties
    return logits, [random_params(generator) for _ in range(count)]


def assert_same(found, expected, row_params):
    assert found.token == expected.token, row_params
    if found.token < 0:
        return
    assert found.logprob == pytest.approx(expected.logprob, abs=1e-4)
    for name in ("top_logprobs", "candidates"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), row_params
        if ours:
            assert ours.ids.tolist() == theirs.ids.tolist(), row_params
            np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-4)
            np.testing.assert_allclose(ours.keys, theirs.keys, atol=1e-4)
    for name in ("candidate_logprobs", "logits"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), row_params
        if ours is not None:
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def sample_natively(logits, params):
    pytest.importorskip("unpad._native")
    from tests.support.graphs import Bench

    bench = Bench()
    return bench.start(bench.input("logits", logits)).step([range(len(logits))], params=params)


def sample_with_triton(logits, params, tile_rows=8):
    """Through a head whose input is its logits. Also returns the kinds of sampler that it used."""
    device = Device(0 if GPU else None)
    with device.active():
        buffers = head.HeadBuffers(tile_rows, logits.shape[1], device.place)
        buffers.table = buffers.table.repeat(16)  # these lists are long for their vocabulary
        hidden, graphs = torch.zeros_like(buffers.logits[0]), GraphCache(GraphCapturer(device), 4)
        kernels = rank.choose_kernels(device)
        runner = head.HeadRunner(lambda x: x, hidden, buffers, graphs, kernels, device)
        samplers = runner.run(device.upload(logits), params)
    device.synchronize()
    return [sample for it in samplers for sample in it.outputs()], set(map(type, samplers))


@pytest.fixture
def small_blocks(triton_device, monkeypatch):
    """So that a row has several."""
    monkeypatch.setattr("unpad.backends.torch.kernels.sampler.MAX_BLOCK", 128)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_the_kernel_samples_as_the_native_back_end(small_blocks):
    logits, params = random_cases(3, 21)
    plain = dict(keep_logits=False, normalise=False, renormalise=False, timestamps_from=None)
    plain |= dict(keep_at_least=1, candidates=0, draws=None)
    params = [replace(it, **plain, logprobs=it.logprobs and 0) for it in params]
    logits[0, 7], logits[1, 7], logits[2], logits[3] = np.nan, -np.inf, np.inf, 1
    warm, few = SampleParams(temperature=1.0, draw=1 - 2**-53), indices([5, 140])
    params[3:9] = (
        replace(warm, top_p=0.5, top_k=2, draw=0.5),  # all tie
        replace(warm, allowed=indices([])),
        replace(warm, allowed=few, top_k=9, top_p=0.999999),
        replace(warm, biased=indices([5, 5]), biases=np.float32([3e38, 3e38])),
        replace(warm, top_p=1e-30, draw=0.0),
        replace(warm, allowed=few + 128, draw=0.0),
    )
    found, kinds = sample_with_triton(logits, params)
    assert kinds == {head.KernelSamples}
    for each in zip(found, sample_natively(logits, params), params, strict=True):
        assert_same(*each)


def test_other_options_go_to_the_general_sampler(small_blocks):
    logits, params = random_cases(4, 13)
    found, kinds = sample_with_triton(logits, params)
    assert kinds == {Sampler}
    for each in zip(found, sample_natively(logits, params), params, strict=True):
        assert_same(*each)


@pytest.mark.parametrize("spread", [0.01, 3])
def test_top_p_finds_what_a_sort_does_in_a_large_vocabulary(spread, triton_device):
    from unpad.backends.torch.kernels import sampler as kernel

    scores = spread * torch.randn(2, 20_011, generator=torch.Generator().manual_seed(0))
    top, top_p = scores.amax(1, keepdim=True), torch.tensor([[0.3], [0.95]], dtype=torch.float64)
    ranked = scores.sort(descending=True).values
    places = torch.searchsorted(ranked.double().softmax(1).cumsum(1), top_p)
    arguments = scores, top, torch.ones_like(top), torch.full_like(top, -torch.inf), top_p
    for find in (top_p_threshold, kernel.top_p_threshold):
        found = find(*(it.to("cuda" if GPU else "cpu") for it in arguments))
        assert found.cpu().equal(ranked.gather(1, places))


@pytest.mark.parametrize("ids", [(3, 4, 5), (3, 131, 259), (3, 4, 131), (131, 4, 3)])
def test_filters_keep_ids_that_share_a_place_in_the_kernels_blocks(ids, small_blocks):
    logits = np.full((2, VOCAB), -20, np.float32)
    logits[:, [*ids, 77]] = np.log([0.4, 0.3, 0.2, 0.1])
    warm = SampleParams(temperature=1.0, draw=0.1)
    params = [replace(warm, top_k=3), replace(warm, top_p=0.8, draw=0.999)]
    found, _ = sample_with_triton(logits, params)
    assert [it.token for it in found] == [min(ids), max(ids)]


def test_overlapped_steps_take_the_kernels_tokens(triton_device):
    model, prompts = variant("llama", num_hidden_layers=1), [random_ids(3), random_ids(2)]
    options = dict(
        max_new_tokens=4, min_new_tokens=2, eos_token_id=7, temperature=0.9, top_p=0.8, seed=3
    )
    with model.llm(device="cpu") as llm:
        expected = [it.token_ids for it in llm.generate(prompts, **options)]
    settings = dict(device="cuda" if GPU else "cpu", dtype="float32", context=64, memory="2GiB")
    with model.llm(backend="torch", **settings) as llm:
        backend_of(llm).overlaps = True
        assert [it.token_ids for it in llm.generate(prompts, **options)] == expected


def test_samples_match_the_native_back_ends_alone_and_in_any_batch():
    logits, params = random_cases(0, 300)
    native = sample_natively(logits, params)
    for size in (1, 3, 300):
        for start in range(0, 300, size):
            rows = slice(start, start + size)
            found = sample_rows(logits[rows], params[rows])
            for each in zip(found, native[rows], params[rows], strict=True):
                assert_same(*each)


@needs_gpu
def test_a_gpu_samples_as_a_cpu_does_and_never_blocks_the_host():
    logits, params = random_cases(1, 100)
    device = Device(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with device.active():
            sampler = Sampler(device.upload(logits), params, device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    device.synchronize()
    for each in zip(sampler.outputs(), sample_rows(logits, params), params, strict=True):
        assert_same(*each)


@pytest.mark.parametrize("device_name", DEVICES)
def test_a_row_that_is_not_finite_or_all_banned_fails_alone(device_name):
    logits, _ = random_cases(2, 5)
    logits[0, 7], logits[1, 7], logits[2] = np.nan, -np.inf, np.inf
    sampled = SampleParams(temperature=1.0, top_p=0.9, top_k=5, draw=0.5, logprobs=2)
    params = [sampled, SampleParams(), replace(sampled, candidates=2)]
    params += [replace(sampled, allowed=indices([])), sampled]
    tokens = [sample.token for sample in sample_rows(logits, params, device_name)]
    assert tokens == [*[NOT_FINITE] * 3, ALL_BANNED, sample_rows(logits[4:], [sampled])[0].token]
