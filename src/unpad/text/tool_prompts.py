"""System prompts that tell a model of its tools, where its chat template does not."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from unpad.text.tool_choice import function_of
from unpad.text.tool_schemas import alternatives, properties_of
from unpad.text.tool_syntaxes import SYNTAXES, Call, Syntax, to_json

# SmolLM2's template has no tools, but the 1.7B was trained with this prompt, from its model card
# (Apache-2.0). The last line and the examples are ours: the smaller models copy the card's.
_SMOLLM2_SIGN = "assistant named SmolLM, trained by Hugging Face<|im_end|>"
_SMOLLM2 = (
    "You are an expert in composing functions. You are given a question and a set of possible "
    "functions. \nBased on the question, you will need to make one or more function/tool calls to "
    "achieve the purpose. \nIf none of the functions can be used, point it out and refuse to "
    "answer. \nIf the given question lacks the parameters required by the function, also point it "
    "out.\n\nYou have access to the following tools:\n<tools>$tools</tools>\n\nThe output MUST "
    "strictly adhere to the following format, and NO other text MUST be included.\nThe example "
    "format is as follows. Please make sure the parameter type is correct. If no function call is "
    "needed, please make the tool calls an empty list '[]'.\n"
    "Reply with a call in exactly this format, with ... replaced by values from the question:\n"
)
_MAX_EXAMPLES, _MAX_EXAMPLE_ARGUMENTS = 8, 16


def is_smollm2(default_prompt: str) -> bool:
    return _SMOLLM2_SIGN in default_prompt


def smollm2_prompt(tools: list[dict[str, Any]]) -> str:
    return _SMOLLM2.replace("$tools", to_json(completed(tools))) + _examples(
        tools, SYNTAXES["smollm2"]
    )


def tool_list(tools: list[dict[str, Any]]) -> str:
    lines = "\n".join(to_json(tool["function"]) for tool in completed(tools))
    return f"You answer the user by calling tools. These are the tools:\n<tools>\n{lines}\n</tools>"


def how_to_call(tools: list[dict[str, Any]], syntax: Syntax) -> str:
    return (
        "If none of the tools can help, answer in plain text. Otherwise your reply MUST be a call "
        "in exactly this format, with ... replaced by values from the user's request:\n"
    ) + _examples(tools, syntax)


def after_results(default_prompt: str) -> str:
    """A model that was not trained on results repeats its call, unless it is asked to answer."""
    if is_smollm2(default_prompt):
        return "Now answer in plain sentences, using this result. Do not repeat the call."
    return (
        "Do not repeat the call. Call another tool if you must, or else answer in plain "
        "sentences, using this result."
    )


def _examples(tools: list[dict[str, Any]], syntax: Syntax) -> str:
    """With the tools' own names and keys, since a small model copies made-up ones."""
    examples = []
    for function in (tool["function"] for tool in completed(tools[:_MAX_EXAMPLES])):
        parameters = function["parameters"]
        properties = properties_of(alternatives(parameters, parameters)[0])
        blanks = {
            key: ["..."] if isinstance(it, dict) and it.get("type") == "array" else "..."
            for key, it in islice(properties.items(), _MAX_EXAMPLE_ARGUMENTS)
        }
        examples.append(syntax.write([Call(function["name"], blanks, "a1b2c3d4e")]))
    return "\n".join(examples).replace('"..."', "...")


def shapes(tools: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The tools as given, and then in forms that more templates can write."""
    yield tools
    yield (whole := completed(tools, described=True))
    yield [_with_text_defaults(tool) for tool in whole]


def _with_text_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template fails on a choice whose default is not a string."""

    def written(schema: Any) -> Any:
        is_choice = type(schema) is dict and schema.keys() & {"enum", "oneOf"}
        if is_choice and not isinstance(schema.get("default", ""), str):
            return {**schema, "default": to_json(schema["default"])}
        return schema

    parameters = tool["function"]["parameters"]
    properties = {key: written(it) for key, it in parameters["properties"].items()}
    function = {**tool["function"], "parameters": {**parameters, "properties": properties}}
    return {**tool, "function": function}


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
