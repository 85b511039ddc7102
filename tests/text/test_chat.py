import copy
import json

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoint_files import write_json
from unpad.checkpoint import open_checkpoint
from unpad.errors import PromptError, TemplateError
from unpad.text import load_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"z": "<ż>", "a": None}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "a < b & 'ż'"}}]
HISTORY = [
    {"role": "system", "content": "Be brief. {{ 7 * 7 }}"},
    {"role": "user", "content": "  żółw\r\n\n1. 🐢"},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "Done", "tool_calls": None},
]
TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y')[:2] }} {{ documents }} {{ mood | default('calm') }}
{% set state = namespace(turns=0) %}
{% if tools %}
  {{ tools | tojson }} {{ tools | tojson(indent=2, ensure_ascii=True, sort_keys=True) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}
            {% set mood = 'inner' %}
            {{- message.reasoning_content }}{{ message.content }}{{ eos_token }}
        {% endgeneration %}
        {{- mood }}
        {% if 'tool_calls' in message %}{{ message.tool_calls | tojson(ensure_ascii=False) }}{% endif %}
    {% else %}{{ dict(text=message.content | trim) }}
    {% endif %}
    {% if state.turns > 3 %}{% break %}{% endif %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""  # noqa: E501


def load(folder, template=None):
    return load_tokenizer(open_checkpoint(folder, weights=False), template)


def test_ids_equal_apply_chat_template(smol, smol_gguf, smol_folder):
    theirs = AutoTokenizer.from_pretrained(smol_folder)
    for messages in (HELLO, HISTORY[:2]):
        options = {"add_generation_prompt": True, "return_dict": False}
        assert smol.encode_chat(messages) == theirs.apply_chat_template(messages, **options)
        assert smol_gguf.render_chat(messages) == smol.render_chat(messages)
    assert smol_gguf.encode_chat(HELLO) == smol.encode_chat(HELLO)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": True}, {"add_generation_prompt": False, "mood": "glad"}]
)
def test_the_whole_dialect_renders_as_in_transformers(small_folder, tools, options):
    (small_folder / "chat_template.jinja").write_text(TEMPLATE, newline="\r\n")
    messages = copy.deepcopy(HISTORY)
    expected = AutoTokenizer.from_pretrained(small_folder).apply_chat_template(
        HISTORY, tools=tools, tokenize=False, **options
    )
    assert load(small_folder).render_chat(messages, tools=tools, **options) == expected
    assert messages == HISTORY


def test_a_template_that_writes_bos_gets_only_one(spm_gguf_checkpoint):
    tokenizer = load_tokenizer(spm_gguf_checkpoint, "{{ bos_token }}{{ messages[0].content }}")
    assert tokenizer.encode_chat(HELLO) == tokenizer.encode("Hi")
    assert tokenizer.encode(tokenizer.render_chat(HELLO)).count(tokenizer.bos_token_id) == 1


def test_tools_pick_the_template_named_for_them(small_folder):
    path = small_folder / "tokenizer_config.json"
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    write_json(path, json.loads(path.read_bytes()) | {"chat_template": named})
    tokenizer = load(small_folder)
    assert tokenizer.render_chat(HELLO) == tokenizer.chat_template == "default"
    assert tokenizer.render_chat(HELLO, tools=TOOLS) == "tool_use"


def test_an_override_is_source_or_a_file(small_folder, tmp_path):
    source = "{{ messages[0].content }}!"
    (tmp_path / "mine.jinja").write_text(source, encoding="utf-8-sig")
    for template in (source, str(tmp_path / "mine.jinja"), tmp_path / "mine.jinja"):
        assert load(small_folder, template).render_chat(HELLO) == "Hi!"
    with pytest.raises(TemplateError, match=r"neither Jinja source nor a file.*mien.jinja"):
        load(small_folder, "mien.jinja")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (b"\n{% if %}", "broken at line 2"),
        (b"\xff", "line 1: not valid UTF-8"),
        (b"{{ raise_exception('roles must alternate') }}", "rejects .* roles must alternate"),
        (b"{{ 1 / 0 }}", "division by zero"),
        (b"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (b"{{ ''.__class__.__mro__ }}", "unsafe"),
        (b"{{ raise_exception.__globals__.json }}", "unsafe"),
        (b"{{ messages.append(1) }}", "unsafe"),
        (b"{{ dict.update(messages[0], a=1) }}", "no attribute"),
        (b"{{ namespace(__html__=1) }}", "may not hold"),
        (b"{% include 'config.json' %}", "no loader"),
        (b"{{ range(10**9) | list }}", "Range too big"),
    ],
)
def test_a_bad_template_disables_chat_alone(small_folder, template, message):
    (small_folder / "chat_template.jinja").write_bytes(template)
    tokenizer = load(small_folder)
    with pytest.raises(TemplateError, match=message):
        tokenizer.render_chat(HELLO)
    assert tokenizer.decode(tokenizer.encode("Hi")) == "Hi"


def test_a_missing_template_is_reported(spm_gguf):
    assert spm_gguf.chat_template is None
    with pytest.raises(TemplateError, match="has no chat template"):
        spm_gguf.encode_chat(HELLO)


def test_text_parts_read_as_one_string(smol):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert smol.render_chat([{"role": "user", "content": parts}]) == smol.render_chat(HELLO)


def test_null_content_is_never_printed(smol):
    assert "<|im_start|>assistant\n<|im_end|>" in smol.render_chat(HISTORY)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        (HELLO[0], "non-empty list"),
        ([*HELLO, "Hi"], "message 1 must be a dict"),
        ([{"content": "Hi"}], "needs a role"),
        ([{"role": "user", "text": "Hi"}], "has no content"),
        ([{"role": "user", "content": 7}], "must be a string"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "takes no audio"),
        ([{"role": "user", "content": [{"type": "text"}]}], "without a string"),
        ([{"role": "user", "content": "Hi", "file": object()}], "not JSON data"),
        ([{"role": "user", "content": "\ud83d"}], "lone surrogate"),
    ],
)
def test_a_malformed_conversation_is_refused(smol, messages, message):
    with pytest.raises(PromptError, match=message):
        smol.encode_chat(messages)


def test_malformed_tools_and_cycles_are_refused(smol):
    with pytest.raises(PromptError, match="list of JSON schemas"):
        smol.render_chat(HELLO, tools=TOOLS[0])
    cycle = dict(HELLO[0])
    cycle["self"] = cycle
    with pytest.raises(PromptError, match="nested too deeply"):
        smol.render_chat([cycle])
