"""Continuous batching: requests, the scheduler, and the thread that runs steps."""

from unpad.engine.loop import Engine, Stats
from unpad.engine.request import EngineRequest, Outcome, PromptImage, Source
from unpad.engine.scheduler import Scheduler

__all__ = ["Engine", "EngineRequest", "Outcome", "PromptImage", "Scheduler", "Source", "Stats"]
