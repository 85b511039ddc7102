import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from unpad.cli import terminal
from unpad.cli.flags import EngineFlagsWithAdapters, split_name
from unpad.cli.loading import loaded_together
from unpad.cli.log_filter import each_warning_once
from unpad.config import model_name
from unpad.errors import OptionError
from unpad.extras import require_extra
from unpad.server.settings import PICTURES_BODY_BYTES, ServerSettings
from unpad.sizes import show_bytes

if TYPE_CHECKING:
    import socket

    from unpad.llm import LLM

_KEY_VARIABLE = "UNPAD_API_KEY"
_BACKLOG = 2048


def _count(help: str, metavar: str = "N", least: int = 1) -> object:
    return typer.Option(metavar=metavar, min=least, help=help)


def serve(
    model: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Hub ids, folders or .gguf files. NAME=MODEL serves one under that name.",
        ),
    ],
    *,
    host: Annotated[str, typer.Option(metavar="NAME", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help=f"Requests must have it. Default: ${_KEY_VARIABLE}."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let this site's pages in, or all with *. Repeatable."),
    ] = None,
    max_requests: Annotated[
        int, _count("Most requests running and waiting; more get a 429.")
    ] = ServerSettings.max_requests,
    max_body_bytes: Annotated[
        int | None,
        _count("Largest request; more gets a 413. Default: 32 MiB, or 64 if a model takes images."),
    ] = None,
    drain_seconds: Annotated[
        int, _count("How long requests may go on after SIGTERM.", least=0)
    ] = ServerSettings.drain_seconds,
    engine: EngineFlagsWithAdapters,
) -> None:
    """Serve the OpenAI and Anthropic APIs, and a chat page.

    Several models share --memory and the cores. --quant and --context are for the language models,
    and --adapter, --draft, --tokenizer and --chat-template for the first of those.
    """
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and (not key or key != key.strip()):
        # An unset variable in a script must not leave the server open.
        raise OptionError("the API key is empty, or begins or ends with white space")
    sources = _named(model)
    if taken := sources.keys() & engine.get("adapters", ()):
        raise OptionError(f"a model and an adapter are both named {min(taken)}")
    with _listen(host, port) as listener:  # first, so that a taken port is known at once
        _import_in_background()
        with loaded_together([*sources.values()], engine) as llms, each_warning_once():
            from unpad.server.serve import build_server

            if any("transcribe" in llm._client.calls for llm in llms):  # now, not at each request
                require_extra("media", "serving a speech model", "av", "python_multipart")
            sees = any(llm._client.vision for llm in llms)
            settings = ServerSettings(
                next(iter(sources)),
                api_key=key,
                allowed_origins=tuple(origin.rstrip("/") for origin in allow_origin or ()),
                max_body_bytes=max_body_bytes
                or (PICTURES_BODY_BYTES if sees else ServerSettings.max_body_bytes),
                max_requests=max_requests,
                drain_seconds=drain_seconds,
            )
            named = dict(zip(sources, llms, strict=True))
            server = build_server(named, settings)
            # uvicorn drains on SIGTERM, then passes it on to this handler.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            address, port = listener.getsockname()[:2]
            if key is None and not address.startswith("127.") and address != "::1":
                terminal.warning(
                    "anyone who can reach this machine may use the model; see --api-key"
                )
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            _announce(named, url)
            server.run([listener])


def _named(arguments: list[str]) -> dict[str, str]:
    """The models by the names that requests use."""
    sources: dict[str, str] = {}
    for given, source in map(split_name, arguments):
        name = given or model_name(source)
        if name in sources:
            raise OptionError(f"two models are named {name}; give one as NAME={source}")
        sources[name] = source
    return sources


def _announce(llms: "dict[str, LLM]", url: str) -> None:
    from unpad.protocols.limits import max_input_tokens

    descriptions = "; ".join(dict.fromkeys(llm.description for llm in llms.values()))
    names = (it for name, llm in llms.items() for it in (name, *llm._client.adapters.names))
    terminal.note(f"Serving {', '.join(names)} at {url} ({descriptions})")
    for name, llm in llms.items() if len(llms) > 1 else ():
        plan = llm.plan
        cache = f" and up to {show_bytes(plan.cache)} of KV cache" if plan.cache else ""
        length = f"{max_input_tokens(llm._client):,} tokens"
        terminal.note(f"  {name}: {show_bytes(plan.total - plan.cache)}{cache}, for {length}")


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
