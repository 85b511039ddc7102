"""Replies in channels, from tokens to their parts, and the constraints on them."""

import json
import random
import re
from collections import Counter

import jsonschema
import pytest

from tests.support.chat_families import ARGUMENTS, FAMILIES
from tests.support.chat_models import CLOCK, WEATHER
from unpad.decoding.options import resolve_options
from unpad.decoding.output_processor import OutputProcessor
from unpad.errors import OptionError
from unpad.frontend.constraints import Constraints
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.frontend.replies import parsed_output

HI = [{"role": "user", "content": "Hi"}]
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
STRICT = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
OSLO = json.dumps(ARGUMENTS)


class Request:
    def __init__(self, name="gpt-oss", messages=HI, **given):
        self.inputs = inputs = FAMILIES[name].inputs()
        self.tokenizer = inputs.tokenizer
        self.prompt, _, self.reply = inputs.render(Chat(messages, ChatSettings.take_from(given)))
        defaults = {"eos_token_id": [self.tokenizer.eos_token_id]}
        self.options = options = resolve_options(given, defaults, inputs.vocab_size)
        constraints = Constraints(inputs)
        answer = constraints.grammar(options) if options.json_schema or options.regex else None
        self.constraint = constraints.for_reply(self.reply, options, answer)

    def ids(self, text):
        """Text in «» is spelled out, and has no tags."""
        parts = enumerate(re.split("[«»]", text))
        texts = [it for at, part in parts for it in (part if at % 2 else [part])]
        return [token for ids in self.tokenizer.encode_plain(texts) for token in ids]

    def generate(self, choose, limit):
        """The output, which must parse alike whole and token by token."""
        processor = OutputProcessor(
            [5], self.options, limit, self.tokenizer, self.constraint, self.reply
        )
        output, parser, deltas = processor.begin(with_text=False), self.reply.parser(), []
        while not output.finish_reason:
            text, end = processor.append(output, choose(output), None, None), output.finish_reason
            deltas.append(parser.push(text, last=bool(end), cut_short=end == "length"))
        whole = parsed_output(processor.result(output), self.reply)
        assert whole.text == "".join(it.text for it in deltas)
        assert (whole.reasoning or "") == "".join(it.reasoning for it in deltas)
        streamed = (call["function"]["arguments"] for it in deltas for call in it.tool_calls)
        assert "".join(streamed) == "".join(it["function"]["arguments"] for it in whole.tool_calls)
        json.dumps([whole.text, whole.reasoning, whole.tool_calls], ensure_ascii=False).encode()
        return whole

    def parse(self, text):
        ids = [*self.ids(text), self.tokenizer.eos_token_id]
        whole = self.generate(lambda output: ids[len(output.token_ids)], len(ids))
        calls = [tuple(call["function"].values()) for call in whole.tool_calls]
        return whole.reasoning or "", whole.text, calls

    def accepts(self, text):
        state = self.constraint
        for token in [*self.ids(text), self.tokenizer.eos_token_id]:
            if token not in state.allowed():
                return False
            state = state.after(token)
        return True


@pytest.fixture(scope="module")
def harmony():
    return Request(tools=[WEATHER, CLOCK])


@pytest.mark.parametrize("form", ["", " json", " <|constrain|>json", "<|constrain|>json"])
@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary",
        "<|channel|>commentary to=functions.weather",
        "<|channel|>analysis to=functions.weather",
        "<|channel|>commentary to=functions.weather<|channel|>commentary",
    ],
)
def test_a_recipient_in_either_position_is_a_call(harmony, header, form):
    reply = f"{THOUGHT}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{header}{form}<|message|>{OSLO}<|call|>more"
    assert harmony.parse(reply) == ("Hm.", "Wait.", [("weather", OSLO)])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{FINAL} Yes\n", ("", " Yes\n", [])),
        (f"{THOUGHT}a{NEXT}{THOUGHT}{NEXT}{THOUGHT}b\n{NEXT}{FINAL}c", ("a\n\nb", "c", [])),
        (f"{PREAMBLE}a{NEXT}{FINAL}b", ("", "a\n\nb", [])),
        (f"{FINAL}a{NEXT}{FINAL}b", ("", "a", [])),
        (f"{THOUGHT}a<|end|><|start|>user<|message|>b{NEXT}{FINAL}c", ("a", "", [])),
        (f"{THOUGHT}«{NEXT}{FINAL}»{NEXT}{FINAL}«<|call|>»", (NEXT + FINAL, "<|call|>", [])),
        (f"<|channel|>commentary to=assistant{THOUGHT}a{FINAL}b", ("a", "b", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("<|channel|>finalYes, sure", ("", "Yes, sure", [])),
        (" today, with no header", ("", " today, with no header", [])),
        (" to=functions.clock<|channel|>commentary<|message|>", ("", "", [("clock", "{}")])),
        (" to=functions.clock json{'a': 1,}<|call|>", ("", "", [("clock", '{"a": 1}')])),
        (" to=python<|channel|>analysis code<|message|>1+1", ("", "", [("python", "1+1")])),
    ],
)
def test_harmonys_replies(harmony, reply, expected):
    assert harmony.parse(reply) == expected


def test_without_tools_a_call_is_reasoning():
    assert Request().parse(" to=python<|channel|>analysis<|message|>1+1") == ("1+1", "", [])


def test_muse_may_speak_and_then_make_several_calls():
    call = FAMILIES["muse"].call.partition("<|start|>assistant")[2].removesuffix("<|eot|>")
    reply = "<|eom|><|start|>assistant".join([" to=user<|message|>Wait.", call, call])
    for tools in ([WEATHER], [STRICT]):
        assert Request("muse", tools=tools).parse(reply) == ("", "Wait.", [("weather", OSLO)] * 2)
    assert Request("muse", tools=[STRICT]).accepts(reply)
    single = Request("muse", tools=[STRICT], parallel_tool_calls=False)
    assert not single.accepts(reply) and single.accepts(call)


@pytest.mark.parametrize("name", ["gpt-oss", "muse"])
def test_any_tokens_parse_alike_whole_and_streamed(name):
    request, rng, found = Request(name, tools=[WEATHER], stop="!"), random.Random(0), Counter()
    fragments = [
        *("<|start|>", "<|message|>", "<|message|>", "<|end|>", "<|eom|>", "<|channel|>", "final"),
        *("<|constrain|>", "analysis", "commentary", "assistant", "user", " to=self", " to=user"),
        *(" to=functions.weather", '<a:invoke name="f">', '{"a": "', "«<|end|>»", *' \n!"}ż'),
    ]
    for _ in range(600):
        ids = request.ids("".join(rng.choices(fragments, k=12)))
        ids[rng.randrange(len(ids))] = rng.choice([request.tokenizer.eos_token_id, 200])
        output = request.generate(lambda it, ids=ids: ids[len(it.token_ids)], len(ids))
        found.update(it for it in ("reasoning", "text", "tool_calls") if getattr(output, it))
    assert len(found) == 3, found


def test_a_strict_call_is_held_to_its_schema_and_text_stays_free():
    accepts = Request(tools=[STRICT]).accepts
    assert accepts(f"{THOUGHT}Hm.{NEXT}{FINAL}to=functions.x {{") and not accepts(f"{THOUGHT}Hm.")
    for header in (
        " to=functions.weather<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
    ):
        for before in ("", f"{THOUGHT}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}"):
            assert accepts(before + header + OSLO)
            assert not accepts(before + header + OSLO.replace("Oslo", "Rome"))
            assert not accepts(before + header.replace("weather", "other") + OSLO)


@pytest.mark.parametrize("name", ["gpt-oss", "muse"])
@pytest.mark.parametrize("required", [False, True])
def test_any_path_through_the_constraint_gives_a_valid_reply(name, required):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    schema["additionalProperties"] = False
    choice = "required" if required else "auto"
    request = Request(name, tools=[WEATHER], tool_choice=choice, json_schema=schema)
    rng, kinds = random.Random(0), set()

    def choose(output):
        allowed = output.constraint.allowed().tolist()
        tags = [it for it in allowed if it in request.tokenizer.special]
        return rng.choice(tags if tags and rng.random() < 0.5 else allowed)

    for _ in range(30):
        output = request.generate(choose, 5000)
        assert output.finish_reason == "stop" and bool(output.text) != bool(output.tool_calls)
        for call in output.tool_calls:
            arguments = json.loads(call["function"]["arguments"])
            jsonschema.validate(arguments, WEATHER["function"]["parameters"])
        if output.text:
            jsonschema.validate(json.loads(output.text), schema)
        kinds.add(bool(output.tool_calls))
    assert kinds == {True, required}


def test_a_continued_answer_is_text_from_its_first_token():
    messages = [*HI, {"role": "assistant", "content": "Dear"}]
    request = Request(messages=messages, continue_final_message=True, regex=" to=Ann")
    assert request.accepts(" to=Ann") and request.parse(" to=Ann") == ("", " to=Ann", [])


def test_a_call_cannot_be_required_after_a_continued_answer_that_ends_the_turn():
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    given = dict(continue_final_message=True, tools=[WEATHER], tool_choice="required")
    assert Request("muse", messages, **given).constraint
    with pytest.raises(OptionError, match="nothing follows an answer"):
        Request("gpt-oss", messages, **given)


def test_thinking_is_turned_off_in_the_prompt():
    request = Request(thinking=False)
    assert "Effort: low" in request.prompt and request.prompt.endswith(FINAL)
    assert request.parse("Yes") == ("", "Yes", [])
    assert Request(thinking=False, tools=[CLOCK]).prompt.endswith(THOUGHT + NEXT)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt-oss", "low low medium high high"), ("muse", "low low medium high xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_model_knows(name, expected):
    efforts = ["minimal", "low", "medium", "high", "max"]
    prompts = (
        Request(name, chat_template_kwargs={"reasoning_effort": it}).prompt for it in efforts
    )
    assert [re.search(r"Effort: (\w+)", it)[1] for it in prompts] == expected.split()


def test_a_tool_loop_keeps_its_reasoning_and_its_preamble():
    calls = [{"function": {"name": "clock", "arguments": "{}"}}] * 2
    called = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls}
    loop = [*HI, called, *[{"role": "tool", "content": "Noon"}] * 2]
    call = " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>"
    prompt = Request(messages=loop, tools=[CLOCK]).prompt
    assert f"Hi{NEXT}{THOUGHT}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{call}" in prompt
    assert (prompt.count(call), prompt.count("Wait."), prompt.count("Noon")) == (2, 1, 2)
    answered = [*loop, {"role": "assistant", "content": "Noon."}, *HI]
    assert f"Hi{NEXT}{PREAMBLE}Wait.{NEXT}{call}" in Request(messages=answered).prompt


def test_a_number_as_the_default_of_a_choice_reaches_harmonys_own_list_of_tools():
    parameters = {"properties": {"n": {"enum": [1, 2], "default": 1}}}
    prompt = Request(tools=[{"function": {"name": "f", "parameters": parameters}}]).prompt
    assert "f or 1<|end|>" in prompt
