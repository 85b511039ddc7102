"""Picks a back end and sizes its pools, from a checkpoint's headers alone."""

from dataclasses import dataclass, replace

from unpad import machine
from unpad.backends.base import AsyncBackend, Backend, Footprint
from unpad.config import MAX_CONTEXT, EngineConfig
from unpad.engine import Engine, Scheduler
from unpad.engine.prefix_policy import PrefixPolicy
from unpad.engine.speculative.cost_model import CPU_KNEE, GPU_KNEE, DraftCostModel
from unpad.engine.speculative.draft_model import DraftLimits, DraftModel
from unpad.engine.speculative.mtp import MtpHead, RunsMtp
from unpad.engine.speculative.proposer import Proposer
from unpad.engine.speculative.speculator import REPLAY_ROWS, Speculator
from unpad.errors import MemoryBudgetError, OptionError
from unpad.frontend import devices
from unpad.graph import mtp, ops
from unpad.models import Model
from unpad.state import PrefixCache, StateStore
from unpad.state.budget import Budget, CacheSizer, divide_budget
from unpad.state.pool import Pool

# Resident memory of the interpreter with our imports, and of a tokenizer by the size of its
# vocabulary.
_INTERPRETER_BYTES = 49 << 20
_BYTES_PER_VOCABULARY_ENTRY = 540
# A draft model reads a long prompt over several of the model's steps, so that streams flow.
_DRAFT_STEP_TOKENS = 128


@dataclass(frozen=True)
class DraftPlan:
    backend: Backend
    units: tuple[int, ...]
    limits: DraftLimits


@dataclass(frozen=True)
class EnginePlan:
    backend: Backend
    needs: CacheSizer
    budget: Budget  # its plan covers a draft model too
    looks_up: bool = False  # drafts by n-gram
    draft: DraftPlan | None = None
    mtp_cost: float | None = None  # with an MTP head: of a guess, in steps of the model

    @property
    def all_needs(self) -> CacheSizer:
        """A draft model's too."""
        if self.draft is None:
            return self.needs
        both = _together(self.needs.footprint, self.draft.backend.footprint)
        return CacheSizer(both, self.needs.step_tokens)


def plan_engine(
    model: Model, settings: EngineConfig, source: str = "", draft: Model | None = None
) -> EnginePlan:
    """`source` names the checkpoint, for other ranks to open."""
    if not (model.mtp and settings.draft == "auto"):
        return _plan(model, settings, source, draft)
    # Nobody asked for the head, so it may neither shorten the context nor make loading fail.
    plain = _plan(model.without_mtp(), settings, source, None)
    if not plain.looks_up:  # "auto" does not draft on this back end
        return plain
    try:
        planned = _plan(model, replace(settings, context=plain.budget.plan.context), source, None)
    except MemoryBudgetError:
        return plain
    return planned if planned.budget.replay_rows >= plain.budget.replay_rows else plain


def _plan(model: Model, settings: EngineConfig, source: str, draft: Model | None) -> EnginePlan:
    memory = settings.memory
    context = settings.context and int(settings.context)
    tables = (node.op for node in model.graph.nodes if isinstance(node.op, ops.Embed))
    if context and context > model.context and any(op.index == "positions" for op in tables):
        raise OptionError(
            f"context is {context}, but the model has learned only {model.context} positions"
        )
    backend = _choose_backend(model, settings, source, memory)
    needs = CacheSizer(backend.footprint, int(settings.step_tokens))
    runtime = backend.footprint.runtime
    if not backend.footprint.on_device:
        runtime += _INTERPRETER_BYTES + _BYTES_PER_VOCABULARY_ENTRY * model.vocab_size
    # On the torch back end, drafts would change the rounding, and on a GPU stop the overlap.
    exact = not isinstance(backend, AsyncBackend)
    looks_up = settings.draft == "ngram" or (settings.draft == "auto" and exact)
    replay_rows = REPLAY_ROWS if looks_up or draft or settings.draft == "mtp" else 0
    sizes = runtime, memory, context, min(model.context, MAX_CONTEXT), replay_rows
    if draft is None:
        cost = mtp.relative_cost(model.graph, model.mtp) if model.mtp else None
        return EnginePlan(backend, needs, divide_budget(needs, *sizes), looks_up, mtp_cost=cost)

    rows = min(needs.step_tokens, _DRAFT_STEP_TOKENS)
    own = replace(settings, step_tokens=rows, tensor_parallel=1)
    own = own if exact else replace(own, backend="torch")  # even if only the ranks asked for it
    helper = _choose_backend(draft, own, "", memory, beside=backend)
    ours, theirs = backend.footprint, helper.footprint
    budget = divide_budget(CacheSizer(_together(ours, theirs), needs.step_tokens), *sizes)
    split, groups = len(ours.windows), len(ours.windows) + len(theirs.windows)
    slots = budget.units[groups:]
    units = budget.units[:split] + slots * bool(ours.slot_bytes)
    its_units = budget.units[split:groups] + slots * bool(theirs.slot_bytes)
    limits = DraftLimits(
        rows, min(budget.plan.context, draft.context), draft.vocab_size, model.vocab_size
    )
    planned = DraftPlan(helper, its_units, limits)
    return EnginePlan(backend, needs, replace(budget, units=units), draft=planned)


def start_engine(planned: EnginePlan, *, prefix_cache: bool) -> tuple[Engine, StateStore]:
    """Reads the weights."""
    backend, budget = planned.backend, planned.budget
    cache_bytes = budget.prefix_cache_bytes if prefix_cache else None
    store, cache = _load(
        backend, budget.units, budget.plan.context, budget.replay_rows, cache_bytes
    )
    scheduler = Scheduler(store, planned.needs, PrefixPolicy(store, cache))
    guesser: Proposer | None = None
    if draft := planned.draft:
        try:
            state = _load(draft.backend, draft.units, draft.limits.context, 0, cache_bytes)
        except BaseException:
            backend.close()
            raise
        cost = draft.backend.footprint.weights / backend.footprint.weights
        guesser = DraftModel(draft.backend, *state, draft.limits, cost)
    elif planned.mtp_cost is not None:
        assert isinstance(backend, RunsMtp)
        guesser = MtpHead(backend, store, planned.mtp_cost)
    if not (planned.looks_up or guesser):
        return Engine(backend, scheduler), store
    pacer = DraftCostModel(GPU_KNEE if backend.footprint.on_device else CPU_KNEE)
    drafting = Speculator(
        scheduler, pacer, looks_up=planned.looks_up, guesser=guesser, replay_rows=budget.replay_rows
    )
    return Engine(backend, scheduler, drafting), store


def _load(
    backend: Backend,
    units: tuple[int, ...],
    context: int,
    replay_rows: int,
    cache_bytes: int | None,
) -> tuple[StateStore, PrefixCache | None]:
    footprint, groups = backend.footprint, len(backend.footprint.windows)
    pages = [Pool(*pool) for pool in zip(units[:groups], footprint.page_bytes, strict=True)]
    slots = Pool(units[-1], footprint.slot_bytes) if footprint.slot_bytes else None
    backend.load(units[:groups], slots.capacity if slots else 0, context, replay_rows)
    store = StateStore(pages, footprint.windows, slots)
    return store, None if cache_bytes is None else PrefixCache(store, cache_bytes)


def _together(model: Footprint, draft: Footprint) -> Footprint:
    """As if the draft model were further layers, since it holds the same sequences."""
    return replace(
        model,
        weights=model.weights + draft.weights,
        compute=model.compute + draft.compute,
        page_bytes=model.page_bytes + draft.page_bytes,
        windows=model.windows + draft.windows,
        slot_bytes=model.slot_bytes + draft.slot_bytes,
    )


def _choose_backend(
    model: Model,
    settings: EngineConfig,
    source: str,
    memory: int | None,
    beside: Backend | None = None,
) -> Backend:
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
        beside=beside if isinstance(beside, NativeBackend) else None,
    )
