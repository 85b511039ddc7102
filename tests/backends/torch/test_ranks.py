"""Tensor parallelism on gloo. Most tests run the ranks as threads, to import torch only once."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.devices import backend_of, needs_gpu, on_torch
from tests.support.drafts import check_rollback, eager
from tests.support.mtp import NAMES, checking_drafts, headed
from tests.support.op_graphs import SMALL, model_of, run_steps
from tests.support.zoo import build, random_ids, tiny, variant
from unpad.backends.torch import communicator
from unpad.backends.torch.communicator import Communicator
from unpad.backends.torch.device import Device
from unpad.checkpoint import open_checkpoint
from unpad.errors import EngineClosedError, OptionError
from unpad.graph import KVCache, ops
from unpad.graph.sharding import AllReduce, shard
from unpad.models import load_model


def model_in(folder):
    return load_model(open_checkpoint(folder))


@pytest.mark.parametrize("name", SMALL)
def test_every_op_gives_the_same_on_two_ranks(name, ranks_as_threads):
    ranks_as_threads(model := model_of(SMALL[name]))
    np.testing.assert_allclose(*run_steps(model, 9, tensor_parallel=2), atol=1e-4)


def test_every_rank_rolls_back_rejected_draft_tokens(ranks_as_threads):
    ranks_as_threads(model_in(tiny("qwen3_5").folder))
    check_rollback(tiny("qwen3_5"), 12, device="cpu", tensor_parallel=2)


# Between them, every way of fusing, sharing and slicing that the zoo has.
KINDS = ["gpt2", "bloom", "phi3", "qwen3_5_moe", "gemma4_moe", "granite", "gpt_oss", "nemotron_h"]
KINDS += ["lfm2_moe", "qwen3_next", "olmo3", "muse_glimmer"]


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_architecture_gives_the_same_on_several_ranks(name, ranks_as_threads):
    ranks_as_threads(model := model_in(tiny(name).folder))
    try:
        shard(model.graph, 0, ranks := 2)
    except OptionError:
        ranks = 3
    prompt = random_ids(20)
    with on_torch(name, tensor_parallel=ranks) as llm, on_torch(name) as whole:
        np.testing.assert_allclose(llm.logits(prompt), tiny(name).logits(prompt), atol=5e-4)
        assert llm.plan.weights < 0.8 * whole.plan.weights


@pytest.mark.parametrize("q_lora_rank", [None, 56])
def test_latent_attention_is_split_by_head_with_one_all_reduce(q_lora_rank, ranks_as_threads):
    heads = dict(num_attention_heads=4, num_key_value_heads=4, q_lora_rank=q_lora_rank)
    small = variant("deepseek_v3", **heads)
    ranks_as_threads(model := model_in(small.folder))
    nodes = [n for n in shard(model.graph, 1, 2).graph.nodes if "layers.0.self_attn" in n.scope]
    assert [n.op.heads for n in nodes if isinstance(n.op, ops.HeadLinear)] == [2, 2]
    assert [n.scope.rpartition(".")[2] for n in nodes if n.op == AllReduce()] == ["o_proj"]
    small.check(length=50, backend="torch", device="cpu", context=64, tensor_parallel=2)


@pytest.mark.parametrize(("ranks", "kv_heads"), [(2, 8), (4, 8), (8, 8), (4, 2)])
def test_the_head_layout_of_70b_matches_one_rank(ranks, kv_heads, ranks_as_threads):
    heads = dict(num_attention_heads=64, num_key_value_heads=kv_heads, head_dim=4)
    small = build("llama", hidden_size=64, intermediate_size=48, num_hidden_layers=2, **heads)
    ranks_as_threads(model := model_in(small.folder))
    assert shard(model.graph, ranks - 1, ranks).graph.find(KVCache)[0].heads == max(
        kv_heads // ranks, 1
    )

    def answers(count):
        with small.llm(backend="torch", device="cpu", context=64, tensor_parallel=count) as llm:
            backend_of(llm).overlaps = True
            prompts = [random_ids(7), random_ids(2), random_ids(30)]
            results = llm.generate(prompts, max_new_tokens=5, temperature=1.0, seed=0)
            results.append(llm.generate(prompts[0], max_new_tokens=3, num_beams=2))
            return [result.token_ids for result in results], llm.logits(prompts[0])

    (ids, logits), (expected_ids, expected) = answers(ranks), answers(1)
    assert ids == expected_ids
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_mtp_head_drafts_the_same_on_two_ranks(name, ranks_as_threads):
    peer = headed(name)
    ranks_as_threads(load_model(open_checkpoint(peer.folder), mtp="required"))
    settings = dict(backend="torch", device="cpu", context=64, tensor_parallel=2, draft="mtp")
    with eager(peer.llm(**settings), 2) as llm, checking_drafts(llm, peer):
        llm.generate(random_ids(29), max_new_tokens=8)


def test_a_worker_process_loads_every_graph_of_the_model():
    peer = headed(NAMES[0])
    settings = dict(backend="torch", device="cpu", context=64, tensor_parallel=2, draft="mtp")
    with eager(peer.llm(**settings), 2) as llm, checking_drafts(llm, peer):
        llm.generate(random_ids(9), max_new_tokens=4)
        assert llm.stats.drafted


def test_the_shards_cover_each_matrix_exactly_once():
    graph = model_in(tiny("llama").folder).graph
    held = {}
    for rank in range(2):
        for part in shard(graph, rank, 2).parts.values():
            count = held.setdefault(part.whole, np.zeros(part.whole.shape))
            count[part.rows if part.columns is None else (slice(None), part.columns)] += 1
    assert len(held) == 2 + 2 * 7
    assert all((count == 1).all() for count in held.values())


def test_a_rank_count_that_does_not_divide_the_model_is_refused_with_valid_counts():
    with pytest.raises(
        OptionError, match=r"=4 does not divide .* 6 attention heads; use 1 or 2 or 6"
    ):
        on_torch("llama", tensor_parallel=4)


def test_a_rank_that_fails_to_load_says_why(ranks_as_threads):
    def unreadable():
        raise OSError("the disk is gone")

    model = model_in(tiny("llama").folder)
    broken = {weight: replace(source, open=unreadable) for weight, source in model.weights.items()}
    ranks_as_threads(replace(model, weights=broken))
    with pytest.raises(EngineClosedError, match=r"rank 1 of 2 failed: .*the disk is gone"):
        on_torch("llama", tensor_parallel=2)


def test_a_process_that_dies_fails_the_job_with_a_message_and_close_returns(monkeypatch):
    prompt, release = random_ids(9), threading.Event()
    with on_torch("llama", tensor_parallel=2) as llm:
        np.testing.assert_allclose(llm.logits(prompt), tiny("llama").logits(prompt), atol=5e-4)
        stream = llm.stream(prompt, max_new_tokens=1000)
        next(stream)
        backend_of(llm)._workers.processes[0].kill()
        with pytest.raises(EngineClosedError, match="rank 1 of 2 failed"):
            list(stream)
        with pytest.raises(EngineClosedError, match="rank 1 of 2 failed"):
            llm.generate(prompt)
        assert "rank 1 of 2 failed" in llm._client.failure  # what /health reports
        # NCCL's abort blocks while a CUDA graph holds one of its collectives.
        monkeypatch.setattr(communicator, "_CLOSE_TIMEOUT", timedelta(seconds=0.2))
        comm = backend_of(llm)._workers.comm
        comm._on_gpu, comm._data = True, SimpleNamespace(abort=lambda: release.wait(60))
    assert comm._aborting.is_alive()
    release.set()


def test_under_torchrun_the_first_rank_answers_and_the_others_serve(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, unpad\n"
        "with unpad.LLM(sys.argv[1], device='cpu', kv_dtype='float32', tensor_parallel=2) as llm:\n"
        "    print(llm.generate([1, 2, 3], max_new_tokens=4).token_ids)\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", script, tiny("llama").folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    ids = json.loads(done.stdout)
    assert ids == tiny("llama").logits([1, 2, 3, *ids[:-1]])[2:].argmax(-1).tolist()


@needs_gpu
def test_nccl_collectives_can_be_captured():
    device = Device(0)
    comm = Communicator(dist.HashStore(), 0, 1, device, print, one_machine=True)
    with device.active():
        x = torch.ones(2, 5, device=device.place)
        comm.broadcast(comm.all_reduce(x))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        y = comm.all_reduce(x * 2)
        graph.capture_end()
        graph.replay()
        assert comm.all_gather(y, 5).tolist() == [[2] * 5] * 2
    del graph
    comm.close()
