"""Work that any engine can be asked to do, on the GGUF file `model` or its like, in tokens/s."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.models import Shape, checkpoint_folder, decode_bytes, shape_of
from benchmarks.workload import Demand, Resource, Setup
from benchmarks.workspace import BenchmarkError, Workspace


@dataclass(frozen=True)
class Work:
    """One call. Its rate is `counted` tokens over its whole time."""

    prompts: list[list[int]]
    new_tokens: int
    counted: int
    beams: int = 1


def _random_prompts(count: int, tokens: int) -> Iterator[list[list[int]]]:
    """The same for every engine, and new each time: some peers cache prefixes."""
    rng = random.Random(0)
    while True:
        yield [rng.choices(range(100, 30000), k=tokens) for _ in range(count)]


@dataclass(frozen=True)
class Decode:
    """One sequence generates `tokens` after `depth` others, which are not timed."""

    model: str
    tokens: int
    depth: int = 0

    def rounds(self, setup: Setup) -> Iterator[Work]:
        for prompts in _random_prompts(1, max(self.depth, 1)):
            yield Work(prompts, self.tokens, self.tokens)

    def demand(self, workspace: Workspace) -> Demand:
        return {"read": decode_bytes(workspace, self.model, self.depth + self.tokens / 2)}


@dataclass(frozen=True)
class Prompt:
    """One prompt of `tokens` is prefilled, up to the logits of its last.

    It follows `depth` cached tokens, which are not timed.
    """

    model: str
    tokens: int
    depth: int = 0

    def rounds(self, setup: Setup) -> Iterator[Work]:
        earlier = random.Random(1).choices(range(100, 30000), k=self.depth)
        for [prompt] in _random_prompts(1, self.tokens):
            yield Work([earlier + prompt], 1, self.tokens)

    def demand(self, workspace: Workspace) -> Demand:
        return _operations(self.model, self.tokens, outputs=1, units=self.tokens)


@dataclass(frozen=True)
class Batch:
    """Several prompts are prefilled and decoded together; the rate counts generated tokens."""

    model: str
    sequences: int
    prompt_tokens: int
    new_tokens: int

    def rounds(self, setup: Setup) -> Iterator[Work]:
        for prompts in _random_prompts(self.sequences, self.prompt_tokens):
            yield Work(prompts, self.new_tokens, self.sequences * self.new_tokens)

    def demand(self, workspace: Workspace) -> Demand:
        rows = self.prompt_tokens + self.new_tokens - 1
        return _operations(self.model, rows, outputs=self.new_tokens, units=self.new_tokens)


@dataclass(frozen=True)
class Questions:
    """MT-Bench's first turns as one batch, with no chat template; counted as a `Batch` is."""

    model: str
    new_tokens: int

    def rounds(self, setup: Setup) -> Iterator[Work]:
        from tokenizers import Tokenizer

        if not setup.chats:
            raise BenchmarkError("this workload needs --chats FILE, MT-Bench's question.jsonl")
        folder = checkpoint_folder(setup.workspace, self.model.rpartition("-")[0])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        rows = map(json.loads, setup.chats.read_text().splitlines())
        prompts = [tokenizer.encode(row["turns"][0]).ids for row in rows]
        while True:
            yield Work(prompts, self.new_tokens, len(prompts) * self.new_tokens)

    def demand(self, workspace: Workspace) -> Demand:
        return {}


@dataclass(frozen=True)
class Beams:
    """The rate is the best beam's tokens over the whole time, the prompt included."""

    model: str
    beams: int = 8
    prompt_tokens: int = 512
    new_tokens: int = 64

    def rounds(self, setup: Setup) -> Iterator[Work]:
        for prompts in _random_prompts(1, self.prompt_tokens):
            yield Work(prompts, self.new_tokens, self.new_tokens, self.beams)

    def demand(self, workspace: Workspace) -> Demand:
        return {}


Task = Decode | Prompt | Batch | Questions | Beams


def _operations(model: str, rows: int, outputs: int, units: int) -> Demand:
    shape = shape_of(model)
    if shape is None:
        return {}
    matrices, attention = needed_operations(shape, rows, outputs)
    if model.endswith(("-f16", "-f32")):
        return {"f32": (matrices + attention) / units}
    weights: Resource = "bf16" if model.endswith("-bf16") else "int8"
    return {weights: matrices / units, "f32": attention / units}


def needed_operations(shape: Shape, rows: int, outputs: int) -> tuple[int, int]:
    """Operations in matrices and in attention, for logits of the last `outputs` of `rows`.

    For the other rows the last block needs only keys and values. Counting more would credit an
    engine with work that it skips.
    """
    width, earlier_blocks = shape.hidden_size, shape.num_hidden_layers - 1
    block = sum(m * n for m, n in shape.block_matrices.values())
    keys_and_values = 2 * shape.kv_width * width
    every_row = earlier_blocks * block + keys_and_values
    output_row = block - keys_and_values + shape.vocab_size * width
    pairs = (
        earlier_blocks * _causal_pairs(rows) + _causal_pairs(rows) - _causal_pairs(rows - outputs)
    )
    return 2 * (rows * every_row + outputs * output_row), 4 * width * pairs


def _causal_pairs(rows: int) -> int:
    return rows * (rows + 1) // 2
