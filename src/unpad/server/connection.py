"""Drops connections that stall, or that would fill memory before they are a request."""

import asyncio
import math
import resource
import socket
import struct
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from unpad.server.load import Load

MAX_HEADER_BYTES = 1 << 16
_MAX_PIPELINED = 64
_MAX_CONNECTIONS = 4096  # beside those of --max-requests
_SPARE_FILES = 128
_CHECKS = 20  # in one stall period
# The kernel would otherwise buffer megabytes, which hides a client that does not read.
_UNSENT_BYTES = 1 << 14


class Connection(HttpToolsProtocol):
    def __init__(self, load: Load, stall_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._load = load
        self._stall_seconds = stall_seconds
        self._header_bytes = self._unsent = 0
        self._heard_at = self._read_at = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_option(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._timer = self.loop.call_later(self._stall_seconds / _CHECKS, self._check)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = math.inf if files < 0 else max(files - _SPARE_FILES, files // 2)
        if len(self.connections) > min(most, self._load.max_requests + _MAX_CONNECTIONS):
            ours = (it for it in self.connections if isinstance(it, Connection))
            idle = (it for it in ours if not (it._is_served or it.transport.is_closing()))
            min(idle, key=lambda it: it._heard_at, default=self).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if len(self.pipeline) > _MAX_PIPELINED:
            self.drop()
        elif self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._heard_at = time.monotonic()
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._heard_at = 0, time.monotonic()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._heard_at = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def drop(self) -> None:
        if self.transport.get_write_buffer_size():  # a plain close would queue behind unsent data
            self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._load.dropped_connections += 1
        self.transport.abort()

    @property
    def _is_served(self) -> bool:
        """Whether a whole request has arrived, and its response is not complete."""
        return bool(self.cycle and not self.cycle.response_complete and not self.cycle.more_body)

    def _check(self) -> None:
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent or not self._unsent or unsent < self._unsent:
            self._read_at = now
        self._unsent = unsent
        # A request's handler times its body itself, in order to answer with a 408.
        answering = unsent or (self.cycle and not self.cycle.response_complete)
        if now - (self._read_at if answering else self._heard_at) >= self._stall_seconds:
            self.drop()
        else:
            self._timer = self.loop.call_later(self._stall_seconds / _CHECKS, self._check)

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        with suppress(OSError):  # the client has left already
            self.transport.get_extra_info("socket").setsockopt(level, option, value)
