"""Engines of several models, on one thread pool."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unpad
from tests.support.chat_models import babbler
from tests.support.engines import before_each_step, engine_of
from tests.support.servers import until
from unpad.engine import turns as module
from unpad.engine.turns import Turn, Turns
from unpad.errors import EngineClosedError

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LONG_TEXTS = [f"{n} " + "word " * 250 for n in range(8)]


@pytest.mark.parametrize("seed", range(3))
def test_one_runs_at_a_time_and_short_steps_get_as_much_time_as_long_ones(monkeypatch, seed):
    now, turns, inside, start = [0.0], Turns(), [], threading.Barrier(3)
    monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def run(longest_step):
        chance, turn, used = random.Random(seed), Turn(turns, lambda: None), 0.0
        start.wait()
        while now[0] < 10:
            with turn:
                until(lambda: now[0] or len(turns._active) == 3)
                for _ in range(10**9 if longest_step < 0.01 else chance.randint(1, 200)):
                    inside.append(turn)
                    time.sleep(0)
                    now[0] += (step := chance.uniform(0, longest_step))
                    used += step
                    assert inside.pop() is turn and not inside
                    if now[0] >= 10:
                        break
                    turn.give_way()
        return used

    with ThreadPoolExecutor(3) as pool:
        short, *others = pool.map(run, (0.008, 0.05, 0.3))
    assert short > 3 and short > max(others) - 0.4
    assert not turns._active and turns._holder is None


@pytest.fixture
def pair():
    chat, embedder = unpad.LLM.together([babbler(), EMBEDDER], threads=2, step_tokens=2048)
    with chat, embedder:
        yield chat, embedder


def test_a_stream_flows_inside_another_models_step_and_no_bit_changes(pair, monkeypatch):
    monkeypatch.setattr(module, "LEAD_SECONDS", 0.001)
    chat, embedder = pair
    assert engine_of(chat)._backend._cpu is engine_of(embedder)._backend._cpu
    options = dict(max_new_tokens=40, ignore_eos=True, logprobs=True)
    vectors, expected = embedder.embed(LONG_TEXTS), chat.generate("a", **options).outputs[0]
    steps, began, seen = embedder.stats.steps, threading.Event(), []
    before_each_step(engine_of(embedder)._backend, lambda batch: began.set())
    before_each_step(engine_of(chat)._backend, lambda batch: seen.append(embedder.stats.steps))
    with ThreadPoolExecutor(1) as pool:
        embedding = pool.submit(embedder.embed, LONG_TEXTS)
        began.wait(30)
        found = chat.generate("a", **options).outputs[0]
        np.testing.assert_array_equal(embedding.result(), vectors)
    assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
    assert embedder.stats.steps == steps + 1 and seen.count(steps) > 1


def test_a_model_outlives_the_one_whose_threads_it_took_which_it_may_close_in_a_step(pair):
    chat, embedder = pair
    expected = embedder.embed("a")
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(chat.generate, "a", max_new_tokens=60_000, ignore_eos=True)
        until(lambda: chat.stats.steps)
        before_each_step(engine_of(embedder)._backend, lambda batch: chat.close())
        np.testing.assert_array_equal(embedder.embed("a"), expected)
        with pytest.raises(EngineClosedError):
            endless.result(30)


def test_a_paused_program_refuses_to_run_again(monkeypatch):
    def reenter(turns):
        backend.programs["main"].replay(0, 1, -1, 0)

    monkeypatch.setattr(Turns, "on_pause", reenter)
    first, second = unpad.LLM.together([babbler()] * 2, threads=1, context=64)
    with first, second:
        backend = engine_of(first)._backend
        backend.pause()
        with pytest.raises(ValueError, match="paused step"):
            first.generate("a", max_new_tokens=1)
        assert (
            first.generate("a", max_new_tokens=1).text
            == second.generate("a", max_new_tokens=1).text
        )
