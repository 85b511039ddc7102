"""Padded tensors to rows of token ids, and back. Padding is found from the mask alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from unpad.errors import PromptError


@dataclass(frozen=True)
class PaddedBatch:
    ids: torch.Tensor  # [rows, width], as given
    mask: torch.Tensor  # bool, the same shape

    @classmethod
    def of(cls, ids: Any, mask: Any) -> "PaddedBatch":
        if not isinstance(ids, torch.Tensor):
            raise PromptError(
                f"input_ids must be a tensor, not {type(ids).__name__}; "
                'pass **tokenizer(text, return_tensors="pt")'
            )
        if ids.ndim != 2 or not len(ids) or (ids.numel() and ids.is_floating_point()):
            raise PromptError(
                "input_ids must hold integers, as [rows, tokens] with a row at least, "
                f"not {ids.dtype} as {list(ids.shape)}"
            )
        if mask is None:
            mask = torch.ones_like(ids)
        if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
            found = list(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
            raise PromptError(
                f"attention_mask must be a tensor shaped as input_ids, {list(ids.shape)}, "
                f"not {found}"
            )
        if ((mask != 0) & (mask != 1)).any():
            raise PromptError("attention_mask must hold only 0 and 1")
        return cls(ids.long(), mask.to(ids.device, torch.bool))

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def rows(self) -> list[list[int]]:
        return [ids[mask].tolist() for ids, mask in zip(self.ids, self.mask, strict=True)]

    def left_padded(self) -> "PaddedBatch":
        order = self.mask.long().argsort(dim=1, stable=True)
        return PaddedBatch(self.ids.gather(1, order), self.mask.gather(1, order))

    def with_outputs(self, outputs: Sequence[list[int]], fill: int) -> torch.Tensor:
        """Each prompt followed by each of its outputs, which are consecutive in `outputs`."""
        longest = max(map(len, outputs))
        new = self.ids.new_tensor([ids + [fill] * (longest - len(ids)) for ids in outputs])
        return torch.cat([self.ids.repeat_interleave(len(outputs) // len(self.ids), 0), new], 1)
