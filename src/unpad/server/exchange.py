"""One OpenAI request, from its body to jobs, and from their results to the response's body."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from unpad.backends.base import SampleParams
from unpad.decoding.results import Piece, Result
from unpad.engine import Request
from unpad.errors import ContextLengthError, UnpadError
from unpad.frontend import handle
from unpad.frontend.client import Job
from unpad.frontend.prompts import TokenizedPrompt
from unpad.llm import LLM, machinery
from unpad.server import bodies
from unpad.server.choices import ChatChoice, Json, TextChoice, TokenFormatter, TokenLogprob
from unpad.server.errors import RequestError

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Exchange:
    """Checks and tokenizes as it is made, which can take a while, and raises an UnpadError.

    Run `jobs` (one for each prompt), then ask for `response()`; or call `run()` for both. If the
    body asks for a stream and `on_piece` is given, pass what it hears to `chunks_after`.
    """

    def __init__(
        self,
        llm: LLM,
        url: str,
        body: object,
        model: str,
        on_piece: Callable[[Piece], None] | None = None,
    ) -> None:
        if url not in (CHAT, COMPLETIONS):
            message = f"url must be {CHAT} or {COMPLETIONS}, not {url!r:.60}"
            raise RequestError(message, "url", status=404)
        self.asked = asked = (bodies.read_chat if url == CHAT else bodies.read_completion)(body)
        self.streams = asked.stream and on_piece is not None
        self._maker, self._engine = machinery(llm)
        self._task = self._maker.task(asked.options)
        self._count = self._task.options.num_return_sequences
        self.sends_much = asked.echo or self._task.options.num_beams > 1  # in a single chunk
        self._spelling = TokenFormatter(llm.tokenizer, self._task.options.end_ids)
        self._prompts: list[TokenizedPrompt] = []
        self.jobs: list[Job[Result]] = []
        for place, prompt in enumerate(asked.prompts):
            try:
                self._add_job(prompt, on_piece if self.streams else None)
            except UnpadError as error:
                raise self._refusal(error, place) from None

        kind = "chat.completion.chunk" if self.streams else "chat.completion"
        self._head: Json = {
            "id": ("chatcmpl-" if asked.chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if asked.chat else "text_completion",
            "created": int(time.time()),
            "model": asked.model or model,
        }
        self._choices: dict[int, ChatChoice | TextChoice] = {}
        self._results: dict[int, Result] = {}

    def run(self) -> Json:
        return self.response(handle.wait(self._engine, self.jobs))

    def response(self, results: Sequence[Result] | None = None) -> Json:
        """The whole body, once the jobs have ended."""
        self._results.update(enumerate(results or ()))
        choices = [
            self._new_choice(piece.index).whole(piece) | extra
            for place in range(len(self.jobs))
            for piece, extra in self._whole_pieces(place)
        ]
        return self._head | {"choices": choices, "usage": self.usage()}

    def chunks_after(self, event: Piece | handle.End) -> list[Json]:
        if isinstance(event, Piece):
            return self._chunks(event, {})
        if self._task.options.num_beams == 1 and self.jobs[event.index].request.policy:
            return []
        # Beams are known only at the end, and come whole.
        pieces = self._whole_pieces(event.index)
        return [chunk for piece, extra in pieces for chunk in self._chunks(piece, extra)]

    def last_chunks(self) -> list[Json]:
        wanted = self.asked.include_usage
        return [self._head | {"choices": [], "usage": self.usage()}] if wanted else []

    def usage(self) -> Json:
        usages = [self.result(place).usage for place in range(len(self.jobs))]
        prompt = sum(usage.prompt_tokens for usage in usages)
        completion = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)},
        }

    def _add_job(self, given: object, on_piece: Callable[[Piece], None] | None) -> None:
        reader, chat = self._maker.prompts, self.asked.chat
        prompt = reader.read_chat(given, chat) if chat else reader.read(given)
        if on_piece and self.jobs:
            on_piece = _renumbered(on_piece, len(self.jobs) * self._count)
        job = self._maker.generate(prompt, self._task, on_piece)
        ids, top = prompt.ids, self._task.options.logprobs
        if not job.needs_engine:  # nothing is generated, so the last token need not run
            job = replace(job, request=Request(ids[:-1], None))
        if self.asked.echo and top is not None and len(ids) > 1:
            job.request.prompt_readout = lambda at: SampleParams(logprobs=top, target=ids[at + 1])
            job = replace(job, needs_engine=True)
        self._prompts.append(prompt)
        self.jobs.append(job)

    def _refusal(self, error: UnpadError, place: int) -> RequestError:
        message = f"prompt {place}: {error}" if len(self.asked.prompts) > 1 else str(error)
        if not isinstance(error, ContextLengthError):
            return RequestError(message)
        return RequestError(  # agents know these words, and shorten their history
            f"This model's maximum context length is {self._maker.prompts.context} tokens. "
            f"However, {message}. Please reduce the length of the messages or prompt.",
            "messages" if self.asked.chat else "prompt",
            code="context_length_exceeded",
        )

    def result(self, place: int) -> Result:
        if place not in self._results:
            self._results[place] = self.jobs[place].result()
        return self._results[place]

    def _whole_pieces(self, place: int) -> Iterable[tuple[Piece, Json]]:
        for index, output in enumerate(self.result(place).outputs, place * self._count):
            yield output.as_piece(index), {} if output.score is None else {"score": output.score}

    def _chunks(self, piece: Piece, extra: Json) -> list[Json]:
        parts = []
        if (choice := self._choices.get(piece.index)) is None:
            choice = self._choices[piece.index] = self._new_choice(piece.index)
            parts.append(choice.opening())
        parts.append((part := choice.part(piece)) and part | extra)
        usage = {"usage": None} if self.asked.include_usage else {}
        return [{**self._head, "choices": [part], **usage} for part in parts if part]

    def _new_choice(self, index: int) -> ChatChoice | TextChoice:
        place = index // self._count
        if self.asked.chat:
            clips = bool(self._task.options.stop) and self._prompts[place].reply is None
            return ChatChoice(index, self._spelling, clips=clips)
        return TextChoice(index, self._spelling, self._echo(place) if self.asked.echo else None)

    def _echo(self, place: int) -> tuple[str, list[TokenLogprob]]:
        text, ids = self.asked.prompts[place], self._prompts[place].ids
        if not isinstance(text, str):
            tokenizer = self._spelling.tokenizer
            text = b"".join(map(self._spelling.data, ids)).decode(errors="replace")
            if tokenizer and max(ids) < tokenizer.vocab_size:
                text = tokenizer.decode(ids)
        scored = [TokenLogprob(ids[0], None, {})]
        for token, reading in zip(ids[1:], self.jobs[place].request.prompt_readings, strict=False):
            top = reading.likeliest
            pairs = zip(top.ids.tolist(), top.scores.tolist(), strict=True) if top else ()
            scored.append(TokenLogprob(token, reading.logprob, dict(pairs)))
        return text, scored


def _renumbered(on_piece: Callable[[Piece], None], first: int) -> Callable[[Piece], None]:
    return lambda piece: on_piece(replace(piece, index=first + piece.index))
