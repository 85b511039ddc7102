"""Between text and token ids: tokenizers, chat templates and streamed output."""

from unpad.text.loading import load_tokenizer
from unpad.text.stream import TextStream
from unpad.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer"]
