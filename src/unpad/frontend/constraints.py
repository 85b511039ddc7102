"""Compiles and caches a model's grammars and choice tries."""

import threading
from functools import lru_cache
from typing import TYPE_CHECKING

from unpad.decoding.choice_trie import ChoiceTrie
from unpad.decoding.options import GenerationOptions
from unpad.decoding.policy import Constraint
from unpad.decoding.reasoning import AfterReasoning, ReasoningTokens
from unpad.errors import OptionError
from unpad.frontend.prompts import InputProcessor
from unpad.text.replies import ReplyFormat, Tools

if TYPE_CHECKING:  # llguidance is imported only when a request needs a grammar
    from unpad.decoding.grammar import Vocabulary

_CACHED = 16


class Constraints:
    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._compiled = lru_cache(_CACHED)(self._compile)
        self.choice_trie = lru_cache(_CACHED // 2)(self._build_trie)
        self._reasoning_tokens = lru_cache(_CACHED)(ReasoningTokens)

    def grammar(self, options: GenerationOptions, tools: Tools | None = None) -> Constraint:
        from unpad.decoding.grammar import grammar_source

        special = self._grammar_vocabulary().special
        source = grammar_source(options.json_schema, options.regex, tools, special)
        return self._compiled(source, options.end_ids)

    def for_reply(
        self, reply: ReplyFormat, options: GenerationOptions, answer: Constraint | None
    ) -> Constraint | None:
        """The constraint on a chat's whole reply, given the constraint on its answer."""
        if reply.tools and (reply.tools.required or (answer and options.choices is None)):
            if options.ignore_eos:
                raise OptionError("a required tool call cannot go with ignore_eos")
            answer = self.grammar(options, reply.tools)
        if answer is None or reply.reasoning is None:
            return answer
        tokenizer, vocab_size = self._inputs.need_tokenizer("chat"), self._inputs.vocab_size
        tokens = self._reasoning_tokens(reply.reasoning, tokenizer, vocab_size, options.end_ids)
        return AfterReasoning(tokens, answer, "inside" if reply.reasoning.begun else "opening")

    def _build_trie(self, choices: tuple[str, ...], end_ids: tuple[int, ...]) -> ChoiceTrie:
        tokenizer = self._inputs.need_tokenizer("a list of choices")
        return ChoiceTrie(choices, tokenizer, end_ids, self._inputs.vocab_size)

    def _grammar_vocabulary(self) -> "Vocabulary":
        from unpad.decoding.grammar import Vocabulary

        with self._lock:
            if self._vocabulary is None:
                tokenizer = self._inputs.need_tokenizer("a schema or regex")
                self._vocabulary = Vocabulary(tokenizer, self._inputs.vocab_size)
            return self._vocabulary

    def _compile(self, source: str, end_ids: tuple[int, ...]) -> Constraint:
        from unpad.decoding.grammar import compile_grammar

        return compile_grammar(source, self._grammar_vocabulary(), end_ids)
