"""Runs one peer's beam search in that peer's own environment, so it imports nothing of ours.

Each line of standard input is a request in JSON, answered by a line with the seconds that it took
and the tokens that the best beam has.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

Search = Callable[[list[int], int, int], int]
ANSWER = "answer: "


def openvino(folder: str, threads: int, attention: str) -> Search:
    import numpy as np
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(
        folder, "CPU", INFERENCE_NUM_THREADS=threads, ATTENTION_BACKEND=attention
    )

    def search(prompt: list[int], beams: int, new: int) -> int:
        config = openvino_genai.GenerationConfig(
            num_beams=beams, max_new_tokens=new, min_new_tokens=new, ignore_eos=True
        )
        ids = openvino.Tensor(np.array([prompt], np.int64))
        return len(pipeline.generate(ids, config).tokens[0])

    return search


def ctranslate2(folder: str, threads: int, compute_type: str) -> Search:
    import ctranslate2

    generator = ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=threads)
    vocabulary = json.loads((Path(folder) / "vocabulary.json").read_bytes())

    def search(prompt: list[int], beams: int, new: int) -> int:
        [result] = generator.generate_batch(
            [[vocabulary[token] for token in prompt]],
            beam_size=beams,
            min_length=new,
            max_length=new,
            include_prompt_in_result=False,  # otherwise it reads the prompt a token at a time
        )
        return len(result.sequences_ids[0])

    return search


def transformers(folder: str, threads: int, dtype: str) -> Search:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def search(prompt: list[int], beams: int, new: int) -> int:
        ids = torch.tensor([prompt])
        options = {"num_beams": beams, "max_new_tokens": new, "eos_token_id": None}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return int(output.shape[1]) - len(prompt)

    return search


def main(peer: str, folder: str, threads: str, settings: str) -> None:
    load = {"openvino": openvino, "ctranslate2": ctranslate2, "transformers": transformers}[peer]
    search = load(folder, int(threads), settings)
    for line in sys.stdin:
        request = json.loads(line)
        start = time.perf_counter()
        tokens = search(*request)
        print(ANSWER + json.dumps([time.perf_counter() - start, tokens]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
