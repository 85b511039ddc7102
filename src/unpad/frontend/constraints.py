"""Compiles and caches a model's grammars and choice tries."""

import json
import threading
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Literal

from unpad.decoding.channels import ChannelTokens
from unpad.decoding.choice_trie import ChoiceTrie
from unpad.decoding.closing import Closable
from unpad.decoding.options import GenerationOptions
from unpad.decoding.policy import Constraint
from unpad.decoding.reasoning import AfterReasoning, ReasoningTokens
from unpad.errors import OptionError
from unpad.frontend.prompts import InputProcessor
from unpad.text.channels import ChannelProgress
from unpad.text.replies import ReplyFormat
from unpad.text.tool_choice import Tools

if TYPE_CHECKING:  # llguidance is imported only when a request needs a grammar
    from unpad.decoding.grammar import Vocabulary
    from unpad.decoding.tool_inputs import QuotedTokens, Quoting

_CACHED = 16


class Constraints:
    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._compiled = lru_cache(_CACHED)(self._compile)
        self.choice_trie = lru_cache(_CACHED // 2)(self._build_trie)
        self._reasoning_tokens = lru_cache(_CACHED)(ReasoningTokens)
        self._channel_tokens = lru_cache(_CACHED // 4)(ChannelTokens)
        self._quoted_tokens = lru_cache(_CACHED // 4)(self._scan_quoted)

    def grammar(self, options: GenerationOptions, tools: Tools | None = None) -> Constraint:
        # Equal dicts can be different schemas, as 1 == True, so their text is part of the key.
        text = json.dumps(tools and tools.schemas)
        beams = options.num_beams > 1
        return self._compiled(
            options.json_schema, options.regex, options.end_ids, beams, tools, text
        )

    def for_reply(
        self, reply: ReplyFormat, options: GenerationOptions, answer: Constraint | None
    ) -> Constraint | None:
        """The constraint on a chat's whole reply, given the constraint on its answer."""
        if tools := reply.tools:
            if tools.required and options.ignore_eos:
                raise OptionError("a required tool call cannot go with ignore_eos")
            if not (tools.required or ((answer or tools.enforced) and options.choices is None)):
                tools = None
        if reply.channels and (answer or tools):
            return self._in_channels(reply.channels, options, answer, tools)
        answer = self.grammar(options, tools) if tools else answer
        if answer is None or reply.reasoning is None or reply.reasoning.off:
            return answer
        tokenizer, vocab_size = self._inputs.need_tokenizer("chat"), self._inputs.vocab_size
        tokens = self._reasoning_tokens(reply.reasoning, tokenizer, vocab_size, options.end_ids)
        stage: Literal["inside", "opening"] = "inside" if reply.reasoning.begun else "opening"
        delayed = partial(AfterReasoning, tokens, stage=stage)
        if isinstance(answer, Closable):
            return Closable(delayed(answer.open), delayed(answer.closed))
        return delayed(answer)

    def _in_channels(
        self,
        start: ChannelProgress,
        options: GenerationOptions,
        answer: Constraint | None,
        tools: Tools | None,
    ) -> Constraint | None:
        if tools and tools.required and start.ends_turn(start.channels.end):
            raise OptionError(
                "a required tool call cannot go with continue_final_message: "
                "in this model's format, nothing follows an answer"
            )
        tokenizer, vocab_size = self._inputs.need_tokenizer("chat"), self._inputs.vocab_size
        tokens = self._channel_tokens(start.channels, tokenizer, vocab_size, options.end_ids)
        calls = self.grammar(options, replace(tools, required=True)) if tools else None
        whole = partial(tokens.reply, start.kind, required=bool(tools and tools.required))
        if not any(isinstance(it, Closable) for it in (answer, calls)):
            return whole(answer, calls)
        opened = whole(*(it.open if isinstance(it, Closable) else it for it in (answer, calls)))
        closed = whole(*(it.closed if isinstance(it, Closable) else it for it in (answer, calls)))
        return opened and closed and Closable(opened, closed)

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

    def _scan_quoted(self, quoting: "Quoting", end_ids: tuple[int, ...]) -> "QuotedTokens":
        from unpad.decoding.tool_inputs import QuotedTokens

        return QuotedTokens(self._grammar_vocabulary(), quoting, end_ids)

    def _compile(
        self,
        json_schema: str | None,
        regex: str | None,
        end_ids: tuple[int, ...],
        beams: bool,
        tools: Tools | None,
        _: str,
    ) -> Constraint:
        from unpad.decoding import grammar
        from unpad.decoding.json_grammar import JsonRules
        from unpad.decoding.tool_grammar import input_quoting, reply_rules
        from unpad.decoding.tool_inputs import WithInputs, compile_inputs

        vocabulary, forcing = self._grammar_vocabulary(), grammar.forces_tokens(regex, beams=beams)
        inputs = compile_inputs(tools.grammars, vocabulary) if tools and tools.grammars else []

        def compiled(values: JsonRules) -> Constraint:
            answer = None
            if (json_schema is not None or regex is not None) and not (tools and tools.required):
                answer = grammar.answer_rule(json_schema, regex, values)
            rules = f"start: {answer}"
            if tools:
                rules = reply_rules(tools, answer, vocabulary, end_ids, values)
            source = grammar.lark_source(rules, values, forcing=forcing)
            start = grammar.compile_grammar(source, vocabulary, end_ids)
            if not (tools and inputs):
                return start
            tokens = self._quoted_tokens(input_quoting(tools.syntax), end_ids)
            return WithInputs(start, inputs, tokens)

        start = compiled(values := JsonRules())
        grammar.warn_of_unenforced(values)
        return Closable(start, compiled(JsonRules(closed=True))) if values.is_closable else start
