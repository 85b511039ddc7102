"""Makes a model's grammars, and keeps what is slow to make."""

import threading
from functools import lru_cache
from typing import TYPE_CHECKING

from unpad.decoding.options import GenerationOptions
from unpad.decoding.policy import Constraint
from unpad.errors import OptionError
from unpad.frontend.prompts import InputProcessor
from unpad.text.replies import Reasoning, ReplyFormat, Tools

if TYPE_CHECKING:
    from unpad.decoding.grammar import Vocabulary
    from unpad.decoding.reasoning import ReasoningTokens

_KEPT = 16


class Constraints:
    def __init__(self, prompts: InputProcessor) -> None:
        self._prompts = prompts
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._compiled = lru_cache(_KEPT)(self._compile)
        self._reasoning_tokens = lru_cache(_KEPT)(self._read_reasoning_tokens)

    def grammar(self, options: GenerationOptions, tools: Tools | None = None) -> Constraint:
        from unpad.decoding.grammar import grammar_source

        special = self._the_vocabulary().special
        source = grammar_source(options.json_schema, options.regex, tools, special)
        return self._compiled(source, options.end_ids)

    def for_reply(
        self, form: ReplyFormat, options: GenerationOptions, answer: Constraint | None
    ) -> Constraint | None:
        """The constraint on a chat's whole reply, given that on its answer."""
        if form.tools and (form.tools.required or (answer and options.choices is None)):
            if options.ignore_eos:
                raise OptionError("a required tool call cannot go with ignore_eos")
            answer = self.grammar(options, form.tools)
        if answer is None or form.reasoning is None:
            return answer
        from unpad.decoding.reasoning import AfterReasoning

        return AfterReasoning.start(self._reasoning_tokens(form.reasoning, options.end_ids), answer)

    def _the_vocabulary(self) -> "Vocabulary":
        from unpad.decoding.grammar import Vocabulary

        with self._lock:
            if self._vocabulary is None:
                tokenizer = self._prompts.need_tokenizer("a schema or regex")
                self._vocabulary = Vocabulary(tokenizer, self._prompts.vocab_size)
            return self._vocabulary

    def _compile(self, source: str, end_ids: tuple[int, ...]) -> Constraint:
        from unpad.decoding.grammar import compile_grammar

        return compile_grammar(source, self._the_vocabulary(), end_ids)

    def _read_reasoning_tokens(
        self, reasoning: Reasoning, end_ids: tuple[int, ...]
    ) -> "ReasoningTokens":
        from unpad.decoding.reasoning import ReasoningTokens

        tokenizer = self._prompts.need_tokenizer("chat")
        return ReasoningTokens(reasoning, tokenizer, self._prompts.vocab_size, end_ids)
