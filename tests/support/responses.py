"""/v1/responses through the `openai` client, with everything checked against the client's types."""

import json

import openai.types.responses as types
import pydantic

_EVENT = pydantic.TypeAdapter(types.ResponseStreamEvent)
_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}


def create(live, input="Hi", **fields):
    raw = live.client.responses.with_raw_response.create(model="any", input=input, **fields)
    return types.Response.model_validate_json(raw.http_response.text, strict=True)


def events_of(text):
    """A stream's events as JSON, once their names, numbers and types are checked."""
    events = []
    for number, lines in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = lines.split("\n")
        data = data.removeprefix("data: ")
        _EVENT.validate_json(data, strict=True)
        events.append(event := json.loads(data))
        assert (f"event: {event['type']}", event["sequence_number"]) == (name, number)
    return events


def streamed(live, input="Hi", **fields):
    """The last event's response, once the events before it are shown to build just that."""
    reply = live.fetch("/v1/responses", {"input": input, "stream": True, **fields})
    assert reply.status == 200, reply.text
    first, *middle, last = events_of(reply.text)
    assert first["type"] == "response.created" and first["response"]["output"] == []
    assert last["type"] == f"response.{last['response']['status']}"
    items, item, text = [], None, ""
    for event in middle:
        kind = event["type"].removeprefix("response.")
        assert event.get("output_index", len(items)) == len(items)
        if kind == "output_item.added":
            assert item is None and text_of(event["item"]) == ""
            item, text = event["item"], ""
        elif kind == "output_item.done":
            assert (event["item"]["id"], text_of(event["item"])) == (item["id"], text)
            items, item = [*items, event["item"]], None
        elif kind != "in_progress":
            assert event["item_id"] == item["id"]
            text += event.get("delta", "")
            said = event.get("part", event).get(_TEXT_KEYS.get(item["type"], "text"), text)
            assert said == text
    assert item is None and items == last["response"]["output"]
    return types.Response.model_validate(last["response"])


def text_of(item):
    if key := _TEXT_KEYS.get(item["type"]):
        return item[key]
    return "".join(part["text"] for part in item.get("content", ()))


def summary(response):
    """Each output item's type, with its name if it has one, and its text."""
    items = [it.to_dict() for it in response.output]
    return [(it["type"], *filter(None, [it.get("name")]), text_of(it)) for it in items]
