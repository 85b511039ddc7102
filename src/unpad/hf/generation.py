"""transformers' `generate`, run inside the engine unless an option needs transformers' loop."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from unpad.decoding.results import Result
from unpad.errors import OptionError, PromptError
from unpad.frontend.external_loop import ExternalLoop, StepByStep
from unpad.frontend.prompts import TokenizedPrompt
from unpad.frontend.request import Request
from unpad.frontend.tasks import Generate
from unpad.hf.options import GenerateArguments
from unpad.hf.padding import PaddedBatch
from unpad.llm import LLM

_NONE_IF_OFF = (
    "min_new_tokens",
    "min_p",
    "eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)


def generate(llm: LLM, ids: Any, mask: Any, arguments: GenerateArguments) -> Any:
    prompts = _prompts(ids, mask, arguments)
    rows = prompts.rows()
    room = llm.context - max(map(len, rows))
    options = arguments.for_engine(prompts.width, room, llm.vocab_size)
    no_stop = {"stop": ()}  # transformers' loop applies stop_strings
    task = Generate.of(llm._client, options | no_stop)
    streamer = arguments.values.get("streamer")
    as_dict = bool(arguments.values.get("return_dict_in_generate"))
    beams = task.options.num_beams > 1
    if streamer is not None and beams:
        raise OptionError("streamer cannot go with num_beams: beams are known only at the end")

    # Only transformers' loop has beam indices, and a token for every row at every step.
    several = len(rows) * task.options.width > 1
    if arguments.stepwise or (beams and as_dict) or (streamer is not None and several):
        return _step_by_step(prompts, arguments, options, task)
    if streamer is None:
        outputs = _in_engine(rows, task)
    else:
        outputs = [_streamed(llm, prompts, streamer, options | no_stop | {"seed": _seed(task)})]
    ends = arguments.token_ids("eos_token_id")
    # transformers' beam search never pads with id 0.
    fills = [pad for pad in arguments.token_ids("pad_token_id") if pad or not beams] + ends
    sequences: Any = prompts.with_outputs(outputs, fills[0] if fills else 0)
    return GenerateDecoderOnlyOutput(sequences=sequences) if as_dict else sequences


def _prompts(ids: Any, mask: Any, arguments: GenerateArguments) -> PaddedBatch:
    prompts = PaddedBatch.of(torch.zeros(1, 0), None) if ids is None else PaddedBatch.of(ids, mask)
    if not prompts.width:
        if not (start := arguments.token_ids("bos_token_id")):
            raise PromptError("there is no prompt, and no bos_token_id to start from")
        return PaddedBatch.of(prompts.ids.new_full((len(prompts.ids), 1), start[0]), None)
    if not (filled := prompts.mask.any(1)).all():
        raise PromptError(f"attention_mask hides all of row {filled.tolist().index(False)}")
    return prompts


def _seed(task: Generate) -> int | None:
    """From torch's generator, so that torch.manual_seed repeats a call."""
    return int(torch.randint(2**62, ())) if task.options.do_sample else None


@dataclass(frozen=True)
class _SeededByTorch:
    task: Generate

    def request(self, prompt: TokenizedPrompt) -> Request[Result]:
        options = replace(self.task.options, seed=_seed(self.task))
        return replace(self.task, options=options).request(prompt)


def _in_engine(rows: list[list[int]], task: Generate) -> list[list[int]]:
    outputs: list[list[int]] = []
    for result in task.client.run(task.client.prepare_all(rows, _SeededByTorch(task))):
        outputs += [output.token_ids for output in result.outputs]
        # Fewer beams finish than were asked for if the options ban all the others.
        outputs += [[]] * (task.options.num_return_sequences - len(result.outputs))
    return outputs


def _streamed(llm: LLM, prompts: PaddedBatch, streamer: Any, options: dict[str, Any]) -> list[int]:
    tokens: list[int] = []
    with closing(llm.stream(prompts.rows()[0], **options)) as pieces:
        streamer.put(prompts.ids.cpu())
        for piece in pieces:
            for token in piece.token_ids:
                tokens.append(token)
                streamer.put(torch.tensor([token]))
    streamer.end()
    return tokens


def _step_by_step(
    prompts: PaddedBatch, arguments: GenerateArguments, options: dict[str, Any], task: Generate
) -> Any:
    from unpad.hf.logits_model import LogitsModel  # takes seconds to import

    client, width = task.client, task.options.width
    requests = client.prepare_all(
        prompts.rows(), StepByStep(client, options["max_new_tokens"], width)
    )
    pads = arguments.token_ids("pad_token_id")
    passed = ("streamer", "tokenizer", "return_dict_in_generate")
    given = {name: arguments.values.get(name) for name in passed}
    given |= {**options, **arguments.stepwise, "do_sample": task.options.do_sample}
    given |= {name: options.get(name) or None for name in _NONE_IF_OFF}
    given["pad_token_id"] = next(iter(pads + options["eos_token_id"]), None)
    given = {name: value for name, value in given.items() if value is not None}
    with client.submit(requests) as handle:
        model = LogitsModel(client.inputs.vocab_size, ExternalLoop(handle, width), width)
        return model.continue_rows(prompts, given)
