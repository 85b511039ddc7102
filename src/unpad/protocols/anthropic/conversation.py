"""Turns a Messages request into the fields of the chat completion that means the same."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, TypeVar

from unpad.cancellation import raise_if_cancelled
from unpad.options import show
from unpad.protocols.anthropic import schemas, signatures
from unpad.protocols.base import Body, Json
from unpad.protocols.errors import RequestError
from unpad.text.messages import text_part

B = TypeVar("B", bound=Body)

# What only Anthropic's servers write or read. A conversation that began there may hold them.
_SERVER_BLOCKS = (
    *("redacted_thinking", "server_tool_use", "mcp_tool_use", "container_upload"),
    *("mcp_tool_listing", "fallback", "browser_state"),
)


class _Block(NamedTuple):
    kind: str
    fields: Json
    path: str  # in the body, for errors

    def read(self, schema: type[B]) -> B:
        return schema.parse(self.fields, self.path)

    def refusal(self, cause: str) -> RequestError:
        return RequestError(f"{self.path} {cause}", self.path)


class ChatFields:
    def __init__(self, body: schemas.CountTokensBody, *, takes_pictures: bool) -> None:
        self._takes_pictures = takes_pictures
        self.warnings: dict[str, None] = {}  # an ordered set
        self._definitions = list(body.tools or ())  # system messages may add to them,
        self._removed: set[str | None] = set()  # and name some that no longer apply
        self.fields: Json = {**self._conversation(body), **self._tools(body), **_thinking(body)}
        config = body.output_config or schemas.OutputConfig()
        if output_format := config.format or body.output_format:
            if self.fields["continue_final_message"]:
                message = "output_config.format cannot go with a last message of the assistant"
                raise RequestError(message, "output_config")
            self.fields["json_schema"] = output_format.definition

    def _conversation(self, body: schemas.CountTokensBody) -> Json:
        if not body.messages:
            raise RequestError("messages is empty", "messages")
        messages = list(self._system(self._blocks(body.system, "system")))
        for role, run in groupby(enumerate(body.messages), lambda pair: pair[1].role):
            contents = [
                self._blocks(it.content, f"messages.{index}.content")
                for index, it in run
                if it.content is not None or role != "system"
            ]
            if role == "assistant":  # one turn, so that its results follow all of its calls
                messages.append(self._assistant([it for blocks in contents for it in blocks]))
            elif role == "system":
                messages += self._system([it for blocks in contents for it in blocks])
            else:
                messages += self._user(contents)
        last = messages[-1] if messages else {}
        continues = last.get("role") == "assistant"
        if continues and "tool_calls" in last:
            message = "the last message has a tool_use block, so a tool_result must follow it"
            raise RequestError(message, "messages")
        if continues and not last["content"]:
            messages, continues = messages[:-1], False
        return {"messages": messages, "continue_final_message": continues}

    def _blocks(self, content: object, path: str) -> list[_Block]:
        if isinstance(content, str):
            return [_Block("text", text_part(content), path)]
        if not isinstance(content, list):
            message = f"{path} must be a string or a list of blocks, not {show(content)}"
            raise RequestError(message, path)
        blocks = []
        for index, fields in enumerate(content):
            raise_if_cancelled()
            if not isinstance(fields, dict) or not isinstance(kind := fields.get("type"), str):
                raise RequestError(f"{path}.{index} must be a JSON object with a type", path)
            if kind in _SERVER_BLOCKS or kind.endswith("_tool_result"):
                self._warn(f"leaving out blocks of the type {kind!r:.60}, which unpad cannot read")
            else:
                blocks.append(_Block(kind, fields, f"{path}.{index}"))
        return blocks

    def _system(self, blocks: list[_Block]) -> Iterator[Json]:
        """A message for each block: the chat route joins them, and drops a billing header."""
        for block in blocks:
            if block.kind in ("tool_addition", "tool_removal"):
                self._change_tools(block)
            elif block.kind != "text":
                raise block.refusal(f"has the type {block.kind!r:.60}, but must be text")
            elif text := block.read(schemas.TextBlock).text:
                yield {"role": "system", "content": text}

    def _change_tools(self, block: _Block) -> None:
        tool = block.read(schemas.ToolChangeBlock).tool
        name = tool.definition.name if tool.definition else tool.name
        self._definitions += [tool.definition] if tool.definition else []
        (self._removed.add if block.kind == "tool_removal" else self._removed.discard)(name)

    def _assistant(self, blocks: list[_Block]) -> Json:
        texts, thoughts, calls = [], [], []
        for block in blocks:
            if block.kind == "text":
                texts.append(block.read(schemas.TextBlock).text)
            elif block.kind == "thinking":
                thought = block.read(schemas.ThinkingBlock)
                thoughts.append(thought.thinking or signatures.hidden_reasoning(thought.signature))
            elif block.kind == "tool_use":
                call = block.read(schemas.ToolUseBlock)
                function = {"name": call.name, "arguments": call.input}
                calls.append({"id": call.id, "type": "function", "function": function})
            else:
                raise block.refusal(f"has the type {block.kind!r:.60}, which no assistant writes")
        message: Json = {"role": "assistant", "content": "".join(texts)}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        if reasoning := "\n\n".join(filter(None, thoughts)):
            message["reasoning_content"] = reasoning
        return message

    def _user(self, contents: list[list[_Block]]) -> list[Json]:
        """Results come first, since they must follow their calls."""
        results, said = [], []
        for blocks in contents:
            results += [self._result(it) for it in blocks if it.kind == "tool_result"]
            others = [it for it in blocks if it.kind != "tool_result"]
            if others or not blocks:
                parts = [part for it in others for part in self._parts(it, in_result=False)]
                said.append({"role": "user", "content": parts})
        return results + said

    def _result(self, block: _Block) -> Json:
        result = block.read(schemas.ToolResultBlock)
        parts = [text_part("Error: ")] if result.is_error else []  # templates have no such flag
        parts += self._lines(result.content, f"{block.path}.content", in_result=True)
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}

    def _lines(self, content: object, path: str, *, in_result: bool) -> list[Json]:
        """Nested blocks, with a line break between texts."""
        parts: list[Json] = []
        for block in self._blocks(content, path):
            if block.kind == "document" and path.endswith("source.content"):
                raise block.refusal("is a document inside a document")
            following = self._parts(block, in_result=in_result)
            if parts and parts[-1]["type"] == following[0]["type"] == "text":
                parts.append(text_part("\n"))
            parts += following
        return parts

    def _parts(self, block: _Block, *, in_result: bool) -> list[Json]:
        """At least one part."""
        if block.kind == "text":
            return [text_part(block.read(schemas.TextBlock).text)]
        if block.kind == "tool_reference":
            name = block.read(schemas.ToolReferenceBlock).tool_name
            return [text_part(f"The tool {name} is available.")]
        if block.kind == "image":
            source = block.read(schemas.ImageBlock).source
            if in_result and not self._takes_pictures:
                return self._unreadable(block, "an image", in_result)
            if source.type not in ("base64", "url"):
                raise block.refusal(f"has a source of the type {source.type!r:.60}; send base64")
            # The frontend refuses any URL but a data URL, and finds the format from the bytes.
            url = source.url if source.type == "url" else f"data:image/*;base64,{source.data}"
            return [{"type": "image_url", "image_url": {"url": url}}]
        if block.kind == "search_result":
            found = block.read(schemas.SearchResultBlock)
            texts = self._system(self._blocks(found.content, f"{block.path}.content"))
            lines = found.title, found.source, *(it["content"] for it in texts)
            return [text_part("\n".join(lines) + "\n\n")]
        if block.kind == "document":
            return self._document(block, in_result)
        raise block.refusal(f"has the type {block.kind!r:.60}, which unpad cannot read there")

    def _document(self, block: _Block, in_result: bool) -> list[Json]:
        document = block.read(schemas.DocumentBlock)
        source = document.source
        if source.type not in ("text", "content"):
            return self._unreadable(block, "a PDF or another file", in_result)
        content = source.data if source.type == "text" else source.content
        head = "".join(f"{it}\n" for it in (document.title, document.context) if it)
        body = self._lines(content, f"{block.path}.source.content", in_result=in_result)
        return [text_part(head), *body, text_part("\n\n")]

    def _unreadable(self, block: _Block, what: str, in_result: bool) -> list[Json]:
        """An agent sends a tool's result again in every later turn, so that is no error."""
        if not in_result:
            raise block.refusal(f"is {what}, which this model cannot read; send its text")
        self._warn(f"a tool's result has {what}, which this model cannot read; it is told so")
        return [text_part(f"[Left out: {what}, which you cannot read.]")]

    def _tools(self, body: schemas.CountTokensBody) -> Json:
        choice, tools = body.tool_choice or schemas.ToolChoice(), {}
        for index, tool in enumerate(self._definitions):
            if tool.type != "custom":
                lacking = f"the tool {tool.type!r:.60}, which only Anthropic's servers define"
                if choice.type == "tool" and choice.name == tool.name:
                    raise RequestError(f"tool_choice names {lacking}", "tool_choice")
                self._warn(f"leaving out {lacking}")
            elif tool.name is None or tool.input_schema is None:
                path = f"tools.{index}.{'name' if tool.name is None else 'input_schema'}"
                raise RequestError(f"{path} is required", path)
            elif tool.name not in self._removed:
                given: Json = {"name": tool.name, "description": tool.description}
                given |= {"parameters": tool.input_schema, "strict": tool.strict}
                function = {key: it for key, it in given.items() if it is not None}
                tools[tool.name] = {"type": "function", "function": function}
        if choice.type == "tool" and choice.name is None:
            raise RequestError("tool_choice.name is required", "tool_choice.name")
        if choice.type == "any" and not tools:
            raise RequestError('tool_choice is "any", but there are no tools', "tool_choice")
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": list(tools.values()),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _warn(self, warning: str) -> None:
        self.warnings[warning] = None


def _thinking(body: schemas.CountTokensBody) -> Json:
    """As in Anthropic's API, a model reasons only if it is asked to."""
    thinking, config = body.thinking, body.output_config
    is_on = thinking is not None and thinking.type != "disabled"
    variables = {"enable_thinking": is_on} | (body.chat_template_kwargs or {})
    fields: Json = {"chat_template_kwargs": variables}
    if is_on and config and config.effort:
        fields["reasoning_effort"] = config.effort
    # A budget of 0 also stops a model whose template has no switch.
    if thinking and (budget := thinking.budget_tokens if is_on else 0) is not None:
        fields["max_thinking_tokens"] = budget
    return fields
