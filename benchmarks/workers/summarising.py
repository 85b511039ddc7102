"""Peers that summarise with BART. Each answer is the text and the number of decoder steps."""

from functools import partial
from typing import Any

from benchmarks.workers import loading
from benchmarks.workers.batching import BatchingPeer, RunBatch

MOST_TOKENS, PAD = 1024, 1


class Summariser(BatchingPeer):
    def __init__(self, folder: str, threads: int, settings: str) -> None:
        self.tokenizer = loading.tokenizer(folder, MOST_TOKENS)
        super().__init__(folder, threads, settings)

    def run(self, passages: list[str], beams: int, new_tokens: int) -> list[tuple[str, int]]:
        self.beams, self.new_tokens = beams, new_tokens
        made = self.in_batches([encoding.ids for encoding in self.tokenizer.encode_batch(passages)])
        # The last token is the forced EOS, or a free one where the peer cannot force it.
        return [(self.tokenizer.decode(ids[:-1]), len(ids)) for ids in made]

    def generate(self, model: Any, rows: list[list[int]]) -> list[list[int]]:
        """With transformers' search, which reads the checkpoint's other settings."""
        import torch

        ids, mask = map(torch.from_numpy, loading.padded(rows, PAD))
        lengths = {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}
        output = model.generate(input_ids=ids, attention_mask=mask, num_beams=self.beams, **lengths)
        return output[:, 1:].tolist()


class CTranslate2(Summariser):
    def load(self) -> list[RunBatch]:
        options = loading.ctranslate2_options(self)
        import ctranslate2

        model = ctranslate2.Translator(self.folder, **options)
        config = loading.generation_config(self.folder)

        def summarise(rows: list[list[int]]) -> list[list[int]]:
            piece, token = self.tokenizer.id_to_token, self.tokenizer.token_to_id
            results = model.translate_batch(
                [[*map(piece, row)] for row in rows],
                target_prefix=[[piece(config["forced_bos_token_id"])]] * len(rows),
                beam_size=self.beams,
                min_decoding_length=self.new_tokens,
                max_decoding_length=self.new_tokens,
                length_penalty=config["length_penalty"],
                no_repeat_ngram_size=config["no_repeat_ngram_size"],
            )
            return [[*map(token, result.hypotheses[0])] for result in results]

        return [summarise] * self.settings.workers


class OpenVino(Summariser):
    def load(self) -> list[RunBatch]:
        import torch
        from optimum.intel import OVModelForSeq2SeqLM

        torch.set_num_threads(1)  # it only runs the search, and would spin beside OpenVINO
        folder, properties = loading.openvino_folder(self), loading.openvino_properties(self)
        load = partial(OVModelForSeq2SeqLM.from_pretrained, folder, ov_config=properties)
        return [partial(self.generate, load()) for _ in range(self.settings.workers)]


class PyTorch(Summariser):
    def load(self) -> list[RunBatch]:
        model = loading.torch_model(self, "AutoModelForSeq2SeqLM")
        return [partial(self.generate, model)] * self.settings.workers
