"""An answer is trained after the prompt that chat gives, in the form that chat parses."""

import json
import random

import pytest

from tests.training.reading import FILES, Reader
from tests.training.setups import CHATML, VOCAB_SIZE
from unpad.errors import DataError
from unpad.frontend.prompts import Chat, ChatSettings, InputProcessor
from unpad.text.replies import ReplyParser

END = "<|im_end|>"
OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n"
TOOLS_FIRST = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
EACH = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}"
)
BODY = TOOLS_FIRST + EACH + "{{ m.content or '' }}" + CALLS + END + "\n{% endfor %}"
TEMPLATES = {
    "knows no tools": CHATML,
    "encodes arguments": BODY + OPEN + "{% endif %}",
    "one bare call a turn": (
        TOOLS_FIRST
        + EACH
        + "{% if m.tool_calls %}{{ raise_exception('one') if m.tool_calls[1:] }}"
        + '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": '
        + "{{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}"
        + END
        + "{% endfor %}"
        + OPEN
        + "{% endif %}"
    ),
    "alternates": CHATML.replace(
        "{{ m.role }}",
        "{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}{{ m.role }}",
    ),
    "opens reasoning and strips it": (
        BODY.replace("m.content or ''", "(m.content or '').split('</think>')[-1]")
        + OPEN
        + "<think>\n{% endif %}"
    ),
    "thinks only if asked": (
        BODY + OPEN + "{{ '<think>\n</think>' if not enable_thinking }}{% endif %}"
    ),
    "ends with a reminder": BODY + "<|im_start|>system\nObey." + END + OPEN + "{% endif %}",
}


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, write=json.dumps):
    functions = ({"name": name, "arguments": write(arguments)} for name, arguments in calls)
    return said(
        "assistant", None, tool_calls=[{"type": "function", "function": f} for f in functions]
    )


TOOLS = [tool("weather", city="string"), tool("events", year="integer")]
OSLO, YEAR = ("weather", {"city": "Oslo"}), ("events", {"year": 1984})
ASKED = said("user", "the cat")


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return {
        name: Reader(tmp_path_factory.mktemp("template"), template=template)
        for name, template in TEMPLATES.items()
    }


def turns(read, row):
    """The text before each run of targets, and the run's own."""
    corpus, found = read([row], max_length=9999), []
    for index in range(len(corpus)):
        tokens, marks = (corpus.sequence(index)[name].tolist() for name in ("token", "target"))
        edges = [at for at, mark in enumerate([*marks, False]) if at and mark != marks[at - 1]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            found.append(tuple(map(read.tokenizer.decode, (tokens[:start], tokens[start:stop]))))
    return sorted(found, key=lambda turn: len(turn[0]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_chats_prompt_and_parses_back(readers, name):
    read, draw = readers[name], random.Random(0)
    inputs = InputProcessor(read.tokenizer, VOCAB_SIZE, 9999, None, False)
    for _ in range(6):
        chat, thinks = [said("system", "be a cat")] * draw.randint(0, 1), "think" in TEMPLATES[name]
        for _ in range(draw.randint(1, 2)):
            chat.append(ASKED)
            for call in draw.sample([OSLO, YEAR], draw.randint(0, 2)):
                chat += [calling(call), said("tool", "mat")]
            chat.append(
                said("assistant", "a dog", weight=int(len(chat) < 7 or draw.random() < 0.5))
            )
        answers = [
            at for at, m in enumerate(chat) if m["role"] == "assistant" and m.get("weight", 1)
        ]
        thinks = thinks and draw.random() < 0.5
        for at in answers * thinks:
            chat[at] = chat[at] | {"reasoning_content": "sat"}
        found = turns(read, {"messages": chat, "tools": TOOLS})
        assert not read.warnings
        for at, (prompt, reply) in zip(answers, found, strict=True):
            settings = ChatSettings(tools=TOOLS, thinking=thinks or None)
            expected, _, reply_format = inputs.render(Chat(chat[:at], settings))
            assert prompt == expected and reply.count(END) == 1 and reply.endswith(END)
            parsed = ReplyParser(reply_format).push(reply.removesuffix(END), last=True)
            assert parsed.text == (chat[at]["content"] or "")
            assert parsed.reasoning.strip() == "sat" * thinks
            written = "".join(call["function"].get("arguments", "") for call in parsed.tool_calls)
            assert written == "".join(
                c["function"]["arguments"] for c in chat[at].get("tool_calls", ())
            )


@pytest.mark.parametrize("name", FILES)
def test_calls_give_transformers_ids_in_every_format_and_layout(readers, name):
    read = readers["encodes arguments"]
    clean = [[ASKED, calling(call, write=dict)] for call in (OSLO, YEAR)]
    expected = [read.peer.apply_chat_template(chat, TOOLS, tokenize=False) for chat in clean]
    written = [{"name": call[0], "arguments": call[1]} for call in (OSLO, YEAR)]
    for rows in (
        [{"messages": chat, "tools": TOOLS} for chat in clean],
        [{"messages": [ASKED, calling(call)], "tools": json.dumps(TOOLS)} for call in (OSLO, YEAR)],
        [
            {"conversations": [ASKED, said("function_call", json.dumps(call))], "tools": TOOLS}
            for call in written
        ],
        [
            {
                "prompt": [ASKED],
                "completion": [said("assistant", None, function_call=call)],
                "functions": [it["function"] for it in TOOLS],
            }
            for call in written
        ],
    ):
        assert read.texts(read(rows, name)) == expected


def test_a_null_that_json_really_has_is_learnt(readers):
    read, call = readers["encodes arguments"], ("weather", {"city": None})
    for name, write in (("data.jsonl", dict), ("data.parquet", json.dumps)):
        [learnt] = read.learnt(read([{"messages": [ASKED, calling(call, write=write)]}], name))
        assert '{"city": null}' in learnt
    read([{"messages": [ASKED, calling(call, write=dict)]}], "data.parquet")
    assert any("nulls in Parquet structs" in message for message in read.messages)


def test_broken_arguments_are_refused(read):
    with pytest.raises(DataError, match="'arguments' in message 1 is not a JSON object"):
        read([{"messages": [ASKED, calling(OSLO, write=lambda it: '{"city": ')]}])


def test_calls_are_split_where_a_turn_takes_one_and_their_text_is_reported(readers):
    read = readers["one bare call a turn"]
    chat = [ASKED, calling(OSLO, YEAR) | {"content": "Wait."}, *[said("tool", "mat")] * 2]
    replies = [reply for _, reply in turns(read, {"messages": chat, "tools": TOOLS})]
    assert [json.loads(reply.removesuffix(END))["name"] for reply in replies] == [
        "weather",
        "events",
    ]
    assert "text beside a call" in read.warnings


@pytest.mark.parametrize("name", FILES)
def test_template_variables_come_from_the_row(readers, name):
    read, chat = readers["thinks only if asked"], [ASKED, said("assistant", "a dog")]
    rows = [{"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}, {}]
    texts = read.texts(read([row | {"messages": chat} for row in rows], name))
    assert ["</think>a dog" in text for text in texts] == [False, False, True]


def test_reasoning_in_the_text_is_learnt_though_the_template_strips_it(readers):
    answer = said("assistant", "<think>\nsat\n</think>\n\na dog")
    [turn] = turns(readers["opens reasoning and strips it"], {"messages": [ASKED, answer]})
    assert turn[0].endswith("<think>\n") and turn[1] == f"sat\n</think>\n\na dog{END}"


def test_what_the_template_leaves_out_of_a_message_is_reported(read):
    read([{"messages": [ASKED, said("assistant", "a dog", reasoning="sat", loss_scale=2)]}])
    assert "reasoning that the chat template leaves out" in read.warnings
    assert read.messages[1].endswith("not used: 'loss_scale' in messages")


def test_a_marker_before_the_answer_is_learnt_after_the_reasoning_that_the_prompt_opens(tmp_path):
    marked = EACH + "{{ '<think></think><text>' if loop.index is even }}{{ m.content }}" + END
    read = Reader(tmp_path, template=marked + "{% endfor %}" + OPEN + "<think>\n{% endif %}")
    [turn] = turns(read, {"messages": [ASKED, said("assistant", "a dog")]})
    assert turn[0].endswith("<think>\n") and turn[1] == f"\n</think><text>a dog{END}"


def test_text_that_chat_moves_to_another_turn_is_not_learnt_there(tmp_path):
    strict = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    )
    body = BODY.replace("m.content or ''", "m.content if not m.tool_calls")
    read = Reader(tmp_path, template=strict + body + OPEN + "{% endif %}")
    chat = [
        ASKED,
        calling(OSLO) | {"content": "Wait."},
        said("tool", "mat"),
        said("assistant", "ran"),
    ]
    (_, call), (prompt, answer) = turns(read, {"messages": chat, "tools": TOOLS})
    assert call.startswith("<tool_call>") and "Wait." in prompt and answer == f"ran{END}"
