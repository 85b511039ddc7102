import json
import random
from types import SimpleNamespace

import pytest

from unpad.engine import EngineRequest, Outcome
from unpad.errors import EngineClosedError
from unpad.frontend.handle import Handle
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.request import Request
from unpad.jobs.runner import OrderedRunner, QueueLimits, RowTask


class ManualEngine:
    """Ends a request when the test says so."""

    def __init__(self):
        self.open, self.started = [], []

    def client(self):
        return SimpleNamespace(submit=lambda requests: Handle(self, requests, None), failure=None)

    def submit(self, requests, listener):
        self.listener = listener
        self.open += requests
        self.started += requests

    def cancel(self, requests):
        self.open = [request for request in self.open if request not in requests]

    def end(self, place, error=None):
        self.listener.on_end(self.open.pop(place), Outcome(error))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("unpad.jobs.runner._TICK_SECONDS", 0)


def tasks(prompts):
    for number, prompt in enumerate(prompts):
        request = Request(TokenizedPrompt(prompt), EngineRequest(prompt, None), lambda _: None)
        yield RowTask([request] if prompt else [], lambda _, n=number: [n])


@pytest.mark.parametrize("seed", range(20))
def test_results_keep_their_order_within_every_limit(seed):
    chance, engine, given = random.Random(seed), ManualEngine(), []
    prompts = [[chance.randrange(3)] * chance.choice([0, 1, 40, 80]) for _ in range(200)]
    limits = QueueLimits(*(chance.choice(c) for c in ([1, 5], [1, 30], [1, 10**6], [1, 8, 99])))
    runner = OrderedRunner(engine.client(), tasks(prompts), limits)
    for _, ready in zip(range(2000), runner.results(), strict=False):
        given += ready
        assert len(engine.open) <= limits.in_flight
        assert runner.finished - len(given) <= limits.held_rows + limits.in_flight
        if engine.open:
            engine.end(chance.randrange(len(engine.open)))
    assert given == [[n] for n in range(200)]


def test_a_slow_row_does_not_empty_the_batch_and_closing_cancels():
    engine = ManualEngine()
    results = OrderedRunner(
        engine.client(), tasks([n] for n in range(500)), QueueLimits(4, 8)
    ).results()
    for _ in range(100):
        assert next(results) == [] and len(engine.open) >= 3
        if len(engine.open) == 4:
            engine.end(1)
    assert len(engine.started) > 50
    results.close()
    assert not engine.open


def test_rows_that_share_a_long_prefix_start_together():
    engine = ManualEngine()
    prompts = [[9] * 50 + [2 - n % 3] * 50 + [n] for n in range(12)]
    next(OrderedRunner(engine.client(), tasks(prompts), QueueLimits()).results())
    assert [request.prompt[50] for request in engine.started] == [2] * 4 + [1] * 4 + [0] * 4


def test_a_fault_of_the_engine_is_not_blamed_on_a_row():
    engine = ManualEngine()
    next(results := OrderedRunner(engine.client(), tasks([[1]]), QueueLimits()).results())
    engine.end(0, EngineClosedError())
    with pytest.raises(EngineClosedError):
        next(results)


def test_each_shared_prefix_is_computed_once(batch, tmp_path):
    lines = [f"{'abcde'[n % 5] * 200}{n:03}" for n in range(300)]
    (data := tmp_path / "in.txt").write_text("\n".join(lines))
    summary = json.loads(batch(data, tmp_path / "out", "--json", "--max-new-tokens", 1).out)
    assert summary["tokens_computed"] <= 5 * 200 + 300 * 3
