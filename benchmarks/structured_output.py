"""How often answers fit a schema and hold the right fields, with and without the constraint.

    python -m benchmarks.structured_output [MODEL ...] [--threads N]

Decoding is greedy, in Q8_0. The prompts and their right answers are made up for this benchmark.
"""

import argparse
import asyncio
import json
import re
from typing import Any

import jsonschema

import unpad

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
MAX_NEW_TOKENS = 64

FACTS = {
    "Bob is 40.": {"name": "Bob", "age": 40},
    "Zoë turned 7 last week.": {"name": "Zoë", "age": 7},
    "At 82, Ingrid still swims daily.": {"name": "Ingrid", "age": 82},
    "Our new cook, Kwame, is 29 years old.": {"name": "Kwame", "age": 29},
    "The kettle costs 24.50 euros.": {"product": "kettle", "price": 24.5},
    "I paid 300 dollars for a bicycle.": {"product": "bicycle", "price": 300},
    "Oslo, in Norway, has 700000 people.": {"city": "Oslo", "country": "Norway", "people": 700000},
    "Orwell wrote Animal Farm in 1945.": {"title": "Animal Farm", "author": "Orwell", "year": 1945},
}
PROMPTS = {
    "asks for JSON": "Return JSON with keys {keys}: {text}",
    "does not": "{text} Give the {keys}.",
}
SCHEMAS = ("any object", "optional keys", "required keys", "and others", "and no others")
_OTHER_KEYS = {"and others": True, "and no others": False}
_TYPES = {"age": "integer", "price": "number", "people": "integer", "year": "integer"}
_NOT_JSON = object()


def schema_for(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The required keys are in the reverse of the prompt's order."""
    if kind == "any object":
        return {"type": "object"}
    properties = {key: {"type": _TYPES.get(key, "string")} for key in fields}
    if kind == "optional keys":
        return {"type": "object", "properties": properties}
    rest: dict[str, Any] = {"required": list(fields)}
    if kind in _OTHER_KEYS:
        rest["additionalProperties"] = _OTHER_KEYS[kind]
    return {"type": "object", "properties": dict(reversed(properties.items())), **rest}


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return _NOT_JSON


def scores(answers: list[Any], schemas: list[Any]) -> tuple[list[bool], int]:
    """Whether each answer is valid, and how many fields are right in all."""
    valid = [
        answer is not _NOT_JSON and jsonschema.Draft202012Validator(schema).is_valid(answer)
        for answer, schema in zip(answers, schemas, strict=True)
    ]
    right = sum(
        isinstance(answer, dict) and str(answer.get(key)).lower() in _spellings(value)
        for answer, fields in zip(answers, FACTS.values(), strict=True)
        for key, value in fields.items()
    )
    return valid, right


def _spellings(value: Any) -> tuple[str, ...]:
    return (value.lower(),) if isinstance(value, str) else (str(value), str(float(value)))


async def answers(llm: unpad.LLM, prompts: list[str], schemas: list[Any]) -> list[str]:
    calls = (
        llm.achat(prompt, json_schema=schema, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        for prompt, schema in zip(prompts, schemas, strict=True)
    )
    return [result.text for result in await asyncio.gather(*calls)]


def report(llm: unpad.LLM, name: str) -> None:
    count, fields = len(FACTS), sum(map(len, FACTS.values()))
    for wording, template in PROMPTS.items():
        prompts = [template.format(text=text, keys=" and ".join(it)) for text, it in FACTS.items()]
        texts = asyncio.run(answers(llm, prompts, [None] * count))
        free = list(map(parsed, texts))
        # A caller without a constraint would look for the object inside prose or a code block.
        found = [
            parsed(it[0] if (it := re.search(r"\{.*\}", text, re.S)) else "") for text in texts
        ]
        for kind in SCHEMAS:
            schemas = [schema_for(kind, it) for it in FACTS.values()]
            held = list(map(parsed, asyncio.run(answers(llm, prompts, schemas))))
            (was_valid, _), (is_valid, right) = scores(free, schemas), scores(held, schemas)
            changed = sum(
                valid and a != b for valid, a, b in zip(was_valid, free, held, strict=True)
            )
            cells = [
                f"{sum(was_valid)}/{count}",
                f"{sum(is_valid)}/{count}",
                f"{scores(found, schemas)[1]}/{fields}",
                f"{right}/{fields}",
                f"{changed}/{sum(was_valid)}",
            ]
            print(f"| {name} | {wording} | {kind} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    print(
        "| Model | Prompt | Schema | Valid, free | Valid, constrained | Right fields, free "
        "| Right fields, constrained | Valid answers changed |\n" + "|---" * 8 + "|"
    )
    for model in arguments.models:
        with unpad.LLM(model, quant="q8_0", threads=arguments.threads, context=512) as llm:
            report(llm, model.rpartition("/")[2])


if __name__ == "__main__":
    main()
