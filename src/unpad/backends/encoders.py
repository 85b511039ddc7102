"""What both back ends do for an encoder: a graph whose steps take each sequence whole.

Its self-attention keeps keys and values for one layer of one step, in pages that the back end owns.
With a decoder, it also writes the source's keys and values, in pages that the engine owns.
"""

from dataclasses import dataclass, replace

import numpy as np

from unpad.config import EngineConfig
from unpad.models import Model
from unpad.ragged import PAGE_TOKENS, PageTable, RaggedBatch, StateMap, indices, pages_for


@dataclass(frozen=True)
class EncoderLimits:
    graph: str  # "encoder", or "main" in a model with no decoder
    longest: int  # source, in rows
    rows: int  # of a step
    source_page_bytes: int = 0  # 0 with no decoder

    @classmethod
    def of(cls, model: Model, config: EngineConfig) -> "EncoderLimits | None":
        if model.encoder is None:
            return None
        longest = model.source_rows or config.context or model.context
        return cls(model.encoder, longest, max(longest, config.step_tokens))

    @property
    def step_pages(self) -> int:
        """Each sequence starts a page, so short ones need more pages than their rows fill."""
        return pages_for(self.rows) + pages_for(min(3 * self.rows, 64 * PAGE_TOKENS))

    def with_step_table(self, graph: str, batch: RaggedBatch, state: StateMap) -> StateMap:
        table = PageTable.unused(len(batch.offsets) - 1)
        if graph == self.graph:
            offsets = np.cumsum(-(-np.diff(batch.offsets, prepend=0) // PAGE_TOKENS))
            if offsets[-1] > self.step_pages or len(batch.tokens) > self.rows:
                raise ValueError("the encoder's step has too many rows or sequences")
            table = PageTable(indices(range(offsets[-1])), indices(offsets), indices(()))
        return replace(state, tables=(*state.tables, table))
