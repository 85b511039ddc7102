"""Reads and writes JSON bodies."""

import asyncio
import json
from collections.abc import Mapping
from itertools import islice
from typing import Any, NoReturn

import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope

from unpad.cancellation import raise_if_cancelled
from unpad.protocols.errors import RequestError
from unpad.server.load import Ticket

# ASCII only, since some clients split a stream's lines at any Unicode line break.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
encode = _ENCODER.encode

# Parsing blocks every thread, and a value takes up to 50 times its text in memory.
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18  # arrays, objects and their keys


class ClientLeftError(Exception):
    pass


def encode_large(body: object) -> str:
    """Slower than `encode`, but it lets other threads run, and can be cancelled."""
    parts, pieces = [], _ENCODER.iterencode(body)
    while part := "".join(islice(pieces, 1 << 14)):
        raise_if_cancelled()
        parts.append(part)
    return "".join(parts)


def response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(status: int, body: object, headers: Mapping[str, str] | None = None) -> Response:
    return response(body, status, {"retry-after": "1"} if status == 429 else headers)


async def read_body(
    scope: Scope, receive: Receive, ticket: Ticket, limit: int, stall_seconds: float
) -> bytearray:
    body = bytearray()
    declared = dict(scope["headers"]).get(b"content-length", b"0")
    while max(len(body), int(declared)) <= limit:
        try:
            async with asyncio.timeout(stall_seconds):
                message = await receive()
        except TimeoutError:
            raise RequestError("the body stopped arriving", status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        body += message.get("body", b"")
        ticket.hold(len(body), refusable=True)
        if len(body) <= limit and not message.get("more_body"):
            return body
    cause = f"the body is over the limit of {limit:,} bytes; see --max-body-bytes"
    raise RequestError(cause, status=413)


def decode(body: bytearray) -> Any:
    _check_size(body)
    try:
        return json.loads(body, parse_constant=_not_json)
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _check_size(body: bytearray) -> None:
    def excess(text: bytes | bytearray) -> str | None:
        if sum(map(text.count, (b"[", b"{", b":"))) > MAX_CONTAINERS:
            return f"{MAX_CONTAINERS:,} arrays, objects and keys"
        return f"{MAX_VALUES:,} values" if text.count(b",") >= MAX_VALUES else None

    cause = excess(body)
    if cause and b"\0" not in body:  # count again outside strings, unless it is UTF-16 or UTF-32
        data = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
        cause = excess(data[~np.logical_xor.accumulate(data == ord('"'))].tobytes())
    if cause:
        raise RequestError(f"the body is over the limit of {cause}", status=413)


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
