"""The slower way to generate: transformers runs its own loop, and the engine gives it logits.

transformers sees a model without a KV cache, and passes every row's tokens at every step. Each row
extends a row of the previous step by one token, so the engine forks that row's state. Logits
processors, stopping criteria, scores and beam indices are therefore transformers' own.
"""

from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from unpad.errors import OptionError, UnpadError
from unpad.frontend.external_loop import ExternalLoop
from unpad.hf.padding import PaddedBatch


class LogitsModel(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """Serves one call, in which each prompt has `width` rows."""

    def __init__(self, vocab_size: int, loop: ExternalLoop | None = None, width: int = 1) -> None:
        super().__init__(PreTrainedConfig.from_dict({"vocab_size": vocab_size}))
        self.loop = loop
        self.rows_per_prompt = width
        self.last_rows: dict[tuple[int, bytes], int] = {}  # by prompt and tokens
        # transformers finds a model's device and type from its parameters.
        self.placeholder = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, attention_mask: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def forward(
        self, input_ids: torch.Tensor, attention_mask: Any = None, return_dict: bool = True
    ) -> CausalLMOutputWithPast:
        assert self.loop
        rows = [(at // self.rows_per_prompt, ids) for at, ids in enumerate(input_ids.cpu().numpy())]
        if self.last_rows:
            parents = [self.last_rows[prompt, ids[:-1].tobytes()] for prompt, ids in rows]
            # A finished row goes on with the pad id, which need not be in the vocabulary.
            tokens = input_ids[:, -1].clamp(0, self.config.vocab_size - 1).tolist()
            self.loop.advance(parents, tokens)
        logits = self.loop.logits()
        self.last_rows = {(prompt, ids.tobytes()): at for at, (prompt, ids) in enumerate(rows)}
        last: Any = torch.from_numpy(logits)[:, None]
        return CausalLMOutputWithPast(logits=last)

    def continue_rows(self, prompts: PaddedBatch, arguments: dict[str, Any]) -> Any:
        left = prompts.left_padded()
        generate: Any = self.generate
        try:
            output = generate(
                left.ids, attention_mask=left.mask.long(), use_cache=False, **arguments
            )
        except (ValueError, TypeError) as error:
            if self.last_rows or isinstance(error, UnpadError):
                raise  # such as from the caller's own callback
            raise OptionError(str(error)) from error
        sequences = output if isinstance(output, torch.Tensor) else output.sequences
        each = len(sequences) // len(prompts.ids)
        sequences[:, : prompts.width] = prompts.ids.repeat_interleave(each, 0)
        return output
