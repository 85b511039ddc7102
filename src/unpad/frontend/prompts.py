"""Whatever a caller gives as a prompt, as checked token ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from unpad.errors import ContextLengthError, OptionError, PromptError, TemplateError
from unpad.state import common_length, key_of
from unpad.text import Tokenizer
from unpad.text.messages import checked_messages
from unpad.text.replies import Reasoning, ReplyFormat
from unpad.text.tool_prompts import read_tools, with_tools

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

# No token is this long, so a text with more to each token of context is refused unread.
_MOST_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class TokenizedPrompt:
    ids: list[int]
    # Where the last user message and the last message end: a later turn's prompt may part there.
    turn_ends: tuple[int, ...] = ()
    reply: ReplyFormat | None = None  # if the reply may hold reasoning or tool calls


class Rendered(NamedTuple):
    text: str
    messages: Any  # as the template saw them
    reply: ReplyFormat | None


@dataclass(frozen=True)
class ChatSettings:
    tools: Sequence[Mapping[str, Any]] | None = None
    thinking: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "ChatSettings":
        return cls(*(options.pop(name, None) for name in cls.__dataclass_fields__))

    def template_arguments(self) -> dict[str, Any]:
        given = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise OptionError("chat_template_kwargs must map names to values")
        if taken := given.keys() & {"messages", "tools", "self"}:
            raise OptionError(f"chat_template_kwargs cannot set {min(taken)}")
        if not isinstance(self.thinking, bool | None):
            raise OptionError(f"thinking must be True or False, not {self.thinking!r}")
        thinking = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return {**given, **thinking, "tools": None if self.tool_choice == "none" else self.tools}


def as_list(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts or conversations, and whether there was just one, not in a list."""
    prompts = _plain(prompts)
    if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], Integral | Mapping)):
        return [prompts], True
    return [_plain(prompt) for prompt in prompts], False


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer | None
    vocab_size: int
    context: int
    bos_token_id: int | None
    finds_turn_ends: bool

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(
                f"{purpose} needs a tokenizer, and the checkpoint has none; "
                "pass tokenizer=, or use token ids"
            )
        return self.tokenizer

    def read(self, prompt: Any) -> TokenizedPrompt:
        if isinstance(prompt, str):
            return TokenizedPrompt(self._checked(self._encode(prompt, special_tokens=True)))
        if is_conversation(prompt):
            raise PromptError("this is a conversation, not a prompt; use chat")
        if not isinstance(prompt, list):
            raise PromptError(
                f"a prompt is a string or a list of token ids, not {type(prompt).__name__}"
            )
        return TokenizedPrompt(self._checked(prompt))

    def render(self, messages: Any, settings: ChatSettings) -> Rendered:
        tokenizer, arguments = self.need_tokenizer("chat"), settings.template_arguments()
        template = tokenizer.template_for(tools=arguments["tools"] is not None)
        tools = read_tools(
            settings.tools, settings.tool_choice, settings.parallel_tool_calls, template
        )
        messages = with_tools(messages, arguments["tools"], template)
        text = tokenizer.render_chat(messages, **arguments)
        reasoning = Reasoning.after(text, template)
        return Rendered(
            text, messages, ReplyFormat(reasoning, tools) if reasoning or tools else None
        )

    def read_chat(self, messages: Any, settings: ChatSettings) -> TokenizedPrompt:
        tokenizer, arguments = self.need_tokenizer("chat"), settings.template_arguments()
        text, messages, reply = self.render(messages, settings)
        ids = self._checked(self._encode(text))
        if not self.finds_turn_ends:
            return TokenizedPrompt(ids, reply=reply)
        # Templates that drop reasoning rewrite a whole tool loop once the user speaks again.
        messages = checked_messages(messages)
        users = [count for count, message in enumerate(messages, 1) if message["role"] == "user"]
        arguments["add_generation_prompt"], ends = False, []
        for count in {*users[-1:], len(messages)}:
            with suppress(TemplateError, PromptError):  # it need not accept half a conversation
                history = tokenizer.encode_chat(messages[:count], **arguments)
                ends.append(common_length(key_of(ids), key_of(history)))
        return TokenizedPrompt(ids, tuple(ends), reply)

    def read_either(self, prompt: Any, settings: ChatSettings) -> TokenizedPrompt:
        if is_conversation(prompt):
            return self.read_chat(prompt, settings)
        if settings != ChatSettings():
            raise OptionError("tools, thinking and chat_template_kwargs need a conversation")
        return self.read(prompt)

    def _encode(self, text: str, special_tokens: bool = False) -> list[int]:
        if len(text) > self.context * _MOST_CHARACTERS_PER_TOKEN:
            raise ContextLengthError(
                f"the prompt has {len(text):,} characters, far more than the context of "
                f"{self.context} tokens can hold"
            )
        return self.need_tokenizer("text").encode(text, special_tokens)

    def _checked(self, ids: list[Any]) -> list[int]:
        if not ids and self.bos_token_id is None:
            raise PromptError("the prompt is empty, and the model has no BOS token to start from")
        if len(ids) > self.context:
            raise ContextLengthError(
                f"the prompt has {len(ids)} tokens, but the context holds {self.context}"
            )
        for place, token in enumerate(ids := ids or [self.bos_token_id]):
            if type(token) is not int and (
                isinstance(token, bool) or not isinstance(token, Integral)
            ):
                raise PromptError(f"token ids are whole numbers, but item {place} is {token!r:.40}")
            if not 0 <= int(token) < self.vocab_size:
                raise PromptError(
                    f"token id {token} (item {place}) is outside the vocabulary of "
                    f"{self.vocab_size} tokens"
                )
        return list(map(int, ids))
