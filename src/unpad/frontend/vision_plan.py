"""The memory that pictures take, planned at load from the vision tower's shapes alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from unpad.backends.base import Backend
from unpad.config import EngineConfig
from unpad.engine.feature_cache import FeatureCache
from unpad.engine.tower import Tower, TowerLimits
from unpad.frontend.devices import create_backend
from unpad.frontend.fallback import on_cpu, warn_of_cpu, with_cpu_fallback
from unpad.models import Model
from unpad.models.vision import Vision
from unpad.models.vision.base import FEATURES, PROJECTOR

# A tower step's patches, for each of `step_tokens`. On a CPU, more would be no faster, and would
# hold up other callers for longer.
_CPU_PATCHES, _GPU_PATCHES = 2, 8
_MIN_PROJECTOR_ROWS = 64
_FEATURE_CACHE_BYTES = 32 << 20  # or room for two of the largest pictures, if that is more
_HELD_PICTURES = 3  # of the largest, as resized pixels
# Pillow, and three copies of a photo of 12 megapixels: callers decode while the engine does.
_DECODING_BYTES = 160 << 20
# Other sequences' rows in the step that takes a whole bidirectional tile.
_ROWS_BESIDE_TILE = 64
_TOWER = "the vision tower"


@dataclass(frozen=True)
class VisionPlan:
    vision: Vision
    load_backend: Callable[[], Backend]
    limits: TowerLimits
    feature_rows: int
    size: int  # in bytes, of the memory that the back end runs in
    gpu_refusal: str = ""  # why it runs on the CPU, beside a language model on the GPU

    def tower(self) -> Tower:
        """It reads no weight before its first step."""
        features = FeatureCache(self.vision, self.feature_rows)
        return Tower(features, self.load_backend, self.limits)


def step_rows(vision: Vision, step_tokens: int) -> int:
    """The most rows in a step of the language model, which cannot split a bidirectional tile."""
    tile = vision.tower.context // vision.merged if vision.bidirectional else 0
    return max(step_tokens, tile + min(step_tokens, _ROWS_BESIDE_TILE))


def plan_vision_on_cpu(model: Model, config: EngineConfig, context: int, cause: str) -> VisionPlan:
    """For a language model on the GPU. Features pass through the host in any case."""
    plan = plan_vision(model, on_cpu(config), None, context)

    def load() -> Backend:
        warn_of_cpu(_TOWER, cause)
        return plan.load_backend()

    return replace(plan, load_backend=load, gpu_refusal=cause)


def plan_vision(
    model: Model, config: EngineConfig, parent: Backend | None, context: int
) -> VisionPlan:
    """`parent` is the language model's back end, unless that is on another device."""
    vision, backend = model.require_vision(), config.backend
    if on_device := bool(parent and parent.footprint.on_device):
        parent = None  # it has no threads to lend
    elif parent:
        backend = "native" if parent.batch_invariant else "torch"
    step_patches = config.step_tokens * (_GPU_PATCHES if on_device else _CPU_PATCHES)
    most_patches = max(step_patches, vision.tower.context)
    # A tower without attention is no encoder, so only `step_tokens` sizes its steps.
    rows = step_patches // vision.merged if vision.tower.encoder else most_patches
    own = replace(
        config,
        step_tokens=max(rows, _MIN_PROJECTOR_ROWS),
        context=None,
        tensor_parallel=1,
        quant=config.quant and "q8_0",  # 4 bits would save little here, and lose much
        backend=backend,
    )
    # The model's family decides which types the tower may compute in.
    tower = replace(vision.tower, config=model.config, source_rows=most_patches)
    footprint = create_backend(tower, own, "", parent).footprint
    step_pages = footprint.encoder.step_pages if footprint.encoder else most_patches

    picture_rows = min(vision.max_rows, context)
    row_bytes = 4 * vision.tower.graphs[PROJECTOR].outputs[FEATURES].width
    feature_rows = max(_FEATURE_CACHE_BYTES // row_bytes, 2 * picture_rows)
    held_patches = max(_HELD_PICTURES * picture_rows * vision.merged, step_patches)
    size = footprint.weights + footprint.compute
    if not on_device:
        graph = vision.tower.graph
        widths = sum(it.width for it in (*graph.inputs.values(), *graph.outputs.values()))
        size += 2 * 4 * widths * most_patches  # a step's inputs and outputs, and copies of them
        passing_rows = 3 * most_patches // vision.merged + step_rows(vision, config.step_tokens)
        size += (feature_rows + passing_rows) * row_bytes
        size += held_patches * 3 * vision.pixels.patch**2 + _DECODING_BYTES
    limits = TowerLimits(step_patches, step_pages, own.step_tokens, held_patches)
    load = partial(with_cpu_fallback, partial(_load, tower, parent), own, _TOWER)
    return VisionPlan(vision, load, limits, feature_rows, size)


def _load(tower: Model, parent: Backend | None, config: EngineConfig) -> Backend:
    backend = create_backend(tower, config, "", parent)
    backend.load((), 0, tower.context)
    return backend
