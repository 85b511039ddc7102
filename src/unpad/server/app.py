"""The routes."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

import unpad
from unpad.errors import UnpadError
from unpad.llm import LLM
from unpad.protocols import openapi, rerank, tokenize
from unpad.protocols.anthropic import endpoints as anthropic
from unpad.protocols.base import Endpoint
from unpad.protocols.errors import RequestError
from unpad.protocols.openai import audio, embeddings
from unpad.protocols.openai import endpoints as openai
from unpad.protocols.store import Store
from unpad.server import json_io, metrics, page, stored
from unpad.server.auth import AuthMiddleware
from unpad.server.handler import Handler
from unpad.server.load import Load
from unpad.server.models import Models
from unpad.server.settings import ServerSettings

POST_ROUTES: dict[str, type[Endpoint[Any]]] = {
    **openai.ENDPOINTS,
    **anthropic.ENDPOINTS,
    "/v1/embeddings": embeddings.Embeddings,
    "/v1/rerank": rerank.Reranking,
    "/v2/rerank": rerank.Reranking,  # where Cohere's present client posts
    "/v1/audio/transcriptions": audio.Transcriptions,
    "/v1/audio/translations": audio.Translations,
    "/tokenize": tokenize.Tokenize,
    "/detokenize": tokenize.Detokenize,
}


def build_app(
    llms: LLM | Mapping[str, LLM], settings: ServerSettings, load: Load | None = None
) -> ASGIApp:
    """Serves one model under the name in `settings`, or several under their keys."""
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="unpad", version=unpad.__version__, docs_url=None, redoc_url=None)
    named = llms if isinstance(llms, Mapping) else {settings.model: llms}
    models = Models({name: llm._client for name, llm in named.items()}, POST_ROUTES)
    load, store = load or Load(settings), Store()
    registry = metrics.Metrics(named, load)
    handler = Handler(models, settings, load, registry, store)

    for path, endpoint in POST_ROUTES.items():
        app.post(path, name=endpoint.__name__)(handler.route(path, endpoint))
    stored.add_routes(app, store)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_io.response(models.listing())

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if not name:  # /v1/models/
            return await list_models()
        return json_io.response(models.describe(models.named(name)) | {"id": name})

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        return json_io.response(tokenize.tokenizer_info(models.pick("/tokenize", model).client))

    @app.get("/health")
    async def health() -> Response:
        if failure := models.failure():
            return json_io.response({"status": "error", "error": failure}, 503)
        return json_io.response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(registry.render(), media_type=metrics.CONTENT_TYPE)

    @app.exception_handler(UnpadError)
    async def refused(request: Request, error: UnpadError) -> Response:
        return refuse(request.scope, error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        asked = f"{request.method} {request.scope['path']:.200}"
        message = f"{error.detail}: {asked}. The routes are {_route_list(app)}"
        return refuse(request.scope, RequestError(message, status=error.status_code), error.headers)

    plain_document = app.openapi
    app.openapi = cache(lambda: openapi.describe(plain_document(), POST_ROUTES))  # type: ignore[method-assign]
    app.router.routes.extend(page.ROUTES)

    guarded = AuthMiddleware(app, settings, refuse)
    if not settings.allowed_origins:
        return guarded
    # Outside the key check, since a browser's preflight request carries no key.
    origins, methods = settings.allowed_origins, ("GET", "POST", "DELETE")
    return CORSMiddleware(guarded, origins, allow_methods=methods, allow_headers=("*",))


def refuse(scope: Scope, error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    """An error in the shape of the API that the request belongs to."""
    path = "/v1/messages" if "anthropic-version" in Headers(scope=scope) else scope["path"]
    owners = (it for prefix, it in POST_ROUTES.items() if path.startswith(prefix))
    return json_io.error_response(*next(owners, Endpoint).error(error), headers)


def _route_list(app: FastAPI) -> str:
    routes = (it for it in app.routes if isinstance(it, APIRoute))
    listed = [f"{method} {it.path_format}" for it in routes for method in sorted(it.methods or ())]
    return ", ".join([*listed, "GET /openapi.json", "GET /"])
