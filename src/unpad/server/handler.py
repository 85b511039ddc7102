"""Carries one request from its body to its last byte, or until its client leaves."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unpad.decoding.results import Piece
from unpad.errors import UnpadError
from unpad.frontend import handle
from unpad.llm import LLM, machinery
from unpad.server import json_io
from unpad.server.errors import RequestError, error_response
from unpad.server.exchange import Exchange
from unpad.server.metrics import Metrics
from unpad.server.settings import ServerSettings

logger = logging.getLogger("unpad")

_CLIENT_LEFT = 499  # nginx's number for it
_MOST_WARNINGS = 256
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Work = Callable[[bytearray, Send], Awaitable[Response | int]]  # or the status, if it has answered


class Handler:
    """Belongs to the event loop. Work that grows with a request runs on other threads."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self._llm = llm
        self._engine = machinery(llm)[1]
        self._settings = settings
        self._under_way = 0
        self._warned: set[str] = set()
        self.metrics = Metrics(llm)

    def generation(self, url: str) -> Response:
        return _Deferred(partial(self._serve, partial(self._generate, url)))

    def computation(self, compute: Callable[[object], object]) -> Response:
        """The response to a body that needs no step of the model."""

        async def work(body: bytearray, send: Send) -> Response:
            return await asyncio.to_thread(
                lambda: json_io.json_response(compute(json_io.decode(body)))
            )

        return _Deferred(partial(self._serve, work))

    async def _serve(self, work: Work, scope: Scope, receive: Receive, send: Send) -> None:
        answer: Response | int = _CLIENT_LEFT
        self._under_way += 1
        try:
            if self._under_way > (most := self._settings.max_requests):
                message = f"the server is at its limit of {most} requests; try again shortly"
                raise RequestError(message, status=429, code="rate_limit_exceeded")
            body = await json_io.read_body(scope, receive, self._settings)
            answer = await _unless_client_leaves(work(body, partial(self._send, send)), receive)
        except json_io.ClientLeftError:
            pass
        except Exception as error:
            answer = json_io.refusal(_logged(error))
        finally:
            self._under_way -= 1
            self.metrics.requests.labels(getattr(answer, "status_code", answer)).inc()
        if isinstance(answer, Response):
            await answer(scope, receive, send)
        elif answer != _CLIENT_LEFT:
            await send(_body("data: [DONE]\n\n") | {"more_body": False})

    async def _send(self, send: Send, message: Message) -> None:
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                await send(message)
        except TimeoutError:
            raise json_io.ClientLeftError from None

    async def _generate(self, url: str, body: bytearray, send: Send) -> Response | int:
        arrived_at, mailbox = time.perf_counter(), handle.EventQueue()
        exchange = await asyncio.to_thread(
            lambda: Exchange(
                self._llm, url, json_io.decode(body), self._settings.model, mailbox.put
            )
        )
        self._warn(exchange.asked.ignored)
        async with aclosing(self._events(exchange, mailbox, arrived_at)) as batches:
            if exchange.streams:
                return await _stream(exchange, batches, send, self._settings.keep_alive_seconds)
            async for _ in batches:
                pass
        return await asyncio.to_thread(lambda: json_io.json_response(exchange.response()))

    async def _events(
        self, exchange: Exchange, mailbox: handle.EventQueue, arrived_at: float
    ) -> AsyncGenerator[list[Piece | handle.End], None]:
        patience = self._settings.keep_alive_seconds
        async with aclosing(
            handle.abatches(self._engine, exchange.jobs, mailbox, patience)
        ) as batches:
            async for events in batches:
                for event in events:
                    if isinstance(event, handle.End):
                        result = await asyncio.to_thread(exchange.result, event.index)
                        self.metrics.observe(exchange.jobs[event.index], result, arrived_at)
                yield events

    def _warn(self, names: Iterable[str]) -> None:
        for name in names:
            if (shown := ascii(name[:60])) not in self._warned and len(
                self._warned
            ) < _MOST_WARNINGS:
                self._warned.add(shown)
                logger.warning(f"ignoring the unknown field {shown} of requests")


async def _stream(
    exchange: Exchange,
    batches: AsyncGenerator[list[Piece | handle.End], None],
    send: Send,
    keep_alive_seconds: float,
) -> int:
    def text_after(events: list[Piece | handle.End]) -> str:
        return _lines(chunk for event in events for chunk in exchange.chunks_after(event))

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    sent_at = time.monotonic()
    try:
        async for events in batches:
            # An echo, whole beams, or what a slow reader left to pile up can be long.
            brief = len(events) <= 64 and not exchange.sends_much
            text = text_after(events) if brief else await asyncio.to_thread(text_after, events)
            if text or not events or time.monotonic() - sent_at > keep_alive_seconds:
                await send(_body(text or ": keep-alive\n\n"))
                sent_at = time.monotonic()
        status, last = 200, exchange.last_chunks()
    except json_io.ClientLeftError:
        raise
    except Exception as error:
        status, failure = error_response(_logged(error))
        last = [failure]
    if last:
        await send(_body(_lines(last)))
    return status


async def _unless_client_leaves(
    work: Awaitable[Response | int], receive: Receive
) -> Response | int:
    # The body is read, so the only message that can still come is the disconnection.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise json_io.ClientLeftError
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class _Deferred(Response):
    """Lets a route read the request and write the response by itself."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def _logged(error: Exception) -> Exception:
    if not isinstance(error, UnpadError):
        import traceback

        # Without its message, which could quote a prompt.
        place = "".join(traceback.format_tb(error.__traceback__))
        logger.error(f"a request failed with {type(error).__name__}:\n{place}")
    return error


def _lines(chunks: Iterable[object]) -> str:
    return "".join(f"data: {json_io.encode(chunk)}\n\n" for chunk in chunks)


def _body(text: str) -> dict[str, object]:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
