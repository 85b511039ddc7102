"""Small chat templates, each with the habits of a family's real one."""

_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
_OPEN = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def writing(call, opening="", separator="", closing="", *, checks="", tools=_TOOLS):
    """A template that writes each call `c`, with function `f`, as `call`."""
    return (
        f"{tools}{{% for m in messages %}}{checks}<|{{{{ m.role }}}}|>{{{{ m.content or '' }}}}"
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{% if not loop.first %}}{separator}{{% endif %}}{call}{{% endfor %}}{closing}"
        f"{{% endif %}}{{{{ m.tool_call_id }}}}<|end|>{{% endfor %}}{_OPEN}"
    ).replace("\n", "{{ '\\n' }}")


def _each(argument, separator=""):
    value = "{{ v if v is string else v | tojson }}"
    return (
        "{% for k, v in f.arguments | items %}"
        f"{{% if not loop.first %}}{separator}{{% endif %}}{argument.replace('VALUE', value)}"
        "{% endfor %}"
    )


def _refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


_JSON = "{{ f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON + "}"
_GEMMA_VALUE = (
    '{% macro g(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ g(x) }}{{ ',' * (not loop.last) }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ g(x) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PLAIN = "{% for m in messages %}CHECKS<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}" + _OPEN

# These write calls in a syntax of their own.
TEMPLATES = {
    "hermes": writing(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "qwen-xml": writing(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
    ),
    "devstral": writing("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON),
    "mistral-small": writing("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    "nemo": "{% set turn = namespace(user=false) %}"
    + writing(
        _OBJECT[:-1] + ', "id": "{{ c.id }}"}' + _refuses("c.id | length != 9"),
        "[TOOL_CALLS][",
        ", ",
        "]",
        checks="{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + _refuses("turn.user == (m.role == 'user')")
        + "{% set turn.user = m.role == 'user' %}{% endif %}"
        + "{% if m.role == 'system' and messages[-1].role != 'user' %}{% continue %}{% endif %}",
    ).replace("m.content or ''", "'' if m.tool_calls else m.content"),
    "llama": writing(
        _OBJECT.replace('"arguments"', '"parameters"'),
        checks=_refuses("m.tool_calls and m.tool_calls | length > 1"),
    ).replace("m.content or ''", "'' if m.tool_calls else m.content"),
    "r1": writing(
        "<call>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```</call>",
        "<calls>",
        "\n",
        "</calls>",
        tools="{# tools #}",
    ).replace("if m.tool_calls", "if m.content is none"),
    "gemma4": _GEMMA_VALUE
    + writing("<|tool_call>call:{{ f.name }}{{ g(f.arguments) }}<tool_call|>"),
    "glm": writing(
        "<tool_call>{{ f.name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
        + "</tool_call>"
    ),
    "typed-tags": writing(
        '<invoke name="{{ f.name }}">\n'
        + _each('<arg name="{{ k }}" string="{{ (v is string) | tojson }}">VALUE</arg>', "\n")
        + "\n</invoke>",
        "<calls>\n",
        "\n",
        "\n</calls>",
    ),
    "python": writing(
        "{{ f.name }}(" + _each("{{ k }}={{ v | pprint }}", ", ") + ")",
        "<|go|>[",
        ", ",
        "]<|stop|>",
    ),
    "openai": writing("{{ c | tojson }}", "Calls: [", ", ", "]"),
}
# These write none, and are prompted for a syntax.
WITHOUT_CALLS = {
    "gemma2": _PLAIN.replace(
        "CHECKS", _refuses("m.role != ('user', 'assistant')[loop.index0 % 2]")
    ),
    "phi3": "{# [TOOL_CALLS] tools tool_calls #}"
    + _PLAIN.replace("CHECKS", "{% if m.role == 'tool' %}{% continue %}{% endif %}"),
    "phi4": _PLAIN.replace("CHECKS", "{% if m.tools %}<|tool|>{{ m.tools + '' }}{% endif %}"),
    "granite": "{% if tools %}Write <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
    + _PLAIN.replace("CHECKS", ""),
}
UNPARSEABLE = writing("{{ f.name }} with " + _each("{{ k | upper }} as VALUE", " and "))
