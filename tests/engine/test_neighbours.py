"""An engine beside other engines, forks and signals, each while it is busy."""

import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.decoding import assert_nothing_leaked
from tests.support.zoo import random_ids, tiny
from unpad.errors import EngineClosedError

CALL = dict(prompts=[random_ids(40), random_ids(9)], max_new_tokens=12, num_beams=2, logprobs=True)


def answer(llm):
    return [result.outputs for result in llm.generate(**CALL)]


def test_two_engines_run_side_by_side_and_one_outlives_the_other():
    first, second = (tiny(name).llm(threads=2) for name in ("llama", "mamba"))
    with first, second, ThreadPoolExecutor(6) as pool:
        alone = {llm: answer(llm) for llm in (first, second)}
        assert list(pool.map(answer, [first, second] * 4)) == [*alone.values()] * 4
        doomed, spared = ([pool.submit(answer, llm) for _ in range(3)] for llm in alone)
        for closing in [pool.submit(first.close) for _ in range(3)]:
            closing.result()
        assert [call.result() for call in spared] == [alone[second]] * 3
        for call in doomed:
            assert isinstance(call.exception(), EngineClosedError) or call.result() == alone[first]


FORKING = """
import os, sys, unpad
llm = unpad.LLM(sys.argv[1], threads=2, context=1 << 16)
expected = llm.generate([1], max_new_tokens=3).token_ids
stream = llm.stream([2])
next(stream)
for action in (llm.close, stream.close, lambda: list(stream), lambda: llm.generate([1])):
    if os.fork() == 0:
        try:
            action()
        except unpad.errors.EngineClosedError:
            print("refused", flush=True)
        sys.exit()  # with every finaliser
    assert os.wait()[1] == 0
assert llm.generate([1], max_new_tokens=3).token_ids == expected
"""


FORKING_TASKS = """
import asyncio, os, sys, threading, unpad
llm = unpad.LLM(sys.argv[1], threads=1, context=1 << 16)
loop, go_on = asyncio.new_event_loop(), threading.Event()
def prompts():
    go_on.wait()
    yield [1]
def start(call):
    task = asyncio.ensure_future(call, loop=loop)
    loop.run_until_complete(asyncio.sleep(0.1))
    return task
unstarted, started = llm.astream([1]), llm.astream([2])
loop.run_until_complete(anext(started))
waiting = start(anext(llm.astream([3], num_beams=2, ignore_eos=True, early_stopping="never")))
preparing = start(llm.agenerate(prompts()))
if os.fork() == 0:
    for call in (anext(unstarted), waiting, preparing):
        try:
            loop.run_until_complete(call)
        except unpad.errors.EngineClosedError:
            print("refused", flush=True)
    os._exit(0)
os._exit(os.wait()[1])
"""

# The signal arrives while the main thread holds the engine's lock.
CLOSING = """
import signal, sys, unpad
llm = unpad.LLM(sys.argv[1], threads=1, context=1 << 16)
signal.signal(signal.SIGTERM, lambda *_: llm.close())
stream, engine = llm.stream([1]), llm._client._engine
next(stream)
start = engine._start_thread
engine._start_thread = lambda: (signal.raise_signal(signal.SIGTERM), start())
for action in (lambda: llm.generate([2]), lambda: list(stream)):
    try:
        action()
    except unpad.errors.EngineClosedError:
        print("refused")
"""


@pytest.mark.parametrize(
    ("program", "refusals"),
    [(FORKING, 2), (FORKING_TASKS, 3), (CLOSING, 2)],
    ids=["fork in mid-step", "fork with tasks waiting", "close from a signal handler"],
)
def test_a_fork_or_a_signal_hangs_nobody(program, refusals):
    command = [sys.executable, "-c", program, tiny("llama").folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            printed = process.communicate(timeout=60)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (process.returncode, printed.split()) == (0, [b"refused"] * refusals)


def test_ctrl_c_at_any_moment_leaves_nothing_behind(interruptible):
    chance = random.Random(0)
    with tiny("granite").llm(threads=2, context=1 << 16, step_tokens=32) as llm:
        expected = answer(llm)
        for _ in range(40):
            timer = threading.Timer(0.01 * chance.random(), os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                llm.generate([random_ids(200, seed) for seed in range(3)], num_beams=2)
            timer.join()
        assert answer(llm) == expected
        assert_nothing_leaked(llm)
