"""The server on the torch back end, held against the native one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import unpad
from tests.support.batch_jobs import save_byte_model
from tests.support.devices import DEVICES, backend_of

pytest.importorskip("uvicorn")  # a GPU's machine may have no server
from tests.support.servers import HI, serving, until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
REQUESTS = [
    (CHAT, dict(messages=HI, logprobs=True, top_logprobs=2)),
    (CHAT, dict(messages=HI, n=3, temperature=0.9, top_p=0.9, seed=3)),
    (CHAT, dict(messages=HI, num_beams=3, n=2)),
    (CHAT, dict(messages=HI, json_schema=SCHEMA, max_tokens=30)),
    (CHAT, dict(messages=HI, choices=["yes", "no"])),
    (COMPLETIONS, dict(prompt=["a" * 70, "b"], presence_penalty=1)),
    (COMPLETIONS, dict(prompt="Once upon", echo=True, logprobs=0, max_tokens=0)),
]


def nearly(value):
    if isinstance(value, dict):
        return {key: nearly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_requests_get_the_native_answers_and_a_leaving_client_frees_its_pages(
    device, tmp_path
):
    def answers(live):
        def ask(request):
            return live.json(request[0], {"max_tokens": 12} | request[1])[1]["choices"]

        with ThreadPoolExecutor(len(REQUESTS)) as clients:
            return list(clients.map(ask, REQUESTS))

    model, arguments = save_byte_model(tmp_path), dict(threads=1, kv_dtype="float32")
    with unpad.LLM(model, device="cpu", **arguments) as llm, serving(llm) as live:
        expected = answers(live)
    arguments |= dict(backend="torch", device=device, memory="2GiB", bucket_size=16)
    with unpad.LLM(model, **arguments) as llm, serving(llm) as live:
        backend_of(llm).overlaps = True
        leaving = live.send(
            COMPLETIONS, dict(prompt="c", max_tokens=-1, ignore_eos=True, stream=True)
        )
        with leaving.getresponse() as stream:
            assert stream.readline().startswith((b"data: {", b": keep-alive"))
            assert answers(live) == nearly(expected)
        leaving.close()
        until(lambda: not llm.stats.running and not llm.stats.live_bytes)
        again = live.json(COMPLETIONS, dict(prompt="a" * 70, max_tokens=1))[1]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 69
