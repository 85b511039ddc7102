"""schemathesis, on the server's own OpenAPI document."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.servers import HI


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/tokenize", "/detokenize"]
)
def test_no_request_is_a_server_error(thinking, path, mode):
    operation = schemathesis.openapi.from_url(f"{thinking.url}/openapi.json")[path]["POST"]
    # Bodies with many random fields are refused at the first, so each field also goes alone.
    valid = {"messages": HI, "prompt": "a", "tokens": [5], "max_tokens": 2}

    @hypothesis.settings(
        max_examples=6,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def check(case):
        bodies = [case.body]
        if isinstance(case.body, dict):
            alone = [
                valid | {name: value} for name, value in case.body.items() if value is not None
            ]
            bodies = [body | {"max_completion_tokens": 2} for body in (case.body, *alone)]
        for case.body in bodies:
            response = case.call()
            streamed = "event-stream" in response.headers["content-type"][0]
            checks = [not_a_server_error, *[response_schema_conformance] * (not streamed)]
            case.validate_response(response, checks=checks)
            assert not streamed or "server_error" not in response.text

    check()
