"""From a conversation with pictures to its prompt, and to answers."""

import asyncio
import base64
import io
import json
import shutil
from dataclasses import replace

import openai
import pytest

import unpad
from tests.support.servers import serving
from tests.support.vision_zoo import TEMPLATE, asking, picture, seeing
from unpad.checkpoint import open_checkpoint
from unpad.errors import ContextLengthError
from unpad.frontend.prompts import ChatSettings
from unpad.text import load_tokenizer

WIDE, TALL = picture(90, 30), picture(20, 70)
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text | trim }}"
    "{% elif part.type == 'image' %}<image>{% endif %}{% endfor %}\n{% endfor %}assistant:"
)
USERS_ONLY = TEMPLATE.replace("IMAGE", "{{ '<image>' if m.role == 'user' }}")


@pytest.fixture(scope="module")
def llm():
    with seeing().llm() as llm:
        yield llm


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def said(role, *parts, **more):
    return {**asking(*parts)[0], "role": role, **more}


def with_part(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def tokenized(llm, messages, template=None, **settings):
    inputs = llm._client.inputs
    if template:
        tokenizer = load_tokenizer(open_checkpoint(seeing().folder), template)
        inputs = replace(inputs, tokenizer=tokenizer)
    return inputs.tokenize(ChatSettings(**settings).apply_to(messages))


@pytest.mark.parametrize(
    "messages",
    [
        asking(WIDE, "What?"),
        asking("This", WIDE, " or ", "\n", TALL, TALL),
        asking(picture(1, 1)),
        [
            said("system", "Be brief.", TALL),
            said("user", WIDE),
            said("assistant", "A"),
            *asking("B"),
        ],
    ],
)
def test_the_ids_are_those_of_transformers_processor(llm, messages):
    assert tokenized(llm, messages).ids == seeing().inputs(messages)["input_ids"][0].tolist()


@pytest.mark.parametrize("parts", [("Hi",), (WIDE, " Hi "), ("", WIDE), ("a ", " b", TALL)])
def test_a_template_that_takes_only_lists_of_parts(llm, parts):
    text = seeing().tokenizer.apply_chat_template(
        asking(*parts), chat_template=PARTS_ONLY, tokenize=False
    )
    expected = seeing().process(text, [it for it in parts if not isinstance(it, str)])
    given = [{"role": "user", "content": "Hi"}] if parts == ("Hi",) else asking(*parts)
    assert tokenized(llm, given, PARTS_ONLY).ids == expected["input_ids"][0].tolist()
    tokenizer = load_tokenizer(open_checkpoint(seeing().folder), PARTS_ONLY)
    assert tokenizer.render_chat(given) == text


def test_pictures_take_the_processors_template_and_text_the_tokenizers(tmp_path):
    folder = shutil.copytree(seeing().folder, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = "Text: {{ messages[0].content }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with unpad.LLM(folder, threads=1) as llm:
        assert llm.tokenizer.decode(tokenized(llm, asking("Hi")).ids) == "Text: Hi"
        assert llm.tokenizer.decode(tokenized(llm, asking(WIDE)).ids).startswith("user:<fake")


def test_every_spelling_of_an_image_part(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(WIDE))
    url = data_url(WIDE)
    parts = [
        *({"type": "image", "image": it} for it in (WIDE, path, str(path), png(WIDE), url)),
        *({"type": "image", key: str(path)} for key in ("url", "path")),
        {"type": "image", "base64": url.partition(",")[2], "text": None},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "image_url", "image_url": str(path)},
        {"type": "input_image", "image_url": url},
    ]
    prompts = [tokenized(llm, with_part(part)) for part in parts]
    assert len({(tuple(it.ids), it.images[0].picture.digest) for it in prompts}) == 1


def test_a_typed_placeholder_is_text_and_moves_no_picture(llm):
    tool = {"name": "f", "description": "Takes <image>", "parameters": {"type": "object"}}
    for parts in (["an <image> tag"], ["<image><image>", WIDE, "<im", "age> <image>", TALL]):
        prompt = tokenized(llm, asking(*parts), tools=[{"type": "function", "function": tool}])
        text, image_id = llm.tokenizer.decode(prompt.ids), llm.tokenizer.encode("<image>")[0]
        rows = [at for at, token in enumerate(prompt.ids) if token == image_id]
        assert rows == [at for image in prompt.images for at in image.rows]
        assert [it.picture.size for it in prompt.images] == [it.size for it in parts[1::3]]
        assert parts[0] in text and "Takes <image>" in text and "Mark" not in text


@pytest.mark.parametrize("template", [None, USERS_ONLY])
def test_pictures_follow_tool_results_that_change_places(llm, template):
    calls = [{"id": it, "function": {"name": "shot", "arguments": "{}"}} for it in "ab"]
    results = said("tool", TALL, tool_call_id="b"), said("tool", "Done", WIDE, tool_call_id="a")
    messages = [*asking("Look"), {"role": "assistant", "tool_calls": calls}, *results]
    prompt = tokenized(llm, messages, template)
    assert [it.picture.size for it in prompt.images] == [WIDE.size, TALL.size]


@pytest.mark.parametrize(
    ("messages", "template", "words"),
    [
        ([said("system", "A", WIDE), *asking("B")], USERS_ONLY, "none in system messages"),
        (asking(WIDE), "{{ messages[0].content }}", "<image> 0 times"),
        (asking(*[WIDE] * 129), None, "129 pictures; the limit is 128"),
        (with_part({"type": "image"}), None, "message 0 has an image part with no picture"),
        (asking(WIDE, b"text"), None, r"picture 2 \(in message 0\) is not a JPEG"),
        (with_part({"type": "input_audio", "input_audio": {}}), None, "takes no audio"),
        (with_part({"type": "audio", "audio": b"RIFF"}), None, "takes no audio"),
        (with_part({"type": "video", "video": [WIDE]}), None, "takes no video"),
    ],
)
def test_refusals(llm, messages, template, words):
    with pytest.raises(unpad.UnpadError, match=words):
        tokenized(llm, messages, template)


def test_a_picture_that_cannot_fit_is_not_decoded():
    with seeing().llm(context=32) as llm, pytest.raises(ContextLengthError, match="40 tok"):
        llm.chat(asking(png(picture(64, 64))[:100]))


def test_every_call_sees_the_picture(llm):
    messages, other = asking(WIDE, "What?"), asking(picture(90, 30, seed=1), "What?")
    expected = seeing().answer(messages)[0]
    result = llm.chat(messages, max_new_tokens=8)
    assert result.token_ids == expected
    assert result.usage.prompt_tokens == seeing().inputs(messages)["input_ids"].shape[1]
    assert asyncio.run(llm.achat(messages, max_new_tokens=8)).token_ids == expected
    assert [n for it in llm.stream(messages, max_new_tokens=8) for n in it.token_ids] == expected

    async def streamed():
        return [n async for it in llm.astream(messages, max_new_tokens=8) for n in it.token_ids]

    assert asyncio.run(streamed()) == expected
    beams = dict(num_beams=3, max_new_tokens=5)
    best = seeing().model.generate(**seeing().inputs(messages), **beams)[0, -5:].tolist()
    assert llm.chat(messages, **beams).token_ids == best
    assert llm.chat(messages, json_schema={"enum": [1, 2]}).parsed in (1, 2)
    first, second = llm.classify([messages, other], ["a", "b"])
    assert first.probabilities != second.probabilities
    assert first.probabilities == llm.classify(messages, ["a", "b"]).probabilities


def test_labels_get_the_space_that_the_template_puts_before_an_answer(llm):
    """As SmolVLM's, whose prompt ends with "Assistant:"."""
    messages = asking(WIDE, "What?")

    def scores(model, labels, messages=messages):
        result = model.classify(messages, labels)
        assert list(result.probabilities) == labels and result.label in labels
        return list(result.probabilities.values())

    with seeing().llm(chat_template=PARTS_ONLY) as spacing:
        assert scores(spacing, ["a", "b"]) == scores(spacing, [" a", " b"])
        assert len(set(scores(spacing, ["a", " a"]))) == 2
        text = asking("What?")
        assert scores(spacing, ["a", "b"], text) != scores(spacing, [" a", " b"], text)
    assert scores(llm, ["a", "b"]) != scores(llm, [" a", " b"])


def test_the_server_takes_pictures_only_inside_the_request(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(WIDE))
    expected = llm.chat(asking(WIDE, "What?"), max_new_tokens=8)
    with serving(llm) as live:
        inline = with_part({"type": "image_url", "image_url": {"url": data_url(WIDE)}})
        answer = live.chat(inline, max_tokens=8, temperature=0)
        assert answer.choices[0].message.content == expected.text
        assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
        assert (
            live.json("/tokenize", {"messages": inline})[1]["count"] == answer.usage.prompt_tokens
        )
        for place in (str(path), path.as_uri(), f"{live.url}/health"):
            parts = [{"type": "image", key: place} for key in ("image", "url", "path", "image_url")]
            for part in (*parts, {"type": "image_url", "image_url": {"url": place}}):
                with pytest.raises(openai.BadRequestError, match="opens no path"):
                    live.chat(with_part(part))
                assert live.json("/tokenize", {"messages": with_part(part)})[0] == 400


def test_a_file_that_changes_before_its_turn_fails_only_its_own_call(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(picture(50, 50, seed=7)))
    pieces = llm.stream(asking(path), max_new_tokens=2)
    path.write_bytes(png(TALL))
    with pytest.raises(unpad.UnpadError, match="changed"):
        list(pieces)
    assert llm.chat(asking(path), max_new_tokens=8).token_ids == seeing().answer(asking(TALL))[0]
