"""The kernels against definitions in float64 that see one sequence at a time."""

import math
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.packed import assert_near, offsets_of, with_gradients
from tests.support.packed_cases import (
    CASES,
    Attention,
    Conv,
    GatedDeltaRule,
    Mamba2Scan,
    SelectiveScan,
)
from unpad import _native
from unpad.errors import OptionError
from unpad.nn import ops, packed, packed_reference

each_op = pytest.mark.parametrize("kind", CASES)


def on_every_isa(monkeypatch):
    for name in _native.instruction_sets():
        monkeypatch.setenv("UNPAD_INSTRUCTION_SET", name)
        yield


@each_op
@pytest.mark.parametrize("seed", [*range(10), 15])
def test_packed_equals_one_at_a_time(kind, seed, monkeypatch):
    # The last draw is long enough to be cut into several tasks.
    case = kind(seed, [300, 257, 0, 2, 70] if seed == 15 else None)
    expected = with_gradients(case.run_alone(), case.leaves)
    for _ in on_every_isa(monkeypatch):
        assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)


@each_op
@pytest.mark.parametrize("lengths", [(4, 7, 2), (63, 1, 65), (64, 64, 3), (17, 255, 16)])
def test_nothing_crosses_a_boundary(kind, lengths, monkeypatch):
    case = kind(0, lengths)
    middle = torch.zeros(case.tokens, dtype=torch.bool)
    middle[lengths[0] : -lengths[2]] = True
    rows = {name: x for name, x in case.rows.items() if x is not None}
    poisoned = {name: x + torch.where(middle, 0, torch.nan)[:, None] for name, x in rows.items()}
    for _ in on_every_isa(monkeypatch):
        clean = with_gradients(case.run()[0][middle], list(rows.values()))
        assert any(grad[middle].any() for grad in clean[1:])
        assert not any(grad[~middle].any() for grad in clean[1:])
        y = case.run(**poisoned)[0][middle]
        dirty = with_gradients(y, list(poisoned.values()))
        assert torch.equal(dirty[0], clean[0])
        assert all(a[middle].equal(b[middle]) for a, b in zip(dirty[1:], clean[1:], strict=True))


@each_op
def test_results_are_bit_identical_for_any_thread_count(kind):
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
    case = kind(1, [5, 9], sinks=True)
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


@pytest.mark.parametrize("kind", [SelectiveScan, Mamba2Scan, GatedDeltaRule])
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
    for _ in on_every_isa(monkeypatch):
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


@pytest.mark.parametrize("kind", [Conv, SelectiveScan, Mamba2Scan, GatedDeltaRule, Attention])
@pytest.mark.parametrize("edges", [[0, 3], [1, 9], [0, 12, 9], [0, -1, 9], [0, 2**32 + 9], [9]])
def test_bad_offsets_are_refused(kind, edges):
    case = kind(0, [4, 5])
    case.offsets = torch.tensor(edges)
    with pytest.raises(OptionError, match="offsets"):
        case.run(**dict.fromkeys(case.starts))
    if len(edges) > 1:
        with pytest.raises(OptionError, match="offsets"):
            packed_reference.causal_conv(
                torch.ones(9, 1), torch.ones(1, 2), None, case.offsets, True
            )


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


def test_the_scans_keep_their_released_names():
    for old, new in (("head_scan", "mamba2_scan"), ("delta_scan", "gated_delta_rule")):
        assert getattr(packed, old) is getattr(packed, new)
        for suffix in ("", "_backward"):
            assert getattr(packed.ops, old + suffix) is getattr(packed.ops, new + suffix)
