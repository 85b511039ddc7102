"""No index from Python reaches memory that it should not."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.engines import engine_of, run_step
from tests.support.zoo import VOCAB, tiny
from unpad import _native
from unpad.backends.base import SampleParams
from unpad.ragged import PAGE_TOKENS, PageTable, RaggedBatch, StateMap, indices

WILD = [-(2**31), -2, -1, 0, 1, 3, 33, VOCAB, 2**20, 2**31 - 1]


def test_python_and_the_kernels_agree_on_the_page_size():
    assert _native.PAGE_TOKENS == PAGE_TOKENS


@pytest.mark.parametrize("name", ["gpt2", "mamba2"])
def test_a_damaged_step_runs_or_is_refused(name):
    generator = np.random.default_rng(0)

    def damaged(record):
        field = generator.choice(
            [f for f in record.__slots__ if hasattr(getattr(record, f), "tolist")]
        )
        values = getattr(record, field).tolist()
        at = generator.integers(len(values) + 1)
        values[at : at + generator.integers(2)] = generator.choice(WILD, generator.integers(2))
        return replace(record, **{field: indices(values)})

    refused = 0
    with tiny(name).llm(step_tokens=64, context=128) as llm:
        backend = engine_of(llm)._backend
        for _ in range(1500):
            batch = RaggedBatch.of([[1] * 34, [2] * 3], output_rows=[33, 36])
            table = PageTable(indices([0, 1, 2]), indices([0, 2, 3]), indices([0, 3]))
            state = StateMap((), indices([-1, 0]), indices([1, 0]))
            match generator.integers(3):
                case 0:
                    batch = damaged(batch)
                case 1:
                    table = damaged(table)
                case 2:
                    state = damaged(state)
            state = replace(state, tables=(table,) if name == "gpt2" else ())
            try:
                run_step(backend, batch, state, [SampleParams()] * 2)
            except ValueError:
                refused += 1
    assert 300 < refused < 1500


@pytest.mark.parametrize(
    "row_params",
    [
        SampleParams(target=VOCAB),
        SampleParams(repeated=indices([-1])),
        SampleParams(allowed=indices([VOCAB])),
        SampleParams(biased=indices([1, 2]), biases=np.float32([0])),
        SampleParams(biased=indices([1]), biases=np.float32([np.nan])),
        SampleParams(temperature=float("nan")),
        SampleParams(top_k=-1),
        SampleParams(draws=np.array([0.5])),
        SampleParams(allowed=np.array([1], np.int64)),
    ],
)
def test_bad_sample_params_are_refused(row_params):
    with tiny("mamba").llm() as llm, pytest.raises(ValueError):
        state = StateMap((), indices([-1]), indices([0]))
        run_step(engine_of(llm)._backend, RaggedBatch.of([[1]]), state, [row_params])


def test_a_replay_outside_the_replay_buffer_or_the_slots_is_refused():
    with tiny("mamba").llm(draft="ngram") as llm, tiny("mamba").llm(draft=None) as without:
        backend, slots = engine_of(llm)._backend, engine_of(llm)._scheduler.store.slots.capacity
        backend.replay([(30, 2, -1, slots - 1)])
        bad = [(31, 2, 0, 1), (-1, 2, 0, 1), (0, 0, 0, 1), (2**31 - 1, 9, 0, 1), (0, 1, -2, 1)]
        for replay in [*bad, (0, 1, slots, 1), (0, 1, 0, slots), (0, 1, 0, -1)]:
            with pytest.raises(ValueError):
                backend.replay([replay])
        with pytest.raises(ValueError):
            engine_of(without)._backend.replay([(0, 1, 0, 1)])
        with pytest.raises(ValueError):
            state = StateMap((), indices([-1]), indices([0]), indices([0] * 33))
            run_step(backend, RaggedBatch.of([[1]]), state, [SampleParams()])


def test_an_instruction_outside_its_memory_is_refused():
    program = _native.Program(_native.CpuContext("portable", 1), 8, 1024, 64)
    inside, f32 = _native.View(0, 32, 32, False), _native.Format.f32
    program.add_elementwise(inside, inside)
    for view in [(4, 32, 32), (-4, 32, 32), (0, 32, 33), (0, 31, 32), (2**62, 32, 32)]:
        with pytest.raises(ValueError):
            program.add_elementwise(_native.View(*view, False), inside)
    size = _native.matrix_sizes(f32, 32, 32)[0]
    with pytest.raises(ValueError):
        _native.Matrix(_native.Memory(size - 1), 0, f32, 32, 32)
    matrix = _native.Matrix(_native.Memory(size), 0, f32, 32, 32)
    for shape, first in [((2, 128), 31), ((1, 124), 0), ((1, 128), -1)]:
        with pytest.raises(ValueError):
            matrix.fill(
                _native.CpuContext("portable", 1), np.zeros(shape, np.uint8), f32, first, -1
            )
