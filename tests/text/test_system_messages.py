"""Later system messages stay where they are, so that a prompt begins as the last one did."""

import random

import pytest

from tests.support.chat_families import FAMILIES
from tests.support.chat_models import THINKING_TEMPLATE, WEATHER
from tests.support.chat_templates import TEMPLATES
from tools.check_templates import byte_tokenizer
from unpad.text.conversation import adapt_chat
from unpad.text.system_messages import without_billing_line

TURNS = "{% for m in messages if SHOWN %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
OPENING = "{{ '<assistant>' if add_generation_prompt }}"
ANY_ROLE = TURNS.replace("SHOWN", "true") + OPENING
NO_DEVELOPER = TURNS.replace("SHOWN", "m.role != 'developer'") + OPENING
GATHERS = "".join(TURNS.replace("SHOWN", f"m.role {it} 'system'") for it in ("==", "!=")) + OPENING
ALL = {name: family.template for name, family in FAMILIES.items()} | TEMPLATES
ALL |= {"qwen3.5": THINKING_TEMPLATE, "any": ANY_ROLE, "qwen3": NO_DEVELOPER, "gathers": GATHERS}
CALL = {"id": "call00001", "function": {"name": "weather", "arguments": {}}}


def chat(*turns):
    """Each turn is a role's first letter and a text; `c` is a call."""
    roles = dict(s="system", d="developer", u="user", a="assistant", t="tool", c="assistant")
    calls = {"c": {"tool_calls": [CALL]}}
    return [{"role": roles[it[0]], "content": it, **calls.get(it[0], {})} for it in turns]


def rendered(template, *turns, **more):
    return adapt_chat(byte_tokenizer(template), chat(*turns), **more).render()


@pytest.mark.parametrize("template", [ANY_ROLE, NO_DEVELOPER])
def test_a_template_that_takes_it_gets_it_as_it_is(template):
    prompt = rendered(template, "s1", "u1", "s2", "a1", "u2")
    assert prompt == "<system>s1</><user>u1</><system>s2</><assistant>a1</><user>u2</><assistant>"
    assert "d1</><assistant>" in rendered(template, "s1", "u1", "d1")


def test_another_gets_it_inside_the_nearest_user_turn():
    prompt = rendered(GATHERS, "s1", "u1", "s2", "a1", "s3", "s4", "u2", "a2", "s5")
    assert prompt == (
        "<system>s1</><user>u1\n\ns2</><assistant>a1</><user>s3\n\ns4\n\nu2</>"
        "<assistant>a2</><user>s5</><assistant>"
    )
    for turns in (("u1", "c1", "t1", "s1"), ("u1", "c1", "s1", "t1")):
        assert "t1\n\n<system>\ns1\n</system><|im_end|>" in rendered(THINKING_TEMPLATE, *turns)


def test_it_can_still_be_merged_as_before():
    prompt = rendered(NO_DEVELOPER, "s1", "u1", "s2", merges_system=True)
    assert prompt == "<system>s1\n\ns2</><user>u1</><assistant>"


def test_a_system_prompt_that_follows_the_user_stays_there_through_a_tool_loop():
    before = "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}\n\n{% endif %}"
    template = TURNS.replace("SHOWN", "m.role != 'system'").replace("{{ m.c", before + "{{ m.c")
    template = template.replace("if loop.last", "if messages[0].role == 'system' and loop.last")
    template = template.replace("</>", "{{ m.tool_calls | tojson if m.tool_calls }}</>") + OPENING
    asked = ["s1", "u1", "a1", "u2"]
    start = "<user>u1</><assistant>a1</><user>s1\n\nu2</><assistant>"
    assert rendered(template, *asked) == start
    assert rendered(template, *asked, "c1", "t1").startswith(start)
    assert rendered(template, *asked, "c1", "t1", merges_system=True).startswith("<user>s1\n\nu1")


@pytest.mark.parametrize("name", ALL)
def test_it_changes_nothing_before_it(name):
    tokenizer, rng = byte_tokenizer(ALL[name]), random.Random(name)
    for _ in range(6):
        roles = rng.choice(["", "s"]) + "u"
        roles += "".join(rng.choices(["au", "ct", "ctau", "sau", "ctd", "asu"], k=rng.randrange(3)))
        turns = [f"{role}_text_{number}" for number, role in enumerate(roles)]
        before = adapt_chat(tokenizer, chat(*turns), [WEATHER]).render()
        after = adapt_chat(tokenizer, chat(*turns, "s_new_text"), [WEATHER]).render()
        assert all(it in after for it in (*turns, "s_new_text"))
        assert after.startswith(before[: before.index(turns[-1])] + turns[-1])


def test_only_a_leading_billing_line_is_dropped():
    line = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"

    def left(content, role="system"):
        return without_billing_line({"role": role, "content": content})["content"]

    assert left(f"{line}\r\n  Rules\n{line}") == f"  Rules\n{line}"
    assert left([{"text": line}, {"text": "A\nB"}], "developer") == [{"text": ""}, {"text": "A\nB"}]
    assert left(f"Explain {line}") == f"Explain {line}"
    assert left(line, "user") == line
