import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from tests.support.zoo import tight_memory, tiny


def plan(*arguments):
    command = [sys.executable, "-m", "unpad", "plan", "--threads", "1", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("name", "per_token"), [("llama", 2 * 2 * (16 + 32) * 4), ("mamba", 0)])
def test_the_plan_is_what_a_loaded_model_reports(name, per_token):
    flags = ["--kv-dtype", "float32", "--memory", "200MiB", "--context", 500]
    figures = json.loads(plan(tiny(name).folder, *flags, "--json").stdout)
    with tiny(name).llm(memory="200MiB", context=500) as llm:
        assert asdict(llm.plan).items() <= figures.items()
    assert figures["total"] <= 200 << 20
    assert figures["cache_per_token"] == per_token
    assert (figures["recurrent_state"] > 0) == (name == "mamba")
    assert figures["least_total"] == tight_memory(tiny(name), 500)


def test_the_plan_includes_a_draft_model():
    draft = tiny("mamba").folder
    flags = ["--kv-dtype", "float32", "--memory", "200MiB", "--draft", draft, "--json"]
    figures = json.loads(plan(tiny("llama").folder, *flags).stdout)
    with tiny("llama").llm(memory="200MiB", draft=draft) as llm:
        assert asdict(llm.plan).items() <= figures.items() and figures["recurrent_state"]


def test_the_table_names_the_longest_context_that_fits():
    flags = ["--kv-dtype", "float32", "--memory", tight_memory(tiny("llama"), 320)]
    table = plan(tiny("llama").folder, *flags, "--context", 64).stdout
    assert table.split()[-5:] == ["Longest", "context", "that", "fits", "320"]
    assert "#" * 32 in table
    refused = plan(tiny("llama").folder, *flags, "--context", 999)
    assert refused.returncode == 1 and "context=320 would fit" in refused.stderr
