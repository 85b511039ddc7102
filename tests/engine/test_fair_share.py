"""No caller starves another, of steps or of memory. The test takes the engine's thread's place."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.decoding import assert_nothing_leaked
from tests.support.drafts import eager
from tests.support.engines import before_each_step, engine_of, request_for
from tests.support.zoo import random_ids, tiny
from unpad.engine import scheduler
from unpad.engine.fair_share import FIRST_STEPS, LONG_STEP

SHORT_STEP = 16
SMALL = dict(max_new_tokens=5, ignore_eos=True, logprobs=True)
WIDE = dict(temperature=1.0, seed=1, ignore_eos=True, logprobs=True)
both = pytest.mark.parametrize("name", ["llama", "mamba"])


class Call:
    """One caller."""

    def __init__(self, llm, prompts, **options):
        self.prompts, self.options, self.outputs = prompts, options, {}
        self.requests = {it.spec: it for it in (request_for(llm, p, **options) for p in prompts)}
        engine = engine_of(llm)
        engine._thread = engine._thread or threading.current_thread()
        engine.submit(self.requests, self)

    def on_end(self, spec, outcome):
        self.outputs[spec] = outcome.error or self.requests[spec].result(outcome).outputs

    @property
    def done(self):
        return len(self.outputs) == len(self.requests)

    def assert_as_alone(self, name):
        with tiny(name).llm(context=8192, draft=None) as solo:
            expected = [it.outputs for it in solo.generate(self.prompts, **self.options)]
        assert [self.outputs[spec] for spec in self.requests] == expected


@contextmanager
def stepped(name, **settings):
    with tiny(name).llm(**{"context": 8192, "draft": None, **settings}) as llm:
        engine = engine_of(llm)
        engine._scheduler.fair_share.short_step = SHORT_STEP  # as for a model of real size
        engine._scheduler.fair_share.host_cost = lambda seconds: 0  # or the clock would count
        try:
            yield llm
            assert not engine._take_arrivals()
            assert_nothing_leaked(llm)
            assert not engine._scheduler._callers
        finally:
            engine._thread = None


def step(llm):
    """Returns the tokens computed."""
    engine, before = engine_of(llm), llm.stats.tokens_computed
    assert engine._take_arrivals()
    engine._step()
    return llm.stats.tokens_computed - before


def finish(llm, *calls):
    sizes = []
    while not all(call.done for call in calls):
        sizes.append(step(llm))
    return sizes


@both
def test_a_lone_caller_runs_full_steps(name):
    with stepped(name, prefix_cache=False) as llm:
        assert finish(llm, Call(llm, [random_ids(5120)], max_new_tokens=1)) == [512] * 10
        many = [random_ids(64, seed) for seed in range(32)]
        assert finish(llm, Call(llm, many, max_new_tokens=1)) == [512] * 4


@both
@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        ([random_ids(4000)], SMALL),
        ([random_ids(700, seed) for seed in range(6)], SMALL),
        ([[seed, 1] for seed in range(8)], dict(WIDE, num_return_sequences=128, max_new_tokens=4)),
        ([[seed, 1] for seed in range(8)], dict(SMALL, num_beams=64)),
    ],
    ids=["long", "several", "samples", "beams"],
)
def test_a_small_request_takes_a_few_short_steps_beside_a_large_one(name, prompts, options):
    with stepped(name) as llm:
        large = Call(llm, prompts, **options)
        step(llm), step(llm)
        small = Call(llm, [random_ids(30, 99)], **SMALL)
        sizes = finish(llm, small)
        assert len(sizes) <= 6 and sum(sizes) <= 2 * 30 + 5 * (1 + SHORT_STEP)
        assert min(sizes) > 1 and not large.done
        assert max(finish(llm, large)) > LONG_STEP
    small.assert_as_alone(name), large.assert_as_alone(name)


def test_a_small_request_waits_only_a_short_step_for_a_prefix_that_it_shares():
    with stepped("llama") as llm:
        large = Call(llm, [prompt := random_ids(4000)], **SMALL)
        step(llm)
        sizes = finish(llm, Call(llm, [[*prompt[:25], 1, 2]], **SMALL))
        assert sizes == [27, 2 + SHORT_STEP, *[1 + SHORT_STEP] * 4]
        finish(llm, large)


def test_a_prompt_gets_more_of_a_step_that_many_replies_share():
    with stepped("llama") as llm:
        replies = [Call(llm, [[seed]], **SMALL) for seed in range(16)]
        assert finish(llm, Call(llm, [random_ids(192)], max_new_tokens=1)) == [16 + 64] * 3
        finish(llm, *replies)


def test_two_long_prompts_share_full_steps_equally():
    with stepped("llama") as llm:
        calls = [Call(llm, [random_ids(2048, seed)], max_new_tokens=1) for seed in range(2)]
        assert [step(llm) for _ in range(7)] == [512] * 7
        assert [it.computed for it in engine_of(llm)._scheduler.running] == [7 * 256] * 2
        finish(llm, *calls)


def test_deep_tokens_count_for_more_and_a_long_reply_slows_nobody_for_ever():
    with stepped("llama") as llm:
        reply = Call(llm, [[1]], max_new_tokens=FIRST_STEPS + 3, ignore_eos=True)
        for _ in range(FIRST_STEPS - 1):
            step(llm)
        long = Call(llm, [random_ids(7000)], max_new_tokens=1)
        assert finish(llm, reply) == [1 + SHORT_STEP] * 2 + [1 + 128] * 2
        while engine_of(llm)._scheduler.running[0].computed < 6144:
            step(llm)
        assert finish(llm, Call(llm, [[1]], **SMALL)) == [1 + SHORT_STEP // 4] * 5
        finish(llm, long)


def test_slow_sampler_parameters_count_against_their_own_caller(monkeypatch):
    def slow(policy):
        def params(index):
            clock[0] += 0.0081
            if clock[0] > 1 and not smalls:
                smalls.append(Call(llm, [[1]], **SMALL))
            return type(policy).params(policy, index)

        policy.params = params

    clock, smalls = [0.0], []
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    with stepped("llama") as llm:
        del engine_of(llm)._scheduler.fair_share.host_cost
        large = Call(llm, [[1], [2]], num_return_sequences=128, max_new_tokens=2, **WIDE)
        for spec in large.requests:
            slow(spec.policy)
        assert [step(llm), step(llm)] == [2, 122]  # of 256, when the small one arrived
        assert finish(llm, *smalls) == [1 + SHORT_STEP // 8] * 5
        finish(llm, large)
    large.assert_as_alone("llama")


def test_a_policy_that_cannot_make_its_parameters_fails_alone():
    with stepped("llama") as llm:
        broken, sound = (Call(llm, [[seed]], **SMALL) for seed in range(2))
        step(llm)
        next(iter(broken.requests)).policy.params = lambda index: 1 / 0
        finish(llm, broken, sound)
    assert list(map(type, broken.outputs.values())) == [ZeroDivisionError]
    sound.assert_as_alone("llama")


def test_more_callers_than_a_step_has_tokens_take_turns():
    with stepped("llama", step_tokens=8) as llm:
        calls = [Call(llm, [[seed]], max_new_tokens=60, ignore_eos=True) for seed in range(20)]
        for _ in range(20):
            step(llm)
        assert len(finish(llm, Call(llm, [random_ids(6)], **SMALL))) <= 6 + 5 * 3
        assert not any(call.done for call in calls)
        finish(llm, *calls)


@both
def test_a_caller_that_fills_the_cache_gives_some_of_it_up(name):
    with stepped(name, prefix_cache=False) as llm:
        engine_of(llm)._scheduler.store.pools[0].capacity = 16 if name == "llama" else 4
        large = Call(llm, [random_ids(60, s) for s in range(8)], max_new_tokens=60, ignore_eos=True)
        for _ in range(45):
            step(llm)
        small = Call(llm, [random_ids(100, 99)], **SMALL)
        assert len(finish(llm, small)) <= 6 and not large.outputs and llm.stats.preemptions
        finish(llm, large)
    small.assert_as_alone(name), large.assert_as_alone(name)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (995, dict(SMALL, max_new_tokens=29)),
        (5, dict(WIDE, num_return_sequences=32, max_new_tokens=27)),
        (20, dict(WIDE, num_return_sequences=16, max_new_tokens=44)),
        (965, dict(WIDE, num_return_sequences=2, max_new_tokens=27)),
        (770, dict(SMALL, num_beams=8, max_new_tokens=30)),
    ],
)
def test_one_prompt_that_fills_the_cache_lends_its_last_pages_and_still_ends(length, options):
    with stepped("llama") as llm:
        engine_of(llm)._scheduler.store.pools[0].capacity = 32
        large = Call(llm, [random_ids(length)], **options)
        step(llm), step(llm), step(llm)
        waits = []
        while not large.done:
            small = Call(llm, [random_ids(20 + 20 * (len(waits) % 2), len(waits))], **SMALL)
            waits.append(len(finish(llm, small)))
            assert len(waits) < 100
        assert waits[0] <= 7 and max(waits) <= 12
    large.assert_as_alone("llama"), small.assert_as_alone("llama")


def test_small_requests_pass_one_that_waits_for_memory_but_not_for_ever():
    with stepped("llama", prefix_cache=False) as llm:
        engine_of(llm)._scheduler.store.pools[0].capacity = 32
        first = Call(llm, [random_ids(600)], max_new_tokens=40, ignore_eos=True)
        step(llm)
        whole = Call(llm, [random_ids(1020)], max_new_tokens=1)
        assert len(finish(llm, Call(llm, [[1, 2]], **SMALL))) == 5 and not first.done
        smalls = []
        while not whole.done:  # they overlap, so the cache never empties by itself
            smalls.append(Call(llm, [[1, 2]], **SMALL))
            step(llm), step(llm)
            assert len(smalls) < 100
        finish(llm, *smalls)


def test_nobody_waits_for_a_prefix_that_is_queued_behind_its_own_callers_work():
    with stepped("llama") as llm:
        prompts = [*([seed] for seed in range(20)), random_ids(2000)]
        large = Call(llm, prompts, max_new_tokens=50, ignore_eos=True)
        step(llm)
        assert len(finish(llm, Call(llm, [prompts[-1][:520]], **SMALL))) <= 7
        finish(llm, large)


@pytest.mark.parametrize(("name", "draft"), [("llama", None), ("mamba", None), ("llama", "ngram")])
def test_a_long_step_is_interrupted_for_another_caller_but_not_again_and_again(name, draft):
    with stepped(name, draft=draft) as llm:
        backend, smalls = engine_of(llm)._backend, []
        if draft:
            eager(llm, most_rows=512)
            prompts = [[seed, 5] for seed in range(40)]
            large = Call(llm, prompts, max_new_tokens=300, logit_bias={5: 50.0})
            while step(llm) <= LONG_STEP:
                pass
        else:
            large = Call(llm, [random_ids(4000)], **SMALL)
            step(llm)
        sizes = []
        for _ in range(4):
            before_each_step(backend, lambda _: smalls.append(Call(llm, [[1, 2]], **SMALL)))
            sizes.append(step(llm))
            del backend.launch
            finish(llm, *smalls)
        assert sizes[0] == 0 and all(0 < size <= LONG_STEP for size in sizes[1:])
        finish(llm, large)
    large.assert_as_alone(name)


def test_a_step_that_overwrites_recurrent_state_is_not_interrupted():
    with stepped("mamba", prefix_cache=False) as llm:
        large = Call(llm, [[seed % 99] for seed in range(300)], **SMALL)
        step(llm)
        smalls = []
        before_each_step(
            engine_of(llm)._backend, lambda _: smalls.append(Call(llm, [[1]], **SMALL))
        )
        assert step(llm) == 300
        del engine_of(llm)._backend.launch
        finish(llm, large, *smalls)
