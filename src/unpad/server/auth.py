"""Refuses requests without the API key, and those from other sites' pages."""

import base64
import hmac
import ipaddress
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from unpad.protocols.errors import RequestError
from unpad.server import page
from unpad.server.settings import ServerSettings


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, settings: ServerSettings, refuse: Callable[..., Response]
    ) -> None:
        self._app = app
        self._refuse = refuse  # words an error for the request's API
        self._key = settings.api_key and settings.api_key.encode(errors="surrogateescape")
        self._origins = settings.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), self._app
        if scope["path"] in page.PATHS:  # they hold no data, and the page asks for the key
            return await answer(scope, receive, send)
        # Browsers send a simple POST without a preflight, so CORS headers alone do not stop it.
        if (origin := headers.get("origin")) and not self._allows(origin, headers.get("host")):
            message = f"pages of {origin!r:.100} may not use this server; see --allow-origin"
            answer = self._refuse(scope, RequestError(message, status=403))
        elif self._key and scope["path"] != "/health" and not _has_key(headers, self._key):
            error = RequestError(
                "the API key is missing or wrong", status=401, code="invalid_api_key"
            )
            answer = self._refuse(scope, error, {"www-authenticate": "Bearer"})
        await answer(scope, receive, send)

    def _allows(self, origin: str, host: str | None) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        with suppress(ValueError):
            site = urlsplit(origin)
            # Without a key, DNS rebinding could make any site same-origin, so require an address.
            if not self._key and site.hostname != "localhost":
                ipaddress.ip_address(site.hostname or "")
            return site.netloc == host
        return False


def _has_key(headers: Headers, key: bytes) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == "bearer":
        offered.append(credentials.strip().encode("latin-1"))
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            offered.append(base64.b64decode(credentials).partition(b":")[2])
    return any(hmac.compare_digest(candidate, key) for candidate in offered)
