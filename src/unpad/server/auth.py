"""Refuses requests without the API key, and those from other sites' pages."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from unpad.protocols.errors import RequestError, error_response
from unpad.server import json_io
from unpad.server.settings import ServerSettings


class AuthMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._key = settings.api_key and settings.api_key.encode(errors="surrogateescape")
        self._origins = settings.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), self._app
        # Browsers send a simple POST without a preflight, so CORS headers alone do not stop it.
        if (origin := headers.get("origin")) and not self._allows(origin, headers.get("host")):
            message = f"pages of {origin!r:.100} may not use this server; see --allow-origin"
            answer = json_io.error_response(*error_response(RequestError(message, status=403)))
        elif self._key and scope["path"] != "/health" and not _has_key(headers, self._key):
            error = RequestError(
                "the API key is missing or wrong", status=401, code="invalid_api_key"
            )
            # For the chat page, a browser then asks for the key as a password.
            scheme = 'Basic realm="unpad", charset="UTF-8"' if scope["path"] == "/" else "Bearer"
            answer = json_io.error_response(*error_response(error), {"www-authenticate": scheme})
        await answer(scope, receive, send)

    def _allows(self, origin: str, host: str | None) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        with suppress(ValueError):
            page = urlsplit(origin)
            # Without a key, DNS rebinding could make any site same-origin, so require an address.
            if not self._key and page.hostname != "localhost":
                ipaddress.ip_address(page.hostname or "")
            return page.netloc == host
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
