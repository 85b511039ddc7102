"""Whatever Python passes to the native module, it gets a result or an error."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import native_fuzz
from unpad import _native

CASES = 4000


def fuzz(first_seed, cases):
    finished = subprocess.run(
        [sys.executable, "-m", native_fuzz.__name__, str(first_seed), str(cases)],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return json.loads(finished.stdout)


def test_damaged_calls_never_crash_or_hang():
    for kind, outcomes in fuzz(0, CASES).items():
        assert min(outcomes["ran"], outcomes["refused"]) > CASES / 100, kind


def test_a_value_that_lies_over_the_experts_indices_is_refused():
    with pytest.raises(ValueError, match="overlaps an instruction's private buffer"):
        native_fuzz.experts(native_fuzz.Case(453))


def test_every_instruction_is_fuzzed():
    source = Path(native_fuzz.__file__).read_text()
    methods = [name for name in dir(_native.Program) if name.startswith(("add_", "set_"))]
    assert [name for name in methods if f"program.{name}" not in source] == []
