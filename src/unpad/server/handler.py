"""Serves one POST request through an endpoint, until its last byte or until the client leaves."""

import asyncio
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unpad.errors import UnpadError
from unpad.frontend.client import Client
from unpad.frontend.events import Delta, Event
from unpad.frontend.handle import Handle
from unpad.protocols.base import Endpoint, ServerSentEvent
from unpad.protocols.errors import RequestError
from unpad.server import json_io
from unpad.server.metrics import Metrics
from unpad.server.settings import ServerSettings

T = TypeVar("T")
logger = logging.getLogger("unpad")

_CLIENT_LEFT = 499  # nginx's status for it
_MAX_WARNINGS = 256
_MAX_INLINE_EVENTS = 64  # more, as a slow reader leaves, are formatted off the event loop
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
Reply = tuple[int, Response | str]  # the status; and the response, or the end of a stream


class Handler:
    """Runs on the event loop. Work that grows with a request's size runs on other threads."""

    def __init__(self, client: Client, settings: ServerSettings, metrics: Metrics) -> None:
        self._client = client
        self._settings = settings
        self._metrics = metrics
        self._active = 0
        self._warned: set[str] = set()
        # Two pools, so that slow tokenizing cannot delay the responses that are ready.
        self._parsing = ThreadPoolExecutor(thread_name_prefix="unpad-parse")
        self._formatting = ThreadPoolExecutor(thread_name_prefix="unpad-format")

    def route(self, endpoint: type[Endpoint[Any]]) -> Callable[[], Awaitable[Response]]:
        async def respond() -> Response:
            return _Deferred(partial(self._serve, endpoint(self._client, self._settings.model)))

        return respond

    async def _serve(
        self, endpoint: Endpoint[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        status, reply = _CLIENT_LEFT, None
        self._active += 1
        try:
            if self._active > (limit := self._settings.max_requests):
                message = f"the server is at its limit of {limit} requests; try again shortly"
                raise RequestError(message, status=429, code="rate_limit_exceeded")
            body = await json_io.read_body(scope, receive, self._settings)
            status, reply = await _unless_client_leaves(self._answer(endpoint, body, send), receive)
        except json_io.ClientLeftError:
            pass
        except Exception as error:
            reply = json_io.error_response(*endpoint.error(_logged(error)))
            status = reply.status_code
        finally:
            self._active -= 1
            self._metrics.requests.labels(status).inc()
        if isinstance(reply, Response):
            await reply(scope, receive, send)
        elif reply is not None:
            await send(_body(reply) | {"more_body": False})

    async def _answer(self, endpoint: Endpoint[T], body: bytearray, send: Send) -> Reply:
        arrived_at, run = time.perf_counter(), asyncio.get_running_loop().run_in_executor
        requests = await run(self._parsing, lambda: endpoint.parse(json_io.decode(body)))
        self._warn(endpoint.ignored)
        results: list[Any] = [None] * len(requests)

        def format_events(events: list[Event[T]]) -> str:
            sent: list[ServerSentEvent] = []
            for event in events:
                if isinstance(event, Delta):
                    sent += endpoint.stream_piece(event.index, event.piece)
                    continue
                result = results[event.index] = event.result()
                self._metrics.observe(result, arrived_at, event.outcome.first_token_at)
                sent += endpoint.stream_result(event.index, result) if endpoint.streams else ()
            return _encode(sent)

        async def next_text(handle: Handle[T]) -> str:
            events = await handle.aevents(self._settings.keep_alive_seconds)
            large = endpoint.streams_large_events or len(events) > _MAX_INLINE_EVENTS
            if handle.ends(events) or large:
                return await run(self._formatting, format_events, events)
            return format_events(events)

        with self._client.submit(requests) as handle:
            if endpoint.streams:
                try:
                    await self._stream(handle, next_text, send)
                    return 200, _encode(endpoint.stream_end(results))
                except json_io.ClientLeftError:
                    raise
                except Exception as error:
                    return endpoint.error(_logged(error))[0], _encode(endpoint.stream_error(error))
            while handle.pending:
                await next_text(handle)
        return 200, await run(
            self._formatting, lambda: json_io.response(endpoint.response(results))
        )

    async def _stream(
        self, handle: Handle[T], next_text: Callable[[Handle[T]], Awaitable[str]], send: Send
    ) -> None:
        await self._send(
            send, {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
        )
        sent_at = time.monotonic()
        while handle.pending:
            text = await next_text(handle)
            if text or time.monotonic() - sent_at >= self._settings.keep_alive_seconds:
                await self._send(send, _body(text or ": keep-alive\n\n"))
                sent_at = time.monotonic()

    async def _send(self, send: Send, message: Message) -> None:
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                await send(message)
        except TimeoutError:
            raise json_io.ClientLeftError from None

    def _warn(self, names: Iterable[str]) -> None:
        for name in (ascii(name[:60]) for name in names):
            if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name)
                logger.warning(f"ignoring the unknown field {name} of requests")


async def _unless_client_leaves(work: Awaitable[T], receive: Receive) -> T:
    # The body has been read, so the only message that can still come is the disconnection.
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
    """Lets a FastAPI route read the request and write the response through ASGI."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def _logged(error: Exception) -> Exception:
    if not isinstance(error, UnpadError):
        # Without the error's message, which could quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error(f"a request failed with {type(error).__name__}:\n{frames}")
    return error


def _encode(events: Iterable[ServerSentEvent]) -> str:
    return "".join(
        f"event: {name}\n" * bool(name)
        + f"data: {data if isinstance(data, str) else json_io.encode(data)}\n\n"
        for data, name in events
    )


def _body(text: str) -> dict[str, object]:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
