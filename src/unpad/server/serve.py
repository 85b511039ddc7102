"""uvicorn, configured for long streamed responses."""

import uvicorn

from unpad.llm import LLM
from unpad.server.app import build_app
from unpad.server.settings import ServerSettings

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
_IDLE_SECONDS = 75


def build_server(llm: LLM, settings: ServerSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(llm, settings),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return uvicorn.Server(config)
