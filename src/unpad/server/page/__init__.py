"""Serves the chat page's files, which are the same for every user and hold no data."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The scripts build no HTML from strings. If one did, the browser would refuse to parse it, to run
# it and to load anything for it.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # an upgrade must not mix old modules with new ones
}


async def _send(file: Path, request: Request) -> Response:
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


def _route(file: Path) -> Route:
    path = "/" + file.relative_to(_FOLDER).as_posix().removesuffix("index.html")
    return Route(path, partial(_send, file), include_in_schema=False)


ROUTES = [_route(file) for file in sorted(_FOLDER.rglob("*")) if file.suffix in _MEDIA_TYPES]
PATHS = frozenset(route.path for route in ROUTES)
