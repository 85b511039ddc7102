"""The Triton kernels against the float64 definitions: on a GPU, or tiny in Triton's interpreter."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.support.devices import GPU, needs_gpu
from tests.support.packed import assert_near, with_gradients
from tests.support.packed_cases import (
    CASES,
    SEQUENCE_CASES,
    Attention,
    Conv,
    GatedDeltaRule,
    GatedNorm,
    Mamba2Scan,
    SelectiveScan,
)
from unpad.errors import UnsupportedError
from unpad.nn import kernel_check, ops

pytest.importorskip("triton")
import_module("benchmarks.interpreter")  # teaches it bfloat16
DEVICE = "cuda" if GPU else "cpu"
each_op = pytest.mark.parametrize("kind", CASES)
each_sequence_op = pytest.mark.parametrize("kind", SEQUENCE_CASES)

# The interpreter is slow, so its tiles are small enough for a few tokens to fill several.
SMALL_TILES = {
    "causal_conv": dict(CHUNK=4, CHANNELS=4),
    "selective_scan": dict(CHUNK=4, RUN=2, CHANNELS=4),
    "mamba2_scan": dict(CHUNK=16, BLOCK=16),
    "gated_delta_rule": dict(CHUNK=16, BLOCK=16),
    "attention": dict(CHUNK=16, BLOCK=16),
}
EVERYTHING = dict(optional=True, keep_state=True, softplus=True, silu=True, sinks=True)
NOTHING = dict(optional=False, keep_state=False, softplus=False, silu=False, sinks=False)
# Lengths, sizes that need several blocks, and sizes with several groups of heads.
TINY = {
    Conv: ([6, 0, 2], dict(width=5, taps=4), dict(width=3, taps=2)),
    SelectiveScan: ([1, 0, 9], dict(width=5, size=3), dict(width=2, size=2)),
    Mamba2Scan: (
        [3, 0, 34],
        dict(groups=1, served=2, width=17, size=18, limits=(0.3, 1)),
        dict(groups=2, served=2, width=2, size=3),
    ),
    GatedDeltaRule: (
        [3, 0, 34],
        dict(groups=1, served=2, width=17, size=18, tiled=False),
        dict(groups=2, served=2, width=2, size=3, tiled=True),
    ),
    GatedNorm: ([70], dict(size=37, groups=2), dict(size=3, groups=1)),
    Attention: (
        [3, 0, 34],
        dict(groups=1, served=1, size=18, window=5),
        dict(groups=2, served=2, size=3, window=None),
    ),
}
# As in published models.
REAL = [
    (Conv, dict(width=256, taps=4)),
    (SelectiveScan, dict(width=128, size=16)),
    (Mamba2Scan, dict(groups=2, served=2, width=64, size=128, limits=(0, torch.inf))),
    (GatedDeltaRule, dict(groups=2, served=2, width=128, size=128, tiled=False)),
    (
        GatedDeltaRule,
        dict(groups=1, served=2, width=32, size=256, optional=False, keep_state=False),
    ),
    (GatedNorm, dict(size=4096, groups=2)),
    (Attention, dict(groups=2, served=3, size=64, window=None)),
    (Attention, dict(groups=2, served=2, size=128, window=100, optional=False)),
    (Attention, dict(groups=1, served=2, size=512, window=None, optional=False)),
]


@pytest.fixture(autouse=True)
def interpreted_without_a_gpu(monkeypatch):
    if GPU:
        return
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call, seen = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        """The interpreter would patch triton.language at each call, which is most of its time."""
        if function.fn.__module__ in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(function.fn.__module__)
        return patch_and_call(function, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)
    for name in ops.SIGNATURES:
        for op in getattr(ops, name), getattr(ops, f"{name}_backward"):
            monkeypatch.setitem(op._backend_fns, "cpu", op._backend_fns["cuda"])
    for module, sizes in SMALL_TILES.items():
        for name, size in sizes.items():
            monkeypatch.setattr(import_module(f"unpad.nn.kernels.{module}"), name, size)


def on_device(case, dtype=torch.float32):
    """The case's arguments with their strides. Its own rows are rounded to the dtype too."""
    moved = {"offsets": case.offsets.to(DEVICE)}
    if case.parents is not None:
        moved["parents"] = case.parents.to(DEVICE)
    for name, x in case.tensors.items():
        moved[name] = None
        if x is not None:
            narrow = dtype if name in case.rows else torch.float32
            x.data.copy_(x.to(narrow))
            storage = torch.empty(0).set_(x.untyped_storage()).to(DEVICE, narrow, copy=True)
            moved[name] = storage.as_strided(x.shape, x.stride(), x.storage_offset())
            moved[name].requires_grad_()
    return moved


def results(case, arguments):
    leaves = [x for x in arguments.values() if x is not None and x.requires_grad]
    return with_gradients(case.packed(**arguments), leaves)


def check(case, dtype=torch.float32):
    found = results(case, on_device(case, dtype))
    assert found[0].dtype == dtype
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}[dtype]
    assert_near(found, with_gradients(case.run_alone(), case.leaves), tolerance, case.floor)


@each_op
def test_every_option_equals_one_at_a_time(kind):
    lengths, blocks, _ = TINY[kind]
    check(kind(0, lengths, **blocks, **EVERYTHING))


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_no_option_equals_one_at_a_time_in_16_bits(kind, dtype):
    lengths, _, groups = TINY[kind]
    lengths = [lengths[-1] // 2 + 1, 2] if GPU or dtype == torch.bfloat16 else [3]
    check(kind(0, lengths, **groups, **NOTHING), dtype)


@needs_gpu
@each_op
@pytest.mark.parametrize("seed", range(3))
def test_awkward_sizes_equal_one_at_a_time(kind, seed):
    check(kind(seed))


@needs_gpu
@pytest.mark.parametrize(("kind", "sizes"), REAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_real_sizes_equal_one_at_a_time(kind, sizes, dtype):
    check(kind(0, [200, 1, 0, 64, 70], **EVERYTHING | sizes), dtype)


@needs_gpu
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_few_long_sequences_use_torchs_flash_attention(window, dtype, monkeypatch):
    monkeypatch.delattr("unpad.nn.kernels.attention._Call")
    sizes = dict(groups=2, served=2, size=64, window=window, optional=False)
    check(Attention(0, [700, 0, 1, 330], **sizes), dtype)


@each_op
def test_nothing_crosses_a_boundary_or_waits_for_the_host(kind):
    middle = 130 if GPU else 5
    sizes = (
        TINY[kind][1] | EVERYTHING if GPU else TINY[kind][2] | NOTHING | dict(groups=1, served=1)
    )
    case = kind(0, [2, middle, 1], **sizes)
    own, runs = slice(2, 2 + middle), []
    for poisoned in (False, True):
        arguments = on_device(case)
        rows = [arguments[name] for name in case.rows if arguments[name] is not None]
        for x in rows if poisoned else ():
            x.data[: own.start] = x.data[own.stop :] = torch.nan
        if GPU:
            torch.cuda.set_sync_debug_mode("error")
        try:
            y = case.packed(**arguments)[0][own]
            runs.append([y, *torch.autograd.grad(y, rows, y.detach())])
        finally:
            if GPU:
                torch.cuda.set_sync_debug_mode("default")
    (y, *clean), (dirty_y, *dirty) = runs
    assert torch.equal(y, dirty_y)
    assert all(a[own].equal(b[own]) for a, b in zip(clean, dirty, strict=True))
    assert all(x[own].any() and not x[: own.start].any() and not x[own.stop :].any() for x in clean)


@pytest.mark.parametrize("kind", [SelectiveScan, Mamba2Scan, GatedDeltaRule])
def test_sudden_decays_stay_accurate(kind):
    sizes = TINY[kind][1] | EVERYTHING if GPU else TINY[kind][2] | EVERYTHING | dict(groups=1)
    case = kind(
        0, [300 if GPU else TINY[kind][0][-1] // 2 + 1], **sizes | dict(limits=(0, torch.inf))
    )
    with torch.no_grad():
        case.shared["a"].fill_(-30)
        case.rows["dt"].sub_(4)[::8] += 20
    check(case)


@pytest.mark.parametrize("forest", [False, True])
def test_dropout_draws_what_plain_torch_draws(forest):
    sizes = dict(groups=1, served=2, size=4, window=None)
    case = Attention(0, [2, 18], **sizes)
    if forest:
        case = Attention.forest(0, [2, 1, 3], [-1, 0, 0], **sizes)
    case.dropout, arguments = 0.3, on_device(case)
    torch.manual_seed(5)
    found = results(case, arguments)
    torch.manual_seed(5)
    with (
        ops.attention.set_kernel_enabled(DEVICE, False),
        ops.attention_backward.set_kernel_enabled(DEVICE, False),
    ):
        assert_near(found, results(case, arguments), floor=case.floor)


@each_op
def test_a_batch_may_have_no_tokens(kind):
    case = kind(0, [0], **TINY[kind][1], **EVERYTHING)
    check(case)


@pytest.mark.parametrize("edges", [[-5, 99, 3], [2**31 - 1, -(2**31), 4]])
def test_bad_offsets_never_reach_out_of_bounds(edges):
    from unpad.nn.kernels import causal_conv

    rows = torch.full((300, 4), torch.nan, device=DEVICE)
    x, y = rows[100:104].fill_(1), rows[200:204].fill_(0)
    offsets = torch.tensor(edges, dtype=torch.int32, device=DEVICE)
    causal_conv._run(x, torch.ones(4, 2, device=DEVICE), None, offsets, None, y, False, 1)
    assert rows.isfinite().sum() == x.numel() + y.numel()


@each_sequence_op
def test_a_forest_equals_its_sequences(kind):
    """A chain with links shorter than a convolution, an empty parent, siblings, a second tree."""
    long = 130 if GPU else 5 if kind in (Conv, SelectiveScan) else 17
    lengths, parents = [long, 1, 0, 2, 1, long, 1, 2], [-1, 0, 1, 2, 1, 0, -1, 6]
    sizes = TINY[kind][1 if GPU else 2] | EVERYTHING | dict(groups=1, served=1, taps=5, window=19)
    check(kind.forest(0, lengths, parents, **sizes))


@needs_gpu
@pytest.mark.parametrize(("kind", "sizes"), [each for each in REAL if each[0] is not GatedNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_real_forests_equal_their_sequences(kind, sizes, dtype):
    lengths, parents = [200, 1, 0, 64, 70, 3, 9], [-1, 0, 1, 2, 0, -1, 5]
    check(kind.forest(0, lengths, parents, **EVERYTHING | sizes), dtype)


def test_bad_parents_are_clamped_to_earlier_segments():
    from unpad.nn.kernels.forest import describe

    offsets = torch.tensor([0, 99, -5, 3, 4], dtype=torch.int32, device=DEVICE)
    parents = offsets.new_tensor([0, 2**31 - 1, -(2**31), 3])
    found, _, ends = describe(offsets, parents, torch.ones(4, 1, device=DEVICE)).T.tolist()
    assert found == [-1, 0, -1, 2]
    assert all(segment < end <= 4 for segment, end in enumerate(ends))


def test_the_kernel_check_tells_a_miscompiled_kernel_from_a_right_one(monkeypatch):
    from unpad.nn.kernels import mamba2_scan

    if not GPU:
        monkeypatch.setattr(kernel_check, "DEVICES", {"cpu"})
        monkeypatch.setattr(kernel_check, "LENGTHS", (3, 0, 0))
    case = Mamba2Scan(0, [1], **TINY[Mamba2Scan][2] | NOTHING | dict(groups=1, softplus=True))

    def first_pass():
        with kernel_check.KernelCheck(torch.device(DEVICE)).first_pass("train"):
            case.packed(**on_device(case, torch.float16))

    def with_b_and_c_swapped(*arguments, backward=mamba2_scan.backward):
        dx, ddt, da, db, dc = backward(*arguments)
        return [dx, ddt, da, dc, db]

    first_pass()
    monkeypatch.setattr(mamba2_scan, "backward", with_b_and_c_swapped)
    with pytest.raises(UnsupportedError, match=r"mamba2_scan kernel .* float16: the gradient of b"):
        first_pass()


def test_a_key_too_large_for_a_program_is_refused():
    case = GatedDeltaRule(0, [1], size=257)
    with pytest.raises(UnsupportedError, match="at most 256"):
        case.packed(**on_device(case))


@pytest.mark.skipif(GPU, reason="the other tests compile them")
def test_the_kernels_compile_for_each_architecture():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_training_kernels"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines()[-1] == "not compiled: []"
