"""Prefixes are computed once, with a KV cache, which rewinds, and with recurrent state."""

import random

import pytest

from tests.support.decoding import assert_nothing_leaked, memory_for, speaking
from tests.support.engines import before_each_step, engine_of, request_for
from tests.support.zoo import random_ids, tiny
from unpad.engine.prefix_policy import MIN_SHARED_TOKENS
from unpad.state import prefix_cache

pytestmark = pytest.mark.parametrize("name", ["llama", "mamba"])

OPTIONS = dict(max_new_tokens=6, logprobs=True, ignore_eos=True)

# Reasoning is shown only for replies since the user last spoke, and the prompt opens some.
FORGETFUL = """
{%- set found = namespace(user=0) %}
{%- for message in messages %}
  {%- if message.role == "user" %}{% set found.user = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {{- "<|im_start|>" + message.role + "\n" }}
  {%- if message.role == "assistant" and loop.index > found.user %}
    {{- "<think>\n" + message.reasoning_content + "\n</think>\n" }}
  {%- endif %}
  {{- message.content + "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n<think>\n" }}{% endif %}"""


def says(role, number):
    message = {"role": role, "content": f"This is message number {number} of the chat. " * 2}
    return dict(message, reasoning_content="Let me see.") if role == "assistant" else message


def tokens_in(llm, messages):
    return len(llm.tokenizer.encode_chat(messages, add_generation_prompt=False))


@pytest.mark.parametrize("template", [None, FORGETFUL], ids=["plain", "forgetful"])
@pytest.mark.parametrize("beams", [1, 3])
def test_each_turn_resumes_from_the_last_user_message_or_later(name, template, beams):
    model, chat, done = speaking(name), [says("system", 0)], 0
    with (
        model.llm(chat_template=template) as warm,
        model.llm(chat_template=template, prefix_cache=False) as cold,
    ):
        for turn in range(4):
            chat.append(says("user", turn))
            result = warm.chat(chat, num_beams=beams, **OPTIONS)
            assert result.outputs == cold.chat(chat, num_beams=beams, **OPTIONS).outputs
            assert result.usage.cached_tokens >= done
            done = tokens_in(warm, chat)
            chat.append(says("assistant", turn))
        assert_nothing_leaked(warm)


@pytest.mark.parametrize("first_seen", [0, 3])
def test_a_tool_loop_leaves_the_chat_before_it_cached(name, first_seen, monkeypatch):
    """Even if the loop outlasts the cache, or began before this engine saw it."""
    monkeypatch.setattr(prefix_cache, "MAX_SNAPSHOTS", 6)
    chat, done = [says("system", 0), says("user", 0)], 0
    with speaking(name).llm(chat_template=FORGETFUL) as llm:
        before_loop = tokens_in(llm, chat)
        for call in range(7):
            if call >= first_seen:
                assert llm.chat(chat, **OPTIONS).usage.cached_tokens >= done
                done = tokens_in(llm, chat)
            chat += [says("assistant", call), says("tool", call)]
        chat += [says("assistant", 9), says("user", 1)]
        assert before_loop <= llm.chat(chat, **OPTIONS).usage.cached_tokens < done


def test_a_reply_that_comes_back_unchanged_is_not_computed_again(name):
    with tiny(name).llm() as llm:
        ids = random_ids(50)
        ids += llm.generate(ids, **OPTIONS).token_ids + random_ids(10)
        assert llm.generate(ids, **OPTIONS).usage.cached_tokens == 55


@pytest.mark.parametrize("step_tokens", [16, 512])
def test_a_tree_of_prompts_in_one_call_is_computed_once(name, step_tokens):
    def part(first, length):
        return [first, *random_ids(length - 1, first)]

    prompts = [part(0, 70) + part(a, 45) + part(b, 20) for a in (1, 2, 3) for b in (4, 5, 6)] * 2
    random.Random(0).shuffle(prompts)
    options = dict(OPTIONS, max_new_tokens=1)
    with tiny(name).llm(step_tokens=step_tokens) as llm, tiny(name).llm(prefix_cache=False) as cold:
        results = llm.generate(prompts, **options)
        assert [r.outputs for r in results] == [
            r.outputs for r in cold.generate(prompts, **options)
        ]
        # A repeated prompt runs its last token again, for the logits.
        assert llm.stats.tokens_computed == 70 + 3 * 45 + 9 * 20 + 9
        assert llm.stats.cached_tokens == sum(result.usage.cached_tokens for result in results)


def test_a_prompt_that_arrives_during_a_long_one_shares_its_beginning(name):
    first = random_ids(400)
    with tiny(name).llm(step_tokens=16) as llm:
        late = request_for(llm, first[:200] + [0] * 30, **OPTIONS)
        with llm._client.submit() as handle:
            before_each_step(
                engine_of(llm)._backend, lambda _: llm.stats.steps == 2 and handle.add([late])
            )
            llm.generate(first, **OPTIONS)
            assert handle.results()[0].usage.cached_tokens == 200
        assert_nothing_leaked(llm)


def test_followers_go_on_when_the_prompt_they_wait_for_is_cancelled(name):
    shared = random_ids(100)
    with tiny(name).llm(step_tokens=16) as llm, tiny(name).llm(prefix_cache=False) as cold:
        leader, follower = (request_for(llm, [*shared, last], **OPTIONS) for last in (1, 2))
        engine = engine_of(llm)
        before_each_step(
            engine._backend, lambda _: llm.stats.steps == 3 and engine.cancel([leader.spec])
        )
        with llm._client.submit([leader]):
            [result] = llm._client.run([follower])
        assert result.outputs == cold.generate([*shared, 2], **OPTIONS).outputs
        assert_nothing_leaked(llm)


def test_cached_prefixes_give_way_to_requests_oldest_first(name):
    prompts = [random_ids(60, seed) for seed in range(12)]
    with tiny(name).llm(context=128, memory=memory_for(tiny(name), 128, 64, 64, 3)) as llm:
        for prompt in prompts:
            llm.generate(prompt, **OPTIONS)
            assert llm.stats.cached_bytes <= llm.plan.cache
        assert llm.generate(prompts[-1], **OPTIONS).usage.cached_tokens == 59
        assert llm.generate(prompts[0], **OPTIONS).usage.cached_tokens < MIN_SHARED_TOKENS
        assert llm.stats.preemptions == 0


def test_with_the_cache_off_nothing_is_kept(name):
    with tiny(name).llm(prefix_cache=False) as llm:
        results = llm.generate([random_ids(50)] * 2, **OPTIONS)
        assert [result.usage.cached_tokens for result in results] == [0, 0]
        assert llm.stats.cached_bytes == 0
