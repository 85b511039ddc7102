"""Things that must stay in one place. import-linter checks the direction of imports."""

import re
from pathlib import Path

import pytest

import unpad

PACKAGE = Path(unpad.__file__).parent


def files_with(pattern):
    return [
        path.relative_to(PACKAGE).as_posix()
        for path in sorted(PACKAGE.rglob("*.py"))
        for _ in re.finditer(pattern, path.read_text())
    ]


@pytest.mark.parametrize(
    ("call", "caller"),
    [(r"\.evict\(", "state/manager.py"), (r"backend\.launch\(", "engine/step.py")],
)
def test_one_caller(call, caller):
    assert set(files_with(call)) == {caller}


def test_back_ends_know_nothing_of_mtp():
    native = Path(__file__).parents[1] / "csrc"
    files = [*(PACKAGE / "backends").rglob("*.py"), *native.rglob("*.cpp"), *native.rglob("*.h")]
    assert [path.name for path in files if "mtp" in path.read_text().lower()] == []
