"""/v1/messages and /v1/messages/count_tokens."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from unpad.decoding.options import OPTIONS
from unpad.decoding.results import Output, Piece, Result
from unpad.errors import ContextLengthError
from unpad.frontend.request import Request
from unpad.protocols import limits
from unpad.protocols.anthropic import schemas
from unpad.protocols.anthropic.content import block_events, event, whole_block
from unpad.protocols.anthropic.conversation import ChatFields
from unpad.protocols.base import Endpoint, Json, ServerSentEvent
from unpad.protocols.blocks import Blocks
from unpad.protocols.errors import RequestError, error_response
from unpad.protocols.generation import Generation
from unpad.protocols.openai.bodies import ChatBody

_OPTIONS = OPTIONS.keys() - {"max_new_tokens", "num_return_sequences", "logprobs", "stop"}
# Fields that cannot change an answer, and so get no warning.
_INERT = (
    *("metadata", "service_tier", "cache_control", "context_management", "speed"),
    *("inference_geo", "diagnostics", "betas", "anthropic_version", "anthropic_beta", "thread"),
)
_NO_THREAD = "thread_not_found"  # on this code, clients send the whole conversation
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Anthropic(Generation):
    chats, prompt_field = True, "messages"
    error_type = schemas.MessagesError

    @staticmethod
    def error(error: BaseException) -> tuple[int, Json]:
        status, body = error_response(error)
        message, code = body["error"]["message"], body["error"]["code"]
        described: Json = {
            "type": _ERROR_TYPES.get(status, "invalid_request_error"),
            "message": _too_long(message) if code == "context_length_exceeded" else message,
        }
        if code == _NO_THREAD:
            described["details"] = {"error_code": code}
        return status, {"type": "error", "error": described}

    def _check(self, body: object) -> None:
        """Refuses what is too large, and fields that cannot be ignored."""
        limits.check_fields(body, self.client.plan.context)
        match body:
            case {"thread": {"type": kind}} if kind != "create":
                message = "unpad keeps no threads: send the whole conversation, which is cached"
                raise RequestError(message, "thread", status=404, code=_NO_THREAD)
            case {"compaction": dict()}:
                raise RequestError("compaction is not supported: ask for a summary", "compaction")

    def _chat_fields(self, given: object, body: schemas.CountTokensBody) -> Json:
        chat = ChatFields(body, takes_pictures=self.client.vision is not None)
        self.ignored = body.unknown_fields(given, *_OPTIONS, *_INERT)
        self.warnings = list(chat.warnings)
        limits.check_fields(chat.fields, self.client.plan.context)
        return chat.fields


class Messages(_Anthropic):
    body_type, response_type = schemas.MessagesBody, schemas.OutputMessage

    def may_be_slow(self, body: object) -> bool:
        if not isinstance(body, Mapping):
            return False
        config = body.get("output_config")
        has_format = isinstance(config, Mapping) and config.get("format")
        return bool(has_format or body.get("output_format")) or super().may_be_slow(body)

    def parse(self, body: object) -> list[Request[Result]]:
        self._check(body)
        given = self._body = schemas.MessagesBody.parse(body)
        stops = given.stop_sequences or []
        characters, what = sum(map(len, stops)), "characters in stop_sequences"
        limits.require(characters, limits.MAX_STOP_CHARACTERS, what, "stop_sequences")
        own = {k: v for k, v in cast(Json, body).items() if k in _OPTIONS and v is not None}
        # A max_tokens of 0 asks for the prompt to be cached, so it must run. The token is dropped.
        fields = own | self._chat_fields(body, given)
        fields |= {"max_tokens": given.max_tokens or 1, "stop": stops}
        chat = ChatBody.parse(fields)
        options = chat.options(fields, self.client.generation_defaults)
        self._id, self._blocks, self._started = f"msg_{secrets.token_hex(12)}", Blocks(), False
        self._hides = bool(given.thinking and given.thinking.display == "omitted")
        return self.generate([chat.chat()], options, stream=given.stream)

    def response(self, results: list[Result]) -> Json:
        [result] = results
        output = self._output(result)
        self._blocks.push(output.as_piece(0))
        content = [whole_block(it, hides_reasoning=self._hides) for it in self._blocks.blocks]
        usage = self._usage(result.usage.cached_tokens, len(output.token_ids))
        return self._message(usage) | {"content": content} | self._ending(output)

    def stream_idle(self) -> list[ServerSentEvent]:
        return [*self._start(), event("ping")]

    def stream_piece(self, index: int, piece: Piece) -> list[ServerSentEvent]:
        events = self._start()
        for change in self._blocks.push(piece) if self._body.max_tokens else ():
            events += block_events(change, hides_reasoning=self._hides)
        return events

    def stream_result(self, index: int, result: Result) -> list[ServerSentEvent]:
        output = self._output(result)
        is_streamed = self.requests[0].pieces is not None
        events = self._start() if is_streamed else self.stream_piece(0, output.as_piece(0))
        usage = self._usage(result.usage.cached_tokens, len(output.token_ids))
        ending = event("message_delta", delta=self._ending(output), usage=usage)
        return [*events, ending, event("message_stop")]

    def stream_error(self, error: BaseException) -> list[ServerSentEvent]:
        return [ServerSentEvent(self.error(error)[1], "error")]

    def _start(self) -> list[ServerSentEvent]:
        """It waits for the first token or ping, by when the cache has usually been looked up."""
        if self._started:
            return []
        self._started, spec = True, self.requests[0].spec
        usage = self._usage((spec and spec.admission.cached_tokens) or 0, 0)
        return [event("message_start", message=self._message(usage))]

    def _output(self, result: Result) -> Output:
        return result.outputs[0] if self._body.max_tokens else Output("", [], "length")

    def _message(self, usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._body.model or self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
            **self.ignored_fields(),
        }

    def _ending(self, output: Output) -> Json:
        if output.finish_reason == "length":
            is_full = len(output.token_ids) < self._body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif output.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if output.tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": output.stop_string}

    def _usage(self, cached: int, generated: int) -> Json:
        """The three counts of input sum to the prompt's length."""
        return {
            "input_tokens": len(self.requests[0].prompt.ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }


class CountTokens(_Anthropic):
    """It counts a prompt that is longer than the context too: that is how a client finds out."""

    body_type, response_type = schemas.CountTokensBody, schemas.InputTokens

    def parse(self, body: object) -> list[Request[Result]]:
        self._check(body)
        chat = ChatBody.parse(self._chat_fields(body, schemas.CountTokensBody.parse(body))).chat()
        self.ignored = [it for it in self.ignored if it not in schemas.MessagesBody.model_fields]
        most = max(limits.MAX_TOKENIZED, self.client.inputs.context)
        inputs = replace(self.client.inputs, context=most, finds_turn_ends=False)
        try:
            self._count = len(inputs.tokenize(chat).ids)
        except ContextLengthError:
            cause = f"the prompt has over {most:,} tokens, which is the limit for counting"
            raise limits.too_long(cause, self.client.inputs.context, "messages") from None
        return []

    def response(self, results: list[Result]) -> Json:
        return {"input_tokens": self._count}


ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
}


def _too_long(message: str) -> str:
    """Agents recognise these words and numbers, and shorten their history."""
    counts = re.search(r"length is (\d+) tokens\. However, the prompt has (\d+) tokens", message)
    if counts and int(counts[2]) > int(counts[1]):
        return f"prompt is too long: {counts[2]} tokens > {counts[1]} maximum"
    return f"prompt is too long. {message}"
