"""Peers that embed texts with a BERT: the mean of the tokens' states, at unit length."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workers import loading
from benchmarks.workers.batching import BatchingPeer, RunBatch

MOST_TOKENS = 256  # the checkpoint's max_seq_length


class Embedder(BatchingPeer):
    def __init__(self, folder: str, threads: int, settings: str) -> None:
        self._tokenizer = loading.tokenizer(folder, MOST_TOKENS)
        super().__init__(folder, threads, settings)

    def run(self, texts: list[str]) -> Any:
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        sums = np.stack(self.in_batches(rows))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class CTranslate2(Embedder):
    def load(self) -> list[RunBatch]:
        options = loading.ctranslate2_options(self)
        import ctranslate2

        model = ctranslate2.Encoder(self.folder, **options)
        return [
            lambda rows: _summed(np.asarray(model.forward_batch(rows).last_hidden_state), rows)
        ] * self.settings.workers


class OnnxRuntime(Embedder):
    def load(self) -> list[RunBatch]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads_each
        path = Path(self.folder) / f"{self.settings.variant}.onnx"
        session = onnxruntime.InferenceSession(path, options)
        return [
            lambda rows: _summed(session.run(None, _inputs(rows))[0], rows)
        ] * self.settings.workers


class OpenVino(Embedder):
    def load(self) -> list[RunBatch]:
        import openvino

        model = openvino.Core().compile_model(
            loading.openvino_folder(self) / "openvino_model.xml",
            "CPU",
            {
                "INFERENCE_NUM_THREADS": self.threads_each * self.settings.workers,
                "NUM_STREAMS": self.settings.workers,
            },
        )

        def replica(request: Any) -> RunBatch:
            return lambda rows: _summed(request.infer(_inputs(rows), share_outputs=True)[0], rows)

        return [replica(model.create_infer_request()) for _ in range(self.settings.workers)]


class PyTorch(Embedder):
    def load(self) -> list[RunBatch]:
        import torch

        model = loading.torch_model(self, "AutoModel")

        @torch.inference_mode()
        def embed(rows: list[list[int]]) -> list[Any]:
            inputs = {name: torch.from_numpy(array) for name, array in _inputs(rows).items()}
            return _summed(model(**inputs).last_hidden_state.numpy(), rows)

        return [embed] * self.settings.workers


def _inputs(rows: list[list[int]]) -> dict[str, Any]:
    ids, mask = loading.padded(rows, 0)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _summed(states: Any, rows: list[list[int]]) -> list[Any]:
    return [own[: len(row)].sum(0) for own, row in zip(states, rows, strict=True)]
