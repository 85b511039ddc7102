"""For each family's template, what is trained is what a chat would have parsed."""

import json
from types import SimpleNamespace

import pytest

from tests.support.chat_families import ARGUMENTS, FAMILIES
from tests.support.chat_models import WEATHER
from unpad.frontend.prompts import Chat, ChatSettings
from unpad.text.detokenizer import ChannelDetokenizer, Detokenizer
from unpad.training.conversations import Conversation
from unpad.training.loss_mask import ChatEncoder


@pytest.mark.parametrize("name", FAMILIES)
def test_the_targets_follow_chats_prompt_and_parse_back(name):
    family = FAMILIES[name]
    inputs, thought = family.inputs(), "Hm." * family.reasons
    tokenizer, said = inputs.tokenizer, {"role": "assistant", "reasoning_content": thought or None}
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    ask, result = {"role": "user", "content": "Hi"}, {"role": "tool", "content": "Wet"}
    answer = said | {"content": "Rain."}
    chat = [ask, said | {"content": "Wait.", "tool_calls": [call]}, result, answer, ask, answer]

    parts, turns = SimpleNamespace(warnings=set(), unused_keys=set()), []
    stops = [tokenizer.encode(it)[0] for it in family.ends]
    encoder = ChatEncoder(tokenizer, tokenizer.eos_token_id, stops)
    for ids, mask in encoder.encode(Conversation(chat, [WEATHER], {}), parts):
        edges = [at for at, it in enumerate([*mask, False]) if at and it != mask[at - 1]]
        turns += [(ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    assert not parts.warnings and len(turns) == 3
    for at in (1, 3, 5):
        prompt = inputs.tokenize(Chat(chat[:at], ChatSettings(tools=[WEATHER], thinking=True)))
        [*targets, end], reply = next(b for a, b in turns if a == prompt.ids), prompt.reply
        assert (family.call if at == 1 else family.answer).endswith(tokenizer.special[end])
        given = tokenizer, prompt.ids, (), reply.markers
        decoder = (
            ChannelDetokenizer(*given, reply.channels) if reply.channels else Detokenizer(*given)
        )
        parsed = reply.parser().push("".join(map(decoder.push, targets)), last=True)
        assert (parsed.reasoning, parsed.text) == (thought, chat[at]["content"])
        arguments = [json.loads(it["function"]["arguments"]) for it in parsed.tool_calls]
        assert arguments == [ARGUMENTS] * (at == 1)


def test_the_next_speakers_tag_ends_an_answer_only_if_generation_stops_at_it():
    tokenizer = FAMILIES["glm"].tokenizer()
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Rain."}]
    parts, eos = SimpleNamespace(warnings=set(), unused_keys=set()), tokenizer.eos_token_id
    [(ids, mask)] = ChatEncoder(tokenizer, eos, [eos]).encode(Conversation(chat, None, {}), parts)
    assert (ids[-1], mask[-1]) == (eos, True)
