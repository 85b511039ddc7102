"""/v1/chat/completions and /v1/completions."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from unpad.decoding.options import OPTIONS
from unpad.decoding.results import Piece, Result
from unpad.errors import ContextLengthError
from unpad.frontend.request import Request
from unpad.frontend.tasks import Generate
from unpad.protocols.base import Endpoint, Json, ServerSentEvent
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.bodies import ChatBody, CompletionBody, GenerationBody
from unpad.protocols.openai.choices import ChatChoice, TextChoice, TokenFormatter, TokenLogprob
from unpad.protocols.openai.responses import Completion

MAX_SEQUENCES = 2048  # of one request: its prompts times its outputs or beams
# Fields that cannot change an answer, and so get no warning.
_INERT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_DONE = ServerSentEvent("[DONE]")


class _Generation(Endpoint[Result]):
    response_type = Completion
    _id_prefix: str
    _object: str
    _chunk_object: str
    _prompt_field: str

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
        if self._requests[index].pieces is not None:
            return []
        return [it for pair in self._whole_outputs(index, result) for it in self._chunks(*pair)]

    def stream_end(self, results: list[Result]) -> list[ServerSentEvent]:
        usage = ServerSentEvent(self._head | {"choices": [], "usage": _usage(results)})
        return [usage, _DONE] if self._include_usage else [_DONE]

    def stream_error(self, error: BaseException) -> list[ServerSentEvent]:
        return [*super().stream_error(error), _DONE]

    def _prepare(
        self, given: object, body: GenerationBody, prompts: list[Any], *, echo: bool = False
    ) -> list[Request[Result]]:
        fields = cast(Json, given)
        options = body.options(fields)
        sequences = len(prompts) * max(options["num_return_sequences"], body.num_beams or 1)
        if sequences > MAX_SEQUENCES:
            raise RequestError(
                f"the request has {sequences:,} sequences (prompts times n or num_beams); "
                f"the limit is {MAX_SEQUENCES:,}",
                "prompt",
            )
        known = type(body).model_fields.keys() | OPTIONS.keys() | _INERT
        self.ignored = [name for name, it in fields.items() if name not in known and it is not None]
        self.streams = body.stream and self.may_stream
        task = Generate.of(self.client, options, stream=self.streams, prompt_logprobs=echo)
        self.streams_large_events = echo or task.options.num_beams > 1
        self._options, self._n = task.options, task.options.num_return_sequences
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._tokens = TokenFormatter(self.client.inputs.tokenizer, task.options.end_ids)
        self._choices: dict[int, ChatChoice | TextChoice] = {}
        self._head: Json = {
            "id": self._id_prefix + secrets.token_hex(12),
            "object": self._chunk_object if self.streams else self._object,
            "created": int(time.time()),
            "model": body.model or self.model,
        }
        try:
            self._requests: list[Request[Result]] = self.client.prepare_all(prompts, task)
        except ContextLengthError as error:
            raise RequestError(  # agents recognise these words, and shorten their history
                f"This model's maximum context length is {self.client.plan.context} tokens. "
                f"However, {error}. Please reduce the length of the messages or prompt.",
                self._prompt_field,
                code="context_length_exceeded",
            ) from None
        return self._requests

    def _whole_outputs(self, index: int, result: Result) -> Iterator[tuple[Piece, Json]]:
        for number, output in enumerate(result.outputs, index * self._n):
            yield output.as_piece(number), {} if output.score is None else {"score": output.score}

    def _chunks(self, piece: Piece, score: Json | None = None) -> list[ServerSentEvent]:
        deltas = []
        if (choice := self._choices.get(piece.index)) is None:
            choice = self._choices[piece.index] = self._new_choice(piece.index)
            deltas.append(choice.opening())
        deltas.append((delta := choice.delta(piece)) and delta | (score or {}))
        usage = {"usage": None} if self._include_usage else {}
        return [ServerSentEvent({**self._head, "choices": [it], **usage}) for it in deltas if it]


class ChatCompletions(_Generation):
    body_type = ChatBody
    _id_prefix, _prompt_field = "chatcmpl-", "messages"
    _object, _chunk_object = "chat.completion", "chat.completion.chunk"

    def parse(self, body: object) -> list[Request[Result]]:
        parsed = ChatBody.parse(body)
        return self._prepare(body, parsed, [parsed.chat()])

    def _new_choice(self, index: int) -> ChatChoice:
        clips = bool(self._options.stop) and self._requests[0].prompt.reply is None
        return ChatChoice(index, self._tokens, clips=clips)


class Completions(_Generation):
    body_type = CompletionBody
    _id_prefix, _prompt_field = "cmpl-", "prompt"
    _object = _chunk_object = "text_completion"

    def parse(self, body: object) -> list[Request[Result]]:
        parsed = CompletionBody.parse(body)
        self._prompts, self._echoes = parsed.prompts(), parsed.echo
        return self._prepare(body, parsed, self._prompts, echo=parsed.echo)

    def _new_choice(self, index: int) -> TextChoice:
        echo = self._echo(index // self._n) if self._echoes else None
        return TextChoice(index, self._tokens, echo)

    def _echo(self, index: int) -> tuple[str, list[TokenLogprob]]:
        text, request = self._prompts[index], self._requests[index]
        ids, tokenizer = request.prompt.ids, self._tokens.tokenizer
        if not isinstance(text, str):
            text = b"".join(map(self._tokens.data, ids)).decode(errors="replace")
            if tokenizer and max(ids) < tokenizer.vocab_size:
                text = tokenizer.decode(ids)
        scores = zip(ids, [(None, {}), *request.prompt_logprobs()], strict=False)
        return text, [TokenLogprob(token, *score) for token, score in scores]


ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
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
