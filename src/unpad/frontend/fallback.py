"""With device="auto", takes the CPU for a model that the GPU turns out unable to run."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from unpad.config import EngineConfig
from unpad.errors import EngineClosedError, MemoryBudgetError, UnpadError, UnsupportedError
from unpad.frontend.devices import auto_takes_gpu

T = TypeVar("T")
logger = logging.getLogger("unpad")


def with_cpu_fallback(
    attempt: Callable[[EngineConfig], T], config: EngineConfig, what: str = "the model"
) -> T:
    """`attempt` plans or loads, and holds nothing on the GPU if it raises."""
    if config.tensor_parallel > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        return attempt(config)  # torchrun's ranks cannot each decide alone
    try:
        takes_gpu = auto_takes_gpu(config)
    except Exception as error:  # PyTorch cannot be imported, or cannot start CUDA after a fork
        said = str(error).strip().partition("\n")[0].rstrip(".")
        cause = f"PyTorch failed with {type(error).__name__}: {said}"
    else:
        if not takes_gpu:
            return attempt(config)
        try:
            return attempt(_within_the_gpu(config))
        except (MemoryBudgetError, UnsupportedError, EngineClosedError) as error:
            cause = str(error)
    try:
        result = attempt(on_cpu(config))
    except UnpadError as error:
        if str(error) != cause:
            error.args = (f"{error}. That is on the CPU; on the GPU, {cause}",)
        raise
    warn_of_cpu(what, cause)
    return result


def warn_of_cpu(what: str, cause: str) -> None:
    logger.warning(f"Running on the CPU, since the GPU cannot run {what}: {cause}.")


def _within_the_gpu(config: EngineConfig) -> EngineConfig:
    """A budget is an upper limit, and may have been chosen for the host's memory."""
    if config.memory is None:
        return config
    from unpad.backends.torch.device import Device, gpu_errors

    with gpu_errors():
        free = Device(0).available_bytes()
    return config if config.memory <= free else replace(config, memory=None)


def on_cpu(config: EngineConfig) -> EngineConfig:
    """Without the arguments that would keep it from the native back end."""
    if config.backend == "torch":
        return replace(config, device="cpu", tensor_parallel=1)
    dtype = "float32" if config.dtype == "float32" else "auto"
    return replace(config, device="cpu", tensor_parallel=1, dtype=dtype)
