"""How often a model calls the right tool, with arguments that fit its schema.

    python -m benchmarks.tool_calls HuggingFaceTB/SmolLM2-360M-Instruct

Each question is asked greedily with the same tools: freely, with `strict` tools, and with the
prompt that unpad gives a model that has none of its own. The expected calls are model-labelled.
"""

import argparse
import json
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import jsonschema

import unpad
from unpad.text import tool_prompts


def tool(name: str, description: str, required: list[str], **properties: dict) -> dict:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("get_weather", "Gives the weather in a city.", ["city"], city=TEXT),
    tool("set_timer", "Starts a timer.", ["minutes"], minutes=WHOLE),
    tool(
        "set_light",
        "Switches a room's light.",
        ["room", "state"],
        room=TEXT,
        state={"type": "string", "enum": ["on", "off"]},
    ),
    tool(
        "add_to_list",
        "Adds items to the shopping list.",
        ["items"],
        items={"type": "array", "items": TEXT},
    ),
]
QUESTIONS = [
    ("What is the weather in Paris?", "get_weather", {"city": "paris"}),
    ("Is it raining in Oslo right now?", "get_weather", {"city": "oslo"}),
    ("I fly to Tokyo today. Do I need a coat?", "get_weather", {"city": "tokyo"}),
    ("Set a timer for 5 minutes.", "set_timer", {"minutes": 5}),
    ("Start a twenty minute timer.", "set_timer", {"minutes": 20}),
    ("Time half an hour for me.", "set_timer", {"minutes": 30}),
    ("Turn on the kitchen light.", "set_light", {"room": "kitchen", "state": "on"}),
    ("Switch the light off in the garage.", "set_light", {"room": "garage", "state": "off"}),
    ("It is too dark in the bedroom.", "set_light", {"room": "bedroom", "state": "on"}),
    ("Add milk and eggs to my shopping list.", "add_to_list", {"items": ["milk", "eggs"]}),
    ("Put bread on the list.", "add_to_list", {"items": ["bread"]}),
    ("We need to buy rice, salt and tea.", "add_to_list", {"items": ["rice", "salt", "tea"]}),
]
WAYS = ("free", "strict", "generic prompt")


def judge(calls: list[dict], name: str, expected: dict) -> Counter[str]:
    """Whether there are calls, whether all fit their schemas, and whether they are right."""
    schemas = {it["name"]: it["parameters"] | {"additionalProperties": False} for it in TOOLS}
    try:
        made = [(it["function"]["name"], json.loads(it["function"]["arguments"])) for it in calls]
        for called, arguments in made:
            jsonschema.validate(arguments, schemas[called])
    except (ValueError, KeyError, jsonschema.ValidationError):
        return Counter(called=1)
    right = json.loads(json.dumps(made).lower()) == [[name, expected]]
    return Counter(called=int(bool(made)), fit=int(bool(made)), right=int(right))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--show", action="store_true", help="print every reply")
    arguments = parser.parse_args()
    print(f"| Of {len(QUESTIONS)} | Called | Fit the schema | Right |\n|---|---|---|---|")
    with unpad.LLM(arguments.model, quant="q8_0", threads=arguments.threads, context=1024) as llm:
        for way in arguments.ways:
            tools = [
                {"type": "function", "function": it | {"strict": way == "strict"}} for it in TOOLS
            ]
            results = ask(llm, tools, generic=way == "generic prompt")
            counts: Counter[str] = Counter()
            for result, (question, name, expected) in zip(results, QUESTIONS, strict=True):
                counts += judge(result.tool_calls, name, expected)
                if arguments.show:
                    print(f"{question} {llm.tokenizer.decode(result.token_ids)!r}")
            print(
                f"| {way} | {counts['called']} | {counts['fit']} | {counts['right']} |", flush=True
            )


def ask(llm: unpad.LLM, tools: list[dict], *, generic: bool) -> list[unpad.Result]:
    with (
        mock.patch.object(tool_prompts, "is_smollm2", lambda _: False) if generic else nullcontext()
    ):
        return llm.chat([question for question, *_ in QUESTIONS], tools=tools, max_new_tokens=60)


if __name__ == "__main__":
    main()
