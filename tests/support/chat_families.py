"""Each family's way to reason and call tools: a small template with its habits, and replies.

`scripted` makes a model that gives those replies.
"""

import json
import re
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.support.zoo import scratch_folder
from tools.check_templates import byte_tokenizer
from unpad.frontend.prompts import InputProcessor

WIDTH = 64
ARGUMENTS = {"city": "Oslo", "days": 2}
_JSON = json.dumps(ARGUMENTS)


class Family(NamedTuple):
    template: str
    ends: tuple[str, ...]  # the EOS tokens
    call: str  # thinks "Hm." if `reasons`, and calls the weather with ARGUMENTS
    answer: str  # thinks "Hm." if `reasons`, and says "Rain."
    reasons: bool = True

    def tokenizer(self):
        written = "".join([self.template, self.call, *self.ends])
        tags = re.findall(r"<\|\w+\|>|<｜[^>]+｜>|<SPECIAL_\d+>", written)
        return byte_tokenizer(self.template, sorted(set(tags)), self.ends[0])

    def inputs(self):
        tokenizer = self.tokenizer()
        return InputProcessor(tokenizer, tokenizer.vocab_size, 1 << 14, None, False)


def _lines(text):
    """A template from indented lines, in which `\\n` is the only line break."""
    return "".join(map(str.strip, text.splitlines())).replace("\\n", "{{ '\\n' }}")


# It drops later system messages, takes one call in a turn and no text beside it, drops reasoning
# once an answer follows, and fails on a choice whose default is no string.
HARMONY = _lines(r"""
    <|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }}
    {% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}
    {% for t in tools or [] %}{{ t.function.name + t.function.description }}
      {% for p in t.function.parameters.properties.values() if p.enum and 'default' in p %}
        {{ ' or ' + p.default }}
      {% endfor %}
    {% endfor %}<|end|>
    {% for m in messages %}
      {% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant')
        | rejectattr('tool_calls') | list %}
      {% set is_trained = loop.last and not add_generation_prompt %}
      {% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}
      {% if m.thinking and (is_trained or m.tool_calls and not answered) %}
        <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
      {% endif %}
      {% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
        <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
        {{ f.arguments | tojson }}<|call|>
      {% elif m.role == 'assistant' %}
        <|start|>assistant<|channel|>final<|message|>{{ m.content }}
        {{ '<|return|>' if is_trained else '<|end|>' }}
      {% elif m.role == 'tool' %}
        <|start|>functions.{{ m.name }} to=assistant<|message|>{{ m.content | tojson }}<|end|>
      {% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}
    {% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}""")

MUSE = _lines(r"""
    <|start|>system<|message|>Effort: {{ reasoning_strength or 'high' }}
    {{ tools | tojson if tools }}<|eot|>
    {% for m in messages %}
      {% if m.reasoning_content %}
        <|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>
      {% endif %}
      {% for c in m.tool_calls %}
        <|start|>assistant to={{ c.function.name }}<|message|>
        <a:calls>\n<a:invoke name="{{ c.function.name }}">\n
        {% for k, v in c.function.arguments.items() %}
          <a:value name="{{ k }}">{{ v if v is string else v | tojson }}</a:value>\n
        {% endfor %}</a:invoke>\n</a:calls>{{ '<|eot|>' if loop.last else '<|eom|>' }}
      {% else %}
        <|start|>{{ m.role }}{{ ' to=user' if m.role == 'assistant' }}<|message|>
        {{ m.content }}<|eot|>
      {% endfor %}
    {% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}""")


def _chatml(turn, tools="{{ tools | tojson if tools }}", opening=""):
    return _lines(
        f"{tools}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\\n{turn}<|im_end|>\\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\\n{opening}"
        "{% endif %}"
    )


def _python_calls(value, separator):
    return (
        "{% for c in m.tool_calls %}{{ c.function.name }}("
        "{% for k, v in c.function.arguments.items() %}"
        f"{{{{ k }}}}={value}{{{{ ', ' if not loop.last }}}}{{% endfor %}})"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


_THOUGHT = "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
_LFM = "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|><|im_end|>"
_OLMO = '<function_calls>weather(city="Oslo", days=2)</function_calls><|im_end|>'
_OBJECT = f'{{"name": "weather", "arguments": {_JSON}}}'
_HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
_MUSE_THOUGHT = " to=self<|message|>Hm.<|eom|><|start|>assistant"

FAMILIES = {
    # <|call|> is no EOS token, as in the first published configs.
    "gpt-oss": Family(
        HARMONY,
        ("<|return|>",),
        f"{_HARMONY_THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json"
        f"<|message|>{_JSON}<|call|>",
        f"{_HARMONY_THOUGHT}<|channel|>final<|message|>Rain.<|return|>",
    ),
    "muse": Family(
        MUSE,
        ("<|eot|>",),
        f'{_MUSE_THOUGHT} to=weather<|message|><a:calls>\n<a:invoke name="weather">\n'
        '<a:value name="city">Oslo</a:value>\n<a:value name="days">2</a:value>\n'
        "</a:invoke>\n</a:calls><|eot|>",
        f"{_MUSE_THOUGHT} to=user<|message|>Rain.<|eot|>",
    ),
    # It writes no calls, so only the vocabulary shows their syntax.
    "lfm2": Family(_chatml("{{ m.content }}"), ("<|im_end|>",), _LFM, "Rain.<|im_end|>", False),
    "lfm2.5": Family(
        _chatml(
            _THOUGHT
            + "{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>["
            + _python_calls("""{{ "'" + v + "'" if v is string else v }}""", ", ")
            + "]<|tool_call_end|>{% endif %}"
        ),
        ("<|im_end|>",),
        f"<think>Hm.</think>{_LFM}",
        "<think>Hm.</think>Rain.<|im_end|>",
    ),
    # Its switch is in the system message.
    "nemotron-v2": Family(
        _lines(r"""
        {{ tools | tojson if tools }}{% for m in messages %}
          <SPECIAL_11>{{ m.role }}\n{{ (m.content or '') | replace('/no_think', '') }}
          {% if m.tool_calls %}<TOOLCALL>[{% for c in m.tool_calls %}
            {{ c.function | tojson }}{{ ', ' if not loop.last }}
          {% endfor %}]</TOOLCALL>{% endif %}{{ '<SPECIAL_12>' if m.role == 'assistant' }}\n
        {% endfor %}{% if add_generation_prompt %}<SPECIAL_11>assistant\n<think>
        {% if '/no_think' in messages[0].content %}</think>{% else %}\n{% endif %}{% endif %}"""),
        ("<SPECIAL_12>",),
        f"Hm.\n</think>\n\n<TOOLCALL>[{_OBJECT}]</TOOLCALL><SPECIAL_12>",
        "Hm.\n</think>\n\nRain.<SPECIAL_12>",
    ),
    # A turn ends with the next speaker's tag.
    "glm": Family(
        _lines(r"""
        {{ tools | tojson if tools }}{% for m in messages %}
          <|{{ m.role | replace('tool', 'observation') }}|>
          {% if m.role == 'assistant' %}{{ '<think>' + m.thinking if m.thinking }}</think>
          {% endif %}
          {{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}
            {% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>
              <arg_value>{{ v if v is string else v | tojson }}</arg_value>
            {% endfor %}</tool_call>
          {% endfor %}
        {% endfor %}{% if add_generation_prompt %}<|assistant|>
        {{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"""),
        ("</s>", "<|user|>", "<|observation|>"),
        "Hm.</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><|observation|>",
        "Hm.</think>Rain.<|user|>",
    ),
    # It lists no tools, its switch is `thinking`, and it writes all reasoning as empty.
    "deepseek-v3.1": Family(
        _lines(r"""
        {% for m in messages %}
          {% if m.role == 'assistant' %}<｜Assistant｜><think></think>{{ m.content }}
            {% if m.tool_calls %}<｜calls｜>{% for c in m.tool_calls %}
              <｜call｜>{{ c.function.name }}<｜sep｜>{{ c.function.arguments | tojson }}<｜done｜>
            {% endfor %}<｜all｜>{% endif %}<｜end｜>
          {% else %}<｜User｜>{{ m.content }}{% endif %}
        {% endfor %}{% if add_generation_prompt %}<｜Assistant｜><think>
        {{ '</think>' if not thinking }}{% endif %}"""),
        ("<｜end｜>",),
        f"Hm.</think><｜calls｜><｜call｜>weather<｜sep｜>{_JSON}<｜done｜><｜all｜><｜end｜>",
        "Hm.</think>Rain.<｜end｜>",
    ),
    # It shows how to call, but writes no calls.
    "smollm3": Family(
        _chatml(
            "{{ m.content }}",
            "{% if tools %}{{ tools }} Call in <tool_call> tags.{% endif %}",
            "{{ '<think></think>' if enable_thinking is false }}",
        ),
        ("<|im_end|>",),
        f"<think>\nHm.\n</think>\n<tool_call>\n{_OBJECT}\n</tool_call><|im_end|>",
        "<think>\nHm.\n</think>\nRain.<|im_end|>",
    ),
    "olmo3": Family(
        _chatml(
            "{{ m.content }}{% if m.tool_calls %}<function_calls>"
            + _python_calls("{{ v | tojson }}", r"\n")
            + "</function_calls>{% endif %}"
        ),
        ("<|im_end|>",),
        _OLMO,
        "Rain.<|im_end|>",
        False,
    ),
    # It reads tools from the system message, and results from the role `environment`.
    "olmo3-think": Family(
        _chatml(
            "{{ m.content if m.role in ('system', 'user', 'assistant', 'environment') }}"
            "{{ m.functions or 'No functions.' if m.role == 'system' }}",
            "",
            "<think>",
        ),
        ("<|im_end|>",),
        f"Hm.</think>{_OLMO}",
        "Hm.</think>Rain.<|im_end|>",
    ),
}


def scripted(family, script):
    """A model's folder. `script` pairs each Chat with its reply, and EOS follows.

    The model knows nothing but the position, so the prompts and replies must not overlap.
    """
    inputs, folder = family.inputs(), scratch_folder()
    tokenizer = inputs.tokenizer
    following = {}
    for chat, reply in script:
        start = len(inputs.tokenize(chat).ids) - 1
        for at, token in enumerate([*tokenizer.encode(reply), tokenizer.eos_token_id], start):
            assert following.setdefault(at, token) == token, "the script overlaps itself"
    tokens = np.random.default_rng(0).choice(np.float32([-1, 1]), (tokenizer.vocab_size, WIDTH))
    positions = np.zeros((max(following) + 200, WIDTH), np.float32)
    positions[list(following)] = 1000 * tokens[list(following.values())]
    weights = {"wte.weight": tokens, "wpe.weight": positions}
    for name in ("ln_f", "h.0.ln_1", "h.0.ln_2"):
        weights[f"{name}.weight"] = np.ones(WIDTH, np.float32)
        weights[f"{name}.bias"] = np.zeros(WIDTH, np.float32)
    for name, (rows, columns) in {
        "attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1),
    }.items():  # fmt: skip
        weights[f"h.0.{name}.weight"] = np.zeros((rows * WIDTH, columns * WIDTH), np.float32)
        weights[f"h.0.{name}.bias"] = np.zeros(columns * WIDTH, np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = dict(model_type="gpt2", n_embd=WIDTH, n_layer=1, n_head=2, n_positions=len(positions))
    ends = [tokenizer.encode(it)[0] for it in family.ends]
    config |= dict(vocab_size=len(tokens), eos_token_id=ends)
    settings = dict(tokenizer_class="TokenizersBackend", chat_template=family.template)
    settings |= tokenizer._spec.special_tokens_map
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer._backend.save(str(folder / "tokenizer.json"))
    return folder
