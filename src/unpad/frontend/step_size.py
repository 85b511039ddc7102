"""Chooses how many tokens a GPU takes in a step, if the caller did not say."""

from dataclasses import replace

from unpad.config import EngineConfig
from unpad.frontend.devices import create_backend, runs_on_torch
from unpad.models import Model
from unpad.options import Default
from unpad.state.budget import CacheSizer, memory_limit

# Prefill is launched op by op, so the host's time for a step is the same whatever its length.
_GPU_STEP_TOKENS = 8192, 4096, 2048, 1024
_ROOM_SHARE = 1 / 16  # the most that longer steps may take of the memory left for the cache


def longer_step(model: Model, config: EngineConfig) -> int | None:
    """None if `step_tokens` stays as it is."""
    if not isinstance(config.step_tokens, Default) or not runs_on_torch(config):
        return None
    footprint = create_backend(model, config, "").footprint
    if not footprint.on_device:
        return None
    if config.free_memory is not None:
        footprint = replace(footprint, available=config.free_memory)
    fixed = footprint.weights + footprint.compute + footprint.runtime
    room = memory_limit(footprint, config.memory) - fixed

    def needed(rows: int) -> int:
        """A window's pages grow with the step too."""
        sizer = CacheSizer(footprint, rows)
        return rows * footprint.row_bytes + sizer.bytes(sizer.of(config.context or model.context))

    most = needed(config.step_tokens) + room * _ROOM_SHARE
    return next((rows for rows in _GPU_STEP_TOKENS if needed(rows) <= most), None)
