"""The prefix cache on disk, through LLM: what comes back has the same bits, or is not used."""

import gc
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.support import mmproj_files, mtp, vision_zoo
from tests.support.decoding import assert_nothing_leaked, speaking
from tests.support.disk import stored_bytes, stored_files, wait_until_written
from tests.support.drafts import eager
from tests.support.engines import before_each_step, engine_of, request_for
from tests.support.servers import until
from tests.support.zoo import WEIGHTS, random_ids, tight_memory, tiny, variant
from unpad import _native, machine
from unpad.errors import NumericalError, OptionError, UnsupportedError
from unpad.frontend import disk_cache
from unpad.state.disk import Folder, cache, file_format, writer

OPTIONS = dict(max_new_tokens=6, logprobs=True, ignore_eos=True)
PROMPT = random_ids(150)
KINDS = ["llama", "mamba", "qwen3_5", "gemma3"]  # pages, slots, both, and windows


def bits(result):
    return [(output.token_ids, output.logprobs) for output in result.outputs]


def run(model, folder, prompt=PROMPT, **arguments):
    """In an LLM of its own, as after a restart."""
    with model.llm(cache_dir=folder, **arguments) as llm:
        return llm.generate(prompt, **OPTIONS)


def cached(*arguments, **more):
    return run(*arguments, **more).usage.cached_tokens


def assert_drained(llm):
    wait_until_written(llm)
    engine_of(llm)._scheduler.cache.disk.release_written()
    assert_nothing_leaked(llm)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in (*KINDS, "mistral", "gemma4", "lfm2", "nemotron_h")),
        *((name, dict(backend="torch")) for name in (*KINDS, "deepseek_v3")),
        *((name, dict(kv_dtype="q8_0")) for name in ("llama", "deepseek_v3")),
        ("deepseek_v3", dict(kv_dtype="float16")),
        ("llama", dict(kv_dtype="float16", quant="q4_0")),
        ("llama", dict(kv_dtype="float16", backend="torch", dtype="bfloat16")),
    ],
    ids=str,
)
def test_a_prompt_comes_back_after_a_restart(name, arguments, tmp_path):
    model = tiny(name)
    with model.llm(cache_dir=tmp_path, **arguments) as llm:
        cold, from_memory = (llm.generate(PROMPT, **OPTIONS) for _ in range(2))
    with model.llm(cache_dir=tmp_path, **arguments) as llm:
        from_disk = llm.generate(PROMPT, **OPTIONS)
        assert llm.stats.cached_tokens == len(PROMPT) - 1
        assert llm.stats.tokens_computed - llm.stats.drafted <= 6
        assert_drained(llm)
    assert (cold.usage.cached_tokens, from_disk.usage.cached_tokens) == (0, len(PROMPT) - 1)
    assert bits(from_disk) == bits(from_memory if "backend" in arguments else cold)


@pytest.mark.parametrize("name", KINDS)
def test_a_conversation_goes_on_and_writes_only_what_is_new(name, tmp_path):
    model, prompt = tiny(name), random_ids(320)
    with model.llm(prefix_cache=False) as plain:
        for turn in range(3):
            before = {it.stat().st_ino for it in stored_files(tmp_path)}
            result = run(model, tmp_path, prompt)
            assert bits(result) == bits(plain.generate(prompt, **OPTIONS))
            if turn:
                assert result.usage.cached_tokens == len(prompt) - 21
                assert len({it.stat().st_ino for it in stored_files(tmp_path)} - before) <= 4
            prompt = prompt + result.token_ids + random_ids(20, turn)


@pytest.mark.parametrize(("name", "hits"), [("llama", [0, 75, 75]), ("qwen3_5", [0, 0, 75])])
def test_prompts_share_their_start(name, hits, tmp_path):
    """Recurrent state needs a snapshot there, which the second prompt takes."""
    prompts = [[*PROMPT[:75], token, *random_ids(40, token)] for token in range(3)]
    results = [run(tiny(name), tmp_path, prompt) for prompt in prompts]
    assert [it.usage.cached_tokens for it in results] == hits
    assert bits(results[-1]) == bits(run(tiny(name), None, prompts[-1]))


def test_a_snapshot_that_memory_keeps_serving_stays_on_disk(tmp_path):
    model, prompts = tiny("mamba"), [[*PROMPT[:75], it, *random_ids(20, it)] for it in range(9)]
    run(model, tmp_path / "one")
    limit = 5 * (stored_files(tmp_path / "one")[0].stat().st_size + 4095) // 4096 * 4096
    with model.llm(cache_dir=tmp_path, cache_dir_size=limit) as llm:
        for prompt in prompts[:-1]:
            llm.generate(prompt, **OPTIONS)
    assert cached(model, tmp_path, prompts[-1]) == 75


@pytest.mark.parametrize("name", KINDS)
def test_a_prompt_comes_back_after_an_eviction(name, tmp_path):
    arguments = dict(context=160, step_tokens=32, cache_dir=tmp_path)
    memory = tight_memory(tiny(name), **arguments)
    prompts = [random_ids(150, seed) for seed in range(3)]
    with tiny(name).llm(memory=memory, **arguments) as llm:
        first = [llm.generate(prompt, **OPTIONS) for prompt in prompts]
        again = llm.generate(prompts, **OPTIONS)
        assert [it.usage.cached_tokens for it in again] == [149] * 3
        assert list(map(bits, again)) == list(map(bits, first))
        assert_drained(llm)


@pytest.mark.parametrize("name", KINDS)
def test_callers_beams_and_cancelling_in_little_memory_and_disk(name, tmp_path, monkeypatch):
    monkeypatch.setattr("unpad.engine.prefix_policy._MAX_READ_SECONDS", 0)  # a file for each step
    rng, model = random.Random(0), tiny(name)
    prompts = [
        random_ids(100, rng.randrange(3))[: rng.randrange(100)] + random_ids(20, rng.randrange(2))
        for _ in range(12)
    ]
    options = [OPTIONS, dict(max_new_tokens=4, num_beams=2), dict(OPTIONS, max_new_tokens=30)]
    with model.llm(prefix_cache=False) as plain:
        calls = [(p, it, bits(plain.generate(p, **it))) for p in prompts for it in options]
    arguments = dict(step_tokens=32, cache_dir=tmp_path, cache_dir_size="1MB")
    memory = tight_memory(model, 512, **arguments) + (0 if name == "llama" else 150_000)

    def call(prompt, own, expected):
        with llm._client.submit([request_for(llm, rng.choice(prompts), **OPTIONS)]):
            pass
        assert bits(llm.generate(prompt, **own)) == expected

    for _ in range(2):
        rng.shuffle(calls)
        with model.llm(memory=memory, context=160, **arguments) as llm, ThreadPoolExecutor(4) as p:
            list(p.map(call, *zip(*calls, strict=True)))
            assert llm.stats.cached_tokens
            assert_drained(llm)
        assert stored_bytes(tmp_path) <= 10**6


def test_an_mtp_head_drafts_from_pages_that_came_back(tmp_path):
    model = mtp.headed("qwen3_5")
    cold = run(model, tmp_path, draft="mtp")
    with eager(model.llm(cache_dir=tmp_path, draft="mtp")) as llm, mtp.checking_drafts(llm, model):
        result = llm.generate(PROMPT, **OPTIONS)
    assert (result.usage.cached_tokens, bits(result)) == (149, bits(cold))
    assert cached(model, tmp_path, draft=None) == 0


def test_a_draft_model_has_its_own_pages_back(tmp_path):
    draft, rows = variant("llama", num_hidden_layers=1), []
    for _ in range(2):
        with eager(tiny("llama").llm(cache_dir=tmp_path, draft=draft.folder)) as llm:
            rows.append(counted := [])
            backend = engine_of(llm)._speculator.proposer._backend
            before_each_step(backend, lambda batch, to=counted: to.append(len(batch.tokens)))
            assert bits(llm.generate(PROMPT, **OPTIONS)) == bits(run(tiny("llama"), None))
    assert sum(rows[0]) > len(PROMPT) > 3 * sum(rows[1]) > 0


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3"])
def test_a_picture_comes_back_without_the_tower(name, tmp_path):
    model, results = vision_zoo.seeing(name), []
    for seed in (0, 0, 1):
        chat = vision_zoo.asking(vision_zoo.picture(70, 40, seed), "What is in this picture?")
        with model.llm(cache_dir=tmp_path) as llm:
            results.append((llm.chat(chat, **OPTIONS), llm.stats.patches_computed))
    (cold, patches), (again, none), (other, other_patches) = results
    assert (again.usage.cached_tokens, none) == (cold.usage.prompt_tokens - 1, 0)
    assert bits(again) == bits(cold) != bits(other)
    assert other_patches == patches > 0


def test_another_mmproj_file_changes_the_files(tmp_path):
    path = mmproj_files.gguf_pair("idefics3")
    model = replace(vision_zoo.seeing("idefics3"), folder=path)
    tower = shutil.copyfile(path.with_name("mmproj-F32.gguf"), tmp_path / "mmproj.gguf")
    chat, patches = vision_zoo.asking(vision_zoo.picture(70, 40), "What is in this picture?"), []
    for changed in (False, False, True):
        if changed:
            flip(tower, tower.stat().st_size // 8 * 4)
        with model.llm(cache_dir=tmp_path, mmproj=tower) as llm:
            llm.chat(chat, **OPTIONS)
            patches.append(bool(llm.stats.patches_computed))
    assert patches == [True, False, True]


def test_what_changes_the_bits_changes_the_files(tmp_path, monkeypatch):
    model = tiny("llama")
    run(model, tmp_path)
    for arguments in (
        dict(kv_dtype="float16"),
        dict(kv_dtype="float16", dtype="float32"),
        dict(kv_dtype="q8_0"),
        dict(quant="q8_0"),
        dict(quant="q4_0"),
        dict(backend="torch"),
        dict(backend="torch", quant="q4_0"),
        dict(backend="torch", dtype="bfloat16"),
        dict(random_weights=True),
    ):
        assert cached(model, tmp_path, **arguments) == 0, arguments
    assert cached(model.edited(lambda it: it.update(rms_norm_eps=0.01)), tmp_path) == 0
    with monkeypatch.context() as patch:
        patch.setenv(machine.INSTRUCTION_SET_VARIABLE, _native.instruction_sets()[-1])
        assert cached(model, tmp_path) == 0 or len(_native.instruction_sets()) == 1
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_build", lambda: b"another build")
        assert cached(model, tmp_path) == 0
    assert cached(model, tmp_path, threads=2, step_tokens=17, context=200, draft=None) == 149
    moved = replace(model, folder=shutil.copytree(model.folder, tmp_path / "moved"))
    assert cached(moved, tmp_path) == 149


def test_a_context_that_changes_rope_changes_the_files(tmp_path):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 6, long_factor=[4.0] * 6)
    sizes = dict(original_max_position_embeddings=64, max_position_embeddings=256)
    model = variant("phi3", rope_parameters=rope, sliding_window=None, **sizes)
    contexts = 64, 65, 200
    assert [cached(model, tmp_path, PROMPT[:20], context=it) for it in contexts] == [0, 0, 19]


def test_weights_that_are_replaced_in_place_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SETTLED_NS", 0)
    model, hashed, blocks = tiny("llama").edited(), [], disk_cache._blocks
    monkeypatch.setattr(disk_cache, "_blocks", lambda file: hashed.append(file) or blocks(file))
    assert ([cached(model, tmp_path) for _ in range(2)], len(hashed)) == ([0, 149], 1)
    before = (path := model.folder / WEIGHTS).stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(model, tmp_path) == 0


def test_nothing_is_kept_once_the_weights_change_under_a_model(tmp_path, caplog):
    model = tiny("llama").edited()
    with model.llm(cache_dir=tmp_path) as llm:
        os.utime(model.folder / WEIGHTS, (1, 1))
        llm.generate(PROMPT, **OPTIONS)
    assert stored_files(tmp_path) == []
    assert "have changed" in caplog.text


def test_pages_that_may_hold_nan_are_not_kept(tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][7] = np.nan

    model, clean = tiny("llama").edited(tensors=spoil), [it + (it == 7) for it in PROMPT]
    with model.llm(cache_dir=tmp_path, step_tokens=32) as llm:
        before_each_step(engine_of(llm)._backend, lambda _: time.sleep(0.01))
        with pytest.raises(NumericalError):
            llm.generate([*clean[:50], 7, *clean[51:]], **OPTIONS)
    assert stored_files(tmp_path) == []


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 16
    path.write_bytes(data)


def as_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 9),
    "longer": lambda path: os.truncate(path, path.stat().st_size + 1),
    "version": lambda path: flip(path, 8),
    "label size": lambda path: flip(path, 15),
    "label": lambda path: flip(path, 60),
    "data": lambda path: flip(path, 1000),
    "checksum": lambda path: flip(path, -1),
    "writable": lambda path: path.chmod(0o666),
    "pipe": as_pipe,
    "gone": os.unlink,
}


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_damage_costs_one_prefill(name, tmp_path):
    model = tiny(name)
    expected = bits(run(model, tmp_path / "whole"))
    for kind, damage in list(DAMAGE.items())[:: 1 if name == "llama" else 6]:
        for path in stored_files(shutil.copytree(tmp_path / "whole", tmp_path / kind)):
            damage(path)
        for tokens in (0, 149):
            result = run(model, tmp_path / kind)
            assert (result.usage.cached_tokens, bits(result)) == (tokens, expected), kind


def test_the_pages_before_a_damaged_one_are_used(tmp_path, caplog):
    model = tiny("llama")
    expected = bits(run(model, tmp_path))
    *_, third, second, _ = stored_files(tmp_path)
    shutil.copyfile(second, third)  # whole, but of other tokens
    result = run(model, tmp_path)
    assert (result.usage.cached_tokens, bits(result)) == (64, expected)
    assert caplog.text.count("it holds something else") == 1


def test_a_full_disk_costs_only_time(tmp_path, monkeypatch, caplog):
    def full(file, *_):
        file.write(b"half")
        raise OSError(28, os.strerror(28))

    model, other = tiny("llama"), random_ids(90, 1)
    run(model, tmp_path)
    before = stored_bytes(tmp_path)
    with model.llm(cache_dir=tmp_path) as llm:
        with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
            patch.setattr(file_format, "write", full)
            assert bits(llm.generate(other, **OPTIONS)) == bits(run(model, None, other))
            assert llm.generate(PROMPT, **OPTIONS).usage.cached_tokens == 149
            wait_until_written(llm)
        assert (caplog.text.count("No space left"), stored_bytes(tmp_path)) == (1, before)
        llm.generate(other, **OPTIONS)
    assert cached(model, tmp_path, other) == 89


def test_a_stalled_disk_holds_up_neither_steps_nor_memory(tmp_path, monkeypatch):
    """The write that was given up ends after its page has been overwritten."""
    model, stall, write = tiny("llama"), threading.Event(), file_format.write
    monkeypatch.setattr(file_format, "write", lambda *it: (stall.wait(20), write(*it)))
    monkeypatch.setattr(disk_cache, "_SETTLED_NS", 10**18)
    monkeypatch.setattr(writer, "_MAX_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(cache, "MAX_UNWRITTEN", 4)
    arguments = dict(context=160, cache_dir=tmp_path)
    prompts = [random_ids(150, seed) for seed in range(4)] + [[it] * 9 for it in range(9)]
    with model.llm(memory=tight_memory(model, **arguments), **arguments) as llm:
        first = [llm.generate(prompt, **OPTIONS) for prompt in prompts]
        assert len(engine_of(llm)._scheduler.cache.disk.writer._jobs) <= 4
        assert stored_files(tmp_path) == []
        stall.set()
    with model.llm(**arguments) as llm:
        again = llm.generate(prompts, **OPTIONS)
    assert list(map(bits, again)) == list(map(bits, first))
    assert again[-1].usage.cached_tokens == 8


def test_a_stream_flows_while_a_slow_disk_is_read(tmp_path, monkeypatch):
    model, prompt, events, read = tiny("llama"), random_ids(250), [], Folder.read
    run(model, tmp_path, prompt)

    def slow(*arguments):
        events.append("r")
        time.sleep(0.04)
        return read(*arguments)

    with model.llm(cache_dir=tmp_path, draft=None) as llm:
        monkeypatch.setattr(Folder, "read", slow)
        before_each_step(engine_of(llm)._backend, lambda _: (events.append("s"), time.sleep(1e-3)))
        with llm._client.submit([request_for(llm, [1], max_new_tokens=500, ignore_eos=True)]):
            assert llm.generate(prompt, max_new_tokens=1).usage.cached_tokens == 249
    assert "".join(events).count("rs") >= 4


def test_two_models_see_each_others_files(tmp_path):
    model, prompts = tiny("llama"), [random_ids(100, seed) for seed in range(4)]
    with model.llm(cache_dir=tmp_path) as one, model.llm(cache_dir=tmp_path) as two:
        for prompt, (first, second) in zip(prompts, [(one, two), (two, one)] * 2, strict=True):
            first.generate(prompt, **OPTIONS)
            wait_until_written(first)
            time.sleep(0.03)
            assert second.generate(prompt, **OPTIONS).usage.cached_tokens == 99


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    with tiny("llama").llm(cache_dir=tmp_path / "cache") as llm:
        llm.generate(PROMPT, **OPTIONS)
        wait_until_written(llm)
        shutil.rmtree(tmp_path / "cache")
        llm.generate(PROMPT, **OPTIONS)
    assert cached(tiny("llama"), tmp_path / "cache") == 149


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_closing_keeps_an_unfinished_prefill(name, tmp_path):
    llm, started = tiny(name).llm(cache_dir=tmp_path, step_tokens=50), threading.Event()

    def hold(batch):
        if batch.positions[0] == 100:
            started.set()
            until(lambda: engine_of(llm)._closed)

    before_each_step(engine_of(llm)._backend, hold)
    with llm._client.submit([request_for(llm, PROMPT, **OPTIONS)]):
        started.wait()
        llm.close()
    result = run(tiny(name), tmp_path)
    assert (result.usage.cached_tokens, bits(result)) == (100, bits(run(tiny(name), None)))


def test_an_llm_that_is_closed_or_dropped_leaves_no_thread_and_no_memory(tmp_path):
    threads = set(threading.enumerate())
    llm = tiny("llama").llm(cache_dir=tmp_path)
    llm.generate(PROMPT, **OPTIONS)
    access = weakref.ref(engine_of(llm)._scheduler.cache.disk._access)
    llm.close()
    assert access() is None
    tiny("llama").llm(cache_dir=tmp_path).generate(other := random_ids(90, 1), **OPTIONS)
    gc.collect()
    until(lambda: set(threading.enumerate()) <= threads)
    assert cached(tiny("llama"), tmp_path, other) == 89


CHILD = """
import sys, time, unpad
from unpad.state.disk import file_format

def slowly(file, *rest, write=file_format.write):
    write(file, *rest)
    time.sleep(0.01)

file_format.write = slowly
llm = unpad.LLM(sys.argv[1], kv_dtype="float32", threads=1, cache_dir=sys.argv[2])
for first in range(int(sys.argv[3]), int(sys.argv[4])):
    llm.generate([first, *range(149)], max_new_tokens=1)
"""


def test_processes_share_a_folder_and_may_exit_or_be_killed(tmp_path):
    model = tiny("llama")
    command = [sys.executable, "-c", CHILD, model.folder, tmp_path]
    with (
        subprocess.Popen([*command, "0", "3"]) as exits,
        subprocess.Popen([*command, "2", "200"]) as killed,
    ):
        try:
            assert exits.wait(60) == 0
            until(lambda: len(list(tmp_path.glob("*/*"))) > 22)
        finally:
            killed.kill()
    prompts = [[first, *range(149)] for first in range(8)]
    with model.llm(cache_dir=tmp_path) as llm, model.llm() as plain:
        results = llm.generate(prompts, **OPTIONS)
        assert list(map(bits, results)) == list(map(bits, plain.generate(prompts, **OPTIONS)))
    assert [it.usage.cached_tokens for it in results[:3]] == [149] * 3
    assert not list(tmp_path.glob("*/unfinished*"))


def test_a_server_keeps_its_cache_through_sigterm(tmp_path):
    import openai

    model = speaking("llama")
    flags = ["--port", "0", "--threads", "1", "--kv-dtype", "float32", "--cache-dir", "cache"]
    command = [sys.executable, "-m", "unpad", "serve", model.folder, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as server:
        try:
            url = next(it for line in server.stderr for it in line.split() if "http://" in it)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                client.post("/completions", cast_to=object, body=dict(prompt=PROMPT, max_tokens=2))
            server.send_signal(signal.SIGTERM)
            assert server.wait(30) == 0
        finally:
            server.kill()
    assert cached(model, tmp_path / "cache") == 149


def test_options_that_cannot_work_are_refused(tmp_path):
    (file := tmp_path / "file").touch()
    for arguments, message in (
        (dict(cache_dir=file), "cache_dir cannot hold .*file.*: Not a directory"),
        (dict(cache_dir=""), "cache_dir must be a path"),
        (dict(cache_dir=True), "cache_dir must be a path"),
        (dict(cache_dir=tmp_path, cache_dir_size="lots"), "cache_dir_size must be a number"),
        (dict(cache_dir=tmp_path, prefix_cache=False), "needs prefix_cache"),
    ):
        with pytest.raises(OptionError, match=message):
            tiny("llama").llm(**arguments)
    with pytest.raises(UnsupportedError, match="tensor_parallel"):
        tiny("llama").llm(cache_dir=tmp_path, tensor_parallel=2)
