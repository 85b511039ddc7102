"""The kernels against definitions in float64 that see one sequence at a time."""

import math
import random
import re
from itertools import pairwise

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.packed import assert_near, offsets_of, with_gradients
from unpad import _native
from unpad.errors import OptionError
from unpad.nn import ops, packed, plain

# On and beside the edges of vectors, chunks and tiles.
LENGTHS = [0, 1, 1, 2, 3, 4, 7, 15, 16, 17, 33, 63, 64, 65, 129]


def columns(tokens, width):
    """A slice of a wider tensor, whose other columns must not be read."""
    wide = torch.full((tokens, width + 3), torch.nan)
    wide[:, 1:-2] = torch.randn(tokens, width)
    return wide[:, 1:-2]


def recur(x, step, rate, b, c, state):
    """rate and state are [channels, size]; b and c are [tokens, channels or 1, size]."""
    outputs = [x[:0]]
    for x_now, step_now, b_now, c_now in zip(x, step, b, c, strict=True):
        state = (step_now[:, None] * rate).exp() * state + (step_now * x_now)[:, None] * b_now
        outputs.append((state * c_now).sum(-1)[None])
    return torch.cat(outputs), state[None]


class Case:
    """Random arguments: `rows` by token, `starts` by sequence and `shared` by none."""

    floor = 1e-7

    def __init__(self, seed, lengths=None):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        lengths = lengths or self.random.sample(LENGTHS, self.random.randint(2, 5))
        self.offsets, self.tokens, self.sequences = offsets_of(lengths), sum(lengths), len(lengths)
        self.rows, self.starts, self.shared = {}, {}, {}
        self.draw()
        self.tensors = {**self.rows, **self.starts, **self.shared}
        self.leaves = [x.requires_grad_() for x in self.tensors.values() if x is not None]

    def pick(self, *choices):
        return self.random.choice(choices)

    def run(self, **changed):
        return self.packed(offsets=self.offsets, **{**self.tensors, **changed})

    def run_alone(self):
        results = []
        for sequence, (start, stop) in enumerate(pairwise(self.offsets.tolist())):
            cuts = (self.rows, slice(start, stop)), (self.starts, sequence), (self.shared, ...)
            own = {n: x if x is None else x[at].double() for xs, at in cuts for n, x in xs.items()}
            results.append(self.alone(**own))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


class Conv(Case):
    def draw(self):
        width, taps = self.pick(1, 5, 16, 37, 530), self.pick(1, 2, 4, 4, 7)
        self.silu = self.pick(True, False)
        self.rows = {"x": columns(self.tokens, width)}
        self.starts = {"history": self.pick(None, torch.randn(self.sequences, width, taps))}
        self.shared = {
            "weight": torch.randn(width, taps),
            "bias": self.pick(None, torch.randn(width)),
        }

    def packed(self, x, weight, bias, history, offsets):
        y = packed.causal_conv(x, weight, bias, offsets, silu=self.silu, history=history)
        return y, packed.last_inputs(x, offsets, weight.shape[1], history)

    def alone(self, x, weight, bias, history):
        joined = torch.cat([torch.zeros_like(weight) if history is None else history, x.T], 1)
        y = functional.conv1d(joined, weight[:, None], bias, groups=len(weight)).T[1:]
        return functional.silu(y) if self.silu else y, joined[None, :, -weight.shape[1] :]


class SelectiveScan(Case):
    def draw(self):
        width, size = self.pick(1, 5, 16, 37, 140), self.pick(1, 3, 16, 18)
        self.softplus = self.pick(True, True, False)
        self.rows = {
            "x": columns(self.tokens, width),
            "dt": columns(self.tokens, width) if self.softplus else torch.rand(self.tokens, width),
            "b": columns(self.tokens, size),
            "c": torch.randn(size, self.tokens).T,
            "gate": self.pick(None, columns(self.tokens, width)),
        }
        self.starts = {"initial_state": self.pick(None, torch.randn(self.sequences, width, size))}
        self.shared = {
            "a": -(2 * torch.randn(width, size) - 1).exp(),
            "skip": self.pick(None, torch.randn(width)),
            "dt_bias": self.pick(None, torch.rand(width)),
        }

    def packed(self, **tensors):
        return packed.selective_scan(**tensors, softplus=self.softplus, return_state=True)

    def alone(self, x, dt, a, b, c, skip, gate, dt_bias, initial_state):
        dt = dt if dt_bias is None else dt + dt_bias
        step = functional.softplus(dt) if self.softplus else dt
        start = torch.zeros_like(a) if initial_state is None else initial_state
        y, state = recur(x, step, a, b[:, None], c[:, None], start)
        y = y if skip is None else y + skip * x
        return y if gate is None else y * functional.silu(gate), state


class HeadScan(Case):
    def draw(self):
        self.groups, size = self.pick(1, 1, 2), self.pick(1, 5, 16, 35)
        heads, head_size = self.groups * self.pick(1, 3, 13), self.pick(1, 4, 16, 21)
        head_size = 70 if heads == 1 else head_size
        self.softplus, self.limits = (
            self.pick(True, True, False),
            self.pick((0, math.inf), (0.3, 1)),
        )
        self.keep_state, width = self.pick(True, False), heads * head_size
        self.rows = {"x": columns(self.tokens, width), "dt": columns(self.tokens, heads)}
        self.rows |= {name: columns(self.tokens, self.groups * size) for name in "bc"}
        self.starts = {"initial_state": self.pick(None, torch.randn(self.sequences, width, size))}
        self.shared = {
            "a": -(3 * torch.randn(heads) - 2).exp(),
            "skip": self.pick(None, torch.randn(heads)),
            "dt_bias": self.pick(None, torch.randn(heads)),
        }

    def packed(self, **tensors):
        options = {"groups": self.groups, "dt_limits": self.limits, "softplus": self.softplus}
        result = packed.head_scan(**tensors, **options, return_state=self.keep_state)
        return result if self.keep_state else (result,)

    def alone(self, x, dt, a, b, c, skip, dt_bias, initial_state):
        width = x.shape[1]
        dt = dt if dt_bias is None else dt + dt_bias
        step = (functional.softplus(dt) if self.softplus else dt).clamp(*self.limits)
        step, a = (part.repeat_interleave(width // len(a), -1) for part in (step, a))
        b, c = (
            part.unflatten(1, (self.groups, -1)).repeat_interleave(width // self.groups, 1)
            for part in (b, c)
        )
        start = x.new_zeros(b.shape[1:]) if initial_state is None else initial_state
        y, state = recur(x, step, a[:, None], b, c, start)
        y = y if skip is None else y + skip.repeat_interleave(width // len(skip)) * x
        return (y, state) if self.keep_state else (y,)


class DeltaScan(Case):
    softplus = True

    def draw(self):
        self.size, key_heads = self.pick(3, 5, 16, 35), self.pick(1, 2)
        heads, value_size = key_heads * self.pick(1, 2, 3), self.pick(1, 4, 16, 21)
        value_size = 70 if heads == 1 else value_size
        self.tiled, self.keep_state = self.pick(True, False), self.pick(True, False)
        self.rows = {"v": columns(self.tokens, heads * value_size)}
        self.rows |= {name: columns(self.tokens, key_heads * self.size) for name in "qk"}
        self.rows |= {name: columns(self.tokens, heads) for name in ("dt", "beta")}
        state = torch.randn(self.sequences, heads * self.size, value_size)
        self.starts = {"initial_state": self.pick(None, state)}
        self.shared = {
            "a": -(2 * torch.randn(heads) - 3).exp(),
            "dt_bias": self.pick(None, torch.randn(heads)),
        }

    def packed(self, **tensors):
        options = {"key_size": self.size, "tiled": self.tiled, "return_state": self.keep_state}
        result = packed.delta_scan(**tensors, **options)
        return result if self.keep_state else (result,)

    def alone(self, q, k, v, dt, a, beta, dt_bias, initial_state):
        q, k = (x.unflatten(1, (-1, self.size)) for x in (q, k))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        times = len(a) // k.shape[1]
        q, k = (
            x.repeat(1, times, 1) if self.tiled else x.repeat_interleave(times, 1) for x in (q, k)
        )
        decays = (a * functional.softplus(dt if dt_bias is None else dt + dt_bias)).exp()
        state = v.new_zeros(len(a), self.size, v.shape[1] // len(a))
        state = state if initial_state is None else initial_state.view(state.shape)
        outputs = [v[:0]]
        for query, key, value, decay, write in zip(q, k, v, decays, beta.sigmoid(), strict=True):
            state = decay[:, None, None] * state
            error = value.view(len(a), 1, -1) - key[:, None] @ state
            state = state + (write[:, None] * key)[..., None] * error
            outputs.append((query[:, None] @ state).view(1, -1) / math.sqrt(self.size))
        y = torch.cat(outputs)
        return (y, state.flatten(0, 1)[None]) if self.keep_state else (y,)


class GatedNorm(Case):
    def draw(self):
        self.group = self.pick(3, 16, 37)
        width = self.group * self.pick(1, 3)
        self.rows = {"x": columns(self.tokens, width), "gate": columns(self.tokens, width)}
        self.shared = {"weight": torch.randn(width)}

    def packed(self, offsets, **tensors):
        return (packed.gated_norm(**tensors, group=self.group, eps=1e-3),)

    def alone(self, x, gate, weight):
        gated = (x * functional.silu(gate)).unflatten(1, (-1, self.group))
        return (functional.rms_norm(gated, [self.group], eps=1e-3).flatten(1) * weight,)


class Attention(Case):
    dropout = 0.0
    floor = 1e-5  # with one key in sight, the gradients of q and k are a difference of equals

    def draw(self):
        self.size, kv_heads = self.pick(3, 16, 40, 80), self.pick(1, 2)
        self.heads, self.window = kv_heads * self.pick(1, 3), self.pick(None, None, 1, 4, 100)
        self.slopes = self.pick(None, torch.rand(self.heads))
        self.rows = {"q": columns(self.tokens, self.heads * self.size)}
        self.rows |= {name: columns(self.tokens, kv_heads * self.size) for name in "kv"}

    def packed(self, **tensors):
        options = {"window": self.window, "alibi_slopes": self.slopes, "dropout": self.dropout}
        return (packed.attention(**tensors, head_size=self.size, scale=0.2, **options),)

    def alone(self, q, k, v):
        distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
        slopes = torch.zeros(self.heads) if self.slopes is None else self.slopes
        hidden = (distance < 0) | (distance >= (self.window or len(q)))
        mask = (-slopes.double()[:, None, None] * distance).masked_fill(hidden, -math.inf)
        q, k, v = (x.unflatten(1, (-1, self.size)).transpose(0, 1) for x in (q, k, v))
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)
        return (y.transpose(0, 1).flatten(1),)


CASES = [Conv, SelectiveScan, HeadScan, DeltaScan, GatedNorm, Attention]
each_op = pytest.mark.parametrize("kind", CASES)


def on_every_set(monkeypatch):
    for name in _native.instruction_sets():
        monkeypatch.setenv("UNPAD_INSTRUCTION_SET", name)
        yield


@each_op
@pytest.mark.parametrize("seed", range(16))
def test_packed_equals_one_at_a_time(kind, seed, monkeypatch):
    # The last draw is long enough to be cut into several tasks.
    case = kind(seed, [300, 257, 0, 2, 70] if seed == 15 else None)
    expected = with_gradients(case.run_alone(), case.leaves)
    for _ in on_every_set(monkeypatch):
        assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)


@each_op
@pytest.mark.parametrize("lengths", [(4, 7, 2), (63, 1, 65), (64, 64, 3), (17, 255, 16)])
def test_nothing_crosses_a_boundary(kind, lengths, monkeypatch):
    case = kind(0, lengths)
    middle = torch.zeros(case.tokens, dtype=torch.bool)
    middle[lengths[0] : -lengths[2]] = True
    rows = {name: x for name, x in case.rows.items() if x is not None}
    poisoned = {name: x + torch.where(middle, 0, torch.nan)[:, None] for name, x in rows.items()}
    for _ in on_every_set(monkeypatch):
        clean = with_gradients(case.run()[0][middle], list(rows.values()))
        assert any(grad[middle].any() for grad in clean[1:])
        assert not any(grad[~middle].any() for grad in clean[1:])
        y = case.run(**poisoned)[0][middle]
        dirty = with_gradients(y, list(poisoned.values()))
        assert torch.equal(dirty[0], clean[0])
        assert all(a[middle].equal(b[middle]) for a, b in zip(dirty[1:], clean[1:], strict=True))


@each_op
def test_no_bit_depends_on_the_threads(kind):
    case = kind(3, [600, 1, 90, 515, 20, 300])
    runs = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        y = case.run()[0]
        runs.append([y, *torch.autograd.grad(y, case.leaves, y.detach(), allow_unused=True)])
    for run in runs[1:]:
        assert all(a is b or torch.equal(a, b) for a, b in zip(run, runs[0], strict=True))


@each_op
@pytest.mark.parametrize("seed", range(3))
def test_devices_without_a_kernel_get_the_same_results(kind, seed):
    case = kind(seed, [5, 0, 131 if kind is Attention else 9])
    case.dropout = 0.3

    def run():
        torch.manual_seed(5)
        return with_gradients(case.run(), case.leaves)

    expected = run()
    name = "causal_conv" if kind is Conv else re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__).lower()
    forward, backward = getattr(ops, name), getattr(ops, f"{name}_backward")
    with forward.set_kernel_enabled("cpu", False), backward.set_kernel_enabled("cpu", False):
        assert_near(run(), expected, floor=case.floor)


@each_op
def test_compiling_and_checkpointing_change_nothing(kind):
    case = kind(1, [5, 9])
    compiled = torch.compile(case.packed, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = with_gradients(case.run(), case.leaves)
    for outputs in (
        compiled(offsets=case.offsets, **case.tensors),
        checkpoint(case.run, use_reentrant=False),
    ):
        assert_near(with_gradients(outputs, case.leaves), expected, 1e-6)


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_are_computed_in_f32(kind, dtype):
    case = kind(2, [5, 40])
    rows = {n: x.detach().to(dtype).requires_grad_() for n, x in case.rows.items() if x is not None}
    with torch.autocast("cpu", torch.bfloat16):
        y = case.run(**rows)[0]
    expected = case.run(**{name: x.float() for name, x in rows.items()})[0]
    assert y.dtype == dtype
    assert_near([y], [expected], 1e-2)
    leaves = list(rows.values())
    assert_near(with_gradients(y, leaves), with_gradients(expected, leaves), 3e-2, case.floor)


@each_op
def test_a_batch_may_have_no_tokens(kind):
    case = kind(0, [0, 0])
    found = with_gradients(case.run(), case.leaves)
    assert len(found[0]) == 0
    assert all(x.isfinite().all() for x in found)


@pytest.mark.parametrize("kind", [SelectiveScan, HeadScan, DeltaScan])
@pytest.mark.parametrize(("rate", "shift"), [(1e-4, -4.0), (30.0, 20.0)])
def test_slow_and_sudden_decays_stay_accurate(kind, rate, shift, monkeypatch):
    case = next(
        c for c in (kind(s, [700]) for s in range(99)) if c.softplus and c.leaves[0].shape[1] < 40
    )
    case.limits = (0, math.inf)
    with torch.no_grad():
        case.shared["a"].fill_(-rate)
        case.rows["dt"].sub_(4)[::8] += shift
    expected = with_gradients(case.run_alone(), case.leaves)
    for _ in on_every_set(monkeypatch):
        assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)


def test_dropout_drops_its_share_and_follows_the_generator():
    zeros, shares = torch.zeros(200, 200), torch.eye(200)

    def run(seed):
        torch.manual_seed(seed)
        options = {"head_size": 200, "scale": 1, "dropout": 0.25}
        return packed.attention(zeros, zeros, shares, offsets_of([200]), **options)

    y, seen = run(0), torch.ones(200, 200).tril().bool()
    assert (y[seen] == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert y.sum(1).mean() == pytest.approx(1, abs=0.03)
    assert torch.equal(run(0), y)
    assert not torch.equal(run(1), y)


@pytest.mark.parametrize("kind", [Conv, SelectiveScan, HeadScan, DeltaScan, Attention])
@pytest.mark.parametrize("edges", [[0, 3], [1, 9], [0, 12, 9], [0, -1, 9], [0, 2**32 + 9], [9]])
def test_bad_offsets_are_refused(kind, edges):
    case = kind(0, [4, 5])
    case.offsets = torch.tensor(edges)
    with pytest.raises(OptionError, match="offsets"):
        case.run(**dict.fromkeys(case.starts))
    if len(edges) > 1:
        with pytest.raises(OptionError, match="offsets"):
            plain.causal_conv(torch.ones(9, 1), torch.ones(1, 2), None, case.offsets, True)


@each_op
def test_a_tensor_of_the_wrong_shape_or_type_is_refused(kind):
    case = kind(4, [4, 5])
    for name, x in case.tensors.items():
        for wrong in () if x is None else (x[None], x.long(), torch.cat([x, x[:1]]).to("meta")):
            with pytest.raises(OptionError):
                case.run(**{name: wrong})


def test_the_native_boundary_checks_what_python_does_not():
    x, offsets = torch.ones(9, 4), offsets_of([9])
    with pytest.raises(OptionError, match="weight must be"):
        ops.causal_conv(x, torch.ones(3, 2), None, offsets, True)
    with pytest.raises(OptionError, match="y must be"):
        ops.causal_conv_backward(x[:5], x, torch.ones(4, 2), None, offsets, True)
    with pytest.raises(OptionError, match="initial must be"):
        ops.selective_scan(x, x, x[:4], x, x, None, None, None, x[None], offsets, True, False)


def test_parameters_can_be_freed_after_a_call():
    weight = torch.ones(4, 2)
    packed.causal_conv(torch.ones(9, 4), weight, None, offsets_of([9]))
    assert weight.untyped_storage().resize_(0).size() == 0
