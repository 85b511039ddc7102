"""A request's tools as a chat's: in one list, with each namespace in its tools' names."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from unpad.options import show
from unpad.protocols.base import Json
from unpad.protocols.errors import RequestError
from unpad.protocols.openai.responses.bodies import ResponsesTool, Typed

SEARCH = "tool_search"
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


class ToolList:
    def __init__(self) -> None:
        self.chat: dict[str, Json] = {}  # by the name that the model sees
        self.left_out: dict[str, None] = {}  # the types of the tools that a server would run
        self._callees: dict[str, Callee] = {}

    def add(self, tools: Sequence[Any], path: str) -> list[str]:
        """The tools' names in the chat. A tool that is given again keeps its place."""
        return [name for at, it in enumerate(tools) for name in self._add(it, f"{path}.{at}")]

    def callee(self, name: str) -> Callee:
        """A model may leave out the namespace, or name a tool that there is not."""
        alike = [it for it in self._callees.values() if it.name == name]
        return self._callees.get(name) or (alike[0] if len(alike) == 1 else Callee("function", name))

    def choice(self, given: Any) -> Any:
        """The chat's `tool_choice`."""
        match given:
            case "auto" | "none" | "required":
                return given
            case {"type": "function" | "custom", "name": str()}:
                return self._chosen(given)[0]
            case {"type": "allowed_tools", "tools": list(tools)}:
                return given | {"tools": [one for it in tools for one in self._chosen(it)]}
            case {"type": str(kind)} if kind in self.left_out:
                message = f"tool_choice requires {kind!r:.60}, a tool that unpad does not have"
                raise RequestError(message, "tool_choice")
        raise RequestError(
            'tool_choice must be "auto", "none", "required", {"type": "function" or "custom", '
            f'"name": ...}} or {{"type": "allowed_tools", ...}}, not {show(given)}',
            "tool_choice",
        )

    def _chosen(self, tool: Any) -> list[Json]:
        match tool:
            case {"type": "namespace", "name": namespace}:
                names = [name for name, it in self._callees.items() if it.namespace == namespace]
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                names = [chat_name(name, namespace)]
            case {"type": "function" | "custom", "name": str(name)}:
                names = [chat_name(*self.callee(name)[1:])]
            case _:
                kind = Typed.parse(tool, "tool_choice.tools").type
                names = [SEARCH] * (kind == SEARCH and SEARCH in self.chat)
        return [{"type": "function", "name": name} for name in names]

    def _add(self, given: Any, path: str, namespace: str | None = None, lead: str = "") -> list[str]:
        """`lead` goes before the tool's description."""
        kind: Any = Typed.parse(given, path).type
        if kind == SEARCH and given.get("execution") == "client":
            given = given | {"name": SEARCH}
        elif kind not in ("function", "custom", "namespace"):
            self.left_out[kind] = None
            return []
        tool = ResponsesTool.parse(given, path)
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
