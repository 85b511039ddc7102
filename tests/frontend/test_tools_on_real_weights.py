import json

import unpad


def get_weather(city: str) -> str:
    """Gives the weather in a city."""


def test_a_small_model_calls_a_tool_with_arguments_that_fit_and_then_answers():
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    model, options = "HuggingFaceTB/SmolLM2-360M-Instruct", dict(tools=[get_weather])
    with unpad.LLM(model, quant="q8_0", threads=1, context=512) as llm:
        reply = llm.chat(messages, max_new_tokens=40, **options)
        [call] = reply.tool_calls
        assert (reply.text, json.loads(call["function"]["arguments"])) == ("", {"city": "Paris"})
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 21 C"})
        reply = llm.chat(messages, max_new_tokens=16, **options)
    assert "21" in reply.text and "<" not in reply.text and not reply.tool_calls
