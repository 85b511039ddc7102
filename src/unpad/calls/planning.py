"""Picks a back end and sizes its pools, from a checkpoint's headers alone."""

from dataclasses import dataclass

from unpad import machine
from unpad.backends.base import Backend
from unpad.calls.settings import MAX_CONTEXT, Settings
from unpad.engine import Engine, Scheduler
from unpad.engine.reuse import Reuse
from unpad.errors import OptionError, UnsupportedError
from unpad.graph import ops
from unpad.models import Model
from unpad.state import PrefixCache, StateStore
from unpad.state.budget import Budget, Needs, divide_budget, parse_bytes
from unpad.state.pool import Pool

# Resident memory of the interpreter with our imports, and of a tokenizer by the size of its
# vocabulary.
_INTERPRETER_BYTES = 56 << 20
_BYTES_PER_VOCABULARY_ENTRY = 900


@dataclass(frozen=True)
class Planned:
    backend: Backend
    needs: Needs
    budget: Budget


def plan_engine(model: Model, settings: Settings) -> Planned:
    memory = None if settings.memory is None else parse_bytes(settings.memory)
    context = settings.context and int(settings.context)
    tables = (node.op for node in model.graph.nodes if isinstance(node.op, ops.Embed))
    if context and context > model.context and any(op.index == "positions" for op in tables):
        raise OptionError(
            f"context is {context}, but the model has learned only {model.context} positions"
        )
    backend = _choose_backend(model, settings)
    needs = Needs(backend.footprint, int(settings.step_tokens))
    runtime = _INTERPRETER_BYTES + _BYTES_PER_VOCABULARY_ENTRY * model.vocab_size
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


def _choose_backend(model: Model, settings: Settings) -> Backend:
    on_gpu = str(settings.device).startswith("cuda")
    if on_gpu or settings.backend == "torch" or settings.tensor_parallel > 1:
        raise UnsupportedError("this release runs on the CPU, with the native back end")
    from unpad.backends.cpu.backend import NativeBackend

    return NativeBackend(
        model,
        quant=settings.quant,
        kv_dtype=settings.kv_dtype,
        threads=int(settings.threads or machine.usable_cores()),
        step_tokens=int(settings.step_tokens),
    )
