"""What the requests in progress take together: their number, their memory and threads."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from unpad.errors import EngineClosedError
from unpad.protocols.errors import RequestError
from unpad.server.settings import ServerSettings
from unpad.server.workers import Workers

# A request that holds less is never refused for memory, so large ones cannot shut it out.
_SMALL_BYTES = 1 << 18


class Load:
    """Used on the event loop alone."""

    def __init__(self, settings: ServerSettings) -> None:
        self.requests = 0  # whose body has arrived, and whose answer is not ready
        self.held_bytes = 0  # by large requests
        self.dropped_connections = 0
        self.tickets: set[Ticket] = set()
        self.max_requests = settings.max_requests
        self.max_held_bytes = max(settings.max_held_bytes, 2 * settings.max_body_bytes)
        # Apart, so that a quick job never queues behind slow ones.
        self.prepare_small = Workers("unpad-prepare", 4)
        self.prepare_slow = Workers("unpad-prepare-slow", 3)
        self.prepare_large = Workers("unpad-prepare-large", 2)
        self.prepare_form = Workers("unpad-prepare-form", 2)
        self.prepare_round = Workers("unpad-prepare-round", 2)
        self.format_small = Workers("unpad-format", 4)
        self.format_large = Workers("unpad-format-large", 2)

    @property
    def preparing(self) -> int:
        bodies = self.prepare_small, self.prepare_slow, self.prepare_large, self.prepare_form
        return sum(workers.jobs for workers in (*bodies, self.prepare_round))

    def cut_off(self) -> int:
        """Ends every request that has no answer yet with a 503. Returns their number."""
        return sum(ticket.cut_off() for ticket in self.tickets)


class Ticket:
    """One request's part of the load, for a `with` statement."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._bytes = 0
        self._counted = False
        self._deadline: asyncio.Timeout | None = None

    def __enter__(self) -> "Ticket":
        self._load.tickets.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.hold(0)
        self._load.tickets.remove(self)

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """The part of the request that `cut_off` can end."""
        self._require_place()  # before its body is read in vain
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError:
            raise EngineClosedError("the server is shutting down") from None
        finally:
            self._deadline = None
            self._load.requests -= self._counted

    def count(self) -> None:
        """Called once the body has arrived, so that slow senders cannot take every place."""
        self._require_place()
        self._load.requests += 1
        self._counted = True

    def hold(self, size: int, *, refusable: bool = False) -> None:
        """Sets the memory that the request holds. Alone, it always gets it."""
        load, size = self._load, size if size > _SMALL_BYTES else 0
        others = load.held_bytes - self._bytes
        if refusable and size and others and others + size > load.max_held_bytes:
            raise _busy("the server has no memory for another large request")
        load.held_bytes, self._bytes = others + size, size

    def cut_off(self) -> bool:
        if not self._deadline or self._deadline.expired():
            return False
        self._deadline.reschedule(0)
        return True

    def _require_place(self) -> None:
        if self._load.requests >= (limit := self._load.max_requests):
            raise _busy(f"the server is at its limit of {limit} requests")


def _busy(cause: str) -> RequestError:
    return RequestError(f"{cause}; try again shortly", status=429, code="rate_limit_exceeded")
