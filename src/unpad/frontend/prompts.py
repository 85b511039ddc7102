"""Turns text, token ids and conversations into checked token ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypedDict

from unpad.engine import PromptImage
from unpad.errors import ContextLengthError, OptionError, PromptError, TemplateError
from unpad.frontend.encoding import encode_prompt
from unpad.frontend.pictures import ChatPictures, PictureReader, picture_tokens, read_pictures
from unpad.frontend.tool_functions import describe_function
from unpad.media.images import read_inline_picture, read_picture
from unpad.options import show
from unpad.state import PrefixKey
from unpad.text import Tokenizer
from unpad.text.conversation import AdaptedChat, adapt_chat
from unpad.text.messages import checked_messages, to_json_data
from unpad.text.picture_marks import hide_typed, marked_pictures, with_marks
from unpad.text.replies import ReplyFormat
from unpad.text.tool_choice import read_tools

if TYPE_CHECKING:
    from unpad.models.vision import Vision

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class TokenizedPrompt:
    ids: list[int]
    # The ends of the last user message and of the last message. A later turn may diverge there.
    turn_ends: tuple[int, ...] = ()
    reply: ReplyFormat | None = None  # if the reply may hold reasoning or tool calls
    images: tuple[PromptImage, ...] = ()
    spaces_labels: bool = False  # it has pictures, and the model starts its answer with a space


class ChatKwargs(TypedDict, total=False):
    """ChatSettings as callers may give them."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    thinking: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None


@dataclass(frozen=True)
class ChatSettings:
    tools: Sequence[Mapping[str, Any]] | None = None
    thinking: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "ChatSettings":
        """Removes its own options from the dict."""
        given = {name: options.pop(name, None) for name in cls.__dataclass_fields__}
        if isinstance(tools := given["tools"], list | tuple):
            given["tools"] = [describe_function(it) if callable(it) else it for it in tools]
        return cls(**given)

    def apply_to(self, prompt: Any, read: PictureReader = read_picture) -> Any:
        """A Chat that may open paths if the prompt is a conversation, or else the prompt itself."""
        if is_conversation(prompt):
            return Chat(prompt, self, read)
        if any(value is not None for value in vars(self).values()):
            raise OptionError("tools, thinking and the other options of chat need a conversation")
        return prompt

    def template_variables(self) -> dict[str, Any]:
        given = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise OptionError("chat_template_kwargs must map names to values")
        if taken := given.keys() & {"messages", "tools", "self"}:
            raise OptionError(f"chat_template_kwargs cannot set {min(taken)}")
        for name in ("thinking", "continue_final_message"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise OptionError(f"{name} must be True or False, not {show(value)}")
        thinking = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return {**to_json_data(given, "chat_template_kwargs"), **thinking}


@dataclass(frozen=True)
class Chat:
    messages: Any
    settings: ChatSettings
    read: PictureReader = read_inline_picture  # the default suits a server: it opens no path


def as_list(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts or conversations, and whether the caller gave just one, outside a list."""
    prompts = _as_python(prompts)
    if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], Integral | Mapping)):
        return [prompts], True
    return [_as_python(prompt) for prompt in prompts], False


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_python(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)
    return list(value) if many else value


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer | None
    vocab_size: int
    context: int
    bos_token_id: int | None
    finds_turn_ends: bool
    closes_chats: bool = False  # a chat gets the tokenizer's special tokens, as an encoder expects
    vision: "Vision | None" = None
    vision_fault: str | None = None  # why a checkpoint's tower cannot be used

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(
                f"{purpose} needs a tokenizer, and the checkpoint has none; "
                "pass tokenizer=, or use token ids"
            )
        return self.tokenizer

    def need_vision(self, cause: str) -> None:
        if self.vision is None:
            fault = (
                self.vision_fault or "the model takes only text: it has no vision tower for images"
            )
            raise PromptError(f"{cause}, but {fault}")

    def tokenize(self, prompt: Any) -> TokenizedPrompt:
        if isinstance(prompt, Chat):
            return self._tokenize_chat(prompt)
        if isinstance(prompt, str):
            return TokenizedPrompt(self._checked(self._encode(prompt, special_tokens=True)))
        if is_conversation(prompt):
            raise PromptError("this is a conversation, not a prompt; use chat")
        if not isinstance(prompt, list):
            raise PromptError(
                f"a prompt is a string or a list of token ids, not {type(prompt).__name__}"
            )
        return TokenizedPrompt(self._checked(prompt))

    def render(self, chat: Chat) -> tuple[str, AdaptedChat, ReplyFormat | None]:
        """The prompt, the conversation as the template saw it, and how to parse the reply."""
        text, adapted, reply, pictures = self._render_with_pictures(chat)
        return pictures.expand(text)[0] if pictures else text, adapted, reply

    def _render_with_pictures(
        self, chat: Chat
    ) -> tuple[str, AdaptedChat, ReplyFormat | None, ChatPictures | None]:
        """For a model that takes pictures, the text has yet to be expanded."""
        tokenizer, vision = self.need_tokenizer("chat"), self.vision
        messages, sources = with_marks(checked_messages(chat.messages))
        if sources:
            self.need_vision(f"message {sources[0][0]} has a picture")
        if vision is None:
            return *self._render(chat), None
        given = read_pictures(sources, chat.read, vision, self.context)
        tokens = picture_tokens(vision, tokenizer)
        marked = replace(chat, messages=messages)
        text, adapted, reply = self._render(marked, tokens, vision.placeholder if given else None)
        in_order = [given[number] for number in marked_pictures(adapted.messages)]
        pictures = ChatPictures(vision, tokens, in_order)
        pictures.require_shown(text, adapted)
        return text, adapted, reply, pictures

    def _render(
        self, chat: Chat, hidden: tuple[str, ...] = (), placeholder: str | None = None
    ) -> tuple[str, AdaptedChat, ReplyFormat | None]:
        settings, variables = chat.settings, chat.settings.template_variables()
        opens_turn = bool(variables.pop("add_generation_prompt", True))
        continues = variables.pop("continue_final_message", False)
        shown, tools = read_tools(
            settings.tools, settings.tool_choice, settings.parallel_tool_calls
        )
        given = chat.messages, shown, variables
        messages, shown, variables = hide_typed(given, hidden) if hidden else given
        adapted = adapt_chat(self.need_tokenizer("chat"), messages, shown, variables, placeholder)
        reasoning, answer_opening = adapted.traits.reasoning, ""
        if continues or settings.continue_final_message:
            text = adapted.render_continued()
            reasoning = reasoning and reasoning.within(adapted.messages[-1]["content"])
        else:
            text = adapted.render(add_generation_prompt=opens_turn)
            reasoning = reasoning and reasoning.after(text)
            answer_opening = adapted.traits.answer_opening
        tools = tools and replace(tools, syntax=adapted.syntax())
        channels = adapted.traits.channels
        body = channels and tools and channels.body_syntax(tools.syntax)
        if channels and (body or not tools):
            if variables.get("enable_thinking") is False:
                text = channels.without_reasoning(text, may_call=bool(tools))
            tools = replace(tools, syntax=body) if tools and body else None
            return text, adapted, ReplyFormat(None, tools, channels=channels.after(text))
        reply = ReplyFormat(reasoning, tools, answer_opening)
        return text, adapted, reply if reply.markers else None

    def _tokenize_chat(self, chat: Chat) -> TokenizedPrompt:
        def encode(rendered: str, special_tokens: bool = False) -> list[int]:
            text, typed = pictures.expand(rendered) if pictures else (rendered, [])
            ids = self._encode(text, special_tokens)  # first, for its checks
            return self.need_tokenizer("chat")._encode_as_text(text, typed) if typed else ids

        text, adapted, reply, pictures = self._render_with_pictures(chat)
        written = encode(text, self.closes_chats)
        ids, images = pictures.place(written) if pictures else (written, ())
        ids = self._checked(ids)
        spaced = bool(images) and adapted.traits.spaces_answer(text)
        if not self.finds_turn_ends:
            return TokenizedPrompt(ids, (), reply, images, spaced)
        # Templates that drop reasoning rewrite a whole tool loop once the user speaks again.
        messages, ends = adapted.messages, []
        users = [count for count, message in enumerate(messages, 1) if message["role"] == "user"]
        for count in {*users[-1:], len(messages)}:
            with suppress(TemplateError, PromptError):  # a template may reject part of a chat
                history = encode(adapted.render(messages[:count], add_generation_prompt=False))
                ends.append(PrefixKey.of(written).common_length(PrefixKey.of(history)))
        return TokenizedPrompt(ids, tuple(ends), reply, images, spaced)

    def _encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return encode_prompt(self.need_tokenizer("text"), text, self.context, special_tokens)

    def _checked(self, ids: list[Any]) -> list[int]:
        if not ids and self.bos_token_id is None:
            raise PromptError("the prompt is empty, and the model has no BOS token to start from")
        if len(ids) > self.context:
            raise ContextLengthError(
                f"the prompt has {len(ids)} tokens, but the context holds {self.context}"
            )
        for index, token in enumerate(ids := ids or [self.bos_token_id]):
            if type(token) is not int and (
                isinstance(token, bool) or not isinstance(token, Integral)
            ):
                raise PromptError(f"token ids are whole numbers, but item {index} is {token!r:.40}")
            if not 0 <= int(token) < self.vocab_size:
                raise PromptError(
                    f"token id {token} (item {index}) is outside the vocabulary of "
                    f"{self.vocab_size} tokens"
                )
        return list(map(int, ids))
