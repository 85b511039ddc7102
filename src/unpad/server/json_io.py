"""Reads and writes JSON bodies."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from starlette.responses import Response
from starlette.types import Receive, Scope

from unpad.protocols.errors import RequestError
from unpad.server.settings import ServerSettings

# ASCII only, since some clients split a stream's lines at any Unicode line break.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class ClientLeftError(Exception):
    pass


def response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(status: int, body: object, headers: Mapping[str, str] | None = None) -> Response:
    return response(body, status, {"retry-after": "1"} if status == 429 else headers)


async def read_body(scope: Scope, receive: Receive, settings: ServerSettings) -> bytearray:
    body, limit = bytearray(), settings.max_body_bytes
    declared = dict(scope["headers"]).get(b"content-length", b"0")
    while max(len(body), int(declared)) <= limit:
        try:
            async with asyncio.timeout(settings.stall_seconds):
                message = await receive()
        except TimeoutError:
            raise RequestError("the body stopped arriving", status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        body += message.get("body", b"")
        if len(body) <= limit and not message.get("more_body"):
            return body
    raise RequestError(f"the body is over the limit of {limit:,} bytes", status=413)


def decode(body: bytearray) -> Any:
    try:
        return json.loads(body, parse_constant=_not_json)
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
