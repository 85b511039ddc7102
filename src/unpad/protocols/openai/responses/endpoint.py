"""POST /v1/responses."""

import itertools
import secrets
import time
from collections.abc import Iterable, Mapping

from unpad.decoding.results import Piece, Result
from unpad.frontend.request import Request
from unpad.protocols import limits
from unpad.protocols.base import Json, ServerSentEvent
from unpad.protocols.errors import RequestError
from unpad.protocols.generation import Generation
from unpad.protocols.openai.choices import ChatChoice, TokenFormatter
from unpad.protocols.openai.responses import stored
from unpad.protocols.openai.responses.bodies import ResponseObject, ResponsesBody
from unpad.protocols.openai.responses.output import OutputItems
from unpad.protocols.openai.responses.request import ResponsesRequest

_DECODED_SIZE = 4  # of JSON, times its text


class Responses(Generation):
    body_type, response_type = ResponsesBody, ResponseObject
    prompt_field, chats = "input", True

    def may_be_slow(self, body: object) -> bool:
        """A short body may also name a long conversation in the store, or have tools as items."""
        if not isinstance(body, Mapping):
            return False
        items = listed if isinstance(listed := body.get("input"), list) else []
        has_more = any(isinstance(it, dict) and ("id" in it or "tools" in it) for it in items)
        named = body.get("previous_response_id") or body.get("text")
        return super().may_be_slow(body) or has_more or bool(named)

    def parse(self, body: object) -> list[Request[Result]]:
        context = self.client.plan.context
        request = ResponsesRequest(body, self.store, context if self.on_server else None)
        if self.on_server:
            limits.check_fields(request.fields, context)
        given, chat = request.body, request.chat
        options = chat.options(request.fields, self.client.generation_defaults)
        if options["num_return_sequences"] > 1:
            raise RequestError("a response has one output; for more, use /v1/chat/completions", "n")
        requests = self.generate([chat.chat()], options, stream=given.stream)

        self.ignored = request.ignored()
        self.warnings = [
            f"leaving out {it!r:.60}: unpad has no such tool" for it in request.left_out
        ]
        self.response_bytes = _DECODED_SIZE * request.more_bytes
        self._items = request.encoded_items() if given.store and self.store else None
        self._numbers, token = itertools.count(), secrets.token_hex(16)
        packs = "reasoning.encrypted_content" in given.include
        self._output = OutputItems(token, request.tools, self._choice(), packs_reasoning=packs)
        self._head: Json = {
            "id": stored.response_id(token),
            "object": "response",
            "created_at": int(time.time()),
            "model": given.model or self.model,
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **request.settings,
            "temperature": self.options.temperature if self.options.do_sample else 0.0,
            "top_p": self.options.top_p,
            "store": self._items is not None,
            **self.ignored_fields(request.left_out),
        }
        return requests

    def response(self, results: list[Result]) -> Json:
        self._output.push(results[0].outputs[0].as_piece(0))
        return self._finished(results[0])

    def stream_start(self) -> list[ServerSentEvent]:
        return self._events(_about(it, self._snapshot()) for it in ("created", "in_progress"))

    def stream_idle(self) -> list[ServerSentEvent]:
        """Codex does not count a comment as a sign of life. An agent's settings are long."""
        return self._events([_about("in_progress", self._snapshot(instructions=None, tools=[]))])

    def stream_piece(self, index: int, piece: Piece) -> list[ServerSentEvent]:
        return self._events(self._output.push(piece))

    def stream_result(self, index: int, result: Result) -> list[ServerSentEvent]:
        if self.requests[0].pieces is not None:
            return []
        return self.stream_piece(index, result.outputs[0].as_piece(0))

    def stream_end(self, results: list[Result]) -> list[ServerSentEvent]:
        response = self._finished(results[0])
        return self._events([_about(response["status"], response)])

    def stream_error(self, error: BaseException) -> list[ServerSentEvent]:
        status, body = self.error(error)
        details = body["error"]
        code = "server_error" if status >= 500 else "invalid_prompt"  # of the few that are defined
        self._output.abandon()
        failed = self._snapshot(
            status="failed", error={"code": code, "message": details["message"]}
        )
        # The documented event has the details as its own fields, but clients raise for `error`.
        return self._events(
            [details | body | {"type": "error"}, _about("failed", self._kept(failed))]
        )

    def _choice(self) -> ChatChoice | None:
        if self.options.logprobs is None:
            return None
        tokens = TokenFormatter(self.client.inputs.tokenizer, self.options.end_ids)
        return ChatChoice(0, tokens, self.requests[0].prompt.reply, self.options)

    def _snapshot(self, **changes: object) -> Json:
        return self._head | {"output": self._output.json()} | changes

    def _finished(self, result: Result) -> Json:
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if result.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._kept(self._snapshot(**ending, usage=self._usage(result)))

    def _kept(self, response: Json) -> Json:
        if self.store and self._items is not None:
            whole, *output = stored.encoded([response, *response["output"]])
            response["store"] = self.store.put(response["id"], [whole, *self._items, *output])
        return response

    def _usage(self, result: Result) -> Json:
        usage, reasoning = result.usage, result.outputs[0].reasoning
        tokenizer = self.client.inputs.need_tokenizer("chat")
        thought = len(tokenizer.encode_plain([reasoning])[0]) if reasoning else 0
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(thought, usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _events(self, events: Iterable[Json]) -> list[ServerSentEvent]:
        return [
            ServerSentEvent(it | {"sequence_number": next(self._numbers)}, it["type"])
            for it in events
        ]


def _about(change: str, response: Json) -> Json:
    return {"type": f"response.{change}", "response": response}
