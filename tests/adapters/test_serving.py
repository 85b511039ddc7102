"""Every call, command and API gets the adapter that it names."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
import transformers

import unpad
from tests.support.adapters import adapt
from tests.support.batch_jobs import read_results, save_byte_model, write_rows
from tests.support.servers import HI, serving
from unpad.cli.app import run

NAMES = [None, "a", "b"]
SHORT = dict(max_new_tokens=16)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`alone` has a model for each name, with only that adapter."""
    base = save_byte_model(tmp_path_factory.mktemp("adapted") / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    folders = {name: adapt(model, seed, strength=2).folder for seed, name in enumerate("ab")}
    alone = {name: unpad.LLM(folders.get(name, base), threads=1) for name in NAMES}
    said = {name: llm.chat(HI, **SHORT).text for name, llm in alone.items()}
    assert len(set(said.values())) == 3
    with unpad.LLM(base, adapters=folders, threads=1) as llm:
        yield SimpleNamespace(base=base, folders=folders, alone=alone, said=said, llm=llm)
    for llm in alone.values():
        llm.close()


@pytest.fixture
def command(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as ending:
            run([*map(str, arguments), "--threads", "1"])
        return ending.value.code, *capsys.readouterr()

    return call


SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
CALLS = {
    "stream": lambda llm, **it: "".join(piece.text for piece in llm.stream(HI, **SHORT, **it)),
    "achat": lambda llm, **it: asyncio.run(llm.achat(HI, **SHORT, **it)).text,
    "schema": lambda llm, **it: (
        llm.chat(HI, json_schema=SCHEMA, logprobs=True, **SHORT, **it).outputs
    ),
    "classify": lambda llm, **it: llm.classify(HI, ["yes", "no"], **it).probabilities,
    "score": lambda llm, **it: llm.score("Hello", **it).tolist(),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_takes_an_adapter(made, call):
    found = [call(made.llm, adapter=name) for name in NAMES]
    assert found == [call(made.alone[name]) for name in NAMES]
    assert found[0] != found[1] != found[2]


def test_each_api_picks_an_adapter_by_model(made):
    with serving(made.llm) as live:
        client, other = live.client, anthropic.Anthropic(base_url=live.url, api_key="-")
        listed = [(it.id, getattr(it, "parent", None)) for it in client.models.list()]
        assert listed == [("tiny", None), ("a", "tiny"), ("b", "tiny")]
        for name, said in made.said.items():
            model, fields = name or "tiny", dict(messages=HI, max_tokens=16)
            chat = client.chat.completions.create(model=model, temperature=0, **fields)
            assert (chat.model, chat.choices[0].message.content) == (model, said)
            response = client.responses.create(
                model=model, input="Hi", max_output_tokens=16, temperature=0
            )
            assert response.output_text == said
            message = other.messages.create(model=model, extra_body={"temperature": 0}, **fields)
            assert message.content[0].text == said
            text = client.completions.create(model=model, prompt="Hi", temperature=0)
            assert text.choices[0].text == made.alone[name].generate("Hi", **SHORT).text
        with pytest.raises(openai.NotFoundError, match="this server has tiny, a, b"):
            live.chat()


def test_a_batch_jobs_rows_name_their_adapters(made, command, tmp_path):
    rows = [{"messages": HI, "adapter": name} for name in [*NAMES, "c"]]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    job = "batch", made.base, data, "--out", out, "--max-new-tokens", 16
    a, b = made.folders.values()
    command(*job, "--adapter", f"a={a}", "--adapter", f"b={b}")
    *results, bad = read_results(out)
    assert [it["text"] for it in results] == [*made.said.values()]
    assert "no adapter named 'c'" in json.dumps(bad)
    status, _, errors = command(*job, "--adapter", f"a={b}", "--adapter", f"b={a}")
    assert status and "--adapter" in errors  # the job cannot go on with other weights


def test_an_openai_batchs_requests_name_theirs_as_model(made, command, tmp_path):
    bodies = [dict(model=it, messages=HI, max_tokens=16, temperature=0) for it in ("base", "a")]
    rows = [dict(custom_id=it["model"], url="/v1/chat/completions", body=it) for it in bodies]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    command("batch", made.base, data, "--out", out, "--adapter", f"a={made.folders['a']}")
    choices = [it["response"]["body"]["choices"][0] for it in read_results(out)]
    assert [it["message"]["content"] for it in choices] == [made.said[None], made.said["a"]]


def test_commands_take_an_adapter_as_a_flag_or_as_the_model(made, command):
    folder, expected = made.folders["a"], made.alone["a"].generate("Hi", **SHORT).token_ids
    for model in (
        [folder],
        [made.base, "--adapter", folder],
        [made.base, "--adapter", f"a={folder}"],
    ):
        _, out, _ = command("generate", *model, "Hi", "--json", "--max-new-tokens", 16)
        assert json.loads(out)["token_ids"] == expected
    sizes = [json.loads(command("plan", it, "--json")[1])["weights"] for it in (made.base, folder)]
    assert sizes[0] < sizes[1] == made.alone["a"].plan.weights
    status, _, errors = command("serve", made.base, "--adapter", f"base={folder}")
    assert status and "a model and an adapter are both named base" in errors
