"""The time to the first token of an answer about a new picture, and of a second answer."""

import base64
import io
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count

from benchmarks.engines.processes import worker
from benchmarks.engines.servers import ask, listening
from benchmarks.models import checkpoint_folder, gguf_file, mmproj_file
from benchmarks.tuning import best_settings
from benchmarks.workers.batching import Settings
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError, note

MODEL = "smolvlm-q8_0"
SIZE, IMAGE_TOKENS = (1024, 768), 13 * 64  # 4 by 3 tiles, and an overview
FIRST, SECOND = "Describe this picture.", "Which colour takes up the most room?"
SECOND_QUESTION = f"picture-second-question-{MODEL}"


def picture(seed: int) -> str:
    """A JPEG of coloured discs, as a data URL. What it shows does not change the work."""
    from PIL import Image, ImageDraw

    generator, image, file = random.Random(seed), Image.new("RGB", SIZE, "white"), io.BytesIO()
    for _ in range(20):
        centre, colour = [*map(generator.randrange, SIZE)], tuple(generator.randbytes(3))
        ImageDraw.Draw(image).circle(centre, generator.randrange(30, 150), colour)
    image.save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def chats() -> Iterator[list[dict]]:
    """Another picture each time, so that no cache has seen it; the same for everyone."""
    for seed in count():
        image = {"type": "image_url", "image_url": {"url": picture(seed)}}
        yield [{"role": "user", "content": [image, {"type": "text", "text": FIRST}]}]


def check_length(prompt_tokens: int) -> None:
    if not IMAGE_TOKENS < prompt_tokens < IMAGE_TOKENS + 64:
        raise BenchmarkError(f"a prompt of {prompt_tokens} tokens has not {IMAGE_TOKENS} of pixels")


def first_token(port: int, chat: list[dict]) -> tuple[str, float]:
    text, seconds, usage = ask(port, chat, max_tokens=16, temperature=0)
    if len(chat) == 1:
        check_length(usage["prompt_tokens"])
    note(f"  {seconds:.3f} s: {text!r}")
    return text, seconds


@contextmanager
def ours(setup: Setup) -> Iterator[Sampler]:
    mmproj_file(setup.workspace, MODEL)  # beside the model, where unpad finds it
    command = [sys.executable, "-m", "unpad", "serve", gguf_file(setup.workspace, MODEL)]
    rounds, gains = chats(), []
    with listening(command, setup.threads) as port:

        def sample() -> float:
            answer, first = first_token(port, chat := next(rounds))
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": SECOND}]
            gains.append(first / first_token(port, chat)[1])
            return first

        sample()
        gains.clear()
        yield Sampler(sample, beside={SECOND_QUESTION: gains})


@contextmanager
def llama_server(setup: Setup, flags: str) -> Iterator[Callable[[list[dict]], float]]:
    tool, model = setup.workspace.llama_cpp_tool("llama-server"), gguf_file(setup.workspace, MODEL)
    command = [tool, "-m", model, "--mmproj", mmproj_file(setup.workspace, MODEL), *flags.split()]
    with listening([*command, "-np", 1, "-c", 2048, "--cache-ram", 0], setup.threads) as port:
        yield lambda chat: first_token(port, chat)[1]


@contextmanager
def transformers(setup: Setup, dtype: str) -> Iterator[Callable[[list[dict]], float]]:
    folder, settings = checkpoint_folder(setup.workspace, "smolvlm"), str(Settings(dtype, 1, 1))
    with worker(sys.executable, "seeing.PyTorch", folder, setup.threads, settings) as call:

        def seconds(chat: list[dict]) -> float:
            taken, (text, length) = call("run", chat, 1)
            check_length(length)
            note(f"  {taken:.3f} s: {text!r}")
            return taken

        call("run", [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], 1)
        yield seconds


Peer = Callable[[Setup, str], AbstractContextManager[Callable[[list[dict]], float]]]


@contextmanager
def tuned(peer: Peer, candidates: tuple[str, ...], setup: Setup) -> Iterator[Sampler]:
    @contextmanager
    def start(settings: str) -> Iterator[Callable[[], float]]:
        rounds = chats()
        with peer(setup, settings) as seconds:
            yield lambda: 60 / seconds(next(rounds))

    with best_settings(f"{peer.__name__}; {MODEL}, a picture", candidates, start, setup) as best:
        yield Sampler(lambda: 60 / best.sample(), best.settings)


WORKLOADS = [
    Workload(
        f"picture-first-token-{MODEL}",
        "s",
        ours,
        {
            "llama.cpp": partial(tuned, llama_server, ("-fa on", "-fa off")),
            "transformers": partial(tuned, transformers, ("float32", "int8")),
        },
        (Target("ratio", 0.5, at_most=True),),
        lower_is_better=True,
        beside=(Workload(SECOND_QUESTION, "times sooner", ours, {}, (Target("value", 10),)),),
    )
]
