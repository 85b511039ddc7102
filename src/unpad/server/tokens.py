"""/tokenize and /detokenize, with the field names of both vLLM and llama.cpp."""

from typing import Any

from unpad.llm import LLM, machinery
from unpad.options import whole_number
from unpad.server.bodies import Fields, read_conversation
from unpad.server.errors import RequestError


def tokenize(llm: LLM, body: object) -> dict[str, Any]:
    """A text longer than the context is still counted: that is how a client learns of it."""
    fields, reader = Fields(body), machinery(llm)[0].prompts
    tokenizer = reader.need_tokenizer("/tokenize")
    prompt, content = fields.take("prompt", str), fields.take("content", str)
    special = fields.take("add_special_tokens", bool)
    if prompt is not None:
        tokens = tokenizer.encode(prompt, special is not False)
    elif content is not None:
        tokens = tokenizer.encode(content, bool(fields.take("add_special", bool) or special))
    elif "messages" in fields.unknown():
        tokens = tokenizer.encode(reader.render(*read_conversation(fields)).text, False)
    else:
        raise RequestError("give prompt or messages", "prompt")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": llm.context}


def detokenize(llm: LLM, body: object) -> dict[str, Any]:
    tokenizer = machinery(llm)[0].prompts.need_tokenizer("/detokenize")
    tokens = Fields(body).take("tokens", list, required=True)
    text = tokenizer.decode([whole_number("a token id", token, 0) for token in tokens])
    return {"prompt": text, "content": text}
