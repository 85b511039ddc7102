"""An agent's turns come from the prefix cache, in spite of its billing line and system messages."""

import json

import pytest

import unpad
from benchmarks.workloads.agents import cached_share, tool_loop
from tests.support.chat_models import THINKING_TEMPLATE, babbler
from tests.support.zoo import tiny

SYSTEM = "Follow these rules. " * 20


def chat_turn(live, system, messages):
    body = {"messages": [{"role": "system", "content": system}, *messages], "max_tokens": 1}
    usage = live.json("/v1/chat/completions", body)[1]["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def chat_turn_in_parts(live, system, messages):
    return chat_turn(live, [{"type": "text", "text": it} for it in system.split("\n")], messages)


def responses_turn(live, system, messages):
    body = {"instructions": system, "input": messages, "max_output_tokens": 16}
    usage = live.json("/v1/responses", body)[1]["usage"]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def messages_turn(live, system, messages):
    body = {"system": system, "messages": messages, "max_tokens": 1}
    usage = live.json("/v1/messages", body)[1]["usage"]
    return usage["input_tokens"] + (cached := usage["cache_read_input_tokens"]), cached


@pytest.mark.parametrize("server", ["plain", "thinking"])
@pytest.mark.parametrize("turn", [chat_turn, chat_turn_in_parts, responses_turn, messages_turn])
def test_every_chat_route_keeps_the_history_cached(request, server, turn):
    live, messages, last = request.getfixturevalue(server), [], 0
    for number in range(3):
        messages += [{"role": "user", "content": f"{turn.__name__} {number}. " * 8}]
        messages += [{"role": "system", "content": f"Reminder {number}."}]
        prompt, cached = turn(
            live, f"x-anthropic-billing-header: cch={number};\n{SYSTEM}", messages
        )
        assert cached >= last - 4  # the template may drop the opening of the reasoning
        assert turn(live, SYSTEM, messages) == (last := prompt, prompt - 1)
        messages += [{"role": "assistant", "content": "Yes."}]


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_tool_loop_comes_from_the_cache(name, tmp_path):
    config = tiny(name).config | {"vocab_size": 49152, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = dict(random_weights=True, tokenizer=babbler(), chat_template=THINKING_TEMPLATE)
    with unpad.LLM(tmp_path, threads=1, context=4096, **arguments) as llm:
        # With some seeds, such as 0, a long reply tokenises differently when it goes back, and a
        # hybrid rightly computes it again.
        turns = tool_loop(llm, turns=9, system_words=200, result_words=40, seed=1)
    assert cached_share(turns) >= 0.95
    assert all(it.cached >= 0.9 * it.reusable > 200 for it in turns[1:])
