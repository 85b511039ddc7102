import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from unpad.cli import terminal
from unpad.cli.flags import EngineFlags, Model
from unpad.cli.loading import loaded
from unpad.cli.log_filter import each_warning_once
from unpad.errors import OptionError
from unpad.extras import require_extra
from unpad.server.settings import ServerSettings

if TYPE_CHECKING:
    import socket

_KEY_VARIABLE = "UNPAD_API_KEY"
_BACKLOG = 2048


def _count(help: str, metavar: str = "N", least: int = 1) -> object:
    return typer.Option(metavar=metavar, min=least, help=help)


def serve(
    model: Model,
    *,
    host: Annotated[str, typer.Option(metavar="NAME", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help=f"Guards all but /health. Default: ${_KEY_VARIABLE}."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let this site's pages in, or all with *. Repeatable."),
    ] = None,
    max_requests: Annotated[
        int, _count("Most requests running and waiting; more get a 429.")
    ] = ServerSettings.max_requests,
    max_body_bytes: Annotated[
        int, _count("Largest request; more gets a 413.")
    ] = ServerSettings.max_body_bytes,
    drain_seconds: Annotated[
        int, _count("How long requests may go on after SIGTERM.", least=0)
    ] = ServerSettings.drain_seconds,
    engine: EngineFlags,
) -> None:
    """Serve the OpenAI API, and a chat page."""
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and (not key or key != key.strip()):
        # An unset variable in a script must not leave the server open.
        raise OptionError("the API key is empty, or begins or ends with white space")
    settings = ServerSettings(
        os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model,
        api_key=key,
        allowed_origins=tuple(origin.rstrip("/") for origin in allow_origin or ()),
        max_body_bytes=max_body_bytes,
        max_requests=max_requests,
        drain_seconds=drain_seconds,
    )
    with _listen(host, port) as listener:  # first, so that a taken port is known at once
        _import_in_background()
        with loaded(model, engine) as llm, each_warning_once():
            from unpad.server.serve import build_server

            if "transcribe" in llm._client.calls:  # now, or every request would be refused
                require_extra("media", "serving a speech model", "av", "python_multipart")
            server = build_server(llm, settings)
            # uvicorn drains on SIGTERM, then passes it on to this handler.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            address, port = listener.getsockname()[:2]
            if key is None and not address.startswith("127.") and address != "::1":
                terminal.warning(
                    "anyone who can reach this machine may use the model; see --api-key"
                )
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            terminal.note(f"Serving {settings.model} at {url} ({llm.description})")
            server.run([listener])


def _listen(host: str, port: int) -> "socket.socket":
    import socket

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise OptionError(f"cannot listen on {host}, port {port}: {reason}") from None
    # Connections inherit this. Without it, a token can wait 40 ms for the previous one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _import_in_background() -> None:
    """Overlaps FastAPI's slow import with loading the model, which mostly releases the GIL."""
    import threading
    from importlib import import_module

    def load() -> None:
        with suppress(Exception):  # the main thread's own import will report it
            import_module("fastapi")

    threading.Thread(target=load, name="unpad-imports").start()
