"""Checks `tools` and `tool_choice`, and writes tools and past calls into a conversation."""

import json
from typing import Any

from unpad.errors import OptionError, PromptError
from unpad.text.messages import checked_messages, checked_tools
from unpad.text.replies import CALL_CLOSING, CALL_OPENING, Tools

Message = dict[str, Any]

_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\nTo call one, reply with\n"
    + f'{CALL_OPENING}\n{{{{"name": "the name", "arguments": {{{{...}}}}}}}}\n{CALL_CLOSING}'
)


def read_tools(tools: object, tool_choice: object, parallel: object, template: str) -> Tools | None:
    """None if the model may not call a tool."""
    schemas = {}
    for index, tool in enumerate(checked_tools(tools) or ()):
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise PromptError(f"tool {index} must be a function with a name")
        schemas[function["name"]] = parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise PromptError(f"the parameters of tool {index} must be a JSON schema")
    if not isinstance(parallel, bool | None):
        raise OptionError(f"parallel_tool_calls must be True or False, not {parallel!r:.60}")
    match tool_choice:
        case None | "auto" | "none":
            required: tuple[str, ...] = ()
        case "required" if schemas:
            required = tuple(schemas)
        case "required":
            raise OptionError('tool_choice is "required", but there are no tools')
        case {"function": {"name": str(name)}}:
            if name not in schemas:
                raise OptionError(f"tool_choice names {name!r:.60}, which is not among the tools")
            required, parallel = (name,), False
        case _:
            raise OptionError(
                'tool_choice must be "auto", "none", "required" or '
                f'{{"type": "function", "function": {{"name": ...}}}}, not {tool_choice!r:.60}'
            )
    if not schemas or tool_choice == "none":
        return None
    return Tools(schemas, *Tools.syntax_of(template), required, parallel is not False)


def with_tools(messages: Any, tools: object, template: str) -> Any:
    """The conversation as the template needs it: arguments as objects, not OpenAI's strings.

    A template that knows nothing of tools would drop them, so they are written into the messages.
    """
    checked = checked_messages(messages)
    if not tools and not any("tool_calls" in message for message in checked):
        return messages
    for index, message in enumerate(checked):
        if message["role"] == "assistant" and "content" not in message:
            message["content"] = None
        if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
            raise PromptError(f"the tool_calls of message {index} must be a list")
        if calls:
            message["tool_calls"] = [_with_parsed_arguments(call, index) for call in calls]
    if "tools" in template or "tool_calls" in template:
        return checked
    as_text = [_calls_as_text(message) for message in checked]
    return _with_tool_instructions(checked_tools(tools), as_text)


def _with_parsed_arguments(call: Any, index: int) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise PromptError(f"a tool call of message {index} has no function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(text := arguments, str):
        try:
            arguments = json.loads(text, strict=False)
        except (ValueError, RecursionError):
            arguments = None
        # Clients send a truncated call back in every later turn, so it must not be an error.
        arguments = arguments if isinstance(arguments, dict) else {"arguments": text}
    function["arguments"] = arguments
    return call


def _calls_as_text(message: Message) -> Message:
    lines = [str(message["content"])] if message.get("content") else []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        text = _json({"name": function["name"], "arguments": function["arguments"]})
        lines += [CALL_OPENING, text, CALL_CLOSING]
    if message["role"] == "tool":
        content = "\n".join(["<tool_response>", *lines, "</tool_response>"])
        return {"role": "user", "content": content}
    return {**message, "content": "\n".join(lines)}


def _with_tool_instructions(tools: list[Message] | None, messages: list[Message]) -> list[Message]:
    if not tools:
        return messages
    text = _INSTRUCTIONS.format(tools="\n".join(_json(t.get("function", t)) for t in tools))
    if messages[0]["role"] == "system":
        text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
    return [{"role": "system", "content": text}, *messages]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
