"""The memory budget of a mixture of experts whose weights do not all fit."""

import logging

from unpad.backends.base import Backend
from unpad.backends.cpu.backend import NativeBackend
from unpad.ragged import PAGE_TOKENS
from unpad.sizes import show_bytes
from unpad.state.budget import Budget, CacheSizer, divide_budget, memory_limit

logger = logging.getLogger("unpad")

# The cache takes memory from experts, so it gets one such context, and a share for more sequences.
_DEFAULT_CONTEXT = 16384
_SPARE_SHARE = 1 / 32


def fit_experts(
    backend: Backend,
    sizer: CacheSizer,
    runtime: int,
    memory: int | None,
    context: int | None,
    model_context: int,
    replay_rows: int,
) -> Budget | None:
    """Shrinks the back end's weights to fit. None if they fit already, or cannot shrink."""
    whole, limit = backend.footprint, memory_limit(backend.footprint, memory)

    def excess(tokens: int) -> int:
        return whole.weights + whole.compute + runtime + sizer.bytes(sizer.of(tokens)) - limit

    if not isinstance(backend, NativeBackend) or excess(context or PAGE_TOKENS) <= 0:
        return None
    longest = context or min(model_context, _DEFAULT_CONTEXT)
    backend.shrink_weights(excess(longest) + int(limit * _SPARE_SHARE))
    if backend.footprint == whole:
        return None
    sizer = CacheSizer(backend.footprint, sizer.step_tokens)
    # This refuses what is still too large, in terms of the limit as it was given.
    context = divide_budget(sizer, runtime, memory, context, longest).plan.context
    logger.warning(
        f"Only {show_bytes(backend.footprint.weights)} of the {show_bytes(whole.weights)} of "
        f"weights fit in memory, beside a context of {context:,} tokens. Experts are read from the "
        "checkpoint as they are needed, which is slow."
    )
    return divide_budget(sizer, runtime, limit, context, context, replay_rows)
