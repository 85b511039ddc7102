"""A chat model, an embedder and Whisper: in one server, and in a process each."""

import http.client
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.engines import servers
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workloads import overload
from benchmarks.workloads.transcribing import transcripts
from benchmarks.workspace import BenchmarkError, note

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai/whisper-tiny",
)
NAME, MEMORY, TOKENS, TEXTS, CLIPS = "serve-three-models", "1GiB", 256, 256, 5
GAP, RESIDENT = f"{NAME}-gap", f"{NAME}-resident"


@contextmanager
def _posted(port: int, path: str, body: dict | bytes) -> Iterator[http.client.HTTPResponse]:
    form = {"content-type": "multipart/form-data; boundary=unpad-benchmark"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        is_form = isinstance(body, bytes)
        connection.request(
            "POST", path, body if is_form else json.dumps(body), form if is_form else {}
        )
        with connection.getresponse() as response:
            if response.status != 200:
                raise BenchmarkError(f"{path}: status {response.status}: {response.read(300)!r}")
            yield response


def _stream(port: int) -> float:
    """Returns the longest wait for an event."""
    body = {
        "prompt": "Once",
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
    }
    times = [time.perf_counter()]
    with _posted(port, "/v1/completions", body) as response:
        times += (time.perf_counter() for line in response if line.startswith(b"data:"))
    return max(later - earlier for earlier, later in pairwise(times))


def _embed(texts: list[str], port: int) -> None:
    with _posted(port, "/v1/embeddings", {"input": texts, "encoding_format": "base64"}) as response:
        response.read()


def _transcribe(clips: list[str], port: int) -> None:
    head = b'--unpad-benchmark\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    for clip in clips:
        body = head + Path(clip).read_bytes() + b"\r\n--unpad-benchmark--\r\n"
        with _posted(port, "/v1/audio/transcriptions", body) as response:
            response.read()


@contextmanager
def serving(setup: Setup, *, shared: bool = True, at_once: bool = True) -> Iterator[Sampler]:
    """Yields the time until a stream, a batch of embeddings and some transcripts have all ended."""
    assert setup.clips
    spoken = transcripts(setup.clips)
    texts = [f"{n}. {text}" for n in range(TEXTS // len(spoken)) for text in spoken.values()]
    jobs = _stream, partial(_embed, texts), partial(_transcribe, [*spoken][:CLIPS])
    beside: dict[str, list[float]] = {GAP: [], RESIDENT: []}
    command = [sys.executable, "-m", "unpad", "serve", "--draft", "none", "--memory", MEMORY]
    with ExitStack() as stack, ThreadPoolExecutor(len(jobs) if at_once else 1) as clients:
        ports = [
            stack.enter_context(servers.listening([*command, *it], setup.threads, chats=False))
            for it in ([MODELS] if shared else zip(MODELS))
        ]

        def timed(index: int) -> tuple[float, float | None]:
            start = time.perf_counter()
            result = jobs[index](ports[index % len(ports)])
            return time.perf_counter() - start, result

        def sample() -> float:
            start = time.perf_counter()
            times, (gap, _, _) = zip(*clients.map(timed, range(len(jobs))), strict=True)
            seconds = time.perf_counter() - start
            resident = sum(overload.metrics(it)["process_resident_memory_bytes"] for it in ports)
            beside[GAP].append(1000 * gap)
            beside[RESIDENT].append(resident / 2**20)
            note("  stream {:.2f} s, embeddings {:.2f} s, transcripts {:.2f} s".format(*times))
            return seconds

        _embed(texts[:1], ports[1 % len(ports)])
        _transcribe([*spoken][:1], ports[-1])
        yield Sampler(sample, beside=beside)


_PEERS = {
    "one after another": partial(serving, at_once=False),
    "three processes": partial(serving, shared=False),
}


def _lower(name: str, unit: str, target: Target, *beside: Workload) -> Workload:
    return Workload(
        name, unit, serving, _PEERS, (target,), lower_is_better=True, needs="clips", beside=beside
    )


WORKLOADS = [
    _lower(
        NAME,
        "s",
        Target("ratio", 1.05, at_most=True, peer="one after another"),
        _lower(GAP, "ms", Target("value", 250, at_most=True)),
        _lower(RESIDENT, "MiB", Target("value", 1024, at_most=True)),
    )
]
