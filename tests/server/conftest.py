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
