"""The fused kernels against plain torch in float64, and the arena that holds their results."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from unpad import _native, machine
from unpad.nn import arena, reference
from unpad.training import head, matmul, native, rowwise

BASE_SETS = [it for it in _native.instruction_sets() if "_" not in it]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2}


@pytest.fixture(params=BASE_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(machine.INSTRUCTION_SET_VARIABLE, request.param)


def draw(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def check(ours, plain, inputs, dtype=torch.float32):
    """The result and every gradient, relative to their largest elements."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        y = ours(*inputs)
    expected, dy = plain(*wide), torch.randn(y.shape).to(y.dtype)
    found = y, *torch.autograd.grad(y, inputs, dy)
    for a, b in zip(found, (expected, *torch.autograd.grad(expected, wide, dy)), strict=True):
        assert (a - b).abs().max() <= TOLERANCES[dtype] * b.abs().max()


def test_the_matmul_is_exact_on_integers_in_any_layout_and_on_any_threads(instruction_set):
    pick = random.Random(0)
    torch.manual_seed(0)

    def operand(rows, columns):
        whole = torch.randint(-9, 9, (max(rows, columns) + 1,) * 2).float()
        return pick.choice([whole, whole.T])[1 : rows + 1, :columns]

    for _ in range(40):
        rows, columns, depth = (pick.choice([0, 1, 7, 16, 49, 96, 295, 330]) for _ in range(3))
        a, b, addend = operand(rows, depth), operand(depth, columns), operand(rows, columns)
        frame = torch.full((rows + 1, columns + 3), 0.5)
        out = frame[:rows, :columns].copy_(addend)
        torch.set_num_threads(pick.choice([1, 2, 3]))
        native.call("multiply", out, a, b, out, 2.0)
        assert torch.equal(out, 2 * a @ b + addend)
        assert (frame == 0.5).sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("rows", [5, 90], ids=["adapter apart", "adapter merged"])
@pytest.mark.parametrize(
    ("dtype", "own"), [(dtype, own) for dtype in TOLERANCES for own in (False, True)]
)
def test_a_linear_layer_with_lora_on_each_gemm(monkeypatch, rows, dtype, own):
    monkeypatch.setattr(matmul, "beats_blas", lambda: own)
    monkeypatch.setattr(matmul, "has_bf16_matmul", lambda: not own)
    monkeypatch.setattr(matmul, "_BLOCK_ELEMENTS", 1)
    check(
        lambda x, w, bias, down, up: matmul.linear(x, w.T, bias, (down, up, 0.3)),
        lambda x, w, bias, down, up: x @ w + bias + 0.3 * x @ down.T @ up.T,
        draw((rows, 21), (21, 70), (70,), (3, 21), (70, 3)),
        dtype,
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_norms_gates_and_rotations(instruction_set, dtype):
    x, gates = draw((7, 44), (7, 44), dtype=dtype)
    weight, angles = torch.randn(44, requires_grad=True), torch.randn(7, 18)
    check(
        lambda x, weight: rowwise.rms_norm(x, weight, 22, 0.1),
        lambda x, weight: functional.rms_norm(x.view(7, 2, 22), [22], eps=0.1).flatten(1) * weight,
        [x, weight],
        dtype,
    )
    for name in rowwise.GATES:
        plain = partial(lambda f, gates, x: f(gates) * x, reference.ACTIVATIONS[name])
        check(partial(rowwise.gate, function=name), plain, [gates, x], dtype)
    rotation = {"angles": angles, "head_size": 22, "start": 3}
    check(partial(rowwise.rope, **rotation), partial(reference.rotate, **rotation), [x], dtype)


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("on_cpu", [True, False], ids=["native", "as on a GPU"])
def test_the_head_gives_each_loss_and_their_sum(monkeypatch, cap, dtype, on_cpu):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 4 * 1101)
    monkeypatch.setattr(native, "takes", lambda *tensors: on_cpu)
    x, weight = draw((10, 3), (1101, 3))
    targets = torch.tensor([0, 1100, *range(8)])

    def plain(x, weight):
        logits = reference.soft_cap(x @ weight.T.to(x.dtype), cap)
        return functional.cross_entropy(logits, targets, reduction="none")

    rows = partial(head.cross_entropy_rows, targets=targets, cap=cap)
    summed = partial(head.cross_entropy_sum, targets=targets, cap=cap)
    check(rows, plain, [x, weight], dtype)
    check(summed, lambda *inputs: plain(*inputs).sum(), [x, weight], dtype)
    frozen = weight.detach()
    check(partial(rows, weight=frozen), partial(plain, weight=frozen), [x], dtype)


@pytest.mark.parametrize("spike", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_its_rows_loss(spike):
    logits, losses = torch.zeros(2, 37), torch.empty(2)
    logits[1, 36] = spike
    native.call("cross_entropy", losses, logits, torch.tensor([0, 0]), 0.0)
    assert losses.isfinite().tolist() == [True, False]


def test_the_arena_never_lends_memory_twice_and_gets_all_of_it_back(monkeypatch):
    monkeypatch.setattr(arena, "_BLOCK_BYTES", 4096)
    memory, pick, held = arena.Arena(), random.Random(0), {}
    for number in range(2000):
        shape = pick.randint(1, 40), pick.choice([1, 3, 30])
        # Only a view is kept, as autograd may do.
        held[number] = torch.from_numpy(memory.empty(shape)).fill_(number)[-1:].T
        assert held[number].untyped_storage().data_ptr() % 64 == 0
        while len(held) > pick.randint(5, 30):
            old = pick.choice(list(held))
            assert (held.pop(old) == old).all()
        if number % 100 == 0:
            memory.release()
    assert len(memory._blocks) < 15
    held.clear()
    memory.release()
    assert not memory._blocks


def test_the_arena_reuses_what_a_step_freed():
    memory = arena.Arena()
    first, second = memory.empty((9, 9)), memory.empty((9, 9))
    address = first.ctypes.data
    del first, second
    assert memory.empty((18, 9)).ctypes.data == address
