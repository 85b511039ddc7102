"""System prompts that tell a model of its tools, where its chat template does not."""

from typing import Any

from unpad.text.tool_choice import function_of
from unpad.text.tool_schemas import properties_of
from unpad.text.tool_syntaxes import Call, Syntax, to_json

# SmolLM2's template has no tools, but the models were trained with this prompt, from their card
# (Apache-2.0). Its default system prompt tells the template apart.
_SMOLLM2_SIGN = "assistant named SmolLM, trained by Hugging Face<|im_end|>"
_SMOLLM2 = (
    "You are an expert in composing functions. You are given a question and a set of possible "
    "functions. \nBased on the question, you will need to make one or more function/tool calls to "
    "achieve the purpose. \nIf none of the functions can be used, point it out and refuse to "
    "answer. \nIf the given question lacks the parameters required by the function, also point it "
    "out.\n\nYou have access to the following tools:\n<tools>$tools</tools>\n\nThe output MUST "
    "strictly adhere to the following format, and NO other text MUST be included.\nThe example "
    "format is as follows. Please make sure the parameter type is correct. If no function call is "
    "needed, please make the tool calls an empty list '[]'.\n<tool_call>[\n"
    '{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},\n'
    "... (more tool calls as required)\n]</tool_call>"
)
_EXAMPLE = Call("tool_name", {"argument1": "value1", "argument2": "value2"}, "a1b2c3d4e")


def is_smollm2(default_prompt: str) -> bool:
    return _SMOLLM2_SIGN in default_prompt


def smollm2_prompt(tools: list[dict[str, Any]]) -> str:
    return _SMOLLM2.replace("$tools", to_json(completed(tools)))


def tool_list(tools: list[dict[str, Any]]) -> str:
    lines = "\n".join(to_json(tool["function"]) for tool in completed(tools))
    return f"You have access to these tools:\n<tools>\n{lines}\n</tools>"


def how_to_call(syntax: Syntax) -> str:
    return (
        "To call a tool, reply in this format, with the tool's name and a value for each of its "
        f"arguments:\n{syntax.write([_EXAMPLE])}\nIf no tool is needed, answer in plain text."
    )


def completed(tools: list[dict[str, Any]], *, described: bool = False) -> list[dict[str, Any]]:
    """In OpenAI's shape, with the optional keys that many templates take for granted.

    With `described`, every argument has a description too.
    """
    whole = []
    for index, tool in enumerate(tools):
        function = {k: it for k, it in function_of(tool, index).items() if it is not None}
        function.pop("strict", None)
        function.setdefault("description", "")
        parameters = function.get("parameters") or {}
        properties = {
            key: {**it, "description": it.get("description", "")}
            if described and type(it) is dict
            else it
            for key, it in properties_of(parameters).items()
        }
        function["parameters"] = {"type": "object", **parameters, "properties": properties}
        whole.append({"type": "function", "function": function})
    return whole
