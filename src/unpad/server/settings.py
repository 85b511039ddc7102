"""The server's access rules, limits and timeouts."""

from dataclasses import dataclass, field

PICTURES_BODY_BYTES = 64 << 20  # a conversation sends all its photos again at every turn


@dataclass(frozen=True)
class ServerSettings:
    model: str  # a lone model's name in /v1/models
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    max_body_bytes: int = 32 << 20  # clients split audio to fit OpenAI's 25 MiB
    max_requests: int = 512  # running and waiting together
    max_held_bytes: int = 256 << 20  # of memory outside the engine, for all large requests
    keep_alive_seconds: float = 2.0
    stall_seconds: float = 60.0  # a client that sends or reads nothing for this long is dropped
    drain_seconds: int = 30
