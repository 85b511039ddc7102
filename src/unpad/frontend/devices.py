"""Decides where a model runs. PyTorch is imported only if it may be needed."""

import logging
from typing import cast

from unpad import machine
from unpad.backends.base import Backend
from unpad.config import EngineConfig
from unpad.errors import OptionError, UnsupportedError
from unpad.extras import require_extra
from unpad.models import Model

logger = logging.getLogger("unpad")


def create_backend(
    model: Model, config: EngineConfig, source: str, parent: Backend | None = None
) -> Backend:
    """`source` names the checkpoint for other ranks. A draft model uses its `parent`'s threads."""
    model, gpu = model.for_inference(), _choose_gpu(config, report=True)
    if not _needs_torch(config, gpu):
        from unpad.backends.cpu.backend import NativeBackend

        return NativeBackend(model, config, cast("NativeBackend | None", parent))
    if argument := _native_only(config):
        raise UnsupportedError(
            f"the torch back end does not support {argument}; leave it out, or run on the CPU "
            'with backend="native"'
        )
    _require_torch()
    from unpad.backends.torch.backend import TorchBackend

    return TorchBackend(model, config, source, gpu)


def runs_on_torch(config: EngineConfig) -> bool:
    return _needs_torch(config, _choose_gpu(config, report=False))


def auto_takes_gpu(config: EngineConfig) -> bool:
    return config.device == "auto" and _choose_gpu(config, report=False) is not None


def _choose_gpu(config: EngineConfig, *, report: bool) -> int | None:
    """The first GPU to use, if any."""
    if config.device.startswith("cuda"):
        if config.backend == "native":
            raise OptionError('the native back end runs on the CPU; leave backend as "auto"')
        return int(config.device.partition(":")[2] or 0)
    if config.device != "auto" or config.backend == "native" or _native_only(config):
        return None
    if not machine.has_nvidia_driver():
        return None
    try:
        _require_torch()
        from unpad.backends.torch.device import check_gpus

        check_gpus(0, 1)
    except UnsupportedError as error:
        if report:
            logger.info(f"Running on the CPU, since {error}.")
        return None
    return 0


def _needs_torch(config: EngineConfig, gpu: int | None) -> bool:
    if config.backend == "native" and config.tensor_parallel > 1:
        raise OptionError('tensor_parallel needs the torch back end; leave backend as "auto"')
    if gpu is not None or config.backend == "torch" or config.tensor_parallel > 1:
        return True
    if config.dtype == "float16":
        raise OptionError(
            'the native back end does not compute in float16; that needs a GPU or backend="torch"'
        )
    return False


def _native_only(config: EngineConfig) -> str | None:
    """An argument that only the native back end supports, if there is one."""
    return 'draft="self"' if config.draft == "self" else None


def _require_torch() -> None:
    require_extra("torch", "GPUs, tensor parallelism and the torch back end", "torch")
