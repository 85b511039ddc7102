"""Buckets, their CUDA graphs, and overlapped steps."""

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, backend_of, needs_gpu, on_torch
from tests.support.zoo import random_ids, tight_memory, tiny
from unpad.backends.torch import paged
from unpad.backends.torch.cuda_graphs import Bucket, row_bucket

each_device = pytest.mark.parametrize("device", DEVICES)


def captured(llm):
    return list(backend_of(llm).runner.cuda_graphs["main"].entries)


def ids_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@each_device
def test_128_in_and_512_out_passes_through_four_buckets(device):
    with on_torch("llama", device) as llm:
        llm.generate(random_ids(128), max_new_tokens=512)
        assert captured(llm) == [Bucket(1, context) for context in (256, 384, 512, 640)]
        assert (llm.stats.tokens_computed, llm.stats.filler_rows) == (128 + 511, 0)


def test_padding_is_under_a_quarter_of_a_large_bucket():
    assert [row_bucket(rows) for rows in (1, 2, 3, 5, 9, 60, 65)] == [1, 2, 4, 8, 16, 64, 80]
    assert all(rows <= row_bucket(rows) < rows * 4 / 3 for rows in range(25, 513))


@each_device
@pytest.mark.parametrize("max_graphs", [0, 2])
def test_graphs_are_capped_and_change_no_token(device, max_graphs):
    prompts = [random_ids(length) for length in (5, 9, 2)]
    with on_torch("llama", device) as llm:
        expected = ids_of(llm.generate(prompts, max_new_tokens=20))
    with on_torch("llama", device, bucket_size=4, max_graphs=max_graphs) as llm:
        assert ids_of(llm.generate(prompts, max_new_tokens=20)) == expected
        assert captured(llm) == [Bucket(4, 24), Bucket(4, 28)][:max_graphs]
        assert llm.stats.filler_rows == 19


@needs_gpu
def test_dropping_a_graph_frees_nothing_that_the_others_use():
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    prompts = [random_ids(length) for length in (5, 9, 2)]
    with on_torch("llama", "cuda", bucket_size=16, prefix_cache=False) as llm:
        expected = ids_of(llm.generate(prompts, max_new_tokens=20))
        before = reserved()
        backend_of(llm).runner.cuda_graphs["main"].entries.popitem(last=False)
        assert reserved() == before
        assert ids_of(llm.generate(prompts, max_new_tokens=20)) == expected


@each_device
@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_warm_up_captures_the_smallest_buckets_and_writes_no_state(name, device):
    with on_torch(name, device, warm_up=True, step_tokens=3, max_graphs=4) as llm:
        runner = backend_of(llm).runner
        first = [Bucket(rows, 128 * (name == "llama")) for rows in (1, 2, 3)]
        assert captured(llm) == first + [Bucket(1, 256)] * (name == "llama")
        pools = [*runner.pools.states.values(), *(b for g in runner.pools.blocks for b in g)]
        with runner.device.active():
            corners = [pool[..., :2, :, :] if pool.ndim == 4 else pool[:2] for pool in pools]
            corners += [pool[..., -1:, :, :] if pool.ndim == 4 else pool[-1:] for pool in pools]
            for corner in corners:
                corner.fill_(7)
            runner.warm_up()
            assert all((corner == 7).all() for corner in corners)


@each_device
def test_the_unbucketed_baseline_gives_the_same_tokens(device):
    prompts = [random_ids(length) for length in (5, 40, 2)]
    with on_torch("llama", device, context=300, prefix_cache=False) as llm:
        expected = ids_of(llm.generate(prompts, max_new_tokens=8))
    with on_torch("llama", device, context=300, unbucketed=True) as llm:
        assert ids_of(llm.generate(prompts, max_new_tokens=8)) == expected
        assert captured(llm) == [Bucket(4, 300)]


def test_the_baseline_reads_each_rows_whole_reservation_page_by_page(monkeypatch):
    prompt, read, gather = random_ids(40), [], paged._gather
    with on_torch("llama", context=320, prefix_cache=False) as llm:
        expected = llm.generate(prompt, max_new_tokens=3).token_ids
    monkeypatch.setattr(paged, "_BLOCK_FLOATS", 1)
    monkeypatch.setattr(paged, "_gather", lambda *at: read.extend(at[1].tolist()) or gather(*at))
    for unbucketed, enough in ((False, range(2, 5)), (True, range(10, 13))):
        with on_torch("llama", context=320, unbucketed=unbucketed) as llm:
            read.clear()
            assert llm.generate(prompt, max_new_tokens=3).token_ids == expected
            assert len(set(read)) in enough


@each_device
@pytest.mark.parametrize("name", ["llama", "mamba2"])
@pytest.mark.parametrize("tight", [False, True])
def test_overlap_changes_no_result(name, device, tight):
    prompts = [random_ids(length) for length in (30, 3, 25, 12)]
    options = dict(temperature=1.0, seed=5, max_new_tokens=45, min_new_tokens=3)
    options["eos_token_id"] = list(range(8))
    limits = dict(context=100, step_tokens=16)
    if tight:
        limits["memory"] = tight_memory(tiny(name), backend="torch", device=device, **limits)

    def converse(overlaps):
        with on_torch(name, device, **limits) as llm:
            backend, calls = backend_of(llm), []
            launch, backend.overlaps = backend.launch, overlaps
            backend.launch = lambda *step, **how: calls.append(how) or launch(*step, **how)
            results = llm.generate(prompts, **options)
            turns = [p + r.token_ids + [9] for p, r in zip(prompts, results, strict=True)]
            results += llm.generate(turns, max_new_tokens=3, num_return_sequences=1)
            assert llm.stats.live_bytes == 0
            return results, sum(how["overlapped"] for how in calls)

    (overlapped, steps), (sequential, _) = converse(True), converse(False)
    assert ids_of(overlapped) == ids_of(sequential)
    assert {result.finish_reason for result in overlapped} == {"stop", "length"}
    assert steps > 10 or (tight and name == "mamba2")  # overlap needs a spare state slot


@each_device
def test_requests_can_come_and_go_while_steps_overlap(device):
    prompt = random_ids(10)
    with on_torch("mamba", device) as llm:
        expected = llm.generate(prompt, max_new_tokens=30).token_ids
        stream = llm.stream(prompt, max_new_tokens=900)
        streamed = [next(stream).token_ids[0] for _ in range(10)]
        assert llm.generate(prompt, max_new_tokens=30).token_ids == expected
        streamed += [next(stream).token_ids[0] for _ in range(20)]
        stream.close()
        assert streamed == expected
        np.testing.assert_allclose(llm.logits(prompt), tiny("mamba").logits(prompt), atol=5e-4)
        assert llm.stats.live_bytes == 0
