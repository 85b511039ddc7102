"""The routes that retrieve and delete a stored response."""

from fastapi import FastAPI, Response

from unpad.protocols.errors import RequestError
from unpad.protocols.openai.responses import stored
from unpad.protocols.store import Store
from unpad.server import json_io


def add_routes(app: FastAPI, store: Store) -> None:
    @app.get("/v1/responses/{id}")
    async def retrieve_response(id: str, stream: str = "false") -> Response:
        if stream.lower() != "false":
            raise RequestError("a stored response cannot be streamed again", "stream")
        return Response(stored.retrieve(store, id), media_type="application/json")

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Response:
        return json_io.response(stored.delete(store, id))
