"""/v1/chat/completions and /v1/completions."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from unpad.cancellation import raise_if_cancelled
from unpad.decoding.options import OPTIONS
from unpad.decoding.results import Piece, Result
from unpad.frontend.request import Request
from unpad.protocols import limits
from unpad.protocols.base import Endpoint, Json, ServerSentEvent
from unpad.protocols.generation import FEW_VALUES, Generation
from unpad.protocols.openai.bodies import ChatBody, CompletionBody, GenerationBody
from unpad.protocols.openai.choices import ChatChoice, TextChoice, TokenFormatter, TokenLogprob
from unpad.protocols.openai.other_servers import INERT, with_own_fields
from unpad.protocols.openai.responses.endpoint import Responses
from unpad.protocols.openai.schemas import Completion

_LOGPROB_BYTES = 200  # as Python objects, and then as JSON
_DONE = ServerSentEvent("[DONE]")


class _Choices(Generation):
    response_type = Completion
    _id_prefix: str
    _object: str
    _chunk_object: str

    @abstractmethod
    def _new_choice(self, index: int) -> ChatChoice | TextChoice: ...

    def response(self, results: list[Result]) -> Json:
        choices = [
            self._new_choice(piece.index).whole(piece) | score
            for index, result in enumerate(results)
            for piece, score in self._whole_outputs(index, result)
        ]
        return self._head | {"choices": choices, "usage": _usage(results)}

    def stream_piece(self, index: int, piece: Piece) -> list[ServerSentEvent]:
        return self._chunks(replace(piece, index=index * self._n + piece.index) if index else piece)

    def stream_result(self, index: int, result: Result) -> list[ServerSentEvent]:
        if self.requests[index].pieces is not None:
            return []
        return [it for pair in self._whole_outputs(index, result) for it in self._chunks(*pair)]

    def stream_end(self, results: list[Result]) -> list[ServerSentEvent]:
        usage = ServerSentEvent(self._head | {"choices": [], "usage": _usage(results)})
        return [usage, _DONE] if self._include_usage else [_DONE]

    def stream_error(self, error: BaseException) -> list[ServerSentEvent]:
        return [*super().stream_error(error), _DONE]

    def _checked_fields(self, given: object) -> object:
        body = with_own_fields(given)
        if self.on_server:
            limits.check_fields(body, self.client.plan.context)
        return body

    def _prepare(
        self, given: object, body: GenerationBody, prompts: list[Any], *, echo: bool = False
    ) -> list[Request[Result]]:
        fields, defaults = cast(Json, given), self.client.generation_defaults
        options = body.options(fields, defaults)
        if self.client.decoder_rules and body.token_limit() is None:
            options["max_new_tokens"] = None  # OpenAI's default of 16 would cut a summary short
        self.ignored = body.unknown_fields(fields, *OPTIONS, *INERT)
        requests = self.generate(prompts, options, stream=body.stream, echo=echo)
        self._n = self.options.num_return_sequences
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._tokens = TokenFormatter(self.client.inputs.tokenizer, self.options.end_ids)
        self._choices: dict[int, ChatChoice | TextChoice] = {}
        self._head: Json = {
            "id": self._id_prefix + secrets.token_hex(12),
            "object": self._chunk_object if self.streams else self._object,
            "created": int(time.time()),
            "model": body.model or self.model,
            **self.ignored_fields(),
        }
        return requests

    def _whole_outputs(self, index: int, result: Result) -> Iterator[tuple[Piece, Json]]:
        for number, output in enumerate(result.outputs, index * self._n):
            raise_if_cancelled()
            yield output.as_piece(number), {} if output.score is None else {"score": output.score}

    def _chunks(self, piece: Piece, score: Json | None = None) -> list[ServerSentEvent]:
        deltas = []
        if (choice := self._choices.get(piece.index)) is None:
            choice = self._choices[piece.index] = self._new_choice(piece.index)
            deltas.append(choice.opening())
        deltas.append((delta := choice.delta(piece)) and delta | (score or {}))
        usage = {"usage": None} if self._include_usage else {}
        return [ServerSentEvent({**self._head, "choices": [it], **usage}) for it in deltas if it]


class ChatCompletions(_Choices):
    body_type = ChatBody
    _id_prefix, prompt_field = "chatcmpl-", "messages"
    _object, _chunk_object = "chat.completion", "chat.completion.chunk"
    chats = True

    def parse(self, body: object) -> list[Request[Result]]:
        body = self._checked_fields(body)
        parsed = ChatBody.parse(body)
        return self._prepare(body, parsed, [parsed.chat()])

    def _new_choice(self, index: int) -> ChatChoice:
        return ChatChoice(index, self._tokens, self.requests[0].prompt.reply, self.options)


class Completions(_Choices):
    body_type = CompletionBody
    _id_prefix, prompt_field = "cmpl-", "prompt"
    _object = _chunk_object = "text_completion"

    def parse(self, body: object) -> list[Request[Result]]:
        body = self._checked_fields(body)
        parsed = CompletionBody.parse(body)
        prompts = parsed.prompts()
        requests = self._prepare(body, parsed, prompts, echo=parsed.echo)
        self._echoes = self._checked_echoes(prompts) if parsed.echo else None
        return requests

    def _new_choice(self, index: int) -> TextChoice:
        if self._echoes is None:
            opens_text = self.client.decoder_rules is not None
            return TextChoice(index, self._tokens, None, opens_text=opens_text)
        request = self.requests[index // self._n]
        scores = zip(request.prompt.ids, [(None, {}), *request.prompt_logprobs()], strict=False)
        scored = [TokenLogprob(token, *score) for token, score in scores]
        return TextChoice(index, self._tokens, (self._echoes[index // self._n], scored))

    def _checked_echoes(self, prompts: list[Any]) -> list[str]:
        """Each prompt's text, which every one of its outputs repeats."""
        logprobs = 0
        if self.on_server and (top := self.options.logprobs) is not None:
            tokens = self._n * sum(len(it.prompt.ids) for it in self.requests)
            what = f"tokens to echo (its prompts' times n) with logprobs and {top} alternatives"
            limits.require(tokens, limits.max_tokens(top, self.client.plan.context), what, "echo")
            logprobs = tokens * (top + 3)
        texts, characters = [], 0
        for prompt, request in zip(prompts, self.requests, strict=True):
            raise_if_cancelled()
            texts.append(prompt if isinstance(prompt, str) else self._text(request.prompt.ids))
            characters += self._n * len(texts[-1])
            what = "characters or more to echo (its prompts' times n)"
            if self.on_server:
                limits.require(characters, limits.MAX_ECHO_CHARACTERS, what, "echo")
        self.response_bytes = 4 * characters + _LOGPROB_BYTES * logprobs
        self.may_be_large |= logprobs > FEW_VALUES
        return texts

    def _text(self, ids: list[int]) -> str:
        tokenizer = self._tokens.tokenizer
        if tokenizer and max(ids) < tokenizer.vocab_size:
            return tokenizer.decode(ids)
        return b"".join(map(self._tokens.data, ids)).decode(errors="replace")


ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
}


def _usage(results: list[Result]) -> Json:
    prompt = sum(it.usage.prompt_tokens for it in results)
    completion = sum(it.usage.completion_tokens for it in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(it.usage.cached_tokens for it in results)},
    }
