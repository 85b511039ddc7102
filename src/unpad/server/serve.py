"""uvicorn, configured for long streamed responses, and for ending them when it stops."""

import asyncio
import logging
import socket
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import uvicorn

from unpad.llm import LLM
from unpad.server.app import build_app
from unpad.server.connection import Connection
from unpad.server.load import Load
from unpad.server.settings import ServerSettings

logger = logging.getLogger("unpad")

_LAST_WORDS_SECONDS = 1.0  # for clients to read why their requests ended
_POLL_SECONDS = 0.05


def build_server(llms: LLM | Mapping[str, LLM], settings: ServerSettings) -> uvicorn.Server:
    load = Load(settings)
    protocol: Any = partial(Connection, load, settings.stall_seconds)
    config = uvicorn.Config(
        build_app(llms, settings, load),
        interface="asgi3",
        http=protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=2 * round(settings.stall_seconds + 1),  # Connection drops it sooner
    )
    return _Server(config, load, settings.drain_seconds)


class _Server(uvicorn.Server):
    """uvicorn's own time limit cancels requests, which sends a plain 500 and logs tracebacks."""

    def __init__(self, config: uvicorn.Config, load: Load, drain_seconds: float) -> None:
        super().__init__(config)
        self._load = load
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing, state = asyncio.ensure_future(super().shutdown(sockets)), self.server_state
        end = time.monotonic() + self._drain_seconds
        await asyncio.sleep(_POLL_SECONDS)
        while (state.tasks or state.connections) and time.monotonic() < end and not self.force_exit:
            await asyncio.sleep(_POLL_SECONDS)
        if count := self._load.cut_off():
            logger.error(f"shutting down: {count} unfinished request(s) got an error")
        end = time.monotonic() + _LAST_WORDS_SECONDS
        while state.tasks or state.connections:
            if time.monotonic() >= end:
                for connection in list(state.connections):
                    connection.transport.abort()
                self._load.cut_off()
            await asyncio.sleep(_POLL_SECONDS)
        await closing
