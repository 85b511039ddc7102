"""Peers that transcribe English clips of up to 30 seconds with Whisper, without timestamps."""

import json
import os
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workers import audio, loading
from benchmarks.workers.batching import BatchingPeer, RunBatch

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 448


class Transcriber(BatchingPeer):
    def __init__(self, folder: str, threads: int, settings: str) -> None:
        self.tokenizer = loading.tokenizer(folder, MOST_TOKENS)
        super().__init__(folder, threads, settings)

    def run(self, paths: list[str], beams: int) -> list[str]:
        self.beams = beams
        return self.in_batches(paths, os.path.getsize)


class CTranslate2(Transcriber):
    def load(self) -> list[RunBatch]:
        options = loading.ctranslate2_options(self)
        import ctranslate2

        model = ctranslate2.models.Whisper(self.folder, **options)

        def transcribe(paths: list[str]) -> list[str]:
            features = ctranslate2.StorageView.from_array(audio.features(paths))
            results = model.generate(features, [PROMPT] * len(paths), beam_size=self.beams)
            return [self.tokenizer.decode(result.sequences_ids[0]) for result in results]

        return [transcribe] * self.settings.workers


class FasterWhisper(Transcriber):
    def load(self) -> list[RunBatch]:
        options = loading.ctranslate2_options(self)
        from faster_whisper import WhisperModel

        model = WhisperModel(
            self.folder,
            "cpu",
            compute_type=options["compute_type"],
            cpu_threads=options["intra_threads"],
            num_workers=options["inter_threads"],
        )

        def transcribe(path: str) -> str:
            # With one temperature it never decodes a clip twice.
            segments, _ = model.transcribe(
                path, "en", beam_size=self.beams, temperature=0, without_timestamps=True
            )
            return "".join(segment.text for segment in segments)

        return [lambda paths: [*map(transcribe, paths)]] * self.settings.workers


class OnnxRuntime(Transcriber):
    def load(self) -> list[RunBatch]:
        import onnxruntime_genai as genai

        config = genai.Config(self.folder)
        threads = {"session_options": {"intra_op_num_threads": self.threads_each}}
        config.overlay(json.dumps({"model": {"encoder": threads, "decoder": threads}}))
        model = genai.Model(config)
        prompt = np.array([[*map(self.tokenizer.token_to_id, PROMPT)]], np.int32)

        def transcribe(path: str) -> str:
            options = genai.GeneratorParams(model)
            options.set_search_options(num_beams=self.beams, batch_size=1)
            generator = genai.Generator(model, options)
            inputs, features = genai.NamedTensors(), audio.features([path])
            inputs["audio_features"], inputs["input_ids"] = features, prompt
            generator.set_inputs(inputs)
            while not generator.is_done():
                generator.generate_next_token()
            return self.tokenizer.decode(generator.get_sequence(0).tolist())

        return [lambda paths: [*map(transcribe, paths)]] * self.settings.workers


class OpenVino(Transcriber):
    def load(self) -> list[RunBatch]:
        from openvino_genai import WhisperPipeline

        folder, properties = loading.openvino_folder(self), loading.openvino_properties(self)
        load = partial(WhisperPipeline, folder, "CPU", **properties)
        return [partial(self._transcribe, load()) for _ in range(self.settings.workers)]

    def _transcribe(self, pipeline: Any, paths: list[str]) -> list[str]:
        options = {"language": "<|en|>", "task": "transcribe", "num_beams": self.beams}
        return [pipeline.generate(audio.samples(path), **options).texts[0] for path in paths]


class PyTorch(Transcriber):
    def load(self) -> list[RunBatch]:
        import torch

        model = loading.torch_model(self, "AutoModelForSpeechSeq2Seq")

        def transcribe(paths: list[str]) -> list[str]:
            features = torch.from_numpy(audio.features(paths))
            ids = model.generate(features, language="en", task="transcribe", num_beams=self.beams)
            return self.tokenizer.decode_batch(ids.tolist())

        return [transcribe] * self.settings.workers
