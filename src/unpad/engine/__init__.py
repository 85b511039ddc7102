"""Continuous batching: requests, the scheduler, and the thread that runs steps."""

from unpad.engine.images import PromptImage
from unpad.engine.loop import Engine, Stats
from unpad.engine.request import EngineRequest, Outcome, Source
from unpad.engine.scheduler import Scheduler

__all__ = ["Engine", "EngineRequest", "Outcome", "PromptImage", "Scheduler", "Source", "Stats"]
