"""One request's events as the pieces that LLM.stream yields."""

from collections.abc import Generator, Iterator
from dataclasses import replace

from unpad.decoding.results import Piece, Result
from unpad.frontend.client import Client
from unpad.frontend.events import Delta, Event
from unpad.frontend.request import Request


def stream(client: Client, request: Request[Result]) -> Generator[Piece, None, None]:
    pieces = Pieces(request)
    with client.submit([request]) as handle:
        while handle.pending:
            yield from pieces.of(handle.events())


class Pieces:
    """Delays the piece that finishes the last output, to give it the usage."""

    def __init__(self, request: Request[Result]) -> None:
        self._unfinished = request.spec.width if request.spec else 0
        self._last: list[Piece] = []

    def of(self, events: list[Event[Result]]) -> Iterator[Piece]:
        for event in events:
            if isinstance(event, Delta):
                self._unfinished -= event.piece.finish_reason is not None
                if self._unfinished:
                    yield event.piece
                else:
                    self._last = [event.piece]
            elif event.outcome.error:
                raise event.outcome.error
            else:
                result = event.result()
                whole = (out.as_piece(index) for index, out in enumerate(result.outputs))
                *others, last = self._last or whole
                yield from (*others, replace(last, usage=result.usage))
