"""The models that a server has, and which of them answers a request."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from unpad.errors import OptionError
from unpad.frontend.client import Client
from unpad.protocols import limits
from unpad.protocols.base import Endpoint, Json
from unpad.protocols.errors import RequestError


@dataclass(frozen=True)
class ServedModel:
    name: str
    client: Client
    lacks: Mapping[str, str]  # the routes that it cannot serve, each with the reason
    parent: str | None = None  # of an adapter: its base model's name


class Models:
    def __init__(
        self, clients: Mapping[str, Client], routes: Mapping[str, type[Endpoint[Any]]]
    ) -> None:
        self._routes = routes
        self._loaded_at = datetime.now(UTC).replace(microsecond=0)
        self._by_name: dict[str, ServedModel] = {}
        for name, client in clients.items():
            lacks = {path: why for path, it in routes.items() if (why := it.unavailable(client))}
            self._add(ServedModel(name, client, lacks))
            for adapter in client.adapters.names:
                self._add(ServedModel(adapter, client.using(adapter), lacks, name))

    def _add(self, model: ServedModel) -> None:
        if self._by_name.setdefault(model.name, model) is not model:
            raise OptionError(f"two models or adapters are named {model.name}")

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def named(self, name: object) -> ServedModel:
        """A lone model answers to any name."""
        if len(self) == 1:
            return next(iter(self))
        if not isinstance(name, str):
            raise RequestError(f"model must be a string, not {name!r:.60}", "model")
        if name not in self._by_name:
            cause = f"there is no model {name!r:.200}; this server has {', '.join(self._by_name)}"
            raise RequestError(cause, "model", status=404, code="model_not_found")
        return self._by_name[name]

    def pick(self, path: str, name: object = None) -> ServedModel:
        """The model of that name; without a name, the first that has the route."""
        able = [it for it in self if path not in it.lacks]
        if name in (None, "") and able:
            if self._routes[path].call is None:  # whoever counts tokens is about to generate
                able.sort(key=lambda it: "generate" not in it.client.calls)
            return able[0]
        if name in (None, "") and len(self) > 1:
            reasons = (f"{it.name}: {it.lacks[path]}" for it in self)
            raise _unsupported(f"no model of this server has {path} ({'; '.join(reasons)})")
        if path not in (model := self.named(name)).lacks:
            return model
        routes, others = ", ".join(self._routes_of(model)), " or ".join(it.name for it in able)
        cause = f"{model.name} has no {path}: {model.lacks[path]}. Its routes are {routes}"
        raise _unsupported(f"{cause}. Set model to {others}" if others else cause)

    def failure(self) -> str | None:
        """Why a model cannot run, or why its latest steps have failed."""
        causes = [
            f"{it.name}: {cause}" if len(self) > 1 else cause
            for it in self
            if not it.parent and (cause := it.client.failure or it.client.repeated_error)
        ]
        return "; ".join(causes) or None

    def listing(self) -> Json:
        data = list(map(self.describe, self))
        page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return {"object": "list", "data": data, **page}

    def describe(self, model: ServedModel) -> Json:
        client, longest = model.client, limits.max_input_tokens(model.client)
        inputs = ["audio"] if client.audio_window else ["text"]
        if client.vision and not client.capacity.vision_refusal:
            inputs.append("image")
        return {
            "id": model.name,
            "routes": self._routes_of(model),
            "input_modalities": inputs,
            # What OpenAI's and vLLM's clients read.
            "object": "model",
            "created": int(self._loaded_at.timestamp()),
            "owned_by": "unpad",
            "max_model_len": longest,
            **({"parent": model.parent} if model.parent else {}),
            # What Anthropic's read.
            "type": "model",
            "display_name": model.name,
            "created_at": self._loaded_at.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": longest,
        }

    def _routes_of(self, model: ServedModel) -> list[str]:
        return [path for path in self._routes if path not in model.lacks]


def _unsupported(cause: str) -> RequestError:
    return RequestError(cause, "model", code="unsupported_route")
