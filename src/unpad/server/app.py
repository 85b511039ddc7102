"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import unpad
from unpad.llm import LLM
from unpad.server import exchange, json_io, metrics, schemas, tokens
from unpad.server.auth import AuthMiddleware
from unpad.server.errors import RequestError
from unpad.server.handler import Handler
from unpad.server.settings import ServerSettings

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}


def build_app(llm: LLM, settings: ServerSettings) -> ASGIApp:
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="unpad", version=unpad.__version__, docs_url=None, redoc_url=None)
    answerer = Handler(llm, settings)
    model = {
        "id": settings.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "unpad",
        "max_model_len": llm.context,
    }

    @app.post(exchange.CHAT, openapi_extra=schemas.CHAT)
    async def chat_completions() -> Response:
        return answerer.generation(exchange.CHAT)

    @app.post(exchange.COMPLETIONS, openapi_extra=schemas.COMPLETIONS)
    async def completions() -> Response:
        return answerer.generation(exchange.COMPLETIONS)

    @app.post("/tokenize", openapi_extra=schemas.TOKENIZE)
    async def tokenize() -> Response:
        return answerer.computation(partial(tokens.tokenize, llm))

    @app.post("/detokenize", openapi_extra=schemas.DETOKENIZE)
    async def detokenize() -> Response:
        return answerer.computation(partial(tokens.detokenize, llm))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_io.json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_io.json_response(model | {"id": name or settings.model})

    @app.get("/health")
    async def health() -> Response:
        return json_io.json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(answerer.metrics.render(), media_type=metrics.CONTENT_TYPE)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        refused = RequestError(message, status=error.status_code)
        return json_io.refusal(refused, **error.headers or {})

    for path, file in _PAGE_FILES.items():
        app.add_route(path, _page_file(*file), include_in_schema=False)

    guarded = AuthMiddleware(app, settings)
    if not settings.allowed_origins:
        return guarded
    # Outside the guard, since a browser's preflight request carries no key.
    origins = settings.allowed_origins
    return CORSMiddleware(guarded, origins, allow_methods=("GET", "POST"), allow_headers=("*",))


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def send(request: Request) -> Response:
        content = (Path(__file__).with_name("page") / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return send
