"""transformers, answering a question about a picture."""

from typing import Any

from benchmarks.workers import loading
from benchmarks.workers.batching import BatchingPeer, RunBatch


class PyTorch(BatchingPeer):
    def load(self) -> list[RunBatch]:
        from transformers import AutoProcessor

        self.processor = AutoProcessor.from_pretrained(self.folder)
        self.model = loading.torch_model(self, "AutoModelForImageTextToText")
        return []

    def run(self, chat: list[dict[str, Any]], new_tokens: int) -> tuple[str, int]:
        """The answer, and the prompt's length."""
        inputs = self.processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        output = self.model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        return self.processor.decode(output[0, length:]), length
