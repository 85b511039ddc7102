"""Decides where a model runs. PyTorch is imported only if it may be needed."""

import logging

from unpad import machine
from unpad.backends.base import Backend
from unpad.config import EngineConfig
from unpad.errors import OptionError, UnsupportedError
from unpad.extras import require_extra
from unpad.models import Model

logger = logging.getLogger("unpad")


def choose_gpu(settings: EngineConfig) -> int | None:
    """The first GPU to use, if any."""
    if str(settings.device).startswith("cuda"):
        if settings.backend == "native":
            raise OptionError('the native back end runs on the CPU; leave backend as "auto"')
        return int(str(settings.device).partition(":")[2] or 0)
    if settings.device != "auto" or settings.backend == "native" or _native_only(settings):
        return None
    if not machine.has_nvidia_driver():
        return None
    try:
        _require_torch()
        from unpad.backends.torch.device import check_gpus

        check_gpus(0, 1)
    except UnsupportedError as error:
        logger.info(f"Running on the CPU, since {error}.")
        return None
    return 0


def wants_torch(settings: EngineConfig, gpu: int | None) -> bool:
    if settings.backend == "native" and settings.tensor_parallel > 1:
        raise OptionError('tensor_parallel needs the torch back end; leave backend as "auto"')
    if gpu is not None or settings.backend == "torch" or settings.tensor_parallel > 1:
        return True
    if settings.dtype not in ("auto", "float32"):
        raise OptionError(
            f"the native back end computes in float32; dtype={settings.dtype!r} needs a GPU or "
            'backend="torch"'
        )
    return False


def torch_backend(
    model: Model, settings: EngineConfig, source: str, gpu: int | None, memory: int | None
) -> Backend:
    if argument := _native_only(settings):
        raise UnsupportedError(
            f"the torch back end does not support {argument}; leave it out, or run on the CPU "
            'with backend="native"'
        )
    _require_torch()
    from unpad.backends.torch.backend import TorchBackend
    from unpad.backends.torch.rank import TorchConfig

    options = TorchConfig(
        gpu=gpu,
        dtype=settings.dtype,
        kv_dtype=settings.kv_dtype,
        threads=settings.threads and int(settings.threads),
        step_tokens=int(settings.step_tokens),
        bucket_size=int(settings.bucket_size),
        max_graphs=int(settings.max_graphs),
        warm_up=bool(settings.warm_up),
        ranks=int(settings.tensor_parallel),
        random_weights=bool(settings.random_weights),
        context=settings.context and int(settings.context),
    )
    return TorchBackend(model, source, options, memory)


def _native_only(settings: EngineConfig) -> str | None:
    if settings.quant:
        return f"quant={settings.quant!r}"
    return None if settings.kv_dtype.startswith("float") else f"kv_dtype={settings.kv_dtype!r}"


def _require_torch() -> None:
    require_extra("torch", "GPUs, tensor parallelism and the torch back end", "torch")
