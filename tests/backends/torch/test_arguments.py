"""Choosing the torch back end, planning for it, and what it refuses."""

import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, GPU, backend_of, needs_gpu, on_torch
from tests.support.zoo import random_ids, tiny
from unpad.backends.torch.rank import Rank
from unpad.backends.torch.weights import Weights
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.errors import MemoryBudgetError, OptionError, UnsupportedError
from unpad.frontend.planning import plan_checkpoint

without_gpu = pytest.mark.skipif(GPU, reason="there is a GPU")

LLAMA_70B = dict(
    model_type="llama",
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=32000,
    max_position_embeddings=4096,
)


def command(monkeypatch, capfd, *arguments):
    from unpad.cli import main

    monkeypatch.setattr(sys, "argv", ["unpad", *map(str, arguments), "--json"])
    try:
        main()
    except SystemExit as end:
        assert not end.code, capfd.readouterr().err
    return json.loads(capfd.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(backend="native", device="cuda"), OptionError, "runs on the CPU"),
        (dict(backend="native", tensor_parallel=2), OptionError, "needs the torch back end"),
        (dict(device="cpu", dtype="bfloat16"), OptionError, 'backend="torch"'),
        (dict(dtype="int8"), OptionError, "dtype"),
        (dict(bucket_size=0), OptionError, "bucket_size"),
        (dict(max_graphs=-1), OptionError, "max_graphs"),
        (dict(backend="torch", memory="1MiB"), MemoryBudgetError, "memory= allows"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message, monkeypatch):
    monkeypatch.setenv("UNPAD_INSTRUCTION_SET", "portable")  # some sets accept bfloat16
    with pytest.raises(error, match=message):
        tiny("llama").llm(**arguments)


@without_gpu
@pytest.mark.parametrize("memory", [None, "8GiB"])
def test_no_cuda_is_an_error_that_names_the_fix(memory):
    with pytest.raises(UnsupportedError, match=r'cannot use a GPU.*device="cpu"'):
        tiny("llama").llm(device="cuda", memory=memory)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("unpad.extras.find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"pip install 'unpad\[torch\]'"):
        tiny("llama").llm(device="cuda")


@without_gpu
@pytest.mark.parametrize(
    ("capability", "arguments", "error", "message"),
    [
        ((7, 5), {}, UnsupportedError, r'T4 is too old.*device="cpu"'),
        ((8, 0), dict(tensor_parallel=2), OptionError, "cuda:1 is needed.*tensor_parallel="),
        ((8, 0), {}, MemoryBudgetError, "memory"),
        ((8, 0), dict(memory="8GiB"), MemoryBudgetError, "628.* free; lower memory="),
    ],
)
def test_an_unsuitable_gpu_is_refused_before_loading(
    monkeypatch, capability, arguments, error, message
):
    pytest.importorskip("triton")
    answers = dict(is_available=True, device_count=1, get_device_capability=capability, Stream=None)
    answers |= dict(get_device_name="T4", mem_get_info=(100 << 20, 16 << 30))
    for name, answer in (answers | dict(memory_reserved=0, memory_allocated=0)).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.delattr(Weights, "load")
    with pytest.raises(error, match=message):
        tiny("llama").llm(device="cuda", **arguments)


@without_gpu
def test_auto_does_not_import_torch_on_a_machine_without_a_gpu():
    script = "import sys, unpad; unpad.LLM(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tiny("llama").folder], check=True)


@needs_gpu
def test_auto_takes_the_gpu_and_refuses_what_it_lacks():
    with tiny("llama").llm(device="auto", memory="2GiB") as llm:
        assert llm.description.startswith("torch, NVIDIA")
    with pytest.raises(OptionError, match="cuda:99"):
        tiny("llama").llm(device="cuda:99")
    with pytest.raises(MemoryBudgetError, match="lower memory="):
        tiny("llama").llm(device="cuda", context=1 << 24, memory="4TiB")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_the_plan_counts_the_matrices_and_pools_that_are_held(name, device, monkeypatch):
    held, load = {}, Weights.load

    def recorded(weights, op):
        load(weights, op)
        held.update(weights.matrices)

    monkeypatch.setattr(Weights, "load", recorded)
    with on_torch(name, device, dtype="bfloat16") as llm:
        pools = backend_of(llm).runner.pools
        tensors = [*pools.states.values(), *(block for group in pools.blocks for block in group)]
        assert sum(tensor.nbytes for tensor in tensors) == llm.plan.cache
        assert 0.85 < sum(tensor.nbytes for tensor in held.values()) / llm.plan.weights <= 1


def test_70b_on_eight_gpus_can_be_planned_without_one(tmp_path, monkeypatch, capfd):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    flags = "--random-weights --device cuda --tensor-parallel 8 --memory 78GiB"
    plan = command(monkeypatch, capfd, "plan", tmp_path, *flags.split())
    assert plan["weights"] == pytest.approx(2 * 68.98e9 / 8, rel=0.001)
    assert plan["cache_per_token"] == 80 * 2 * 128 * 2
    assert 77 << 30 < plan["total"] <= 78 << 30


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (dict(memory="78GiB"), 8192),
        (dict(memory="21GiB"), 2048),
        (dict(memory="78GiB", step_tokens=512), 512),
        (dict(memory="78GiB", device="cpu", backend="torch"), 512),
    ],
)
def test_a_gpus_default_step_is_as_long_as_memory_easily_allows(arguments, rows, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | dict(num_hidden_layers=8)))

    def plan(**more):
        config = EngineConfig(**dict(device="cuda", random_weights=True) | arguments | more)
        return plan_checkpoint(open_checkpoint(tmp_path, weights=False), config)[1]

    assert (chosen := plan()).sizer.step_tokens == rows
    assert chosen.budget.plan == plan(step_tokens=rows).budget.plan
    if rows == 2048:  # a context that only just fits keeps the short step
        longest = plan(step_tokens=512, context=None).budget.plan.cache // (8 * 4096)
        assert plan(context=longest - 32).sizer.step_tokens == 512


def test_bench_loads_the_model_again_for_the_unbucketed_baseline(monkeypatch, capfd):
    unbucketed, tensors, load, matrix = [], [], Rank.load, Weights._dense

    def recorded_matrix(weights, *wanted):
        tensors.append(weakref.ref(found := matrix(weights, *wanted)))
        return found

    def load_alone(rank, *arguments):
        assert not any(tensor() is not None for tensor in tensors), "the first model is still held"
        unbucketed.append(rank.config.unbucketed)
        runner = load(rank, *arguments)
        tensors.append(weakref.ref(runner.pools.blocks[0][0]))
        return runner

    monkeypatch.setattr(Weights, "_dense", recorded_matrix)
    monkeypatch.setattr(Rank, "load", load_alone)
    flags = "--random-weights --baseline --max-input-tokens 8 --max-new-tokens 4 --warmup 0"
    flags += " --n-iterations 1 --bucket-size 4 --device cpu --threads 1"
    figures = command(monkeypatch, capfd, "bench", tiny("llama").folder, *flags.split())
    ours, baseline = figures["output_tokens_per_second"], figures["baseline_tokens_per_second"]
    assert figures["bucket_gain"] == pytest.approx(ours / baseline)
    assert figures["engine"] == "torch, cpu, float32"
    assert unbucketed == [False, True]


@pytest.mark.parametrize("device", DEVICES)
def test_scores_beams_and_penalties_work_unchanged(device):
    prompt, options = random_ids(12), dict(repetition_penalty=1.5, no_repeat_ngram_size=2)
    model = tiny("llama").model
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, num_beams=3, **options)
    with on_torch("llama", device) as llm:
        result = llm.generate(prompt, max_new_tokens=8, num_beams=3, **options)
        scores = llm.score(prompt)
    assert result.token_ids == expected[0, 12:].tolist()
    logprobs = torch.tensor(tiny("llama").logits(prompt)).log_softmax(-1)
    np.testing.assert_allclose(scores, logprobs[range(11), prompt[1:]], atol=2e-4)
