import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.support.packed import assert_near, offsets_of, positions_of, tiny_mamba, with_gradients
from unpad.errors import OptionError, UnsupportedError
from unpad.nn import InferenceParams, Mamba, Mamba2, to_seq_idx

LENGTHS = [4, 7, 2, 1, 66]
SmallMamba = partial(Mamba, 16, d_state=6, dt_max=1.0, layer_idx=0)
SmallMamba2 = partial(Mamba2, 16, d_state=6, headdim=8, ngroups=2, dt_max=1.0, layer_idx=0)
both = pytest.mark.parametrize("make", [SmallMamba, SmallMamba2], ids=["mamba", "mamba2"])


def inputs(length=None, batch=1):
    return torch.randn(batch, length or sum(LENGTHS), 16, requires_grad=True)


def one_at_a_time(layer, x):
    return torch.cat([layer(part) for part in x.split(LENGTHS, 1)], 1)


@pytest.mark.parametrize(("kind", "make"), [("mamba", SmallMamba), ("mamba2", SmallMamba2)])
def test_packed_equals_transformers_one_at_a_time(kind, make):
    theirs, ours, x = tiny_mamba(kind).backbone.layers[0].mixer, make(), inputs()
    ours.load_state_dict(theirs.state_dict())
    names = [name for name, _ in ours.named_parameters()]
    expected = with_gradients(one_at_a_time(theirs, x), [x, *map(theirs.get_parameter, names)])
    offsets = offsets_of(LENGTHS)
    forms = {"position_ids": positions_of(LENGTHS), "cu_seqlens": offsets}
    forms["seq_idx"] = to_seq_idx(offsets)
    for given in (forms, *({name: form} for name, form in forms.items())):
        assert_near(with_gradients(ours(x, **given), [x, *ours.parameters()]), expected)


def mamba2_by_its_definition(layer, x):
    """One sequence, with mamba-ssm's options that transformers lacks."""
    mlp, width, state = layer.d_inner - layer.d_ssm, layer.d_ssm, layer.ngroups * layer.d_state
    sizes = [mlp, mlp, width, width + 2 * state, layer.nheads]
    mlp_gate, mlp_input, gate, inner, dt = layer.in_proj(x[0]).split(sizes, 1)
    inner, b, c = functional.silu(layer.conv1d(inner.T).T[: len(dt)]).split(
        [width, state, state], 1
    )
    step = functional.softplus(dt + layer.dt_bias).clamp(*layer.dt_limit)
    logs = (-layer.A_log.exp() * step).double().cumsum(0).T
    decay = (logs[:, :, None] - logs[:, None]).clamp(max=0).exp().tril().float()
    b, c = (part.unflatten(1, (layer.ngroups, -1)) for part in (b, c))
    overlap = torch.einsum("tgn,sgn->gts", c, b).repeat_interleave(len(logs) // layer.ngroups, 0)
    inner = inner.unflatten(1, (layer.nheads, -1))
    y = torch.einsum("hts,sh,shp->thp", decay * overlap, step, inner)
    y = (y + inner * layer.D.view(layer.nheads, -1)).flatten(1)

    def norm(y):
        groups = y.unflatten(1, (layer.ngroups, -1))
        return (
            functional.rms_norm(groups, groups.shape[2:], eps=1e-5).flatten(1) * layer.norm.weight
        )

    y = (norm(y) if layer.norm_before_gate else y) * functional.silu(gate)
    y = norm(y) if layer.rmsnorm and not layer.norm_before_gate else y
    return layer.out_proj(torch.cat([functional.silu(mlp_gate) * mlp_input, y], 1))[None]


@pytest.mark.parametrize(
    "options",
    [
        {"d_ssm": 16, "D_has_hdim": True, "bias": True},
        {"norm_before_gate": True, "dt_limit": (0.05, 0.3), "d_conv": 2},
        {"rmsnorm": False, "conv_bias": False, "conv_init": 1.0},
    ],
)
def test_mamba2_options(options):
    layer, x = SmallMamba2(**options), inputs()
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    leaves = [x, *layer.parameters()]
    expected = with_gradients(one_at_a_time(partial(mamba2_by_its_definition, layer), x), leaves)
    y = layer(x[0], seqlen=x.shape[1], cu_seqlens=offsets_of(LENGTHS))[None]
    assert_near(with_gradients(y, leaves), expected)


def test_parameters_have_the_shapes_and_starting_values_of_mamba_ssm():
    first, second = Mamba(64, dtype=torch.bfloat16), Mamba2(64)
    shapes = [{n: tuple(x.shape) for n, x in m.state_dict().items()} for m in (first, second)]
    assert shapes[0] == {
        **{"A_log": (128, 16), "D": (128,), "in_proj.weight": (256, 64)},
        **{"conv1d.weight": (128, 1, 4), "conv1d.bias": (128,), "x_proj.weight": (36, 128)},
        **{"dt_proj.weight": (128, 4), "dt_proj.bias": (128,), "out_proj.weight": (64, 128)},
    }
    assert shapes[1] == {
        **{"dt_bias": (2,), "A_log": (2,), "D": (2,), "in_proj.weight": (514, 64)},
        **{"conv1d.weight": (384, 1, 4), "conv1d.bias": (384,), "norm.weight": (128,)},
        "out_proj.weight": (64, 128),
    }
    assert first.A_log.dtype == first.D.dtype == torch.float32
    assert first.A_log[5].exp().tolist() == pytest.approx(range(1, 17))
    assert first.dt_proj.weight.abs().max() <= 0.5
    assert ((second.A_log >= 0) & (second.A_log <= math.log(16))).all()
    for bias in (first.dt_proj.bias, second.dt_bias):
        assert ((functional.softplus(bias) > 9e-4) & (functional.softplus(bias) < 0.11)).all()
    assert first.dt_proj.bias._no_reinit
    assert all(x._no_weight_decay for x in (first.A_log, first.D, second.A_log, second.dt_bias))


@both
def test_a_cache_continues_where_the_last_call_stopped(make):
    layer, x, params, pieces = make(), inputs(12, batch=2), InferenceParams(12, 2), []
    params.key_value_memory_dict[0] = states = layer.allocate_inference_cache(2, 12)
    for state in states:
        state.fill_(torch.nan)
    for part in x.split([2, 1, 6, 1, 2], 1):
        pieces.append(layer(part, inference_params=params))
        params.seqlen_offset += part.shape[1]
    assert_near([torch.cat(pieces, 1)], [layer(x)])
    pieces[2].sum().backward()

    states = layer.allocate_inference_cache(2, 12)
    assert_near([torch.cat([layer.step(t, *states)[0] for t in x.split(1, 1)], 1)], [layer(x)])
    assert_near(states, params.key_value_memory_dict[0])


@both
@torch.no_grad()
def test_a_cache_that_is_reset_starts_new_sequences(make):
    layer, lengths = make(), torch.zeros(2, dtype=torch.int32)
    params = InferenceParams(max_seqlen=9, max_batch_size=2, lengths_per_sample=lengths)
    for x in (inputs(5, batch=2), inputs(7, batch=2)):
        params.reset(x.shape[1], 2)
        assert (params.max_seqlen, params.batch_size_offset, lengths.sum()) == (x.shape[1], 0, 0)
        pieces = []
        for part in x.split(3, 1):
            pieces.append(layer(part, inference_params=params))
            params.seqlen_offset += part.shape[1]
            lengths += part.shape[1]
        assert_near([torch.cat(pieces, 1)], [layer(x)])


@both
@torch.no_grad()
def test_packed_prompts_leave_a_state_for_each_sequence(make):
    layer, x, params = make(), inputs(), InferenceParams(99, 5)
    layer(x, inference_params=params, position_ids=positions_of(LENGTHS))
    for sequence, part in enumerate(x.split(LENGTHS, 1)):
        states = layer.step(part, *layer.allocate_inference_cache(1, 99))[1:]
        assert_near([state[sequence][None] for state in params.key_value_memory_dict[0]], states)
    with pytest.raises(OptionError, match="1 sequences need states"):
        layer(x, inference_params=params)


@both
def test_a_row_always_starts_a_sequence(make):
    layer, x = make(), inputs(5, batch=2)
    y = layer(x, position_ids=torch.tensor([[0, 1, 0, 1, 2], [3, 4, 5, 0, 1]]))
    expected = [layer(part) for part in x.view(1, 10, 16).split([2, 3, 3, 2], 1)]
    assert_near([y], [torch.cat(expected, 1).view(2, 5, 16)])


@both
def test_one_compilation_serves_any_boundaries(make):
    layer, x = make(), inputs()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    leaves = [x, *layer.parameters()]
    for lengths, stance in ((LENGTHS, "default"), ([79, 1], "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            y = compiled(x, position_ids=positions_of(lengths))
        expected = with_gradients(layer(x, cu_seqlens=offsets_of(lengths)), leaves)
        assert_near(with_gradients(y, leaves), expected)


@both
def test_autocast_stays_near_f32(make):
    layer, x = make(), inputs()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x, cu_seqlens=offsets_of(LENGTHS))
    leaves = [x, *layer.parameters()]
    assert y.dtype == torch.bfloat16
    assert_near(with_gradients(y, leaves), with_gradients(one_at_a_time(layer, x), leaves), 0.1)


def test_an_adapter_on_the_time_step_projection_takes_effect():
    layer, x = SmallMamba(), inputs()
    hook = layer.dt_proj.register_forward_hook(lambda module, given, result: result + 1)
    adapted = layer(x)
    hook.remove()
    layer.dt_proj.bias.data += 1
    assert_near([adapted], [layer(x)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Mamba(0), "d_model"),
        (lambda: Mamba(8, dt_init="zeros"), "dt_init"),
        (lambda: Mamba(8, dt_min=0), "dt_min"),
        (lambda: Mamba2(40), "headdim"),
        (lambda: Mamba2(64, A_init_range=(0, 1)), "A_init_range"),
        (lambda: Mamba2(64, process_group=object()), "process_group"),
        (lambda: Mamba(8)(torch.ones(3, 8)), "batch, length, 8"),
        (lambda: SmallMamba2()(torch.ones(5, 16), seqlen=2), "seqlen"),
        (lambda: Mamba(8)(torch.ones(1, 3, 8), InferenceParams(3, 1)), "layer_idx"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((OptionError, UnsupportedError), match=message):
        mistake()
