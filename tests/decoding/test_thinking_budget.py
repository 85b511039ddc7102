"""max_thinking_tokens, in every syntax of reasoning."""

import pytest

import unpad
from tests.support import drafts
from tests.support.chat_families import FAMILIES, Family, scripted
from tests.support.chat_models import WEATHER, thinker
from tests.support.servers import HI
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.text.reasoning import _CHANNELS, _TAGS

THOUGHT = "Let_me<see_now"  # a token for each character; one of them begins a closing marker


def with_markers(markers):
    thought = f"{markers.opening}{{{{ m.thinking }}}}{markers.closing}"
    turn = f"{{% if m.thinking %}}{thought}{{% endif %}}"
    template = f"{{% for m in messages %}}<|turn|>{turn}{{{{ m.content }}}}{{% endfor %}}<|turn|>"
    return Family(template, ("</s>",), "", f"{markers.opening}Hm.{markers.closing}Rain.")


REASONERS = {name: it for name, it in FAMILIES.items() if it.reasons}
REASONERS |= {it.opening: with_markers(it) for it in (*_TAGS, *_CHANNELS[2:])}


def reasoner(name, **settings):
    family = REASONERS[name]
    reply = family.answer.replace("\nHm.", "Hm.").replace("Hm.", THOUGHT)
    script = [(Chat(HI, ChatSettings(thinking=True, **settings)), reply)]
    return unpad.LLM(scripted(family, script), threads=1, draft="none")


@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_ends_at_the_budget_and_an_answer_follows(name):
    with reasoner(name) as llm:

        def chat(budget, **options):
            options |= {"max_thinking_tokens": budget, "max_new_tokens": 120, "thinking": True}
            return llm.chat(HI, **options).outputs[0]

        free = chat(None)
        assert (free.reasoning, free.text) == (THOUGHT, "Rain.")
        assert chat(len(THOUGHT) + 1) == chat(100) == free
        for budget in (0, 1, 5, 9):
            output = chat(budget)
            assert (output.reasoning or "") == THOUGHT[:budget]
            assert output.text
            held = chat(budget, regex="yes|no")
            assert (held.reasoning, held.finish_reason) == (output.reasoning, "stop")
            assert held.text in ("yes", "no")
        assert chat(7).reasoning in (THOUGHT[:6], THOUGHT[:7])  # its "<" may begin the marker


@pytest.mark.parametrize("name", ["gpt-oss", "muse", "glm", "smollm3"])
def test_a_required_call_follows_the_budget(name):
    with reasoner(name, tools=[WEATHER]) as llm:
        options = {"tools": [WEATHER], "thinking": True, "max_thinking_tokens": 3}
        named = {"type": "function", "function": {"name": "weather"}}
        [output] = llm.chat(HI, tool_choice=named, max_new_tokens=190, **options).outputs
        assert output.reasoning == THOUGHT[:3]
        assert [it["function"]["name"] for it in output.tool_calls] == ["weather"]


@pytest.mark.parametrize(("name", "ending"), [("smollm3", "Le\n</think>"), ("glm", "Le</think>")])
def test_the_marker_has_a_line_of_its_own_unless_the_template_has_none(name, ending):
    with reasoner(name) as llm:
        result = llm.chat(HI, thinking=True, max_thinking_tokens=2, max_new_tokens=30)
        assert ending in llm.tokenizer.decode(result.token_ids)


def test_a_second_message_of_reasoning_cannot_begin():
    family, settings = FAMILIES["gpt-oss"], ChatSettings(tools=[WEATHER])
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    script = [(Chat(HI, settings), thought + family.answer)]
    with unpad.LLM(scripted(family, script), threads=1) as llm:
        assert llm.chat(HI, tools=[WEATHER]).outputs[0].reasoning == "Hm.\n\nHm."
        result = llm.chat(HI, tools=[WEATHER], max_thinking_tokens=3, max_new_tokens=60)
        assert llm.tokenizer.decode(result.token_ids).count("analysis") == 1


@pytest.fixture(scope="module", params=["added", "special"])
def llm(request):
    with unpad.LLM(thinker(request.param), threads=1, context=256, draft="ngram") as llm:
        yield llm


def test_beams_samples_streams_and_rendered_prompts_keep_the_budget(llm):
    options = {"max_thinking_tokens": 2, "max_new_tokens": 12}
    [closing] = llm.tokenizer.encode("</think>")
    result = llm.chat(HI, **options)
    assert (result.outputs[0].reasoning, result.text) == ("Let me", "Yes!")
    assert "".join(it.reasoning for it in llm.stream(HI, **options)) == "Let me"
    assert llm.chat(HI, suppress_tokens=closing, **options).token_ids == result.token_ids
    for more in ({"num_beams": 3}, {"temperature": 50.0, "seed": 0}):
        for budget in (0, 2):
            given = options | more | {"max_thinking_tokens": budget, "num_return_sequences": 3}
            ends = [it.token_ids.index(closing) for it in llm.chat(HI, **given).outputs]
            assert len(ends) == 3 and max(ends) == budget + 1  # after the template's line break
    rendered = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert llm.generate(rendered, **options).token_ids == result.token_ids
    mention = "<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n"
    assert llm.generate(mention, **options).token_ids[:3] == llm.tokenizer.encode("Let me see")


@pytest.mark.parametrize("constraint", [{}, {"regex": "Yes!"}])
def test_drafts_do_not_pass_the_budget(llm, constraint):
    options = {"max_new_tokens": 12, **constraint}
    prompt = llm._client.inputs.tokenize(Chat(HI, ChatSettings())).ids
    free, limited = (llm.chat(HI, max_thinking_tokens=it, **options) for it in (None, 2))
    assert free.token_ids != limited.token_ids
    accepted = llm.stats.accepted
    for drafted in (free, limited):
        drafts.scripted(llm, [prompt], [drafted], lambda: (8, 8))
        assert llm.chat(HI, max_thinking_tokens=2, **options).outputs == limited.outputs
    assert llm.stats.accepted >= accepted + 6
