"""Forests of shared prefixes against float64 definitions that see one sequence at a time."""

import random
from contextlib import ExitStack

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.nn.test_packed import on_every_isa
from tests.support.packed import assert_near, offsets_of, random_parents, with_gradients
from tests.support.packed_cases import LENGTHS, SEQUENCE_CASES, Attention, Mamba2Scan
from unpad.errors import OptionError
from unpad.nn import ops, packed

each_op = pytest.mark.parametrize("kind", SEQUENCE_CASES)


def random_forest(kind, seed):
    """Even seeds have many segments shorter than a convolution, and odd ones a few longer."""
    draw = random.Random(seed)
    lengths = draw.choices(LENGTHS[:-1], k=5) if seed % 2 else draw.choices(LENGTHS[:5], k=10)
    return kind.forest(seed, lengths, random_parents(draw, len(lengths)))


def without_kernels():
    stack = ExitStack()
    for name in ops.SIGNATURES:
        for op in getattr(ops, name), getattr(ops, f"{name}_backward"):
            stack.enter_context(op.set_kernel_enabled("cpu", False))
    return stack


@each_op
@pytest.mark.parametrize("seed", range(6))
def test_a_forest_equals_its_sequences(kind, seed, monkeypatch):
    case = random_forest(kind, seed)
    expected = with_gradients(case.run_alone(), case.leaves)
    for _ in on_every_isa(monkeypatch):
        assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)
    with without_kernels():
        assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)


@each_op
def test_long_segments_and_several_tasks_keep_their_bits_on_any_thread_count(kind):
    lengths = [254, 1, 3, 129, 0, 130, 64, 20, 100, 33, 65, 2]
    parents = [-1, 0, 1, 1, 0, 4, 4, -1, 7, 7, 9, -1]
    case, runs = kind.forest(3, lengths, parents, width=5, size=5, taps=7, window=200), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        y = case.run()[0]
        runs.append([y, *torch.autograd.grad(y, case.leaves, y.detach())])
    assert all(map(torch.equal, runs[0] * 2, runs[1] + runs[2]))
    expected = with_gradients(case.run_alone(), case.leaves)
    assert_near(with_gradients(case.run(), case.leaves), expected, floor=case.floor)


@each_op
def test_a_forest_of_roots_has_the_bits_of_plain_packing(kind):
    case = kind.forest(1, [70, 0, 5], [-1, -1, -1])
    found = with_gradients(case.run(), case.leaves)
    case.parents = None
    assert all(map(torch.equal, found, with_gradients(case.run()[0], case.leaves)))


@each_op
def test_nothing_reaches_an_ancestor_or_a_sibling(kind):
    case = kind.forest(0, [5, 17, 2, 3], [-1, 0, 0, 2], window=None, taps=7)
    sibling = (torch.arange(case.tokens) >= 5) & (torch.arange(case.tokens) < 22)
    rows = {name: x for name, x in case.rows.items() if x is not None}
    y = case.run()[0][~sibling]
    assert not any(grad[sibling].any() for grad in with_gradients(y, list(rows.values()))[1:])
    poisoned = {name: x + torch.where(sibling, torch.nan, 0)[:, None] for name, x in rows.items()}
    assert torch.equal(case.run(**poisoned)[0][~sibling], y)


def test_dropout_draws_what_plain_torch_draws():
    case = Attention.forest(0, [70, 3, 9, 66], [-1, 0, 1, 0], window=None)
    case.dropout = 0.3
    torch.manual_seed(5)
    found = with_gradients(case.run(), case.leaves)
    torch.manual_seed(5)
    with without_kernels():
        assert_near(found, with_gradients(case.run(), case.leaves), floor=case.floor)


@pytest.mark.parametrize("kind", [Attention, Mamba2Scan])
def test_compiling_and_checkpointing_change_nothing(kind):
    case = kind.forest(1, [5, 9, 2], [-1, 0, 0], sinks=True)
    compiled = torch.compile(case.packed, fullgraph=True, dynamic=False, backend="aot_eager")
    expected = with_gradients(case.run(), case.leaves)
    for outputs in (
        compiled(offsets=case.offsets, parents=case.parents, **case.tensors),
        checkpoint(case.run, use_reentrant=False),
    ):
        assert_near(with_gradients(outputs, case.leaves), expected, 1e-6)


@each_op
def test_a_forest_may_have_no_tokens(kind):
    case = kind.forest(0, [0, 0], [-1, 0])
    assert all(x.isfinite().all() for x in with_gradients(case.run(), case.leaves))


@each_op
@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ([0, 0, 0, 0], r"parents\[0\] is 0"),
        ([-1, 2, 0, 0], r"parents\[1\] is 2"),
        ([-1, 0, -2, 0], r"parents\[2\] is -2"),
        ([-1, -1, 0, 1], r"parents\[2\] is 0: segments must be in depth-first order"),
        ([-1, 0, 0, 2**32], r"parents\[3\]"),
        ([-1, 0, 0], r"parents must be .* \[segments\]"),
        ([-1.0, 0, 0, 0], "parents must be an int32 or int64"),
    ],
)
def test_bad_parents_are_refused(kind, parents, message):
    case = kind.forest(0, [2, 3, 0, 1], parents)
    for kernels in (ExitStack, without_kernels):
        with kernels(), pytest.raises(OptionError, match=message):
            case.run()


def test_a_forest_has_no_states():
    x, offsets, parents = torch.ones(4, 4), offsets_of([1, 3]), torch.tensor([-1, 0]).int()
    with pytest.raises(OptionError, match="parents cannot be combined"):
        packed.causal_conv(x, x, None, offsets, history=torch.ones(2, 4, 4), parents=parents)
    with pytest.raises(OptionError, match="parents cannot be combined"):
        packed.selective_scan(x, x, x, x, x, None, offsets, return_state=True, parents=parents)
    with pytest.raises(OptionError, match="parents cannot be combined"):
        ops.selective_scan(x, x, x, x, x, None, None, None, None, offsets, True, True, parents)
    with pytest.raises(OptionError, match="one entry for each segment"):
        ops.causal_conv(x, x, None, offsets, True, parents[:1])


def test_a_kernel_registered_without_parents_still_serves_plain_packing(monkeypatch):
    def released(x, weight, bias, offsets, silu):
        return x * 2

    monkeypatch.setitem(ops.causal_conv._backend_fns, "cpu", released)
    x = torch.ones(4, 4)
    assert torch.equal(packed.causal_conv(x, x, None, offsets_of([4])), x * 2)
