import copy
import json
import random

import pytest

from tests.support.chat_families import FAMILIES
from tests.support.chat_models import THINKING_TEMPLATE, WEATHER
from tests.support.chat_templates import TEMPLATES, UNPARSEABLE, WITHOUT_CALLS
from tools.check_templates import byte_tokenizer, check
from unpad.errors import OptionError, PromptError, TemplateError
from unpad.frontend.prompts import Chat, ChatSettings, InputProcessor
from unpad.text.conversation import adapt_chat
from unpad.text.replies import ReplyParser

ASK = {"role": "user", "content": "Hi"}
EVERY = TEMPLATES | WITHOUT_CALLS


def called(*ids, text=None):
    calls = [
        {"id": it, "type": "function", "function": {"name": "f", "arguments": f'{{"a": "<{it}>"}}'}}
        for it in ids
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(to, text):
    return {"role": "tool", "tool_call_id": to, "content": text}


def render(template, messages, **settings):
    inputs = InputProcessor(byte_tokenizer(template), 258, 4096, None, False)
    text, _, reply = inputs.render(Chat(messages, ChatSettings(**settings)))
    return text, reply


@pytest.mark.parametrize("name", EVERY)
def test_nothing_is_missing_from_the_prompt_and_calls_parse_back(name):
    verdict, cause = check(EVERY[name])
    assert verdict == ("own syntax" if name in TEMPLATES else "prompted syntax"), cause


@pytest.mark.parametrize("name", EVERY)
def test_any_history_reaches_the_prompt_whole(name):
    rng, tokenizer = random.Random(0), byte_tokenizer(EVERY[name])
    for _ in range(15):
        labels = iter(f"Zq{number}." for number in range(99))
        messages = [{"role": "user", "content": next(labels)}]
        for role in rng.choices(["user", "assistant", "system", "calls", "calls"], k=5):
            if role == "calls":
                ids = [next(labels) for _ in range(rng.randint(1, 3))]
                messages.append(called(*ids, text=rng.choice([None, "", next(labels)])))
                messages += [result(it, next(labels)) for it in rng.sample(ids, len(ids))]
            else:
                messages.append({"role": role, "content": next(labels)})
        before = copy.deepcopy(messages)
        prompt = adapt_chat(tokenizer, messages, [WEATHER]).render()
        wanted = [f"Zq{it.partition('.')[0]}." for it in json.dumps(messages).split("Zq")[1:]]
        assert [it for it in (*wanted, "Kraków") if it not in prompt] == []
        assert "None" not in prompt and messages == before


def test_a_history_that_the_template_takes_is_not_changed():
    tokenizer, call = byte_tokenizer(TEMPLATES["hermes"]), called("1", text="Wait.")
    messages = [ASK, call, result("1", "Rain"), {"role": "system", "content": "Late."}, ASK, ASK]
    prompt = adapt_chat(tokenizer, messages, [WEATHER]).render()
    call["tool_calls"][0]["function"]["arguments"] = {"a": "<1>"}
    assert prompt == tokenizer.render_chat(messages, tools=[WEATHER])


def test_any_id_goes_back_paired_with_its_result():
    long = "call_" + "ab" * 12
    messages = [ASK, called(long, "7"), result("7", "second"), result(long, "first")]
    chat = adapt_chat(byte_tokenizer(TEMPLATES["nemo"]), messages, [WEATHER])
    first, second = (call["id"] for call in chat.messages[1]["tool_calls"])
    assert first != second and f"first{first}<|end|><|tool|>second{second}" in chat.render()


def test_where_a_turn_has_one_call_each_is_followed_by_its_result():
    messages = [ASK, called("1", "2"), result("2", "second"), result("1", "first")]
    prompt, _ = render(TEMPLATES["llama"], messages, tools=[WEATHER])
    places = [prompt.index(part) for part in ("<1>", "<|tool|>first", "<2>", "<|tool|>second")]
    assert places == sorted(places)


def test_openais_older_function_messages_are_calls_and_results():
    old = {"role": "assistant", "function_call": called("1")["tool_calls"][0]["function"]}
    prompt, _ = render(TEMPLATES["devstral"], [ASK, old, {"role": "function", "content": "Rain"}])
    assert '[TOOL_CALLS]f[ARGS]{"a": "<1>"}<|end|><|tool|>Rain' in prompt


def test_tools_go_where_the_template_reads_them_and_the_syntax_is_what_it_renders():
    prompt, reply = render(WITHOUT_CALLS["phi4"], [ASK], tools=[WEATHER])
    assert prompt.startswith('<|tool|>[{"name": "weather"') and prompt.count("Kraków") == 1
    prompt, reply = render(WITHOUT_CALLS["phi3"], [ASK], tools=[WEATHER])
    assert reply.tools.syntax.marker == "<tool_call>" and "<tool_call>" in prompt
    prompt, reply = render(TEMPLATES["r1"], [ASK], tools=[WEATHER])
    assert reply.tools.syntax.marker == "<calls>" and "<calls><call>weather\n```json" in prompt
    assert render(WITHOUT_CALLS["granite"], [ASK], tools=[WEATHER])[0].count("<|tool_call|>") == 1


def test_a_model_is_prompted_for_the_syntax_that_its_vocabulary_has():
    tokenizer = byte_tokenizer(WITHOUT_CALLS["phi4"])
    tokenizer._backend.add_tokens(["<|tool_call|>", "<|/tool_call|>"])
    prompt = adapt_chat(tokenizer, [ASK, called("1"), result("1", "Rain")], [WEATHER]).render()
    assert '<|tool_call|>[{"name": "f", "arguments": {"a": "<1>"}}]<|/tool_call|>' in prompt


def test_smollm2_gets_its_own_tool_prompt(smol):
    prompt = adapt_chat(smol, [ASK, called("1"), result("1", "Rain")], [WEATHER]).render()
    assert "expert in composing functions" in prompt and '<tools>[{"type": "function"' in prompt
    assert '<tool_call>[{"name": "f", "arguments": {"a": "<1>"}}]</tool_call>' in prompt


def test_a_syntax_that_cannot_be_parsed_is_refused_only_with_tools():
    with pytest.raises(TemplateError, match=r"cannot parse, 'probe_one with KEY_A"):
        render(UNPARSEABLE, [ASK], tools=[WEATHER])
    assert (
        "A as <1>"
        in render(UNPARSEABLE, [ASK, called("1")], tools=[WEATHER], tool_choice="none")[0]
    )


@pytest.mark.parametrize("start", ["Dear", "Dear ", "", "Hi<|end|>\n"])
def test_the_final_message_can_be_continued(start):
    messages = [ASK, {"role": "assistant", "content": start}]
    trimming = TEMPLATES["hermes"].replace("m.content or ''", "m.content | trim")
    prompt, _ = render(trimming, messages, continue_final_message=True)
    assert prompt == f"<|user|>Hi<|end|><|assistant|>{start}"
    prompt, reply = render(THINKING_TEMPLATE, messages, continue_final_message=True)
    assert prompt.endswith(f"</think>\n\n{start}") and reply is None


def test_continued_reasoning_is_reasoning_and_calls_cannot_be_continued():
    thinking = [ASK, {"role": "assistant", "content": "<think>\nFirst,"}]
    assert render(THINKING_TEMPLATE, thinking, continue_final_message=True)[1].reasoning.begun
    with pytest.raises(PromptError, match="no calls"):
        render(THINKING_TEMPLATE, [ASK, called("1")], continue_final_message=True)
    with pytest.raises(OptionError, match="True or False"):
        render(THINKING_TEMPLATE, thinking, continue_final_message="yes")


def test_an_effort_becomes_the_nearest_that_the_template_takes():
    def chosen(known, effort):
        template = (
            "{% set e = reasoning_effort | default('usual') %}"
            f"{{{{ e if e in {[*known, 'usual']} else raise_exception('unknown effort') }}}}"
        )
        return render(template, [ASK], chat_template_kwargs={"reasoning_effort": effort})[0]

    words = ["none", "minimal", "low", "medium", "high", "xhigh"]
    expected = ["low", "low", "low", "medium", "xhigh", "xhigh"]
    assert [chosen(["low", "medium", "xhigh"], word) for word in words] == expected
    assert (chosen(["deep"], "high"), chosen(["deep"], "deep")) == ("usual", "deep")
    with pytest.raises(TemplateError, match="unknown effort"):
        chosen(["low"], "hihg")


def test_reasoning_markers_are_found_by_rendering():
    template = TEMPLATES["hermes"].replace(
        "{{ m.content or '' }}", "<{{ 'mull' }}>{{ m.reasoning_content }}</mull>{{ m.content }}"
    )
    reasoning = render(template, [ASK])[1].reasoning
    assert (reasoning.opening, reasoning.closing, reasoning.begun) == ("<mull>", "</mull>", False)
    assert render(THINKING_TEMPLATE, [ASK])[1].reasoning.begun
    assert render(THINKING_TEMPLATE, [ASK], thinking=False)[1].reasoning.off
    assert render(TEMPLATES["hermes"], [{"role": "user", "content": "<think>"}])[1] is None


def test_the_name_of_the_answers_channel_is_not_part_of_the_answer():
    template = (
        "{% for m in messages %}{{ m.role }}>{{ 'all:' * (m.role != 'user') }}{{ m.content }};"
    )
    _, reply = render(template + "{% endfor %}{{ 'assistant>' * add_generation_prompt }}", [ASK])
    assert ReplyParser(reply).push("all:Hello", last=True).text == "Hello"


@pytest.mark.parametrize("name", ["gpt-oss", "muse", "lfm2.5", "deepseek-v3.1", "olmo3"])
def test_a_familys_own_calls_parse_back(name):
    verdict, cause = check(FAMILIES[name].template)
    assert verdict == "own syntax", cause


@pytest.mark.parametrize("name", ["nemotron-v2", "deepseek-v3.1"])
def test_thinking_reaches_a_template_with_another_switch(name):
    for messages in ([ASK], [{"role": "system", "content": "Rules"}, ASK]):
        for thinking in (True, False):
            prompt, reply = render(FAMILIES[name].template, messages, thinking=thinking)
            assert (reply.reasoning.begun, reply.reasoning.off) == (thinking, not thinking)
            assert all(it["content"] in prompt for it in messages)


def test_olmos_tools_and_results_go_where_its_template_reads_them():
    messages = [ASK, called("x"), result("x", "Wet")]
    prompt, _ = render(FAMILIES["olmo3-think"].template, messages, tools=[WEATHER])
    assert "No functions" not in prompt and "<|im_start|>environment\nWet<|im_end|>" in prompt
    assert '<function_calls>f(a="<x>")</function_calls>' in prompt
