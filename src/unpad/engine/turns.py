"""Lets the engines of several models use the same cores, one at a time and for equal time.

The engine that has used least goes next. The one that holds the cores gives way between two steps,
and on the native back end between two instructions, since an encoder's step can take seconds.
"""

import threading
from collections.abc import Callable
from time import perf_counter

# How far ahead of another an engine may get, so a turn lasts twice this.
LEAD_SECONDS = 0.02


class Turn:
    """One engine's place. Its thread is inside a `with` statement while it has requests."""

    def __init__(self, turns: "Turns", pause: Callable[[], None]) -> None:
        self.pause = pause  # from any thread: asks the running step to call Turns.on_pause
        self.on_pause: Callable[[], None] | None = None  # then called, once it has the cores again
        self.used = 0.0  # seconds
        self.paused_seconds = 0.0  # that others have taken in the middle of its steps
        self.thread: int | None = None
        self.waived = False
        self._turns = turns
        self._in_use = threading.Lock()  # an engine's next thread can start before its last ends

    def __enter__(self) -> None:
        self._in_use.acquire()
        self.thread = threading.get_ident()
        self._turns.enter(self)

    def __exit__(self, *_: object) -> None:
        self._turns.leave(self)
        self._in_use.release()

    def give_way(self) -> None:
        """Waits, if it is another engine's turn."""
        self._turns.give_way(self)

    def waive(self) -> None:
        """From any thread: a closing engine waits no more, as the holder may be what closes it."""
        self.waived = True

    def clock(self) -> float:
        """For timing a step: it stands still while the step is paused."""
        return perf_counter() - self.paused_seconds


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._active: list[Turn] = []
        self._holder: Turn | None = None
        self._charged_at = 0.0
        self._least_used = 0.0  # of the active engines; it never falls

    def enter(self, turn: Turn) -> None:
        with self._changed:
            self._charge()
            # Time spent idle earns one lead: a brief request runs at once, but starves nobody.
            turn.used = max(turn.used, self._least_used - LEAD_SECONDS)
            self._active.append(turn)
            self._holder = self._holder or turn
            self._wait(turn)

    def leave(self, turn: Turn) -> None:
        with self._changed:
            self._charge()
            self._active.remove(turn)
            if self._holder is turn:
                self._hand_over()

    def give_way(self, turn: Turn) -> None:
        if len(self._active) > 1:
            with self._changed:
                self._charge()
                if self._holder is turn and min(map(self._due_in, self._active)) <= 0:
                    self._hand_over()
                    self._wait(turn)

    def on_pause(self) -> None:
        """Called by a step, between two instructions."""
        if (turn := self._holder) and turn.thread == threading.get_ident():
            start = perf_counter()
            self.give_way(turn)
            turn.paused_seconds += perf_counter() - start
            if turn.on_pause:
                turn.on_pause()

    def _wait(self, turn: Turn) -> None:
        while self._holder is not turn and not turn.waived:
            self._charge()
            if (seconds := self._due_in(turn)) <= 0 and self._holder:
                self._holder.pause()
            self._changed.wait(min(seconds, 5 * LEAD_SECONDS) if seconds > 0 else LEAD_SECONDS)

    def _due_in(self, turn: Turn) -> float:
        assert self._holder
        return turn.used + LEAD_SECONDS - self._holder.used

    def _hand_over(self) -> None:
        self._holder = min(self._active, key=lambda it: it.used, default=None)
        self._changed.notify_all()

    def _charge(self) -> None:
        now = perf_counter()
        if self._holder:
            self._holder.used += now - self._charged_at
            self._least_used = max(self._least_used, min(it.used for it in self._active))
        self._charged_at = now
