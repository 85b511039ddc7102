"""Whether a request fits the context and the KV cache."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from unpad.engine import PromptImage
from unpad.errors import ContextLengthError, MemoryBudgetError, UnpadError
from unpad.sizes import show_bytes
from unpad.state.budget import Budget, CacheSizer


@dataclass(frozen=True)
class Capacity:
    sizer: CacheSizer
    budget: Budget
    vision_refusal: UnpadError | None = None

    def require_images(self, images: Sequence[PromptImage]) -> None:
        if images and (refusal := self.vision_refusal):
            raise type(refusal)(str(refusal))

    def token_limit(self, prompt: int, width: int, *limits: int | None) -> int:
        """The most tokens to generate: the lowest of `limits` and what the context has left."""
        context, given = self.budget.plan.context, [it for it in limits if it is not None]
        if prompt >= context and 0 not in given:
            raise ContextLengthError(
                f"the prompt has {prompt} tokens, which leaves no room to generate "
                f"in a context of {context}"
            )
        limit = min([context - prompt, *given])
        if not given and not self._fits(prompt, limit, width):
            # Several sequences may not all fit at the full context. Take the longest that does.
            too_many = bisect_right(range(limit), 0, key=lambda n: not self._fits(prompt, n, width))
            limit = max(too_many - 1, 2)
        self.require(prompt, limit, width)
        return limit

    def require(self, prompt: int, new: int, width: int) -> None:
        if self._fits(prompt, new, width):
            return
        wanted = self.sizer.of(prompt, new - 1, width)
        pools = zip(wanted, self.budget.units, self.sizer.unit_bytes, strict=True)
        count, most, size = next(pool for pool in pools if pool[0] > pool[1])
        fitting = bisect_right(range(1, width), 0, key=lambda n: not self._fits(prompt, new, n))
        raise MemoryBudgetError(
            f"{width} sequences of {prompt} prompt tokens and up to {new} new ones need "
            f"{show_bytes(count * size)} of a cache that holds {show_bytes(most * size)}; "
            f"{fitting} would fit. Use fewer, lower max_new_tokens, or raise memory="
        )

    def _fits(self, prompt: int, new: int, width: int) -> bool:
        wanted = self.sizer.of(prompt, max(new - 1, 0), width if new > 1 else 1)
        return all(count <= most for count, most in zip(wanted, self.budget.units, strict=True))
