"""Fields of vLLM, SGLang, llama.cpp and Ollama, and OpenAI's that unpad lacks.

One that would change the answer is renamed to unpad's own, or refused: the client is told.
"""

from typing import Any

from unpad.options import show
from unpad.protocols.errors import RequestError

# Fields that cannot change an answer, and so get no warning.
INERT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_RENAMED = {
    "guided_choice": "choices",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "structured_outputs.choice": "choices",
    "structured_outputs.json": "json_schema",
    "structured_outputs.regex": "regex",
    "min_tokens": "min_new_tokens",
    "n_predict": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "reasoning.effort": "reasoning_effort",
    "reasoning.max_tokens": "max_thinking_tokens",
    "thinking_token_budget": "max_thinking_tokens",
    "thinking_budget_tokens": "max_thinking_tokens",
}
_KEEP_STOP = ("include_stop_str_in_output", "no_stop_trim")
_GRAMMAR = "use response_format, json_schema, regex or choices"
_SAMPLERS = "use temperature, top_k, top_p or min_p"
_THINKING = "use reasoning_effort, max_thinking_tokens or chat_template_kwargs"
# What to use instead, then the values that change nothing, beside null and empty ones.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structural_tag"), (_GRAMMAR,)),
    **dict.fromkeys(("format", "guided_whitespace_pattern"), (_GRAMMAR,)),
    **dict.fromkeys(("functions", "web_search_options"), ("use tools",)),
    "function_call": ("use tools and tool_choice", "none"),
    "dry_multiplier": ("use repetition_penalty or no_repeat_ngram_size", 0),
    "use_beam_search": ("use num_beams", False),
    "best_of": ("use n or num_beams", 1),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), ("use logit_bias or choices",)),
    "stop_regex": ("use stop",),
    **dict.fromkeys(_KEEP_STOP, ("add it to the text", False)),
    "skip_special_tokens": ("special tokens are never in the text", True),
    "truncate_prompt_tokens": ("shorten the prompt", -1),
    "prompt_logprobs": ("use echo and logprobs, in a completion",),
    "n_probs": ("use logprobs", 0),
    "chat_template": ("give the server --chat-template",),
    "documents": ("put them in chat_template_kwargs",),
    "modalities": ("only text is generated", ["text"]),
    "audio": ("only text is generated",),
    **dict.fromkeys(
        ("lora", "lora_path"), ("give the server --adapter NAME=PATH, and NAME as model",)
    ),
}
# The same, for fields that change an answer only if it is sampled.
_REFUSED_IF_SAMPLING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z"), (_SAMPLERS, 1)),
    **dict.fromkeys(("mirostat", "top_a", "xtc_probability", "dynatemp_range"), (_SAMPLERS, 0)),
    "top_n_sigma": (_SAMPLERS, 0, -1),
}
_UNSET: tuple[Any, ...] = ("", [], {})  # as clients send a field that the user left blank
_NESTED = ("structured_outputs", "reasoning")
_THINKING_SWITCHES = ("enable_thinking", "thinking", "think")


def with_own_fields(given: Any) -> Any:
    """The body, with unpad's names. It may have fields that nobody knows."""
    if not isinstance(given, dict):
        return given
    fields = {name: value for name, value in given.items() if value is not None}
    for outer in _NESTED:
        if isinstance(inner := fields.get(outer), dict):
            del fields[outer]
            fields |= {f"{outer}.{name}": it for name, it in inner.items() if it is not None}
    if fields.pop("structured_outputs.json_object", False):
        fields.setdefault("structured_outputs.json", {"type": "object"})
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    samples = any(fields.get(it) for it in ("temperature", "do_sample", "top_p", "top_k", "min_p"))
    refused = _REFUSED | (
        _REFUSED_IF_SAMPLING if samples and fields.get("temperature") != 0 else {}
    )
    if not fields.get("stop"):
        fields = {name: it for name, it in fields.items() if name not in _KEEP_STOP}
    for name in list(fields):
        if own := _RENAMED.get(name):
            value = fields.pop(name)
            if value not in _UNSET and fields.setdefault(own, value) != value:
                raise RequestError(f"give {name} or {own}, not both", name)
        elif name in refused or name.startswith("structured_outputs"):
            advice, *neutral = refused.get(name, (_GRAMMAR, False))
            is_on = fields[name] == {} and name == "web_search_options"
            if fields.pop(name) not in (*_UNSET, *neutral) or is_on:
                raise RequestError(f"{name} is not supported: {advice}", name)
    for name in (*_THINKING_SWITCHES, "reasoning.enabled"):
        if name in fields:
            variables = fields.get("chat_template_kwargs", {})
            switch = {"enable_thinking": _is_on(name, fields.pop(name))}
            fields["chat_template_kwargs"] = (
                switch | variables if type(variables) is dict else variables
            )
    return fields


def _is_on(name: str, value: object) -> bool:
    if value in (True, False, {"type": "enabled"}, {"type": "disabled"}):
        return value in (True, {"type": "enabled"})
    raise RequestError(f"{name} must be true or false, not {show(value)}; {_THINKING}", name)
