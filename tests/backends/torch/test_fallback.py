"""What device="auto" and device="cuda" do with a card that fails, and what they plan for it."""

import json
import subprocess
import sys
import weakref

import pytest
import torch

import unpad
from tests.support import encoder_zoo
from tests.support.fake_gpu import plain, replace_kernel
from tests.support.vision_zoo import asking, picture, seeing
from tests.support.zoo import ZOO, Tiny, random_ids, tiny
from unpad.backends.torch.capture import GraphCapturer
from unpad.backends.torch.weights import Weights
from unpad.cli import main
from unpad.errors import MemoryBudgetError, OptionError, UnsupportedError
from unpad.graph import ops

GIB = 1 << 30
LLAMA_7B = dict(hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, vocab_size=32000)
LLAMA_7B |= dict(num_attention_heads=32, max_position_embeddings=4096)
SMOL_135M = dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, vocab_size=49152)
SMOL_135M |= dict(num_attention_heads=9, num_key_value_heads=3, max_position_embeddings=8192)


def raising(error):
    def function(*_, **__):
        raise error

    return function


def fails_to_launch(error):
    def fault(card, monkeypatch):
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", raising(error))

    return fault


def wrong_kernel(card, monkeypatch):
    replace_kernel(monkeypatch, ops.Attend, lambda *given: -plain(*given))


def illegal_access(card, monkeypatch):
    error = RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging...")
    replace_kernel(monkeypatch, ops.Attend, raising(error))
    card.empty_cache = raising(error)


def fills_while_loading(card, monkeypatch):
    monkeypatch.setattr(Weights, "load", raising(torch.OutOfMemoryError("CUDA out of memory")))


def is_taken(card, monkeypatch):
    card.Stream = raising(RuntimeError("CUDA error: CUDA-capable device(s) is/are busy"))


def was_forked(card, monkeypatch):
    card.get_device_capability = raising(RuntimeError("Cannot re-initialize CUDA in forked..."))


def is_full(card, monkeypatch):
    card.free = 100 << 20


NO_COMPILER = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
FAULTS = [
    (wrong_kernel, UnsupportedError, "the Attend kernel is wrong on the Card"),
    (fails_to_launch(NO_COMPILER), UnsupportedError, "it needs a C compiler"),
    (fails_to_launch(subprocess.CalledProcessError(1, "gcc")), UnsupportedError, "headers"),
    (illegal_access, UnsupportedError, "illegal memory access"),
    (is_taken, UnsupportedError, "busy"),
    (was_forked, UnsupportedError, "re-initialize CUDA"),
    (fills_while_loading, MemoryBudgetError, "ran out of memory"),
    (is_full, MemoryBudgetError, "free memory allows"),
]


def command(monkeypatch, capfd, *arguments):
    monkeypatch.setattr(sys, "argv", ["unpad", *map(str, arguments)])
    try:
        main()
    except SystemExit as end:
        assert not end.code, capfd.readouterr().err
    return capfd.readouterr()


def planned(shape, folder, monkeypatch, capfd, *flags):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))
    flags = "--random-weights", "--json", "--dtype", "bfloat16", *flags
    return json.loads(command(monkeypatch, capfd, "plan", folder, *flags).out)


def test_auto_keeps_a_sound_card_whatever_the_budget(card, caplog):
    for memory in (None, "2GiB", "1TiB"):
        with tiny("llama").llm(device="auto", memory=memory) as llm:
            assert llm.description.startswith("torch, Card") and llm.plan.total < card.free
    assert not caplog.messages


@pytest.mark.parametrize(("fault", "error", "cause"), FAULTS)
def test_auto_warns_and_takes_the_cpu_where_cuda_raises(
    fault, error, cause, card, monkeypatch, caplog
):
    with tiny("llama").llm(device="cpu") as llm:
        description, expected = llm.description, llm.logits([1, 2, 3])
    fault(card, monkeypatch)
    with pytest.raises(error, match=cause):
        tiny("llama").llm(device="cuda")
    with tiny("llama").llm(device="auto", dtype="float16") as llm:
        assert llm.description == description and (llm.logits([1, 2, 3]) == expected).all()
    (warning,) = caplog.messages
    assert warning.startswith("Running on the CPU") and cause in warning


def test_auto_takes_the_cpu_if_pytorch_cannot_be_imported(card, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "unpad.backends.torch.device", None)
    with tiny("llama").llm(device="auto") as llm:
        assert llm.description.startswith("native")
    (warning,) = caplog.messages
    assert "PyTorch failed with ModuleNotFoundError" in warning


@pytest.mark.parametrize(
    ("error", "cause"), [(UnsupportedError, "kernel is wrong"), (MemoryBudgetError, "not fit")]
)
def test_auto_moves_only_the_vision_tower_if_only_that_fails(
    error, cause, card, monkeypatch, caplog
):
    def attend(op, *arguments):
        return plain(op, *arguments) * (-1 if op.kind == "full" else 1)

    chat, options = asking(picture(40, 30), "What is this?"), dict(step_tokens=64, context=256)
    if error is UnsupportedError:
        replace_kernel(monkeypatch, ops.Attend, attend)
    else:
        with seeing().llm(device="cuda", **options) as llm:
            options["memory"] = llm.plan.total - llm.plan.cache - llm.plan.vision // 2
    with seeing().llm(device="cuda", **options) as llm, pytest.raises(error, match=cause):
        llm.chat(chat, max_new_tokens=1)
    caplog.clear()  # transformers may warn as it builds the model
    with seeing().llm(device="auto", **options) as llm:
        assert "Card" in llm.description and not caplog.messages
        assert llm.chat(chat, max_new_tokens=4).token_ids == seeing().answer(chat, 4)[0]
    (warning,) = caplog.messages
    assert "cannot run the vision tower" in warning and cause in warning


def test_the_card_is_freed_though_the_error_is_kept(card, monkeypatch):
    loaded, load, held = [], Weights.load, []
    monkeypatch.setattr(Weights, "load", lambda w, op: (loaded.append(weakref.ref(w)), load(w, op)))
    card.empty_cache = lambda: held.append(loaded[0]() is not None)
    wrong_kernel(card, monkeypatch)
    with pytest.raises(UnsupportedError) as kept:
        tiny("llama").llm(device="cuda")
    assert kept.value and held[-1] is False


def test_an_error_that_is_not_the_cards_is_raised_as_it_is(card, monkeypatch, caplog):
    with pytest.raises(OptionError, match=r"learned only \d+ positions$"):
        tiny("gpt2").llm(device="auto", context=1 << 20)
    with pytest.raises(MemoryBudgetError, match=r"on the CPU; on the GPU, a context of"):
        tiny("llama").llm(device="auto", memory="1MiB")
    assert not caplog.messages


@pytest.mark.parametrize("fault", [is_full, wrong_kernel])
def test_models_that_share_a_budget_move_together(fault, card, monkeypatch, caplog):
    fault(card, monkeypatch)
    folders = [tiny("mamba").folder, tiny("llama").folder]
    for llm in unpad.LLM.together(folders, device="auto", threads=1):
        with llm:
            assert not llm.description.startswith("torch")
            assert llm.generate([1, 2], max_new_tokens=1).token_ids
    (warning,) = caplog.messages
    assert warning.startswith("Running on the CPU")


@pytest.mark.parametrize("fault", [is_full, fails_to_launch(NO_COMPILER)])
def test_the_plan_is_the_cpus_if_loading_would_take_the_cpu(fault, card, monkeypatch, capfd):
    fault(card, monkeypatch)
    said = command(monkeypatch, capfd, "plan", tiny("llama").folder)
    assert "Interpreter and tokenizer" in said.out and "Running on the CPU" in said.err


def test_auto_takes_the_cpu_before_a_very_short_context(card, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("unpad.machine.free_memory", lambda: 64 * GIB)
    plan = planned(LLAMA_7B, tmp_path, monkeypatch, capfd, "--step-tokens", 512)
    card.free = int((plan["total"] - plan["cache"] + GIB // 4) / 0.9) - (528 << 20)
    assert planned(LLAMA_7B, tmp_path, monkeypatch, capfd, "--device", "cuda")["context"] < 1024
    assert planned(LLAMA_7B, tmp_path, monkeypatch, capfd)["context"] == 4096


def test_the_cache_is_for_a_likely_load(card, tmp_path, monkeypatch, capfd):
    small = planned(SMOL_135M, tmp_path, monkeypatch, capfd)
    assert 16 * 2048 * small["cache_per_token"] < small["cache"] < 2 * GIB
    assert planned(SMOL_135M, tmp_path, monkeypatch, capfd, "--memory", "20GiB")["cache"] > 17 * GIB
    card.free = 79 * GIB
    assert planned(LLAMA_7B, tmp_path, monkeypatch, capfd)["total"] > 71 * GIB
    given = planned(LLAMA_7B, tmp_path, monkeypatch, capfd, "--memory", "78GiB")
    assert 60 * (128 + 2048) * given["cache_per_token"] <= given["cache"]
    card.free = 139 * GIB
    large = planned(LLAMA_7B, tmp_path, monkeypatch, capfd)
    assert 60 * (128 + 2048) * large["cache_per_token"] <= large["cache"] < 70 * GIB


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("llama", "auto", "float16"),
        ("gemma3", "auto", "bfloat16"),
        ("gemma4", "auto", "bfloat16"),
        ("gemma3", "float16", "float16"),
        ("flan-t5", "auto", "bfloat16"),
    ],
)
def test_auto_never_computes_gemma_or_t5_in_float16(name, dtype, expected, card):
    def halve(tensors):
        tensors.update({key: value.astype("float16") for key, value in tensors.items()})

    model = tiny(name) if name in ZOO else Tiny(encoder_zoo.tiny(name).folder, None)
    with model.edited(tensors=halve).llm(device="cuda", dtype=dtype) as llm:
        assert llm.description.endswith(f", {expected}")


def test_the_graphs_pool_is_reserved_first_and_within_the_plan(card, monkeypatch):
    """Its blocks could not merge, so it would otherwise grow with each larger graph."""

    def capture(capturer, launch):
        captured.append(launch())

    captured = []
    monkeypatch.setattr(GraphCapturer, "capture", capture)
    with tiny("llama").llm(device="cuda") as llm:
        (block,) = captured
        assert 64 * llm.vocab_size * 8 < block.untyped_storage().nbytes() < llm.plan.compute
    tiny("llama").llm(device="cuda", max_graphs=0).close()
    assert len(captured) == 1


@pytest.mark.parametrize("succeeding", [0, 2])
def test_decoding_goes_on_after_a_capture_fails(succeeding, card, monkeypatch, caplog):
    """As in PyTorch 2.11, a failure leaves the allocator and the generator in their capture."""
    capturing, begun = set(), []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            capturing.update([pool, "generator"])
            begun.append(pool)

        def capture_end(self):
            if len(begun) == succeeding + 1:
                raise RuntimeError("CUDA error: operation failed due to a previous error")
            capturing.difference_update([begun[-1], "generator"])

    card.CUDAGraph, card.graph_pool_handle = Graph, object
    monkeypatch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda _, pool: capturing.remove(pool), raising=False
    )
    with tiny("llama").llm(device="cuda", warm_up=True, max_graphs=4) as llm:
        ids = llm.generate(prompt := random_ids(5), max_new_tokens=6).token_ids
    assert ids == tiny("llama").logits(prompt + ids[:-1])[4:].argmax(-1).tolist()
    assert not capturing and len(begun) == succeeding + 2
    (warning,) = caplog.messages
    assert "without CUDA graphs" in warning and "a previous error" in warning
