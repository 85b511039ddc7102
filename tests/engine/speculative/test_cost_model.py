"""The length of drafts, on a simulated clock."""

import random

import pytest

from tests.support.drafts import Scripted
from tests.support.engines import before_each_step, engine_of
from tests.support.zoo import random_ids, tiny
from unpad.backends.base import NOT_FINITE
from unpad.engine.speculative import speculator
from unpad.engine.speculative.cost_model import CPU_KNEE, DraftCostModel

TOKENS = 400


def timed(costs, load=1):
    model = DraftCostModel(CPU_KNEE)
    for rows, seconds in [(0, 1), *costs.items()] * 3:
        model.record_step(load, rows, seconds, decode_only=True)
    return model


def test_a_draft_stops_before_the_size_that_was_measured_to_be_slow():
    chances = [0.9**depth for depth in range(1, 9)]
    assert timed({3: 1.1, 4: 2.4}).best(1, chances)[0] == 3
    assert timed({3: 1.1, 8: 1.3}).best(1, chances)[0] == 8


def test_the_same_drafts_pay_alone_but_not_in_a_large_batch():
    model = DraftCostModel(CPU_KNEE)
    assert model.best(1, [0.5])[0] == 1 and model.best(16, [0.5] * 16)[0] == 0
    assert model.may_draft(16, decode_only=False) and not model.may_draft(200, decode_only=False)


def test_one_slow_step_rules_nothing_out_and_a_slow_period_is_forgotten():
    model = timed({})
    model.record_step(1, 1, 50, decode_only=True)
    assert model.best(1, [0.9])[0] == 1
    model = timed({1: 50})
    assert model.best(1, [0.9])[0] == 0
    for _ in range(3000):
        model.record_step(1, 0, 1, decode_only=True)
    assert model.best(1, [0.9])[0] == 1


def test_a_size_that_has_been_cheap_is_tried_again_soon_after_a_slow_period():
    model = timed({})
    for seconds in [1.1] * 5 + [3] * 3:
        model.record_step(1, 1, seconds, decode_only=True)
    assert model.best(1, [0.9])[0] == 0
    for _ in range(20):
        model.record_step(1, 0, 1, decode_only=True)
    assert model.best(1, [0.9])[0] == 1


@pytest.mark.parametrize(("plain_after", "rows"), [(1.0, 0), (1.8, 1), (50, 1)])
def test_a_slower_machine_is_not_taken_for_slower_drafts(plain_after, rows):
    model = timed({})
    for drafted, seconds in [(1, 2)] * 5 + [(0, plain_after)] * 3:
        model.record_step(1, drafted, seconds, decode_only=True)
    length, speed_up = model.best(1, [0.9])
    assert length == rows and speed_up < 1.9


@pytest.fixture(scope="module")
def expected():
    with tiny("llama").llm(draft=None) as llm:
        return llm.generate(random_ids(9), max_new_tokens=TOKENS, temperature=1.0, seed=0)


@pytest.fixture
def speed_up(expected, monkeypatch):
    """Tokens for each unit of time, where a step of one row takes 1."""

    def run(accuracy, proposer_cost, row_cost, assumed_cost=0.1, **script):
        now, generator = [0.0], random.Random(0)
        monkeypatch.setattr(speculator, "perf_counter", lambda: now[0])

        def taking(call, seconds):
            def slowly(first, *rest):
                now[0] += seconds(first)
                return call(first, *rest)

            return slowly

        def plan():
            share = accuracy(now[0]) if callable(accuracy) else accuracy
            return 15, next((n for n in range(15) if generator.random() >= share), 15)

        proposer = Scripted([random_ids(9)], [expected], plan, **script)
        proposer.cost = assumed_cost
        proposer.propose = taking(proposer.propose, lambda _: proposer_cost)
        with tiny("llama").llm(draft="ngram") as llm:
            engine = engine_of(llm)
            engine._speculator.proposer, engine._speculator.uses_ngrams = proposer, False

            def tick(batch):
                now[0] += 1 + row_cost * (len(batch.tokens) - 1)

            before_each_step(engine._backend, tick)
            result = llm.generate(random_ids(9), max_new_tokens=TOKENS, temperature=1.0, seed=0)
        assert result == expected
        return TOKENS / (now[0] - 8 * row_cost)  # less the prompt's other rows

    return run


@pytest.mark.parametrize(("accuracy", "proposer_cost"), [(0.6, 0.1), (0.8, 0.3), (0.97, 0.05)])
def test_drafts_come_close_to_the_best_fixed_length(speed_up, accuracy, proposer_cost):
    best = max(
        sum(accuracy**depth for depth in range(length + 1)) / (1 + length * (proposer_cost + 0.1))
        for length in range(16)
    )
    assert speed_up(accuracy, proposer_cost, 0.1) > 0.88 * best


@pytest.mark.parametrize(
    ("accuracy", "proposer_cost", "row_cost"), [(0, 0.1, 0.1), (0.7, 0.9, 0.1), (0.6, 0.1, 1.0)]
)
def test_drafts_that_do_not_pay_are_given_up(speed_up, accuracy, proposer_cost, row_cost):
    assert speed_up(accuracy, proposer_cost, row_cost) > 0.97


def test_a_costly_proposer_that_is_mostly_right_gets_longer_drafts(speed_up):
    with_one_token = 1.97 / (1 + 0.45 + 0.125)
    assert speed_up(0.97, 0.45, 0.125, assumed_cost=0.45) > 1.08 * with_one_token


def test_a_proposer_that_yields_only_nan_is_given_up(speed_up):
    assert speed_up(0, 0.2, 0.1, wrong=lambda _: NOT_FINITE) > 0.97


def test_a_long_prompt_is_not_prefilled_by_a_draft_model_that_cannot_pay():
    with tiny("llama").llm(draft=tiny("llama").folder) as llm:
        llm.generate(random_ids(500), max_new_tokens=8)
        assert engine_of(llm)._speculator.proposer._backend.seconds == 0
        llm.generate(random_ids(9), max_new_tokens=8)
        assert llm.stats.accepted  # it is tried where that costs little


def test_drafts_come_back_when_proposals_get_better(speed_up):
    assert speed_up(lambda now: 0 if now < 120 else 0.95, 0.1, 0.1) > 1.3
