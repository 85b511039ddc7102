"""What mypy tells a user of the public API."""

import inspect
import os
import re
from dataclasses import fields
from pathlib import Path

import pytest
from mypy import api

import unpad
from unpad.config import EngineConfig
from unpad.decoding.options import OPTIONS, GenerationKwargs
from unpad.frontend.prompts import ChatKwargs, ChatSettings
from unpad.options import options_of

PROGRAM = """
from typing import assert_type
import unpad
from unpad import Classification, Piece, Result
from unpad.arrays import Floats

def weather(city: str) -> str: return city
messages = [{"role": "user", "content": "Hi"}]
llm = unpad.LLM("model", quant="Q8_0", memory="6GiB", draft=None)

assert_type(llm.generate("a"), Result)
assert_type(llm.generate([1, 2], temperature=1, stop="x", logit_bias={1: -5}), Result)
assert_type(llm.generate(["a"]), list[Result])
assert_type(llm.generate([[1], [2]]), list[Result])
assert_type(llm.generate(line for line in open("f")), list[Result])
assert_type(llm.chat("Hi", tools=[weather], max_new_tokens=None), Result)
assert_type(llm.chat(messages, json_schema={"type": "object"}), Result)
assert_type(llm.chat(["Hi", "Ho"]), list[Result])
assert_type(llm.chat([messages]), list[Result])
assert_type(next(llm.stream(messages, thinking=False)), Piece)
assert_type(llm.classify("a", ["b"]), Classification)
assert_type(llm.classify([messages], ["b"]), list[Classification])
assert_type(llm.score("a"), Floats)
assert_type(llm.logits(["a"]), list[Floats])

async def main() -> None:
    assert_type(await llm.agenerate("a"), Result)
    assert_type(await llm.achat([messages]), list[Result])
    async for piece in llm.astream("a", max_tokens=1): ...  # error

llm.generate("a", max_tokens=5)  # error
llm.generate("a", temperature="hot")  # error
llm.generate("a", tools=[])  # error
llm.generate(["a"]).text  # error
llm.generate("a").txt  # error
llm.generate(messages)  # error
llm.chat("a", thinking="yes")  # error
llm.stream("a", temprature=1)  # error
llm.classify("a", ["b"], num_beams=2)  # error
unpad.LLM("model", contxt=5)  # error
unpad.LLM("model", quant="q3")  # error
unpad.LLM("model", threads="2")  # error
unpad.LMM  # error
"""


def test_mypy_knows_each_result_and_reports_each_mistake(tmp_path, monkeypatch):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    # Reading the libraries behind the API would take most of the time.
    skipped = "torch tokenizers huggingface_hub pydantic jinja2 llguidance transformers triton"
    sections = "".join(f"[mypy-{name}.*]\nfollow_imports = skip\n" for name in skipped.split())
    (config := tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\n" + sections)
    if "site-packages" not in unpad.__file__:
        monkeypatch.setenv("MYPYPATH", str(Path(unpad.__file__).parents[1]))
    report, *_ = api.run([str(program), f"--config-file={config}", f"--cache-dir={os.devnull}"])
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    marked = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# error")}
    assert found == marked, report


@pytest.mark.parametrize(
    ("declared", "typed", "documented"),
    [
        (OPTIONS, GenerationKwargs.__annotations__, unpad.LLM.generate),
        ([it.name for it in fields(ChatSettings)], ChatKwargs.__annotations__, unpad.LLM.chat),
        (options_of(EngineConfig), [*inspect.signature(unpad.LLM).parameters][1:-1], unpad.LLM),
    ],
)
def test_each_option_is_one_field_one_typed_keyword_and_in_the_help(declared, typed, documented):
    assert sorted(declared) == sorted(typed)
    assert [name for name in declared if not re.search(rf"\b{name}[:,]", documented.__doc__)] == []


def test_the_signatures_defaults_are_the_configs():
    parameters = inspect.signature(unpad.LLM).parameters
    assert all(
        parameters[name].default == getattr(EngineConfig, name) for name in options_of(EngineConfig)
    )


def test_every_public_call_has_an_example():
    calls = [it for name, it in vars(unpad.LLM).items() if name[0] != "_" and callable(it)]
    assert [it.__name__ for it in calls if ">>>" not in it.__doc__] == ["close"]
