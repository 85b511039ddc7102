"""A coding agent's tool loop through /v1/messages, and how much of it the prefix cache serves."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import unpad
from benchmarks.models import HYBRID, SMOLLM2
from benchmarks.workload import Sampler, Setup, Target, Workload
from benchmarks.workspace import BenchmarkError, note
from unpad.protocols.anthropic.endpoints import Messages
from unpad.state import PrefixKey

TURNS, TURNS_IN_A_TASK, THINKING_TOKENS = 20, 7, 24
_OPENING_TOKENS = 8  # at most, of the assistant's turn at a prompt's end, which a template may drop
_WORDS = ("the", "file", "test", "line", "value", "returns", "list", "of", "a", "name", "reads")
_READ = {
    "name": "read",
    "description": "Reads a file.",
    "input_schema": {
        "type": "object",
        "properties": {"path": {"type": "string", "enum": ["main.py", "util.py", "test.py"]}},
        "required": ["path"],
        "additionalProperties": False,
    },
}


@dataclass(frozen=True)
class Turn:
    prompt: int
    reusable: int  # tokens that an earlier turn computed, and that the template kept
    cached: int


def tool_loop(
    llm: unpad.LLM,
    *,
    turns: int = TURNS,
    system_words: int = 1500,
    result_words: int = 150,
    seed: int | None = None,
) -> list[Turn]:
    """The billing line changes in every request, and every other one adds a system message.

    The model's own reasoning and calls go back to it. Every few turns it answers in text, and the
    user sets a new task, for which Qwen3.5's template drops the last task's reasoning.
    """
    # Without a seed, each sample has new text, so that none finds another's in the cache.
    rng = random.Random(seed)

    def words(count: int) -> str:
        return " ".join(rng.choices(_WORDS, k=count))

    system, messages = words(system_words), list[dict[str, Any]]()
    computed: list[PrefixKey] = []
    done: list[Turn] = []
    following: Any = None  # the results of the last turn's calls
    for number in range(turns):
        messages.append({"role": "user", "content": following or f"Task: {words(30)}"})
        if number % 2 == 0:
            messages.append({"role": "system", "content": f"Reminder {number}: {words(20)}"})
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={rng.getrandbits(20):05x};"
        body = {
            "system": [{"type": "text", "text": it} for it in (billing, system)],
            "messages": messages,
            "tools": [_READ],
            "thinking": {"type": "enabled", "budget_tokens": THINKING_TOKENS},
            "max_tokens": 200,
            # Small and random models do not call a tool, or stop calling it, by themselves.
            **(
                {"choices": ["Done."]}
                if (number + 1) % TURNS_IN_A_TASK == 0
                else {"tool_choice": {"type": "tool", "name": "read"}}
            ),
        }
        endpoint = Messages(llm._client, "model")
        [request] = endpoint.parse(body)
        [result] = llm._client.run([request])
        answer, prompt = endpoint.response([result]), request.prompt.ids
        if answer["stop_reason"] not in ("tool_use", "end_turn"):
            raise BenchmarkError(f"turn {number} ended with {answer['stop_reason']}")

        shared = max((PrefixKey.of(prompt).common_length(it) for it in computed), default=0)
        # If unpad itself changed the history, the tokens after that count as missed.
        earlier = done[-1:] if following else done[-TURNS_IN_A_TASK:][:1]
        reusable = max([shared, *(it.prompt - _OPENING_TOKENS for it in earlier)])
        done.append(Turn(len(prompt), reusable, answer["usage"]["cache_read_input_tokens"]))
        computed.append(PrefixKey.of(prompt + result.token_ids[:-1]))

        messages.append({"role": "assistant", "content": answer["content"]})
        following = [
            {"type": "tool_result", "tool_use_id": it["id"], "content": words(result_words)}
            for it in answer["content"]
            if it["type"] == "tool_use"
        ]
    return done


def cached_share(turns: list[Turn]) -> float:
    return sum(it.cached for it in turns) / sum(it.reusable for it in turns)


@contextmanager
def _sampler(setup: Setup, model: Path | str, **arguments: Any) -> Iterator[Sampler]:
    with unpad.LLM(model, threads=setup.threads, context=8192, **arguments) as llm:

        def sample() -> float:
            turns = tool_loop(llm)
            worst = min(it.cached / it.reusable for it in turns[1:])
            sent, cached = sum(it.prompt for it in turns), sum(it.cached for it in turns)
            note(f"  the last prompt has {turns[-1].prompt} tokens; the worst turn is {worst:.1%}")
            note(f"  of {sent} tokens in all prompts, {sent - cached} were computed")
            return 100 * cached_share(turns)

        yield Sampler(sample)


@contextmanager
def attention(setup: Setup) -> Iterator[Sampler]:
    with _sampler(setup, SMOLLM2, quant="q8_0") as sampler:
        yield sampler


@contextmanager
def hybrid(setup: Setup) -> Iterator[Sampler]:
    """Only counts are measured, so a few layers of random weights do."""
    template = setup.workspace.llama_cpp() / "models" / "templates" / "Qwen3.5-4B.jinja"
    arguments = {"tokenizer": SMOLLM2, "chat_template": str(template), "random_weights": True}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(HYBRID | {"num_hidden_layers": 4}))
        with _sampler(setup, Path(folder), quant="q8_0", **arguments) as sampler:
            yield sampler


WORKLOADS = [
    Workload(f"agent-cache-{name}", "% cached", ours, {}, (Target("value", 95),), timed=False)
    for name, ours in (("135m", attention), ("hybrid", hybrid))
]
