"""Makes models that are loaded together share one thread pool, and take turns on it."""

from unpad.backends.base import Backend
from unpad.backends.cpu.backend import NativeBackend
from unpad.engine.turns import Turn, Turns


class SharedCores:
    def __init__(self) -> None:
        self._cpu, self._gpu = Turns(), Turns()
        self._lender: NativeBackend | None = None

    def join(self, backend: Backend) -> Turn:
        """For a back end that is about to load."""
        if not isinstance(backend, NativeBackend):  # PyTorch cannot pause a step
            return Turn(self._gpu if backend.footprint.on_device else self._cpu, lambda: None)
        backend.share_threads(self._lender, self._cpu.on_pause)
        self._lender = self._lender or backend
        return Turn(self._cpu, backend.pause)
