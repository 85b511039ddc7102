"""What one request may ask for, so that it cannot exhaust memory or hold up other requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from unpad.errors import ContextLengthError
from unpad.frontend.client import Client
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.request import Request, Task
from unpad.protocols.errors import RequestError

T = TypeVar("T")

MAX_SEQUENCES = 2048  # prompts times outputs or beams; or texts to embed or rerank
MAX_MODEL_CHARACTERS = 1024  # each event of a stream repeats the name
MAX_STOP_CHARACTERS = 1 << 14
MAX_STOP_TOKEN_IDS = 1 << 14
MAX_CHOICES = 1 << 17
MAX_CHOICE_CHARACTERS = 1 << 20
MAX_BIASES = 1 << 23
MAX_PROMPT_TOKENS = 1 << 21
MAX_ECHO_CHARACTERS = 1 << 24
MAX_OUTPUT_TOKENS = 1 << 23
MAX_SCORED_TOKENS = 1 << 18  # that come with log-probabilities
MAX_LOGPROBS = 1 << 20  # of those tokens and their alternatives
MAX_QUERY_CHARACTERS = 1 << 22  # of a query to rerank, times its documents
MAX_SETTINGS_BYTES = 1 << 23  # of instructions, tools and the like, which /v1/responses repeats
MAX_AUDIO_SECONDS = 4 * 3600
# For /tokenize and /detokenize, unless the context holds more.
MAX_TOKENIZED, MAX_TOKENIZED_CHARACTERS = 1 << 18, 1 << 21


def max_input_tokens(client: Client) -> int:
    """Clients know it as max_model_len. An embedder may cut texts short of its context."""
    if "generate" in client.calls:
        return client.inputs.context
    return client.max_pooled_tokens if client.pooling else client.plan.context


def require(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise RequestError(f"the request has {count:,} {what}; the limit is {limit:,}", param)


def check_fields(body: object, context: int) -> None:
    """Checks sizes alone, before anything is spent on the fields. Their types are checked later."""
    if not isinstance(body, Mapping):
        return
    if isinstance(model := body.get("model"), str):
        require(len(model), MAX_MODEL_CHARACTERS, "characters in model", "model")
    require(_characters(body.get("stop")), MAX_STOP_CHARACTERS, "characters in stop", "stop")
    if isinstance(ids := body.get("stop_token_ids"), list):
        require(len(ids), MAX_STOP_TOKEN_IDS, "stop_token_ids", "stop_token_ids")
    if isinstance(messages := body.get("messages"), list) and len(messages) > context:
        raise too_long(f"there are {len(messages):,} messages", context, "messages")


def check_options(options: Mapping[str, object], sequences: int) -> None:
    if isinstance(choices := options.get("choices"), list | tuple):
        require(len(choices), MAX_CHOICES, "choices", "choices")
        require(_characters(choices), MAX_CHOICE_CHARACTERS, "characters in choices", "choices")
    if isinstance(biases := options.get("logit_bias"), Mapping):
        what = "biases (those of logit_bias, times its sequences)"
        require(len(biases) * sequences, MAX_BIASES, what, "logit_bias")


def max_tokens(top_logprobs: int | None, context: int) -> int:
    """Of all of a response's sequences together. A lone one may always fill the context."""
    if top_logprobs is None:
        return max(MAX_OUTPUT_TOKENS, context)
    return max(min(MAX_SCORED_TOKENS, MAX_LOGPROBS // (top_logprobs + 1)), context)


def output_limit(asked: int | None, context: int, sequences: int, top_logprobs: int | None) -> int:
    """The most tokens for each sequence. Refuses a `max_tokens` that the context lets pass it."""
    total = max_tokens(top_logprobs, context)
    if asked is not None and min(asked, context) * sequences > total:
        scored = "" if top_logprobs is None else f" with logprobs and {top_logprobs} alternatives"
        raise RequestError(
            f"the request has {sequences:,} sequences of up to {asked:,} new tokens{scored}; the "
            f"limit is {total:,} in all, so lower max_tokens to {total // sequences:,}",
            "max_tokens",
        )
    return total // sequences


def too_long(cause: ContextLengthError | str, context: int, param: str) -> RequestError:
    return RequestError(  # agents recognise these words, and shorten their history
        f"This model's maximum context length is {context} tokens. "
        f"However, {cause}. Please reduce the length of the messages or prompt.",
        param,
        code="context_length_exceeded",
    )


@dataclass
class Counted(Generic[T]):
    """A task that refuses further prompts once they have too many tokens together."""

    task: Task[T]
    context: int
    tokens: int = 0

    def request(self, prompt: TokenizedPrompt) -> Request[T]:
        self.tokens += len(prompt.ids)
        limit = max(MAX_PROMPT_TOKENS, self.context)
        require(self.tokens, limit, "tokens in its prompts so far", "prompt")
        return self.task.request(prompt)


def _characters(texts: object) -> int:
    listed = texts if isinstance(texts, list | tuple) else [texts]
    return sum(len(text) for text in listed if isinstance(text, str))
