"""A request's tools as a chat's: in one list, with each namespace in its tools' names."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from unpad.options import show
from unpad.protocols import limits
from unpad.protocols.base import Json
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.responses.bodies import ResponsesTool, Typed

SEARCH = "tool_search"
_MAX_NAME = 256  # a namespace's is repeated for each of its tools
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")

Kind = Literal["function", "custom", "tool_search"]


class Callee(NamedTuple):
    kind: Kind
    name: str
    namespace: str | None = None


def chat_name(name: str, namespace: str | None) -> str:
    """`functions` is the namespace of the tools that are in no other."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def is_client_tool(tool: Json) -> bool:
    """Whether the client both describes the tool and runs it."""
    searches = tool["type"] == SEARCH and tool.get("execution") == "client"
    return searches or tool["type"] in ("function", "custom", "namespace")


class ToolList:
    def __init__(self) -> None:
        self.chat: dict[str, Json] = {}  # by the name that the model sees
        self.left_out: dict[str, None] = {}  # the types of the tools that a server would run
        self._callees: dict[str, Callee] = {}
        self._namesakes: dict[str, set[Callee]] = defaultdict(set)  # by the name in a namespace
        self._members: dict[str, list[str]] = {}  # of each namespace, by their names in the chat

    def add(self, tools: Sequence[Any], path: str) -> list[str]:
        """The tools' names in the chat. A tool that is given again keeps its place."""
        return [name for at, it in enumerate(tools) for name in self._add(it, f"{path}.{at}")]

    def callee(self, name: str) -> Callee:
        """A model may leave out the namespace, or name a tool that there is not."""
        if name not in self._callees and len(alike := self._namesakes.get(name, ())) == 1:
            return next(iter(alike))
        return self._callees.get(name, Callee("function", name))

    def choice(self, given: Any) -> Any:
        """The chat's `tool_choice`."""
        match given:
            case "auto" | "none" | "required":
                return given
            case {"type": "function" | "custom", "name": str()}:
                return {"type": "function", "name": self._chosen(given, {})[0]}
            case {"type": "allowed_tools", "tools": list(tools)}:
                members = self._members.copy()  # each is taken once, however often it is named
                names = [name for it in tools for name in self._chosen(it, members)]
                return given | {"tools": [{"type": "function", "name": it} for it in names]}
            case {"type": str(kind)} if kind in self.left_out:
                message = f"tool_choice requires {kind!r:.60}, a tool that unpad does not have"
                raise RequestError(message, "tool_choice")
        raise RequestError(
            'tool_choice must be "auto", "none", "required", {"type": "function" or "custom", '
            f'"name": ...}} or {{"type": "allowed_tools", ...}}, not {show(given)}',
            "tool_choice",
        )

    def _chosen(self, tool: Any, members: dict[str, list[str]]) -> list[str]:
        match tool:
            case {"type": "namespace", "name": str(namespace)}:
                return members.pop(namespace, [])
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                return [chat_name(name, namespace)]
            case {"type": "function" | "custom", "name": str(name)}:
                return [chat_name(*self.callee(name)[1:])]
        kind = Typed.parse(tool, "tool_choice.tools").type
        return [SEARCH] if kind == SEARCH and SEARCH in self.chat else []

    def _add(
        self, given: Any, path: str, namespace: str | None = None, lead: str = ""
    ) -> list[str]:
        """`lead` goes before the tool's description."""
        kind: Any = Typed.parse(given, path).type
        if not is_client_tool(given):
            self.left_out[kind] = None
            return []
        given = given | {"name": SEARCH} if kind == SEARCH else given
        tool = ResponsesTool.parse(given, path)
        limits.require(len(tool.name), _MAX_NAME, "characters in a tool's name", path)
        if kind == "namespace":
            if namespace:
                raise RequestError(f"{path} is a namespace inside a namespace", path)
            leads = [tool.description or "", *[""] * len(tool.tools)]  # once is enough
            return [
                name
                for at, it in enumerate(tool.tools)
                for name in self._add(it, f"{path}.tools.{at}", tool.name, leads[at])
            ]
        name, callee = chat_name(tool.name, namespace), Callee(kind, tool.name, namespace)
        if self._callees.setdefault(name, callee) != callee:
            raise RequestError(f"{path} has the name of another tool, {name!r:.60}", path)
        self._namesakes[tool.name].add(callee)
        if namespace:
            self._members.setdefault(namespace, []).append(name)
        # In the client's order, as a template may write the tool as it is.
        fields = {key: it for key, it in given.items() if key in _FUNCTION_KEYS and it is not None}
        fields["name"] = name
        if lead:
            fields["description"] = f"{lead}\n\n{tool.description or ''}".rstrip()
        if kind == "custom":
            self.chat[name] = {"type": "custom", **fields, "format": tool.format}
        else:
            self.chat[name] = {"type": "function", "function": fields}
        return [name]
