"""The manual's commands parse, its code compiles and its links lead somewhere."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import typer

from unpad.cli.app import COMMANDS, build_app

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / folder / "README.md" for folder in ("", "benchmarks", "examples")] + MANUAL
PACKAGE_FILE = r"`((?!src|tests|examples|benchmarks|tools)[a-z_]+/[a-z_/0-9]+\.py)`"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def commands():
    return typer.main.get_command(build_app(list(COMMANDS))).commands


@each_page
def test_commands_parse_and_code_compiles(page, commands):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if found := re.search(r"(?:^|-m )unpad (\w+) ([^<>|&]*)", line):
            commands[found[1]].make_context(found[1], shlex.split(found[2], comments=True))
    for code in blocks(page, "python"):
        compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@each_page
def test_links_and_named_files_exist(page):
    text = page.read_text()
    linked = [page.parent / name for name in re.findall(r"\]\((?!http)([^)#]+)[#)]", text)]
    named = re.findall(r"\b(?:src|csrc|tests|examples|benchmarks)/[a-z_/0-9]+\.\w+", text)
    # The contributors' pages name Python files from the package's root.
    linked += [ROOT / "src/unpad" / name for name in re.findall(PACKAGE_FILE, text)]
    assert [path for path in (*linked, *(ROOT / name for name in named)) if not path.exists()] == []


@each_page
def test_links_to_sections_name_a_heading(page):
    for name, section in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        text = (page.parent / name if name else page).read_text().lower()
        headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
        assert section in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings], name


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []
