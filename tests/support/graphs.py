"""Runs a few ops on the native back end, so that a kernel can be compared with its reference."""

from dataclasses import dataclass, field

import numpy as np
import torch

from tests.support import optional_gguf as gguf
from tests.support.engines import run_step
from unpad.backends.base import SampleParams
from unpad.backends.cpu.backend import NativeBackend
from unpad.checkpoint.dtypes import BLOCKS
from unpad.config import EngineConfig
from unpad.graph import Builder, Weight
from unpad.models import Model, WeightSource
from unpad.ragged import RaggedBatch
from unpad.state import StateStore
from unpad.state.pool import Pool

LOGITS = SampleParams(keep_logits=True, target=0)


@dataclass
class Bench:
    """Inputs are rows of embedding tables, and the output passes through an identity head."""

    g: Builder = field(default_factory=Builder)
    stored: dict = field(default_factory=dict)  # name: (type, rows as bytes)
    quants: dict = field(default_factory=dict)  # name: the type to keep that weight in

    def set(self, name, values, dtype="f32"):
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        self.stored[name] = dtype, np.ascontiguousarray(np.atleast_2d(values)).view(np.uint8)

    def input(self, name, rows):
        self.set(f"{name}.weight", rows)
        return self.g.embed(name, *rows.shape)

    def start(self, output, *, kv_dtype="float32", threads=1, rows=512, pages=256, **options):
        self.set("head.weight", np.eye(output.width))
        self.graph = self.g.head("head", output, output.width, tied=False)
        self.sources = {weight: self._source(weight) for weight in self.graph.find(Weight)}
        config = EngineConfig(kv_dtype=kv_dtype, threads=threads, step_tokens=rows, **options)
        self.backend = NativeBackend(Model({}, {"main": self.graph}, self.sources, 1 << 20), config)
        footprint = self.backend.footprint
        self.backend.load([pages] * len(footprint.page_bytes), 16, 1 << 20)
        slots = Pool(16, footprint.slot_bytes) if footprint.slot_bytes else None
        pools = [Pool(pages, size) for size in footprint.page_bytes]
        self.store = StateStore(pools, footprint.windows, slots)
        return self

    def step(self, sequences, states=None, params=None):
        """Each sequence lists the input rows that it takes. Returns output rows, or samples."""
        states = states or [self.store.new() for _ in sequences]
        batch = RaggedBatch.of([list(s) for s in sequences], [state.length for state in states])
        for sequence, state in zip(sequences, states, strict=True):
            self.store.reserve(state, len(sequence))
        wanted = params or [LOGITS] * len(batch.tokens)
        samples = run_step(self.backend, batch, self.store.map(states), wanted)
        for sequence, state in zip(sequences, states, strict=True):
            self.store.commit(state, len(sequence))
        return samples if params else np.array([sample.logits for sample in samples])

    def reference(self, sequences):

        from tests.support.reference import run_reference

        torch.set_num_threads(1)  # as for the zoo, so that the oracle repeats its own bits
        weights = {w.name: torch.tensor(source.to_float32()) for w, source in self.sources.items()}
        return run_reference(self.graph, weights, RaggedBatch.of(sequences)).numpy()

    def _source(self, weight):
        (dtype, rows), quant = self.stored[weight.name], self.quants.get(weight.name)
        return WeightSource(weight, dtype, lambda: lambda start, stop: rows[start:stop], quant)


def random_blocks(dtype, rows, columns, generator, least=0.1, most=10):
    """Random bytes are valid blocks of any type, once those with wild scales are drawn again."""
    if dtype == "nvfp4_scaled":
        blocks = random_blocks("nvfp4", rows, columns, generator).reshape(rows, -1, 36)
        factors = generator.uniform(0.5, 2, (rows, 1, 1)).astype(np.float32).view(np.uint8)
        return np.dstack([blocks, factors.repeat(blocks.shape[1], 1)]).reshape(rows, -1)
    elements, size = BLOCKS[dtype]
    blocks = np.empty((rows * columns // elements, size), np.uint8)
    wild = np.ones(len(blocks), bool)
    while wild.any():
        blocks[wild] = generator.integers(256, size=(wild.sum(), size))
        largest = np.abs(gguf_values(blocks[wild], dtype)).max(1)
        wild[wild] = ~((largest > least) & (largest < most))
    return blocks.reshape(rows, -1)


def gguf_values(raw, dtype):
    if dtype == "nvfp4_scaled":
        blocks = raw.reshape(-1, 40)
        values = gguf_values(blocks[:, :36].copy(), "nvfp4") * blocks[:, 36:].view(np.float32)
        return values.reshape(len(raw), -1)
    if dtype in ("q1_0", "q2_0"):  # newer than the gguf package's last release
        blocks, bits = raw.reshape(-1, 18), int(dtype[1])
        fields = np.unpackbits(blocks[:, 2:], 1, bitorder="little").reshape(len(blocks), -1, bits)
        levels = fields @ np.float32([2] if bits == 1 else [1, 2]) - 1
        with np.errstate(all="ignore"):
            return (levels * blocks[:, :2].view(np.float16)).reshape(len(raw), -1)
    with np.errstate(all="ignore"):
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype.upper()])
