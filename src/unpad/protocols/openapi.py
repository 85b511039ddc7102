"""Adds the endpoints' bodies to an OpenAPI document."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from unpad.protocols.base import Body, Endpoint, Form, Json
from unpad.protocols.openai.schemas import Error


def describe(document: Json, endpoints: Mapping[str, type[Endpoint[Any]]]) -> Json:
    types: list[type[Body]] = [Error]
    types += (it for e in endpoints.values() for it in (e.body_type, e.response_type))
    types += (e.error_type for e in endpoints.values() if e.error_type)
    references, schemas = models_json_schema(
        [(it, "validation") for it in types], ref_template="#/components/schemas/{model}"
    )

    def content(body: type[Body]) -> Json:
        kind = "multipart/form-data" if issubclass(body, Form) else "application/json"
        name = references[body, "validation"]["$ref"].rpartition("/")[2]  # classes may share theirs
        return {kind: {"schema": schemas["$defs"][name]}}

    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, endpoint in endpoints.items():
        streams = "stream" in endpoint.body_type.model_fields
        texts: Json = {
            kind: {} for kind in (*endpoint.text_types, *["text/event-stream"] * streams)
        }
        error = content(endpoint.error_type or Error)
        document["paths"][path]["post"] |= {
            "requestBody": {"required": True, "content": content(endpoint.body_type)},
            "responses": {
                "200": {"description": "OK", "content": content(endpoint.response_type) | texts},
                "4XX": {"description": "The request is refused", "content": error},
            },
        }
    return document
