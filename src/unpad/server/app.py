"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import unpad
from unpad.llm import LLM
from unpad.protocols import limits, openapi, rerank, tokenize
from unpad.protocols.base import Endpoint
from unpad.protocols.errors import RequestError, error_response
from unpad.protocols.openai import audio, embeddings
from unpad.protocols.openai import endpoints as openai
from unpad.server import json_io, metrics
from unpad.server.auth import AuthMiddleware
from unpad.server.handler import Handler
from unpad.server.load import Load
from unpad.server.settings import ServerSettings

POST_ROUTES: dict[str, type[Endpoint[Any]]] = {
    **openai.ENDPOINTS,
    "/v1/embeddings": embeddings.Embeddings,
    "/v1/rerank": rerank.Reranking,
    "/v2/rerank": rerank.Reranking,  # where Cohere's present client posts
    "/v1/audio/transcriptions": audio.Transcriptions,
    "/v1/audio/translations": audio.Translations,
    "/tokenize": tokenize.Tokenize,
    "/detokenize": tokenize.Detokenize,
}
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}


def build_app(llm: LLM, settings: ServerSettings, load: Load | None = None) -> ASGIApp:
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="unpad", version=unpad.__version__, docs_url=None, redoc_url=None)
    client, load = llm._client, load or Load(settings)
    registry = metrics.Metrics(llm, load)
    handler = Handler(client, settings, load, registry)
    reasons = {path: endpoint.unavailable(client) for path, endpoint in POST_ROUTES.items()}
    routes = [path for path, reason in reasons.items() if not reason]
    model = {
        "id": settings.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "unpad",
        "max_model_len": limits.max_input_tokens(client),
        "routes": routes,
    }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_io.response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_io.response(model | {"id": name or settings.model})

    @app.get("/health")
    async def health() -> Response:
        if failure := client.failure or client.repeated_error:
            return json_io.response({"status": "error", "error": failure}, 503)
        return json_io.response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(registry.render(), media_type=metrics.CONTENT_TYPE)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        refused = RequestError(message, status=error.status_code)
        return json_io.error_response(*error_response(refused), error.headers)

    for path, endpoint in POST_ROUTES.items():
        refusal = reasons[path] and (
            f"{settings.model} has no {path}: {reasons[path]}. Its routes are {', '.join(routes)}"
        )
        app.post(path, name=endpoint.__name__)(handler.route(endpoint, refusal))
    plain_document = app.openapi
    app.openapi = cache(lambda: openapi.describe(plain_document(), POST_ROUTES))  # type: ignore[method-assign]
    for path, file in _PAGE_FILES.items():
        app.add_route(path, _page_file(*file), include_in_schema=False)

    guarded = AuthMiddleware(app, settings)
    if not settings.allowed_origins:
        return guarded
    # Outside the key check, since a browser's preflight request carries no key.
    origins = settings.allowed_origins
    return CORSMiddleware(guarded, origins, allow_methods=("GET", "POST"), allow_headers=("*",))


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def send(request: Request) -> Response:
        content = (Path(__file__).with_name("page") / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return send
