"""Buckets, their CUDA graphs, and overlapped steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.adapters import adapters_of, folders
from tests.support.devices import DEVICES, backend_of, needs_gpu, on_torch
from tests.support.drafts import check_rollback, eager
from tests.support.mtp import NAMES, headed
from tests.support.zoo import random_ids, tight_memory, tiny
from unpad.backends.torch import paged, rank
from unpad.backends.torch.cuda_graphs import Bucket, Buckets, row_bucket
from unpad.config import BUCKET_SIZE

each_device = pytest.mark.parametrize("device", DEVICES)


def captured(llm):
    return list(backend_of(llm).runner.cuda_graphs["main"].entries)


def ids_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@each_device
def test_128_in_and_512_out_passes_through_four_buckets_of_128(device):
    with on_torch("llama", device, bucket_size=128) as llm:
        llm.generate(random_ids(128), max_new_tokens=512)
        assert captured(llm) == [Bucket(1, context) for context in (256, 384, 512, 640)]
        assert (llm.stats.tokens_computed, llm.stats.filler_rows) == (128 + 511, 0)


def test_default_contexts_double():
    with on_torch("llama", step_tokens=1, warm_up=True, context=700) as llm:
        assert captured(llm) == [Bucket(1, context) for context in (128, 256, 512, 700)]


@pytest.mark.parametrize(("kv_heads", "context", "keys"), [(32, 4096, 29), (8, 1 << 17, 39)])
def test_default_contexts_share_a_graph_where_attention_launches_alike(kv_heads, context, keys):
    attention = pytest.importorskip("unpad.backends.torch.kernels.attention")

    def splits(rows, length):
        return attention.count_splits(rows * kv_heads, length, processors=132)

    buckets = Buckets(BUCKET_SIZE, context, 512, (None,), splits)
    listed = list(buckets.smallest_first())
    assert len(listed) == keys
    assert len(list(replace(buckets, size=128, context=4096).smallest_first())) == 736
    for rows, longest in np.random.default_rng(0).integers(1, (65, 4097), (300, 2)).tolist():
        bucket = buckets.of(rows, longest)
        assert bucket in listed and bucket.rows >= rows and bucket.context >= longest
        assert splits(bucket.rows, bucket.context) <= splits(bucket.rows, max(2 * longest, 128))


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
    with on_torch(name, device, warm_up=True, step_tokens=3, max_graphs=4, bucket_size=128) as llm:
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
    monkeypatch.setattr(paged, "_gather", lambda *at: read.extend(at[2].tolist()) or gather(*at))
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


@pytest.fixture
def eager_steps(monkeypatch):
    """The first position of each step that runs outside the graphs."""
    starts, ragged_step = [], rank.ragged_step

    def recorded(batch, *rest):
        starts.append(int(batch.positions.min()))
        return ragged_step(batch, *rest)

    monkeypatch.setattr(rank, "ragged_step", recorded)
    return starts


@each_device
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_drafts_are_verified_and_rolled_back_in_the_graphs(name, device, eager_steps):
    check_rollback(tiny(name), 12, device=device, memory="2GiB", warm_up=True, step_tokens=40)
    assert set(eager_steps) == {0}


@each_device
@pytest.mark.parametrize("proposer", ["mtp", "model"])
def test_drafts_are_proposed_in_the_graphs(proposer, device, eager_steps):
    model = headed(NAMES[0]) if proposer == "mtp" else tiny("llama")
    prompt, options = random_ids(9), dict(max_new_tokens=14, temperature=0.8, top_p=0.9, seed=2)
    with model.llm(draft=None, device="cpu") as plain:
        expected = plain.generate(prompt, **options).token_ids
    # As its own draft model it is always right, and then has two tokens to catch up on.
    settings = dict(draft="mtp" if proposer == "mtp" else model.folder, memory="2GiB", context=64)
    with eager(model.llm(backend="torch", device=device, dtype="float32", **settings), 3) as llm:
        assert llm.generate(prompt, **options).token_ids == expected
        assert llm.stats.drafted
    assert set(eager_steps) == {0}


@each_device
def test_each_draft_row_has_its_sequences_adapter(device):
    prompts, names = [random_ids(4) * 3, random_ids(5) * 2], ["all", None]
    arguments = dict(adapters=folders(adapters_of("llama")), prefix_cache=False)

    def decode(llm):
        streams = [
            llm.stream(prompt, adapter=name, max_new_tokens=12)
            for prompt, name in zip(prompts, names, strict=True)
        ]
        return [[a.token_ids, b.token_ids] for a, b in zip(*streams, strict=True)]

    with on_torch("llama", device, **arguments) as llm:
        expected = decode(llm)
    with eager(on_torch("llama", device, draft=tiny("llama").folder, **arguments), 5) as llm:
        assert decode(llm) == expected
        assert llm.stats.drafted
