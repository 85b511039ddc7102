"""Picks a back end and sizes its pools, from a checkpoint's headers alone."""

from dataclasses import dataclass

from unpad import machine
from unpad.backends.base import Backend
from unpad.calls import devices
from unpad.calls.settings import MAX_CONTEXT, Settings
from unpad.engine import Engine, Scheduler
from unpad.engine.reuse import Reuse
from unpad.errors import OptionError
from unpad.graph import ops
from unpad.models import Model
from unpad.sizes import parse_bytes
from unpad.state import PrefixCache, StateStore
from unpad.state.budget import Budget, Needs, divide_budget
from unpad.state.pool import Pool

# Resident memory of the interpreter with our imports, and of a tokenizer by the size of its
# vocabulary.
_INTERPRETER_BYTES = 49 << 20
_BYTES_PER_VOCABULARY_ENTRY = 540


@dataclass(frozen=True)
class Planned:
    backend: Backend
    needs: Needs
    budget: Budget


def plan_engine(model: Model, settings: Settings, source: str = "") -> Planned:
    """`source` names the checkpoint, for other ranks to open."""
    memory = None if settings.memory is None else parse_bytes(settings.memory)
    context = settings.context and int(settings.context)
    tables = (node.op for node in model.graph.nodes if isinstance(node.op, ops.Embed))
    if context and context > model.context and any(op.index == "positions" for op in tables):
        raise OptionError(
            f"context is {context}, but the model has learned only {model.context} positions"
        )
    backend = _choose_backend(model, settings, source, memory)
    needs = Needs(backend.footprint, int(settings.step_tokens))
    runtime = backend.footprint.runtime
    if not backend.footprint.on_device:
        runtime += _INTERPRETER_BYTES + _BYTES_PER_VOCABULARY_ENTRY * model.vocab_size
    budget = divide_budget(needs, runtime, memory, context, min(model.context, MAX_CONTEXT))
    return Planned(backend, needs, budget)


def start_engine(planned: Planned, *, prefix_cache: bool) -> tuple[Engine, StateStore]:
    """Reads the weights."""
    backend, needs, budget = planned.backend, planned.needs, planned.budget
    windows = backend.footprint.windows
    pools = [Pool(*pool) for pool in zip(budget.units, needs.unit_bytes, strict=True)]
    slots = pools[-1] if backend.footprint.slot_bytes else None
    backend.load(budget.units[: len(windows)], slots.capacity if slots else 0, budget.plan.context)
    store = StateStore(pools[: len(windows)], windows, slots)
    cache = PrefixCache(store, budget.prefix_cache_bytes) if prefix_cache else None
    return Engine(backend, Scheduler(store, needs, Reuse(store, cache))), store


def _choose_backend(model: Model, settings: Settings, source: str, memory: int | None) -> Backend:
    gpu = devices.choose_gpu(settings)
    if devices.wants_torch(settings, gpu):
        return devices.torch_backend(model, settings, source, gpu, memory)
    from unpad.backends.cpu.backend import NativeBackend

    return NativeBackend(
        model,
        quant=settings.quant,
        kv_dtype=settings.kv_dtype,
        threads=int(settings.threads or machine.usable_cores()),
        step_tokens=int(settings.step_tokens),
    )
