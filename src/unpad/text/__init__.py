"""Between text and token ids: tokenizers, chat templates and streamed output."""

from unpad.text.detokenizer import Detokenizer
from unpad.text.loading import load_tokenizer
from unpad.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "Tokenizer", "load_tokenizer"]
