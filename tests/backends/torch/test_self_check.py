"""The check of a GPU's kernels at load, on a card that is made up."""

import pytest
import torch

from tests.support import encoder_zoo
from tests.support.devices import needs_gpu
from tests.support.fake_gpu import insert_card, plain, replace_kernel
from tests.support.zoo import ZOO, random_ids, tiny
from unpad.backends.torch.program import Program
from unpad.errors import UnsupportedError
from unpad.graph import ops


def last_row_off(when=lambda rows: True):
    def kernel(*arguments):
        y = plain(*arguments).clone()
        y[-1] += when(len(y)) * y.std()
        return y

    return kernel


def forgets_state(op, ctx, *inputs):
    y = plain(op, ctx, *inputs)
    ctx.pools.states[op.state].zero_()
    return y


def forgets_rotation(op, ctx, keys, values, *angles):
    plain(op, ctx, keys, values)


def shifts_experts(*arguments):
    ids, shares = plain(*arguments).chunk(2, 1)
    return torch.cat([(ids + 1) % 7, shares], 1)


@pytest.mark.parametrize(
    ("name", "op", "kernel", "blamed"),
    [
        ("llama", ops.Projection, last_row_off(lambda rows: rows == 1), "Projection"),
        ("llama", ops.Projection, last_row_off(lambda rows: 1 < rows <= 16), "Projection"),
        ("llama", ops.Projection, last_row_off(lambda rows: 16 < rows <= 128), "Projection"),
        ("llama", ops.Projection, last_row_off(lambda rows: rows > 128), "Projection"),
        ("llama", ops.Attend, lambda *given: plain(*given) * torch.nan, "Attend"),
        ("llama", ops.WriteCache, forgets_rotation, "Attend"),
        ("mamba2", ops.Mamba2Scan, forgets_state, "Mamba2Scan"),
        ("qwen3_moe", ops.Route, shifts_experts, "Route"),
        ("qwen3_moe", ops.Experts, last_row_off(), "Experts"),
    ],
)
def test_a_wrong_kernel_is_named(name, op, kernel, blamed, card, monkeypatch):
    replace_kernel(monkeypatch, op, kernel)
    with pytest.raises(UnsupportedError, match=f"the {blamed} kernel is wrong on the Card in"):
        tiny(name).llm(device="cuda")


def test_wrong_logits_are_found(card, monkeypatch):
    logits = Program.logits
    monkeypatch.setattr(Program, "logits", lambda *given: logits(*given).roll(1, 1))
    with pytest.raises(UnsupportedError, match="the LMHead kernel is wrong"):
        tiny("llama").llm(device="cuda")


def test_cross_attention_is_checked(card, monkeypatch):
    def attend(op, *arguments):
        return plain(op, *arguments) * (-1 if op.kind == "cross" else 1)

    model = encoder_zoo.tiny(next(iter(encoder_zoo.ENCODER_DECODERS)))
    model.llm(device="cuda").close()
    replace_kernel(monkeypatch, ops.Attend, attend)
    with pytest.raises(UnsupportedError, match="the Attend kernel is wrong"):
        model.llm(device="cuda")


@pytest.mark.parametrize(
    ("name", "limits"),
    [("gpt2", dict(context=33)), ("qwen3_5_moe", dict(context=9, step_tokens=1)), ("gemma4", {})],
)
def test_the_check_fits_any_plan_and_changes_no_answer(name, limits, card):
    with tiny(name).llm(device="cuda", **limits) as llm:
        assert "Card" in llm.description
        found, expected = llm.logits(prompt := random_ids(8)), tiny(name).logits(prompt)
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


def test_a_wrong_sampler_is_found(card, monkeypatch):
    always_first = staticmethod(lambda logits, table, samples: samples.zero_())
    monkeypatch.setattr("unpad.backends.torch.kernels.TritonKernels.sample", always_first)
    with pytest.raises(UnsupportedError, match="the sampling kernel is wrong"):
        tiny("llama").llm(device="cuda")


def test_decode_attention_is_checked_with_and_without_splits(card, monkeypatch):
    from unpad.backends.torch.kernels.attention import count_splits

    def attend(op, ctx, *inputs):
        singles = ctx.rows.singles
        if len(singles) and ctx.rows.positions[singles].max() > 128:
            is_split.add(count_splits(len(singles), ctx.step.context, processors=132) > 1)
        return plain(op, ctx, *inputs)

    is_split = set()
    replace_kernel(monkeypatch, ops.Attend, attend)
    tiny("llama").llm(device="cuda").close()
    assert is_split == {False, True}


def test_tritons_own_kernels_pass(monkeypatch):
    insert_card(monkeypatch, interpreted=True)
    tiny("llama").llm(device="cuda", dtype="float16", kv_dtype="float16", step_tokens=2).close()


@needs_gpu
@pytest.mark.parametrize("name", ZOO)
def test_no_false_alarm_in_bfloat16(name):
    tiny(name).llm(device="cuda", dtype="bfloat16", kv_dtype="float16", memory="2GiB").close()
