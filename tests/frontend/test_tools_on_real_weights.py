import json

import unpad


def get_weather(city: str) -> str:
    """Gives the weather in a city."""


def test_a_small_model_calls_a_tool_with_arguments_that_fit():
    with unpad.LLM(
        "HuggingFaceTB/SmolLM2-360M-Instruct", quant="q8_0", threads=1, context=512
    ) as llm:
        reply = llm.chat("What is the weather in Paris?", tools=[get_weather], max_new_tokens=40)
    [call] = reply.tool_calls
    assert (reply.text, json.loads(call["function"]["arguments"])) == ("", {"city": "Paris"})
