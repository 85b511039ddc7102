"""Calls to the native module that are right but for a few arguments.

python -m tests.support.native_fuzz FIRST_SEED CASES prints how often each kind ran and was refused.
"""

import json
import random
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from unpad import _native as native
from unpad.backends.base import SampleParams
from unpad.checkpoint.dtypes import BLOCKS
from unpad.ragged import ImageRows, PageTable, RaggedBatch, StateMap, indices

ROWS, PAGES, SLOTS, ARENA = 40, 12, 3, 1 << 21
WHOLE = [-(2**63), -(2**31), -64, -1, 0, 1, 2, 64, 2**16, 2**24, 2**31 - 1, 2**40, 2**63 - 1, 2**64]
REAL = [float("nan"), float("inf"), -float("inf"), -1.0, 0.0, 1e-45, 1e-30, 1.0, 1e30, 3e38]
FORMATS = list(native.Format)
REFUSALS = (ValueError, TypeError, AttributeError, MemoryError)


class Case:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(seed)
        self.damage = self.random.choice([0, 0.01, 0.03, 0.1])
        self.instruction_set = self.pick(*native.instruction_sets())
        self.cpu = native.CpuContext(self.instruction_set, self.pick(1, 1, 3))
        self.top, self.offsets = ARENA, []
        self.tables, self.params, self.replay_rows = 0, [], []
        self.inputs, self.full_attention, self.adapters = {}, False, None

    def pick(self, *options):
        return self.random.choice(options)

    def size(self, most=40):
        return self.random.randint(1, most)

    def wild(self, value):
        """The value, or now and then something else."""
        if self.random.random() >= self.damage:
            return value
        if self.random.random() < 0.05:
            return self.pick(None, "1", 1.5, [1], np.zeros((2, 2)), native.View())
        if isinstance(value, np.ndarray):
            changed = value.copy()
            if changed.size:
                spike = self.pick(*REAL) if value.dtype.kind == "f" else self.pick(*WHOLE[1:11])
                changed.flat[self.random.randrange(changed.size)] = np.array(spike).astype(
                    value.dtype
                )
            shorter, longer = value[:-1], np.concatenate([value, value[:1]])
            return self.pick(changed, changed, shorter, longer, value[..., ::-1], value.view("u1"))
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            near = value + self.pick(-64, -4, -1, 1, 4, 64, value)
            return self.pick(near, near, self.pick(*WHOLE))
        if isinstance(value, float):
            return self.pick(*REAL)
        return self.pick(*type(value)) if hasattr(value, "_value_") else value

    def call(self, function, *arguments):
        return function(*map(self.wild, arguments))

    def floats(self, *shape):
        values = self.numpy.standard_normal(shape, np.float32)
        if self.random.random() < 0.1:
            values.flat[:: self.size()] = self.pick(*REAL)
        return values

    def buffer(self, size):
        """From the arena's end down, so that the first has no room to overrun; or over another."""
        self.top = (self.top - size) // 64 * 64
        overlaps = self.offsets and self.random.random() < 3 * self.damage
        self.offsets.append(self.pick(*self.offsets) if overlaps else self.top)
        return self.offsets[-1]

    def view(self, width, outputs=False):
        stride = width + self.pick(0, 3)
        offset = self.buffer(4 * (stride * (ROWS - 1) + width))
        return self.call(native.View, offset, width, stride, outputs)

    def filled(self, width):
        view = self.view(width)
        self.program.add_embed(self.matrix(native.Format.f32, ROWS, width), False, view)
        return view

    def converted(self, kind, channels, inputs):
        size = native.matrix_sizes(kind, channels, inputs)[0]
        memory, exceptions = (self.call(native.Memory, it) for it in (size, size // 3 + 128))
        matrix = self.call(native.Matrix, memory, 0, kind, channels, inputs, exceptions)
        source = self.matrix(native.Format.bf16, channels, inputs)
        self.call(matrix.convert, self.cpu, source, 0, -(-channels // 32))
        return matrix

    def matrix(self, kind, channels, inputs):
        if kind in (native.Format.bf12, native.Format.int8) or (
            kind == native.Format.q4_0 and self.pick(False, True)
        ):
            return self.converted(kind, channels, inputs)
        size = native.matrix_sizes(kind, channels, inputs)[0]
        matrix = self.call(native.Matrix, self.call(native.Memory, size), 0, kind, channels, inputs)
        if kind == native.Format.f32:
            raw = self.floats(channels, inputs).view(np.uint8)
        else:
            unit, unit_bytes = BLOCKS[kind.name]
            raw = self.numpy.integers(256, size=(channels, inputs // unit * unit_bytes), dtype="u1")
        self.call(matrix.fill, self.cpu, raw, kind, 0, -1)
        return matrix

    def start(self, scratch=0):
        scratch = -(-scratch // 64) * 64
        self.program = self.call(native.Program, self.cpu, ROWS, ARENA, scratch)
        return self.program

    def pages(self, size):
        size, window = -(-size // 64) * 64, 0 if self.full_attention else self.pick(0, 2, 50)
        self.call(self.program.add_page_pool, native.Memory(PAGES * size), size, PAGES, window)
        self.tables += 1

    def slots(self, floats):
        size = -(-floats // 16) * 64 or 64
        self.call(self.program.set_slot_pool, native.Memory(SLOTS * size), size, SLOTS)
        if self.pick(False, True):
            self.call(self.program.set_replay_buffer, native.Memory(4 * 4096), 4096, 4)
            self.replay_rows = [0, 1, 2]

    def step(self):
        long, start = self.size(ROWS - 3), 0 if self.full_attention else self.pick(0, 31, 250)
        inputs = {name: self.wild(self.floats(long + 3, n)) for name, n in self.inputs.items()}
        batch = RaggedBatch.of([range(long), [1, 2, 3]], [start, 0], [long - 1, long + 2], inputs)
        batch = replace(batch, adapters=self.adapters)
        rows = indices(range(self.size(long)))
        images = ImageRows(rows, self.floats(len(rows), 160), rows * 0 + start + len(rows) - 1)
        if self.pick(False, True):
            batch = replace(
                batch, images=self.record(images), rotary=batch.positions[:, None].repeat(3, 1)
            )
        table = PageTable(indices(range(10)), indices([0, 9, 10]), indices([0, 11]))
        tables = tuple(self.record(table) for _ in range(self.tables))
        state = StateMap(tables, indices([0, -1]), indices([1, 2]), indices(self.replay_rows))
        self.program.run(self.record(batch), self.record(state), self.params)
        if self.replay_rows:
            self.call(self.program.replay, 1, 2, 1, 0)

    def record(self, record):
        return SimpleNamespace(
            **{name: self.wild(getattr(record, name)) for name in record.__slots__}
        )


def row_ops(case):
    program, heads, size = case.start(), case.size(4), 2 * case.size(10)
    out, x = case.view(heads * size), case.filled(heads * size)
    weight = case.floats(heads * size)
    case.call(program.add_norm, case.call(native.Norm, size, 1e-5, True, weight, weight), x, out)
    case.call(program.add_elementwise, x, out, case.pick(*native.Function), 0.5, x, out)
    case.call(program.add_select_rows, x, case.view(heads * size, True))
    case.call(program.add_slice_heads, 1, size - 1, size, x, case.view(heads * (size - 1)))
    angles = case.floats(size), 1.0, case.view(2 * size)
    case.call(program.add_rotary_angles, *angles, 0.1, case.size(4), [case.wild(2)] * size)
    case.call(program.add_clamp, -1.0, 1.0, x, out)
    case.call(program.add_image_features, case.pick(0, 1), case.pick(False, True), x, out)
    rotary = case.size(size // 2) * 2
    case.call(
        program.add_rope, size, size - rotary, case.pick(False, True), x, case.filled(rotary), out
    )
    case.inputs["x"] = size
    case.call(program.add_input, "x", case.view(size, case.pick(False, True)))
    case.call(program.add_output, "y", case.view(size, True))


def projection(case):
    kind, gated, width = case.pick(*FORMATS), case.pick(False, True), case.size()
    inputs = case.size(70) if kind.value < native.Format.bf12.value else 256
    channels = -(-width // 16) * 32 if gated else width
    _, packed_x, scratch = native.matrix_sizes(kind, channels, inputs)
    program, matrix = case.start(scratch), case.matrix(kind, channels, inputs)
    packed_x, out, x = case.buffer(packed_x * ROWS), case.view(width), case.filled(inputs)
    norm = native.Norm(inputs, 1e-5, False, case.floats(inputs), case.floats(0))
    bias, silu = case.floats(-(-channels // 32) * 32), native.Function.silu
    case.call(program.add_projection, matrix, norm, bias, silu, gated, x, out, out, packed_x)


def adapted_projection(case):
    inputs, width, kind = case.size(70), case.size(), native.Format.f32
    _, packed_x, _ = native.matrix_sizes(kind, width, inputs)
    program, matrix = (
        case.start(native.lora_scratch_bytes(inputs)),
        case.matrix(kind, width, inputs),
    )
    strips = -(-width // 32) * 2
    weights = np.zeros((inputs + 16 * strips) * 16 * 4, np.uint8)
    ranges = np.array([[0, 16]] * strips, np.int32)
    lora = case.call(native.Lora, inputs, False, weights, case.floats(16), ranges, 64)
    packed_x, hidden = case.buffer(packed_x * ROWS), case.buffer(16 * 4 * ROWS)
    views = case.filled(inputs), native.View(), case.view(width)
    plain = None, case.floats(0), native.Function.identity, False
    case.call(program.add_projection, matrix, *plain, *views, packed_x, [None, lora], hidden)
    case.adapters = indices([1, case.pick(-1, 0, 1)])


def head_linear(case):
    kind, heads = case.pick(native.Format.f32, native.Format.q8_0), case.size(4)
    inputs, outputs = case.size() if kind == native.Format.f32 else 64, case.size()
    program, copied = (
        case.start(case.call(native.head_linear_scratch_bytes, kind, inputs)),
        case.pick(0, 5),
    )
    out, x = case.view(heads * (outputs + copied)), case.filled(heads * (inputs + copied))
    matrix = case.matrix(kind, heads * -(-outputs // 32) * 32, inputs)
    case.call(program.add_head_linear, matrix, heads, x, out)


def route(case):
    groups, size = case.size(4), 1 + case.size(5)
    count, active_groups = groups * size, case.size(groups)
    program = case.start(case.call(native.route_scratch_bytes, count, groups))
    out, floats = case.view(2 * case.size(active_groups * size)), case.floats(count)
    choice = True, floats, groups, active_groups
    case.call(program.add_route, True, floats, case.filled(count), out, *choice, 2.5, 1e-6)


def head(case):
    ids, f32 = case.size(300), native.Format.f32
    (_, packed_x, matmul), (row, sampler) = (
        native.matrix_sizes(f32, ids, 8),
        native.sampler_sizes(ids),
    )
    program, logits, x = case.start(max(matmul, sampler)), case.buffer(row), case.view(8, True)
    program.add_select_rows(case.filled(8), x)
    matrix, cap = case.matrix(f32, ids, 8), case.pick(0.0, 3.0)
    buffers = logits, case.buffer(packed_x), case.buffer(native.OUTLIER_ROW_BYTES)
    case.call(program.add_lm_head, matrix, x, 1, *buffers, cap)
    some = indices(sorted({case.random.randrange(ids) for _ in range(5)}))
    stages = [
        dict(keep_logits=True, logprobs=case.size(400)),
        dict(normalise=True, repeated=some, repetition_penalty=case.pick(1.2, 1e-30, 1e30)),
        dict(biased=some, biases=np.float32([case.pick(1, 3e38, -np.inf) for _ in some])),
        dict(allowed=some[: case.size(6) - 1]),
        dict(temperature=case.pick(0.7, 2e-30, 1e30), draw=case.pick(0.0, 0.5, 1.0)),
        dict(temperature=case.pick(0.7, 2e-30, 1e30), draws=np.array([0, 0.3, 1])),
        dict(top_k=case.size(), top_p=case.pick(0.0, 0.9), keep_at_least=case.size(400)),
        dict(min_p=case.pick(0.1, 1.0)),
        dict(candidates=case.size(400)),
    ]
    for _ in range(2):
        fields = {k: v for stage in case.random.sample(stages, 4) for k, v in stage.items()}
        case.params.append(case.record(SampleParams(**fields)))


def experts(case):
    kind, count, hidden = case.pick(native.Format.f32, native.Format.q4_0), case.size(6), 32
    width, active = case.size() if kind == native.Format.f32 else 32, case.size(count)
    shared, scratch = case.call(
        native.experts_sizes, kind, kind, width, hidden, count, active, ROWS
    )
    program, shared = case.start(scratch), case.buffer(shared)
    routes = case.filled(2 * active)
    if case.pick(False, True):
        softmax = False, case.floats(0), 1, 1, 1.0, 0.0
        case.call(program.add_route, True, case.floats(count), case.filled(count), routes, *softmax)
    gated = case.pick(False, True)
    channels = count * hidden << gated, count * -(-width // 32) * 32
    up, down = case.matrix(kind, channels[0], width), case.matrix(kind, channels[1], hidden)
    values = shared, case.filled(width), routes, case.view(width)
    options = gated, *map(case.floats, channels), 1.7, gated * case.pick(0.0, 7.0)
    case.call(program.add_expert_fetch, count, len, routes)
    if case.pick(False, True):
        case.call(down.release, case.cpu, 0, channels[1] // 32)
    case.call(program.add_experts, up, down, count, native.Function.silu, *values, *options)


def attention(case):
    kind, heads, group, size = (
        case.pick(*native.KVCacheType),
        case.size(2),
        case.size(3),
        case.size(70),
    )
    latent = case.pick(0, case.size(size) - 1) * (kind != native.KVCacheType.bfloat16)
    shared, scratch = case.call(native.attention_sizes, size, group, ROWS, latent)
    program, width = case.start(scratch), heads * group * size
    case.full_attention = case.pick(False, True)
    full = native.AttentionKind["full" if case.full_attention else "causal"]
    case.pages(case.call(native.cache_page_bytes, heads, size, kind, latent))
    cache = case.call(native.KVCache, 0, 0, heads, size, kind, latent)
    keys, values = case.filled(heads * size), case.filled(heads * (latent or size))
    angles = case.filled(size // 2 * 2) if size > 1 and not latent else native.View()
    case.call(program.add_write_cache, cache, keys, values, angles)
    queries, slopes = case.filled(width), case.floats(heads * group)
    shared, out = case.buffer(shared), case.view(heads * group * (latent or size))
    bias = case.floats(heads * group * case.pick(1, 7, 101))
    values = queries, angles, out, shared
    case.call(program.add_attend, cache, 0.3, slopes, True, *values, full, bias, slopes)


def full_attention(case):
    heads, size, sequences = case.size(3), case.size(70), case.pick(2, 9)
    shared = case.call(native.full_attention_bytes, heads, size, ROWS, sequences)
    program, case.full_attention = case.start(0), True
    rows, shared, out = case.filled(heads * size), case.buffer(shared), case.view(heads * size)
    settings = heads, size, 0.3, sequences, shared
    case.call(program.add_full_attention, *settings, rows, rows, rows, out)


def hidden_states(case):
    width = case.size()
    case.start()
    case.pages(32 * 4 * width)
    program = case.program = case.call(native.Program, case.program, ROWS)
    case.call(program.add_store_hidden, 0, 0, case.filled(width))
    case.call(program.add_load_hidden, 0, 0, case.view(width))


def scans(case):
    program, heads, size, state = case.start(), 2 * case.size(2), case.size(20), case.size(9)
    width, floats = heads * size, case.floats
    out, x, dt = case.view(width), case.filled(width), case.filled(heads)
    b, rates = case.filled(2 * state), floats(heads)
    match case.size(4):
        case 1:
            case.slots((state - 1) * width)
            case.call(
                program.add_convolution,
                0,
                state,
                floats(state * width),
                floats(width),
                True,
                x,
                out,
            )
        case 2:
            case.slots(total := -(-width // 16) * 16 * 2 * state)
            case.call(program.add_selective_scan, 0, floats(total), floats(width), x, x, b, b, out)
        case 3:
            case.slots(heads * -(-size // 16) * 16 * state)
            case.call(
                program.add_mamba2_scan, 0, 2, rates, rates, rates, 0.0, 9.0, x, dt, b, b, out
            )
        case 4:
            case.slots(heads * -(-size // 16) * 16 * state)
            case.call(
                program.add_gated_delta_rule, 0, state, True, rates, rates, b, b, x, dt, dt, out
            )


def training(case):
    t, h, size, n = case.size(100) - 1, 2 * case.size(2), case.size(20), case.size(9)
    offsets, c = indices([0, *sorted(case.random.randint(0, t) for _ in range(2)), t]), h * size
    wide, by_head, per_head, states = (t, c), (t, h), (1, h), (3, c * n)
    scan = dict(x=wide, y=wide, initial=states, final=states)
    name, shapes, arguments = case.pick(
        ("causal_conv", dict(x=wide, weight=(c, n), bias=(1, c), y=wide), (offsets, t, c, n, True)),
        (
            "selective_scan",
            dict(scan, dt=wide, gate=wide, a=(c, n), b=(t, n), c=(t, n), skip=(1, c)),
            (offsets, t, c, n, True),
        ),
        (
            "mamba2_scan",
            dict(scan, dt=by_head, a=per_head, b=(t, 2 * n), c=(t, 2 * n), dt_bias=per_head),
            (offsets, t, h, size, 2, n, True, 0.0, 9.0),
        ),
        (
            "gated_delta_rule",
            dict(scan, q=(t, 2 * n), k=(t, 2 * n), v=wide, dt=by_head, beta=by_head, a=per_head),
            (offsets, t, h, 2, n, size, False),
        ),
        ("gated_norm", dict(x=wide, gate=wide, weight=(1, c), y=wide), (t, c, size, 1e-5)),
        (
            "attention",
            dict(q=wide, k=(t, size), v=(t, size), y=wide, log_sums=by_head, slopes=per_head),
            (offsets, t, h, 1, size, case.pick(0, 9), 0.3, case.pick(0.0, 0.2), 7),
        ),
    )
    if name != "gated_norm" and case.pick(False, True):
        arguments += (indices([-1, *case.pick((0, 0), (0, 1), (-1, 1), (0, -1))]),)
        shapes = {key: shape for key, shape in shapes.items() if key not in ("initial", "final")}
    kernel = getattr(native.training.Kernels(case.instruction_set, case.pick(1, 3)), name)
    values, grads = (
        {key: case.wild(case.floats(*shape)) for key, shape in shapes.items()} for _ in range(2)
    )
    case.call(kernel, values, None, *arguments)
    case.call(kernel, values, grads, *arguments)


def dense_training(case):
    rows, size, heads, depth = (
        case.size(60) - 1,
        2 * case.size(12),
        case.size(3),
        case.size(300) - 1,
    )
    width, backward = heads * size, case.pick(False, True)
    out, x, gate, dy, dgate = (case.floats(rows, width) for _ in range(5))
    lhs = case.pick(case.floats(rows, depth), case.floats(depth, rows).T)
    rhs = case.pick(case.floats(depth, width), case.floats(width, depth).T)
    weight, dweight, losses, dlosses = map(case.floats, (width, width, rows, rows))
    targets, start = case.numpy.integers(width, size=rows), case.pick(0, 2)
    calls = (
        ("multiply", (out, lhs, rhs), (case.pick(x, out), 0.5)),
        ("rms_norm", (out, x, weight, size, 1e-5), (dy, dweight)),
        ("gate", (out, gate, x, case.pick("silu", "gelu_tanh")), (dy, dgate)),
        ("rope", (out, x, case.floats(rows, size - start), size, start, backward), ()),
        ("cross_entropy", (losses, x, targets, case.pick(0.0, 3.0)), (dlosses,)),
        ("sum_of_squares", (x.ravel(),), ()),
    )
    kernels = case.call(native.training.DenseKernels, case.instruction_set, case.pick(1, 3))
    for name, arguments, gradients in case.random.sample(calls, 3):
        case.call(getattr(kernels, name), *arguments, *(gradients if backward else ()))


KINDS = [
    row_ops,
    projection,
    adapted_projection,
    head_linear,
    head,
    route,
    experts,
    attention,
    full_attention,
    hidden_states,
    scans,
    training,
    dense_training,
]


def fuzz(first_seed, cases):
    outcomes = {kind.__name__: Counter() for kind in KINDS}
    for seed in range(first_seed, first_seed + cases):
        print(seed, file=sys.stderr)  # the last one names the case that crashed
        kind, case = KINDS[seed % len(KINDS)], Case(seed)
        try:
            kind(case)
            if kind not in (training, dense_training):
                case.step()
            outcomes[kind.__name__]["ran"] += 1
        except REFUSALS:
            if not case.damage:
                raise
            outcomes[kind.__name__]["refused"] += 1
    return outcomes


if __name__ == "__main__":
    print(json.dumps(fuzz(*map(int, sys.argv[1:]))))
