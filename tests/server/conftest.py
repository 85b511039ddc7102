import pytest

import unpad
from tests.support.chat_models import babbler, thinker
from tests.support.servers import serving


@pytest.fixture(scope="session")
def plain():
    with unpad.LLM(babbler(), threads=1) as llm, serving(llm) as live:
        yield live


@pytest.fixture(scope="session")
def thinking():
    with unpad.LLM(thinker(), threads=1, context=1024) as llm, serving(llm) as live:
        yield live


def published(name):
    with unpad.LLM(name, threads=1, memory="1GiB") as llm, serving(llm) as live:
        yield live


@pytest.fixture(scope="session")
def embedder():
    yield from published("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def reranker():
    yield from published("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def translator():
    yield from published("google-t5/t5-small")
