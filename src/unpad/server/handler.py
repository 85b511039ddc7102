"""Serves one POST request through an endpoint, until its last byte or until the client leaves."""

import asyncio
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unpad.cancellation import raise_if_cancelled
from unpad.errors import EngineClosedError, UnpadError
from unpad.frontend.client import Client
from unpad.frontend.events import Delta, Event
from unpad.frontend.handle import Handle
from unpad.frontend.request import Request
from unpad.protocols.base import Endpoint, Form, ServerSentEvent, TextResponse
from unpad.protocols.store import Store
from unpad.server import forms, json_io
from unpad.server.load import Load, Ticket
from unpad.server.metrics import Metrics
from unpad.server.models import Models
from unpad.server.settings import ServerSettings

T = TypeVar("T")
R = TypeVar("R")
logger = logging.getLogger("unpad")

_CLIENT_LEFT = 499  # nginx's status for it
_MAX_WARNINGS = 256
_MAX_INLINE_EVENTS = 64  # more, as a slow reader leaves, are formatted off the event loop
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_SMALL_BODY_BYTES = 1 << 16
_PART_BYTES = 1 << 18
# Estimates of the memory that a prepared request holds.
_DECODED_SIZE = 4  # times its body's
_TOKEN_BYTES = 48  # for each token of its prompts
Reply = tuple[int, Response | str | None]  # the status; and the response, or the end of a stream


@dataclass
class _Exchange:
    path: str
    endpoint_type: type[Endpoint[Any]]
    ticket: Ticket
    send: Send
    keep_alive_seconds: float
    endpoint: Endpoint[Any] | None = None  # once the body has named its model
    streaming: bool = False  # the headers of a stream have been sent
    sent_at: float = 0.0

    async def open_stream(self) -> None:
        await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self.streaming, self.sent_at = True, time.monotonic()

    async def write(self, text: str) -> None:
        """To the stream, if there is one. No text is a keep-alive, if one is due."""
        if not (self.streaming and self.endpoint):
            return
        if text or time.monotonic() - self.sent_at >= self.keep_alive_seconds:
            text = text or _encode(self.endpoint.stream_idle()) or ": keep-alive\n\n"
            await self.send(_body(text))
            self.sent_at = time.monotonic()

    async def keeping_alive(self, work: Awaitable[R]) -> R:
        working = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([working], timeout=self.keep_alive_seconds))[0]:
                await self.write("")
            return working.result()
        finally:
            working.cancel()


class Handler:
    """Runs on the event loop. Work that grows with a request's size runs on other threads."""

    def __init__(
        self, models: Models, settings: ServerSettings, load: Load, metrics: Metrics, store: Store
    ) -> None:
        self._models = models
        self._settings = settings
        self._load = load
        self._metrics = metrics
        self._store = store
        self._warned: set[str] = set()
        self._failed: set[Client] = set()  # whose failure is in the log

    def route(self, path: str, endpoint: type[Endpoint[Any]]) -> Callable[[], Awaitable[Response]]:
        async def respond() -> Response:
            return _Deferred(partial(self._serve, path, endpoint))

        return respond

    async def _serve(
        self, path: str, endpoint: type[Endpoint[Any]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        with Ticket(self._load) as ticket:
            exchange = _Exchange(path, endpoint, ticket, send, self._settings.keep_alive_seconds)
            status, reply = await self._reply(exchange, scope, receive)
            del exchange  # a slow reader must hold no more than the reply
            self._metrics.requests.labels(status).inc()
            if isinstance(reply, Response):
                ticket.hold(len(reply.body))
                await _send_in_parts(reply, send)
            elif reply is not None:
                await send(_body(reply) | {"more_body": False})

    async def _reply(self, exchange: _Exchange, scope: Scope, receive: Receive) -> Reply:
        ticket, settings = exchange.ticket, self._settings
        try:
            self._models.pick(exchange.path)  # if no model has the route, the body is not read
            async with ticket.answering():
                body = await json_io.read_body(
                    scope, receive, ticket, settings.max_body_bytes, settings.stall_seconds
                )
                ticket.count()
                answer = self._answer(exchange, body, dict(scope["headers"]).get(b"content-type"))
                return 200, await _unless_client_leaves(answer, receive)
        except json_io.ClientLeftError:
            return _CLIENT_LEFT, None
        except Exception as error:
            status, described = exchange.endpoint_type.error(_logged(error))
            # Tasks and their frames form a cycle, which would keep the body until a collection.
            traceback.clear_frames(error.__traceback__)
            if exchange.streaming and exchange.endpoint:
                return status, _encode(exchange.endpoint.stream_error(error))
            return status, json_io.error_response(status, described)

    async def _answer(
        self, exchange: _Exchange, body: bytearray, content_type: bytes | None
    ) -> Response | str:
        arrived_at = time.perf_counter()
        with self._metrics.prepare.time():
            endpoint, requests = await self._prepare(exchange, body, content_type)
        exchange.endpoint = endpoint
        tokens = sum(len(request.prompt.ids) for request in requests)
        decoded = len(body) if _takes_form(type(endpoint)) else _DECODED_SIZE * len(body)
        held = decoded + _TOKEN_BYTES * tokens + endpoint.response_bytes
        exchange.ticket.hold(held, refusable=True)
        body.clear()
        ignored = (ascii(name[:60]) for name in islice(endpoint.ignored, _MAX_WARNINGS))
        self._warn(f"ignoring the unknown field {name} of requests" for name in ignored)
        self._warn(islice(endpoint.warnings, _MAX_WARNINGS))
        results: list[Any] = [None] * len(requests)
        large = endpoint.may_be_large
        formatting = self._load.format_large if large else self._load.format_small
        encode = json_io.encode_large if large else json_io.encode

        def format_events(events: list[Event[Any]]) -> str:
            sent = []
            for event in events:
                raise_if_cancelled()
                if isinstance(event, Delta):
                    sent.append(_encode(endpoint.stream_piece(event.index, event.piece)))
                    continue
                result = results[event.index] = event.result()
                self._metrics.observe(event, result, arrived_at)
                if endpoint.streams:
                    sent.append(_encode(endpoint.stream_result(event.index, result)))
            return "".join(sent)

        async def next_text(handle: Handle[Any]) -> str:
            if not (events := await handle.aevents(self._settings.keep_alive_seconds)):
                self._require_engine(endpoint.client)
                return ""
            many = endpoint.streams_large_events or len(events) > _MAX_INLINE_EVENTS
            if handle.ends(events) or many:
                return await formatting.run(partial(format_events, events))
            return format_events(events)

        def format_response() -> Response:
            if isinstance(response := endpoint.response(results), TextResponse):
                return Response(response.text, media_type=response.media_type)
            return Response(encode(response), media_type="application/json")

        with endpoint.client.submit(requests) as handle:
            if endpoint.streams:
                await exchange.open_stream()
                await exchange.write(_encode(endpoint.stream_start()))
            while handle.pending:
                await exchange.write(await next_text(handle))
                if endpoint.has_rounds and not handle.pending:
                    preparing = self._load.prepare_round.run(endpoint.next_round)
                    results += [None] * len(handle.add(await exchange.keeping_alive(preparing)))
        if endpoint.streams:
            return await formatting.run(lambda: _encode(endpoint.stream_end(results)))
        return await formatting.run(format_response)

    async def _prepare(
        self, exchange: _Exchange, body: bytearray, content_type: bytes | None
    ) -> tuple[Endpoint[Any], list[Request[Any]]]:
        load = self._load

        def endpoint_for(fields: object) -> Endpoint[Any]:
            name = fields.get("model") if isinstance(fields, Mapping) else None
            model = self._models.pick(exchange.path, name)
            self._require_engine(model.client)
            return exchange.endpoint_type(model.client, model.name, store=self._store)

        def parse(fields: object) -> tuple[Endpoint[Any], list[Request[Any]]]:
            endpoint = endpoint_for(fields)
            return endpoint, endpoint.parse(fields)

        if _takes_form(exchange.endpoint_type):
            decode = partial(forms.decode, body, content_type or b"")
            return await load.prepare_form.run(lambda: parse(decode()))
        if len(body) > _SMALL_BODY_BYTES:
            return await load.prepare_large.run(lambda: parse(json_io.decode(body)))
        endpoint = endpoint_for(fields := json_io.decode(body))
        workers = load.prepare_slow if endpoint.may_be_slow(fields) else load.prepare_small
        return endpoint, await workers.run(partial(endpoint.parse, fields))

    def _require_engine(self, client: Client) -> None:
        if failure := client.failure:
            if client not in self._failed:
                self._failed.add(client)
                logger.error(f"no request can run: {self._models.failure()}")
            raise EngineClosedError(failure)

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(warning)
                logger.warning(warning)


async def _unless_client_leaves(work: Awaitable[T], receive: Receive) -> T:
    # The body has been read, so the only message that can still come is the disconnection.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            # A cancellation is delivered later, and the request must not count as ended before.
            working.cancel()
            await asyncio.wait([working])
            raise json_io.ClientLeftError
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _send_in_parts(response: Response, send: Send) -> None:
    """A send waits until the client has read the part before, so the memory stays counted."""
    status, headers, body = response.status_code, response.raw_headers, response.body
    await send({"type": "http.response.start", "status": status, "headers": headers})
    for start in range(0, len(body), _PART_BYTES):
        part, more = body[start : start + _PART_BYTES], start + _PART_BYTES < len(body)
        await send({"type": "http.response.body", "body": part, "more_body": more})


class _Deferred(Response):
    """Lets a FastAPI route read the request and write the response through ASGI."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def _takes_form(endpoint: type[Endpoint[Any]]) -> bool:
    return issubclass(endpoint.body_type, Form)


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
