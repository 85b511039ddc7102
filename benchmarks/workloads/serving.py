"""`unpad serve`: concurrent streams against llama-server, start-up, overload and a soak."""

import json
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count

import unpad
from benchmarks.engines import servers
from benchmarks.models import gguf_file
from benchmarks.tuning import best_settings
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workloads import overload
from benchmarks.workspace import BenchmarkError, note

MODEL, STREAMS, TOKENS, CLIENTS = "135m-q8_0", 16, 128, 200
FIRST_TOKEN = f"serve-first-token-{MODEL}"
MEMORY, ADDRESS_SPACE = "1GiB", 4 << 30  # of a capped server
PEER_SETTINGS = (
    "-fa on",
    "-fa off",
    "-fa on -kvu",
    "-fa on -ub 128",
    "-fa on -bs",
    "-fa on -bs -ub 128",
)


def _chats(setup: Setup) -> list[list[dict[str, str]]]:
    if not setup.chats:
        raise BenchmarkError("this workload needs --chats FILE, MT-Bench's question.jsonl")
    rows = map(json.loads, setup.chats.read_text().splitlines())
    return [[{"role": "user", "content": row["turns"][0]}] for row in rows]


def _rounds(setup: Setup) -> Iterator[list]:
    """Other prompts each time, so that no prefix cache has seen them; the same for everyone."""
    chats = _chats(setup)
    for lap in count():
        mark = f"({lap}) " if lap else ""  # the file has questions for five rounds
        for turn in range(5):
            asked = chats[turn::5][:STREAMS]
            yield [[{"role": "user", "content": mark + chat[0]["content"]}] for chat in asked]


@contextmanager
def _server(
    setup: Setup, peer_flags: str | None = None, drafts: bool = True, capped: bool = False
) -> Iterator[int]:
    """Yields the port of our server or, given its flags, of llama-server."""
    model = gguf_file(setup.workspace, MODEL)
    command = [
        sys.executable,
        "-m",
        "unpad",
        "serve",
        model,
        *(() if drafts else ("--draft", "none")),
        *(("--memory", MEMORY) if capped else ()),
    ]
    if peer_flags is not None:
        command = [setup.workspace.llama_cpp_tool("llama-server"), "-m", model, "-np", STREAMS]
        command += ["-c", STREAMS * 768, "--cache-ram", 0, *peer_flags.split()]
    with servers.listening(command, setup.threads, ADDRESS_SPACE * capped) as port:
        yield port


@contextmanager
def streams(setup: Setup, peer_flags: str | None = None) -> Iterator[Sampler]:
    rounds = _rounds(setup)
    slowest_firsts: list[float] = []
    # With EOS ignored, greedy text repeats itself, which would flatter drafts.
    with _server(setup, peer_flags, drafts=False) as port, ThreadPoolExecutor(STREAMS) as clients:
        ask = partial(servers.ask, port, max_tokens=TOKENS, ignore_eos=True, temperature=0)

        def sample() -> float:
            start = time.perf_counter()
            _, firsts, usages = zip(*clients.map(ask, next(rounds)), strict=True)
            tokens = [usage["completion_tokens"] for usage in usages]
            rate = sum(tokens) / (time.perf_counter() - start)
            if set(tokens) != {TOKENS}:
                raise BenchmarkError(f"streams of {TOKENS} tokens had {tokens}")
            slowest_firsts.append(max(firsts))  # the 99th percentile of 16, by nearest rank
            note(f"  {rate:.0f} tokens/s, slowest first token in {max(firsts):.2f} s")
            return rate

        yield Sampler(sample, peer_flags or "", {FIRST_TOKEN: slowest_firsts})


@contextmanager
def llama_server(setup: Setup) -> Iterator[Sampler]:
    def trial(flags: str) -> float:
        with streams(setup, flags) as sampler:
            return sampler.sample()

    built = setup.workspace.llama_cpp_tool("llama-server").stat().st_mtime
    key = f"llama-server built at {built:.0f}; {MODEL}, {STREAMS} streams of {TOKENS}"
    with (
        best_settings(
            key, PEER_SETTINGS, lambda flags: nullcontext(partial(trial, flags)), setup
        ) as best,
        streams(setup, best.settings) as sampler,  # a new server, whose cache has seen nothing
    ):
        yield sampler


@contextmanager
def in_process(setup: Setup) -> Iterator[Sampler]:
    rounds = _rounds(setup)
    with unpad.LLM(gguf_file(setup.workspace, MODEL), threads=setup.threads, draft=None) as llm:
        llm.chat([{"role": "user", "content": "Hi"}], max_new_tokens=1)

        def sample() -> float:
            start = time.perf_counter()
            results = llm.chat(next(rounds), max_new_tokens=TOKENS, ignore_eos=True, temperature=0)
            return sum(r.usage.completion_tokens for r in results) / (time.perf_counter() - start)

        yield Sampler(sample)


@contextmanager
def launch(setup: Setup) -> Iterator[Sampler]:
    def sample() -> float:
        start = time.perf_counter()
        with _server(setup):
            return time.perf_counter() - start

    sample()  # fills the system's file cache and Python's bytecode cache
    yield Sampler(sample)


@contextmanager
def beside(setup: Setup) -> Iterator[Sampler]:
    """Yields the slowest answer of 16 tokens to a short chat, beside each large request in turn."""
    numbers = count()

    def small() -> None:
        chat = [{"role": "user", "content": f"Name {next(numbers)} rivers."}]
        servers.ask(port, chat, max_tokens=16, ignore_eos=True)

    def sample() -> float:
        slowest = 0.0
        for case in overload.CASES:
            seconds = overload.slowest_beside(port, case, small, seconds=3)
            resident = overload.metrics(port)["process_resident_memory_bytes"] / 2**20
            note(f"  {seconds:.2f} s beside {case.name}; {resident:.0f} MiB resident")
            slowest = max(slowest, seconds)
        return slowest

    with _server(setup, capped=True) as port:
        yield Sampler(sample)


@contextmanager
def soak(setup: Setup) -> Iterator[Sampler]:
    """Fails on an error, anything that stays held or a changed answer. Yields memory's growth."""
    chats = _chats(setup)[:16]
    with _server(setup, capped=True) as port, ThreadPoolExecutor(CLIENTS + 1) as clients:

        def ask(seed: int, leave_after: int = -1) -> str:
            return servers.ask(
                port, chats[seed], leave_after, seed=seed, temperature=1, max_tokens=16
            )[0]

        def client(number: int, end: float) -> int:
            rng, answered = random.Random(number), 0
            while time.monotonic() < end:
                seed = rng.randrange(len(chats))
                if number % 3 == 0:
                    ask(seed, rng.randrange(16))
                elif ask(seed) != alone[seed]:
                    raise BenchmarkError(f"the answer for seed {seed} changed in the crowd")
                else:
                    answered += 1
            return answered

        def overload_until(end: float) -> None:
            """Each case once, for an equal part of the time."""
            with overload.stalled(port):
                for left, case in zip(count(len(overload.CASES), -1), overload.CASES):
                    leave_at = time.monotonic() + (end - time.monotonic()) / left
                    with overload.running(port, case) as answered:
                        while time.monotonic() < leave_at and not answered():
                            time.sleep(0.1)
                time.sleep(max(end - time.monotonic(), 0))

        def sample() -> float:
            sizes = []
            for half in (1, 2):  # the first fills the pools
                end = time.monotonic() + setup.soak_seconds / 2
                overloading = clients.submit(overload_until, end)
                answered = sum(clients.map(partial(client, end=end), range(CLIENTS)))
                overloading.result()
                time.sleep(1)
                metrics = overload.metrics(port)
                sizes.append(metrics["process_resident_memory_bytes"] / 2**20)
                note(f"  {answered} whole answers, {sizes[-1]:.0f} MiB resident")
                held = "cache_live_bytes", "requests_held_bytes", "requests_preparing"
                failed = any('status="5' in name for name in metrics)
                if failed or any(metrics[f"unpad_{name}"] for name in held):
                    raise BenchmarkError(f"something is still held, or has failed: {metrics}")
                dropped = metrics["unpad_dropped_connections_total"]
                if setup.soak_seconds >= 300 and dropped < 3 * half:
                    raise BenchmarkError(f"only {dropped:.0f} stalled clients were dropped")
            return sizes[1] - sizes[0]

        alone = [ask(seed) for seed in range(len(chats))]
        yield Sampler(sample)


def _lower(name: str, unit: str, ours, peers: dict, target: Target, timed: bool = True) -> Workload:
    return Workload(name, unit, ours, peers, (target,), lower_is_better=True, timed=timed)


_PEER = {"llama-server": llama_server}
WORKLOADS = [
    Workload(
        f"serve-streams-{MODEL}",
        "tokens/s",
        streams,
        {**_PEER, "LLM.chat": in_process},
        (Target("ratio", 2.5, peer="llama-server"), Target("ratio", 0.85, peer="LLM.chat")),
        beside=(_lower(FIRST_TOKEN, "s", streams, _PEER, Target("ratio", 1, at_most=True)),),
    ),
    _lower(f"serve-launch-{MODEL}", "s", launch, {}, Target("value", 2, at_most=True)),
    _lower(f"serve-beside-{MODEL}", "s", beside, {}, Target("value", 2, at_most=True), timed=False),
    _lower(f"serve-soak-{MODEL}", "MiB", soak, {}, Target("value", 16, at_most=True), timed=False),
]
