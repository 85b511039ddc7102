"""mamba-ssm's functions, against transformers' plain versions of them."""

import pytest
import torch
from transformers.models.mamba import modeling_mamba as theirs

from tests.support.packed import assert_near, with_gradients
from unpad.errors import OptionError, UnsupportedError
from unpad.nn import causal_conv1d_fn, selective_scan_fn

SEQ_IDX = torch.tensor([[0] * 2 + [1] * 7, [0] * 9])


def random(*shape):
    return torch.randn(shape, requires_grad=True)


def sequences(x):
    return x[:1, ..., :2], x[:1, ..., 2:], x[1:]


def rejoined(parts):
    return torch.cat([torch.cat(parts[:2], 2), parts[2]])


@pytest.mark.parametrize("activation", [None, "silu"])
def test_convolution_resets_at_each_boundary(activation):
    x, *weights = leaves = random(2, 6, 9), random(6, 4), random(6)
    expected = rejoined([theirs.causal_conv1d_fn(s, *weights, activation) for s in sequences(x)])
    y = causal_conv1d_fn(x, *weights, SEQ_IDX, activation=activation)
    assert_near(with_gradients(y, leaves), with_gradients(expected, leaves))


def test_convolution_continues_from_its_final_states():
    x, weight = leaves = random(2, 6, 9), random(6, 4)
    pieces, state = [], None
    for part in x.split([2, 1, 6], 2):
        out = torch.empty(2, 6, 3)
        y, state = causal_conv1d_fn(part, weight, None, None, state, True, out)
        assert state is out
        pieces.append(y)
    expected = theirs.causal_conv1d_fn(x, weight), x[..., -3:]
    assert_near(
        with_gradients((torch.cat(pieces, 2), state), leaves), with_gradients(expected, leaves)
    )


def test_scan_resets_at_each_boundary():
    u, dt, z, b, c = varying = [random(2, width, 9) for width in (6, 6, 6, 3, 3)]
    log, skip, bias = shared = random(6, 3), random(6), random(6)
    alone = [
        theirs.mamba_selective_scan(u, dt, -log.exp(), b, c, skip, z, bias, True, True)
        for u, dt, z, b, c in zip(*map(sequences, varying), strict=True)
    ]
    expected = rejoined([y for y, _ in alone]), torch.cat([state for _, state in alone])
    found = selective_scan_fn(u, dt, -log.exp(), b, c, skip, z, bias, True, True, seq_idx=SEQ_IDX)
    leaves = [*varying, *shared]
    assert_near(with_gradients(found, leaves), with_gradients(expected, leaves))


def test_each_group_of_channels_has_its_own_b():
    u, dt, a = random(2, 6, 9), torch.rand(2, 6, 9), -torch.rand(6, 3)
    b, c = random(2, 2, 3, 9), random(2, 3, 9)
    halves = zip(u.chunk(2, 1), dt.chunk(2, 1), a.chunk(2), b.unbind(1), strict=True)
    expected = torch.cat([theirs.mamba_selective_scan(*half, c) for half in halves], 1)
    assert_near([selective_scan_fn(u, dt, a, b, c)], [expected])


def test_what_is_not_implemented_or_misshapen_is_refused():
    u, a, b = random(2, 6, 9), random(6, 3), random(2, 3, 9)
    with pytest.raises(UnsupportedError, match="vary with the token"):
        selective_scan_fn(u, u, a, a, b)
    with pytest.raises(UnsupportedError, match="relu"):
        causal_conv1d_fn(u, a, activation="relu")
    with pytest.raises(OptionError, match="B must be"):
        selective_scan_fn(u, u, a, random(1, 3, 18), b)
