"""Peers that run a decoder on token ids.

`generate` returns how many tokens it made for each prompt, and `score` the log-probability of each
token but the first.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any


class OpenVino:
    def __init__(self, folder: str, threads: int, attention: str) -> None:
        self._folder, self._attention = folder, attention
        self._properties = {"INFERENCE_NUM_THREADS": threads}

    @cached_property
    def _pipeline(self) -> Any:
        import openvino_genai as genai

        if self._attention == "SDPA":
            properties = self._properties | {"ATTENTION_BACKEND": "SDPA"}
            return genai.LLMPipeline(self._folder, "CPU", **properties)
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 4  # GB, so that it never has to grow
        scheduler.max_num_batched_tokens = int(self._attention.removeprefix("PA "))
        return genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", self._properties)

    def generate(self, prompts: list[list[int]], beams: int, new: int) -> list[int]:
        import numpy as np
        import openvino
        import openvino_genai as genai

        config = genai.GenerationConfig(num_beams=beams, max_new_tokens=new, ignore_eos=True)
        if beams > 1:
            config.min_new_tokens = new
        ids = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        if self._attention == "SDPA":
            return [len(self._pipeline.generate(one, config).tokens[0]) for one in ids]
        results = self._pipeline.generate(ids, [config] * len(ids))
        return [len(result.m_generation_ids[0]) for result in results]

    @cached_property
    def _model(self) -> Any:
        import openvino

        path = Path(self._folder) / "openvino_model.xml"
        return openvino.Core().compile_model(path, "CPU", self._properties)

    def score(self, tokens: list[int]) -> list[float]:
        import numpy as np

        ids = np.array([tokens], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        logits = self._model.create_infer_request().infer(inputs)["logits"][0, :-1]
        logits = logits - logits.max(1, keepdims=True)
        chosen = logits[np.arange(len(logits)), tokens[1:]]
        return (chosen - np.log(np.exp(logits).sum(1))).tolist()


class CTranslate2:
    def __init__(self, folder: str, threads: int, compute_type: str) -> None:
        import ctranslate2

        self._model = ctranslate2.Generator(
            folder, compute_type=compute_type, intra_threads=threads
        )
        self._vocabulary = json.loads((Path(folder) / "vocabulary.json").read_bytes())

    def _pieces(self, tokens: list[int]) -> list[str]:
        return [self._vocabulary[token] for token in tokens]

    def generate(self, prompts: list[list[int]], beams: int, new: int) -> list[int]:
        # CTranslate2 decodes the tokens that a prompt has beyond the shortest, and counts them as
        # output. So uneven prompts are evened out, which keeps the total number of tokens.
        tokens, length = sum(prompts, []), sum(map(len, prompts)) // len(prompts)  # noqa: RUF017
        results = self._model.generate_batch(
            [self._pieces(tokens[i * length : (i + 1) * length]) for i in range(len(prompts))],
            beam_size=beams,
            min_length=new,
            max_length=new,
            include_prompt_in_result=False,  # otherwise it prefills a token at a time
        )
        return [len(result.sequences_ids[0]) for result in results]

    def score(self, tokens: list[int]) -> list[float]:
        return self._model.score_batch([self._pieces(tokens)])[0].log_probs


class Transformers:
    def __init__(self, folder: str, threads: int, dtype: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def generate(self, prompts: list[list[int]], beams: int, new: int) -> list[int]:
        import torch

        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        options = {"num_beams": beams, "max_new_tokens": new, "eos_token_id": None}
        output = self._model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
        return [len(row) - width for row in output]
