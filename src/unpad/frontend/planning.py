"""Plans the engine's memory from a checkpoint's headers, then loads the weights."""

from contextlib import suppress
from dataclasses import dataclass, replace

from unpad.backends.base import Backend, Footprint
from unpad.checkpoint import Checkpoint, Opener, open_checkpoint
from unpad.config import MAX_CONTEXT, EngineConfig
from unpad.engine import Engine, Scheduler
from unpad.engine.encoder import EncoderQueue
from unpad.engine.speculative.cost_model import CPU_KNEE, GPU_KNEE, DraftCostModel
from unpad.engine.speculative.draft_graph import DraftGraphProposer
from unpad.engine.speculative.draft_model import DraftLimits, DraftModelProposer
from unpad.engine.speculative.proposer import Proposer
from unpad.engine.speculative.speculator import REPLAY_ROWS, Speculator
from unpad.errors import MemoryBudgetError, OptionError, UnpadError, UnsupportedError
from unpad.frontend.devices import create_backend
from unpad.frontend.disk_cache import DiskCaches
from unpad.frontend.draft_models import load_draft_model, load_with_mtp
from unpad.frontend.expert_budget import fit_experts
from unpad.frontend.step_size import longer_step
from unpad.frontend.vision_plan import VisionPlan, plan_vision, plan_vision_on_cpu, step_rows
from unpad.graph import mtp, ops
from unpad.models import Model, self_draft
from unpad.models.adapters import with_adapters
from unpad.models.weights import QUANTISABLE
from unpad.state import KVCacheManager, StateStore
from unpad.state.budget import Budget, CacheSizer, divide_budget, reserve_for_vision
from unpad.state.pool import Pool

# Resident memory of the interpreter with our imports, and of a tokenizer by the size of its
# vocabulary.
_INTERPRETER_BYTES = 49 << 20
_BYTES_PER_VOCABULARY_ENTRY = 540
# A draft model's prefill is spread over the model's steps, so that streams keep flowing.
_DRAFT_STEP_TOKENS = 128
_LEAST_GPU_CONTEXT = 2048  # "auto" takes the CPU before it lowers the context any further
_CACHE_KEPT = 0.75  # "auto" makes a 4-bit copy of the weights only if this share of the cache stays


@dataclass(frozen=True)
class DraftPlan:
    backend: Backend
    units: tuple[int, ...]
    limits: DraftLimits


@dataclass(frozen=True)
class EnginePlan:
    backend: Backend
    sizer: CacheSizer
    budget: Budget  # its plan covers a draft model too
    uses_ngrams: bool = False
    draft: DraftPlan | None = None
    draft_graph: str | None = None  # the model's own graph that proposes draft tokens
    draft_graph_cost: float = 0  # of one draft token, in steps of the model
    step_tokens: int | None = None  # if the sizer's is higher, to keep a picture whole
    checkpoints: tuple[Checkpoint, ...] = ()  # the model's, then the draft model's
    vision: VisionPlan | None = None
    vision_refusal: UnpadError | None = None  # why a model with a vision tower has no `vision`

    @property
    def joint_sizer(self) -> CacheSizer:
        """For the model and its draft model together."""
        if self.draft is None:
            return self.sizer
        both = _joint(self.sizer.footprint, self.draft.backend.footprint)
        return CacheSizer(both, self.sizer.step_tokens)

    @property
    def joint_budget(self) -> Budget:
        """With units in the order of `joint_sizer`'s."""
        if self.draft is None:
            return self.budget
        ours, theirs = self.budget.units, self.draft.units
        split, groups = len(self.sizer.footprint.windows), len(self.draft.backend.footprint.windows)
        units = ours[:split] + theirs[:groups] + (ours[split:] or theirs[groups:])
        return replace(self.budget, units=units)

    def with_joint_budget(self, budget: Budget) -> "EnginePlan":
        if self.draft is None:
            return replace(self, budget=budget)
        ours, theirs = self.sizer.footprint, self.draft.backend.footprint
        split, groups = len(ours.windows), len(ours.windows) + len(theirs.windows)
        slots = budget.units[groups:]
        units = budget.units[:split] + slots * bool(ours.slot_bytes)
        draft_units = budget.units[split:groups] + slots * bool(theirs.slot_bytes)
        draft = replace(self.draft, units=draft_units)
        return replace(self, budget=replace(budget, units=units), draft=draft)


def plan_checkpoint(
    checkpoint: Checkpoint, config: EngineConfig, source: str = "", opener: Opener = open_checkpoint
) -> tuple[Model, EnginePlan]:
    model = with_adapters(load_with_mtp(config, checkpoint), checkpoint, config, opener)
    draft, *others = load_draft_model(config, checkpoint, model, opener) or (None,)
    plan = plan_engine(model, config, source, draft)
    chose_gpu = config.device == "auto" and plan.backend.footprint.on_device
    context = plan.budget.plan.context
    if chose_gpu and not config.context and context < min(model.context, _LEAST_GPU_CONTEXT):
        raise MemoryBudgetError(
            f'the GPU has room for a context of only {context:,} tokens; device="cuda" accepts that'
        )
    return model, replace(plan, checkpoints=(checkpoint, *others))


def plan_engine(
    model: Model, config: EngineConfig, source: str = "", draft: Model | None = None
) -> EnginePlan:
    """`source` names the checkpoint, for other ranks to open."""
    if rows := longer_step(model, config):
        # The caller did not ask for longer steps, so they must not keep anything from fitting.
        with suppress(MemoryBudgetError):
            plan = _plan_all(model, replace(config, step_tokens=rows), config, source, draft)
            moved = plan.vision and plan.vision.gpu_refusal
            if not (moved or isinstance(plan.vision_refusal, MemoryBudgetError)):
                return plan
    return _plan_all(model, config, config, source, draft)


def _plan_all(
    model: Model, config: EngineConfig, tower: EngineConfig, source: str, draft: Model | None
) -> EnginePlan:
    """A vision tower gets only what the text model can spare, and what keeps it from running is an
    error only when a picture comes."""
    plan = text = _plan_text(model, config, source, draft)
    if model.vision is None:
        return text
    try:
        context = text.budget.plan.context
        if (rows := step_rows(model.vision, config.step_tokens)) > config.step_tokens:
            wider = replace(config, step_tokens=rows, context=context)
            plan = replace(_plan_text(model, wider, source, draft), step_tokens=config.step_tokens)
        return _with_vision(plan, model, tower, context)
    except UnpadError as error:
        return replace(text, vision_refusal=type(error)(str(error)))  # without its frames


def _with_vision(plan: EnginePlan, model: Model, config: EngineConfig, context: int) -> EnginePlan:
    try:
        vision = plan_vision(model, config, plan.backend, context)
        budget = reserve_for_vision(plan.joint_budget, plan.joint_sizer, vision.size, config.memory)
    except (MemoryBudgetError, UnsupportedError) as error:
        if config.device != "auto" or not plan.backend.footprint.on_device:
            raise
        return replace(plan, vision=plan_vision_on_cpu(model, config, context, str(error)))
    return replace(plan.with_joint_budget(budget), vision=vision)


def _plan_text(model: Model, config: EngineConfig, source: str, draft: Model | None) -> EnginePlan:
    if model.encoder or "generate" not in model.calls:
        if config.draft not in ("auto", None):
            raise UnsupportedError("only a decoder that generates can draft; leave draft out")
        if model.encoder and config.tensor_parallel > 1:
            raise UnsupportedError(
                "a model with an encoder runs on one device; leave tensor_parallel out"
            )
        return _plan(model, replace(config, draft=None), source, None)
    if config.draft == "self":
        return _plan(_self_drafting(model, config), config, source, draft)
    has_head = "mtp" in model.graphs
    if config.draft != "auto" or not (
        has_head or (not (config.quant or model.pooling) and self_draft.is_likely_to_pay(model))
    ):
        return _plan(model, config, source, draft)
    # The caller did not ask for a draft graph, so it must not shorten the context or fail to fit.
    plain = _plan(model.main_only(), config, source, None)
    if not plain.uses_ngrams:  # "auto" does not draft on this back end
        return plain
    drafting = model if has_head else self_draft.with_self_draft(model)
    try:
        plan = _plan(drafting, replace(config, context=plain.budget.plan.context), source, None)
    except MemoryBudgetError:
        return plain
    crowds_cache = not has_head and plan.budget.plan.cache < _CACHE_KEPT * plain.budget.plan.cache
    return plain if crowds_cache or plan.budget.replay_rows < plain.budget.replay_rows else plan


def _self_drafting(model: Model, config: EngineConfig) -> Model:
    if config.quant == "q4_0" or not self_draft.copied_parameters(model, QUANTISABLE):
        raise OptionError(
            'draft="self" drafts with a Q4_0 copy of the weights, so it needs float or Q8_0 '
            'weights in rows of whole blocks of 32; use draft="auto"'
        )
    return self_draft.with_self_draft(model)


def _plan(model: Model, config: EngineConfig, source: str, draft: Model | None) -> EnginePlan:
    context = config.context
    tables = (node.op for node in model.graph.nodes if isinstance(node.op, ops.Embed))
    if context and context > model.context and any(op.index == "positions" for op in tables):
        raise OptionError(
            f"context is {context}, but the model has learned only {model.context} positions"
        )
    backend = create_backend(model, config, source)
    if config.free_memory is not None:
        backend.footprint = replace(backend.footprint, available=config.free_memory)
    sizer = CacheSizer(backend.footprint, config.step_tokens)
    runtime = backend.footprint.runtime
    if not backend.footprint.on_device:
        runtime += _INTERPRETER_BYTES + _BYTES_PER_VOCABULARY_ENTRY * model.vocab_size
        runtime += model.pooling.weight_bytes if model.pooling else 0
    # "auto" drafts only where that changes no bit. On a GPU, drafts would also stop overlap.
    uses_ngrams = config.draft == "ngram" or (config.draft == "auto" and backend.batch_invariant)
    replay_rows = REPLAY_ROWS if uses_ngrams or draft or len(model.graphs) > 1 else 0
    sizes = runtime, config.memory, context, min(model.context, MAX_CONTEXT), replay_rows
    if draft is None:
        if len(model.graphs) == 1 and (budget := fit_experts(backend, sizer, *sizes)):
            sizer = CacheSizer(backend.footprint, config.step_tokens)
            return EnginePlan(backend, sizer, budget, uses_ngrams)
        plan = EnginePlan(backend, sizer, divide_budget(sizer, *sizes), uses_ngrams)
        if "mtp" in model.graphs:
            return replace(
                plan, draft_graph="mtp", draft_graph_cost=mtp.relative_cost(model.graphs)
            )
        if "self" in model.graphs:
            return replace(plan, draft_graph="self", draft_graph_cost=self_draft.RELATIVE_COST)
        return plan

    rows = min(sizer.step_tokens, _DRAFT_STEP_TOKENS)
    own = replace(config, step_tokens=rows, tensor_parallel=1)
    if not backend.batch_invariant:  # tensor_parallel alone may have chosen the torch back end
        own = replace(own, backend="torch")
    draft_backend = create_backend(draft, own, "", parent=backend)
    ours, theirs = backend.footprint, draft_backend.footprint
    budget = divide_budget(CacheSizer(_joint(ours, theirs), sizer.step_tokens), *sizes)
    limits = DraftLimits(
        rows, min(budget.plan.context, draft.context), draft.vocab_size, model.vocab_size
    )
    plan = EnginePlan(backend, sizer, budget, draft=DraftPlan(draft_backend, (), limits))
    return plan.with_joint_budget(budget)


def start_engine(model: Model, plan: EnginePlan, config: EngineConfig) -> Engine:
    """Reads the weights, and allocates the KV cache."""
    backend, budget = plan.backend, plan.budget
    # A decoder's keys depend on the source too, so no other request could use them.
    caches = config.prefix_cache and not backend.footprint.encoder
    cache_bytes = budget.prefix_cache_bytes if caches else 0
    disk = (
        DiskCaches(config, plan.checkpoints, model.vision) if caches and config.cache_dir else None
    )
    sizes = budget.plan.context, budget.replay_rows, cache_bytes, budget.source_pages
    cache = _load(backend, budget.units, *sizes)
    tower = plan.vision.tower() if plan.vision else None
    step_tokens = plan.step_tokens or plan.sizer.step_tokens
    scheduler = Scheduler(cache, plan.sizer, step_tokens, tower.features if tower else None)
    if backend.footprint.encoder:
        encoder = EncoderQueue(backend, budget.source_pages, plan.sizer.step_tokens)
        return Engine(backend, scheduler, encoder=encoder)
    proposer: Proposer | None = None
    loaded = [(backend, cache)]
    if draft := plan.draft:
        try:
            draft_cache = _load(draft.backend, draft.units, draft.limits.context, 0, cache_bytes)
        except BaseException:
            backend.close()
            raise
        loaded.append((draft.backend, draft_cache))
        cost = draft.backend.footprint.weights / backend.footprint.weights
        proposer = DraftModelProposer(draft.backend, draft_cache, draft.limits, cost)
    elif graph := plan.draft_graph:
        recurrent = graph == "self" and cache.store.slots is not None
        proposer = DraftGraphProposer(backend, cache, graph, plan.draft_graph_cost, recurrent)
    if disk:
        disk.attach(loaded)
    if not (plan.uses_ngrams or proposer):
        return Engine(backend, scheduler, tower=tower)
    costs = DraftCostModel(GPU_KNEE if backend.footprint.on_device else CPU_KNEE)
    speculator = Speculator(
        scheduler,
        costs,
        uses_ngrams=plan.uses_ngrams,
        proposer=proposer,
        replay_rows=budget.replay_rows,
    )
    return Engine(backend, scheduler, speculator, tower=tower)


def _load(
    backend: Backend,
    units: tuple[int, ...],
    context: int,
    replay_rows: int,
    cache_bytes: int,
    source_pages: int = 0,
) -> KVCacheManager:
    footprint, groups = backend.footprint, len(backend.footprint.windows)
    pages = [Pool(*pool) for pool in zip(units[:groups], footprint.page_bytes, strict=True)]
    slots = Pool(units[-1], footprint.slot_bytes) if footprint.slot_bytes else None
    counts = (*units[:groups], source_pages) if source_pages else units[:groups]
    backend.load(counts, slots.capacity if slots else 0, context, replay_rows)
    return KVCacheManager(StateStore(pages, footprint.windows, slots), cache_bytes)


def _joint(model: Footprint, draft: Footprint) -> Footprint:
    """Counts the draft model as extra layers, since it holds the same sequences."""
    return replace(
        model,
        weights=model.weights + draft.weights,
        compute=model.compute + draft.compute,
        page_bytes=model.page_bytes + draft.page_bytes,
        windows=model.windows + draft.windows,
        slot_bytes=model.slot_bytes + draft.slot_bytes,
    )
