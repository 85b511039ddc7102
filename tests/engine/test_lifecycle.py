"""Cancellation, failure, threads, forks and closing."""

import asyncio
import gc
import os
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.engines import before_each_step, engine_of
from tests.support.zoo import LLAMA, build, random_ids, tight_memory, tiny
from unpad import errors

ENDLESS = 1 << 17


def settle(llm):
    """Cancellation takes effect on the engine's thread."""
    while llm.stats.running or llm.stats.waiting:
        time.sleep(0.002)
    return llm.stats


@pytest.fixture(params=["llama", "mamba"])
def llm(request):
    with tiny(request.param).llm(context=ENDLESS, draft=None) as llm:
        yield llm


def test_closing_a_stream_frees_its_state_and_keeps_its_prompt_cached(llm):
    prompt = random_ids(70)
    stream = llm.stream(prompt)
    first = next(stream)
    stream.close()
    stats = settle(llm)
    assert stats.live_bytes == 0 and stats.logit_rows < ENDLESS // 2
    again = llm.generate(prompt, max_new_tokens=1)
    assert (again.token_ids, again.usage.cached_tokens) == (first.token_ids, 69)


def test_cancelling_a_task_cancels_its_request(llm):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.agenerate([[1], [2]]), 0.02)

    asyncio.run(give_up())
    stats = settle(llm)
    assert stats.live_bytes == 0 and stats.logit_rows < ENDLESS


def test_ctrl_c_abandons_the_step_under_way_and_leaves_the_engine_usable(interruptible):
    with tiny("llama").llm(context=65536, step_tokens=60000) as llm:
        expected = llm.generate([1, 2], max_new_tokens=5).token_ids
        steps = llm.stats.steps
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(random_ids(60000))
        assert (settle(llm).steps, llm.stats.live_bytes) == (steps, 0)
        assert llm.generate([1, 2], max_new_tokens=5).token_ids == expected


def test_a_prompt_is_prefilled_in_chunks_beside_a_stream(llm):
    stream = llm.stream([1])
    next(stream)
    batches = []
    before_each_step(engine_of(llm)._backend, batches.append)
    llm.generate(random_ids(1000), max_new_tokens=1)
    stream.close()
    shared = [batch.offsets.tolist() for batch in batches if len(batch.tokens) > 2]
    assert len(shared) == 8 and all(offsets[1] == 1 and offsets[2] <= 129 for offsets in shared)


def test_nan_fails_its_own_request_alone():
    model = build("llama", **LLAMA)
    with torch.no_grad():
        model.model.get_input_embeddings().weight[7] = torch.nan
    model.model.save_pretrained(model.folder)
    with model.llm() as llm:
        options = dict(max_new_tokens=20, logit_bias={7: -1e9})
        expected = llm.generate([1, 2, 3], **options).token_ids

        async def both():
            calls = llm.agenerate([1, 2, 7], **options), llm.agenerate([1, 2, 3], **options)
            return await asyncio.gather(*calls, return_exceptions=True)

        failure, result = asyncio.run(both())
        assert isinstance(failure, errors.NumericalError) and "NaN" in str(failure)
        assert result.token_ids == expected
        with pytest.raises(errors.NumericalError):
            llm.score([1, 7, 3, 4])


def test_closing_fails_the_calls_under_way_and_later_ones(llm):
    stream = llm.stream([1])
    next(stream)
    llm.close()
    with pytest.raises(errors.EngineClosedError):
        list(stream)
    with pytest.raises(errors.EngineClosedError):
        llm.generate([1])


def test_an_unreferenced_llm_is_freed():
    llm = tiny("llama").llm(threads=2)
    llm.generate([1], max_new_tokens=2)
    backend = weakref.ref(engine_of(llm)._backend)
    del llm
    for thread in threading.enumerate():
        if thread.name == "unpad-engine":
            thread.join(5)
    gc.collect()
    assert backend() is None


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_can_load_its_own():
    with tiny("llama").llm(threads=2) as llm:
        expected = llm.generate([1], max_new_tokens=3).token_ids
        if (child := os.fork()) == 0:
            try:
                llm.generate([1])
            except errors.EngineClosedError:
                own = tiny("llama").llm(threads=2).generate([1], max_new_tokens=3)
                os._exit(0 if own.token_ids == expected else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


# One for each mix of pages, windows, shared layers, latents and slots.
@pytest.mark.parametrize(
    "name", ["llama", "mistral", "gemma4_moe", "glm4_moe_lite", "mamba", "qwen3_5", "lfm2_moe"]
)
def test_mixed_calls_in_a_small_pool_each_equal_their_solo_run(name):
    generator, stem = random.Random(name), random_ids(60)

    def call():
        prompt = stem[: generator.choice([0, 20, 33, 60])] + random_ids(generator.randint(1, 40))
        kind = generator.choice(
            [{}, dict(num_beams=3), dict(temperature=1.0, seed=1, num_return_sequences=2)]
        )
        options = dict(kind, max_new_tokens=generator.randint(1, 50), logprobs=True)
        return prompt, dict(options, eos_token_id=[4, 9]), generator.random() < 0.25

    calls = [call() for _ in range(24)]
    with tiny(name).llm(prefix_cache=False) as solo:
        expected = [solo.generate(prompt, **options).outputs for prompt, options, _ in calls]
        needs = solo._client.capacity.sizer
    settings = dict(context=160, step_tokens=19, threads=2)
    widest = needs.bytes(needs.of(100, 50, 3))
    memory = tight_memory(tiny(name), **settings) + 2 * widest

    def run(prompt, options, leaves_early):
        if leaves_early:
            stream = llm.stream(prompt, **options)
            next(stream)
            stream.close()
        return llm.generate(prompt, **options).outputs

    with tiny(name).llm(memory=memory, **settings) as llm, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(run, *zip(*calls, strict=True))) == expected
        assert settle(llm).live_bytes == 0
        scheduler = engine_of(llm)._scheduler
        scheduler.cache.prefixes.clear()
        assert all(pool.free == pool.capacity for pool in scheduler.store.pools)


def test_a_back_end_that_cannot_close_hangs_nobody(llm):
    def refuse():
        raise RuntimeError("the device is gone")

    engine_of(llm)._backend.close = refuse
    stream = llm.stream([1])
    next(stream)
    with pytest.raises(RuntimeError, match="the device is gone"):
        llm.close()
    with pytest.raises(errors.EngineClosedError):
        list(stream)


def test_a_fault_in_the_scheduler_fails_every_call_and_says_so(llm):
    stream = llm.stream([1])
    next(stream)
    engine_of(llm)._scheduler.finish = engine_of(llm)._scheduler.add = None
    for call in (lambda: llm.generate([2]), lambda: list(stream), lambda: llm.generate([3])):
        with pytest.raises(errors.EngineClosedError, match="failed with TypeError"):
            call()
    assert "TypeError" in llm._client.failure


def test_a_stream_keeps_its_model_alive():
    stream = tiny("llama").llm().stream([1], max_new_tokens=3)
    gc.collect()
    assert len(list(stream)) == 3

    async def count(stream):
        gc.collect()
        return len([piece async for piece in stream])

    assert asyncio.run(count(tiny("llama").llm().astream([1], max_new_tokens=3))) == 3


def test_cancelling_a_task_stops_the_preparing_of_its_prompts(llm, monkeypatch):
    prepared, entered, may_go = [], threading.Event(), threading.Event()

    def prepare(prompt, task):
        prepared.append(prompt)
        entered.set()
        may_go.wait(30)

    async def give_up():
        call = asyncio.ensure_future(llm.agenerate([[1], [2], [3]]))
        await asyncio.to_thread(entered.wait, 30)
        call.cancel()
        await asyncio.wait([call])
        may_go.set()

    monkeypatch.setattr(llm._client, "prepare", prepare)
    asyncio.run(give_up())
    assert prepared == [[1]]
