"""Tiny chat models with SmolLM2's tokenizer, made without PyTorch."""

import json
from functools import cache
from itertools import pairwise

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.support.zoo import scratch_folder
from unpad.checkpoint import open_checkpoint

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
GEMMA_MARKERS = ("<|tool_call>", "<tool_call|>", '<|"|>')
# After a newline, which ends every prompt, a greedy thinker says this.
SCRIPT = ("\n", "Let", " me", " see", "</think>", "\n\n", "Yes", "!", "<|im_end|>")
WIDTH = 64

# With the habits of Qwen3.5's: it ends inside <think>, writes calls as XML, rewrites history, and
# refuses a second system message, the developer role, and arguments given as a string.
THINKING_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- set last = namespace(user=0) %}
{%- for m in messages if true %}
  {%- if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role not in ('system', 'user', 'assistant', 'tool') %}
    {{- raise_exception('unknown role') }}
  {%- elif m.role == 'system' and not loop.first %}
    {{- raise_exception('a system message comes first') }}
  {%- endif %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- if m.role == 'assistant' and loop.index > last.user %}
    {{- '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<parameter=' ~ key ~ '>\n' ~ value ~ '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' }}
  {%- if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}
{%- endif %}"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "enum": ["Oslo", "Kraków"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
                "metric": {"type": "boolean"},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
# With the habits of a coding agent's: lines, a terminal that may be empty, an alias and an import.
PATCH_GRAMMAR = r"""start: "*** Begin" LF file+ "*** End" LF?
file: "*** File: " /(.+)/ LF added+
added: "+" /(.*)/ LF -> line
%import common.LF
"""
PATCH = '*** Begin\n*** File: é.py\n+print("a\\n", 1 < 2)\n+\n*** End'


@cache
def babbler():
    """Random weights, with SmolLM2's own template, which knows nothing of tools."""
    return _save(*_smol())


@cache
def thinker(markers="added", more=()):
    """Follows SCRIPT. Its markers are "added" tokens, as Qwen's are, or "special" ones."""
    tokenizer, config = _smol()
    add = tokenizer.add_special_tokens if markers == "special" else tokenizer.add_tokens
    add([*MARKERS, *more])
    script = [tokenizer.encode(text, add_special_tokens=False).ids for text in SCRIPT]
    return _save(tokenizer, config | {"chat_template": THINKING_TEMPLATE}, [t for (t,) in script])


def _smol():
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).path
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), config


def _save(tokenizer, tokenizer_config, script=()):
    rng, size, folder = np.random.default_rng(0), tokenizer.get_vocab_size(), scratch_folder()

    def random(rows, scale):
        return rng.standard_normal((rows, WIDTH), np.float32) * np.float32(scale)

    embedding, head = random(size, 1), random(size, 0.2)
    for index, (token, following) in enumerate(pairwise(script)):
        embedding[token] = 1000 * np.eye(WIDTH)[index]
        head[following] = 0
        head[following, index] = 4
    weights = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ("q", "k", "v", "o"):
        weights[f"model.layers.0.self_attn.{name}_proj.weight"] = random(WIDTH, 0.2)
    for name in ("gate", "up", "down"):
        weights[f"model.layers.0.mlp.{name}_proj.weight"] = random(WIDTH, 0.1)
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}.weight"] = np.ones(WIDTH, np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = dict(
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        vocab_size=size,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=65536,
        tie_word_embeddings=False,
        rms_norm_eps=1e-6,
        bos_token_id=1,
        eos_token_id=2,
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
