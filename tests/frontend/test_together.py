"""Several models under one memory budget."""

import random
import re
import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import unpad
from tests.support import encoder_zoo, hub
from tests.support.chat_models import babbler
from tests.support.vision_zoo import asking, picture, seeing
from tests.support.zoo import random_ids, tight_memory, tiny, variant
from unpad.backends.cpu.backend import NativeBackend
from unpad.config import EngineConfig
from unpad.errors import CheckpointError, MemoryBudgetError, OptionError
from unpad.frontend.together import Need, divide, plan_together

MIB = 1 << 20


@contextmanager
def together(models, **arguments):
    with ExitStack() as stack:
        yield list(map(stack.enter_context, unpad.LLM.together(models, threads=1, **arguments)))


def kinds():
    return [encoder_zoo.tiny("bert").folder, encoder_zoo.tiny("bart").folder, babbler()]


def test_shares_stay_in_the_limit_and_nobody_has_spare_while_another_lacks_context():
    chance = random.Random(0)
    for _ in range(2000):
        needs = []
        for _ in range(chance.randint(1, 5)):
            least, cache = chance.randint(1, 100), chance.choice((0, 10, 1000))
            needs.append(Need(least, least + chance.randint(0, cache), cache))
        least, full = sum(it.least for it in needs), sum(it.full for it in needs)
        limit = chance.randint(least, 2 * full)
        shares = divide(limit, needs)
        assert min(limit, full) - len(needs) <= sum(shares) <= limit
        for share, need in zip(shares, needs, strict=True):
            assert share >= (need.full if limit >= full else need.least)
            assert limit >= full or share <= need.full


def test_too_little_memory_names_each_share_before_a_weight_is_read(monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(MemoryBudgetError) as refusal:
        patch.delattr(NativeBackend, "load")
        unpad.LLM.together(kinds(), threads=1, memory="120MiB")
    message = str(refusal.value)
    assert all(f"{name} " in message for name in kinds()) and "allows 120.0 MiB" in message
    least, *shares, full, _ = map(float, re.findall(r"([\d.]+) MiB", message))
    assert len(shares) == 3 and sum(shares) == pytest.approx(least, abs=0.2)

    with together(kinds(), memory=int((full + 0.1) * MIB)) as llms:
        assert llms[2].context == 65536 and "lowered" not in caplog.text
    with together(kinds(), memory=(memory := int((least + 0.1) * MIB))) as (bert, bart, chat):
        assert bert.plan.total + bart.plan.total + chat.plan.total <= memory
        assert f"{babbler()}: The context is lowered" in caplog.text
        options = dict(num_beams=5, min_new_tokens=bart.context)
        assert bart.generate([5, 6], **options).usage.completion_tokens > 300


def test_without_a_budget_the_models_share_the_free_memory(monkeypatch):
    monkeypatch.setattr("unpad.machine.free_memory", lambda: 500 * MIB)
    with together([babbler(), *kinds()]) as llms:
        assert 300 * MIB < sum(llm.plan.total for llm in llms) <= 450 * MIB
    monkeypatch.setattr("unpad.machine.free_memory", lambda: 200 * MIB)
    with pytest.raises(MemoryBudgetError, match=r"free memory allows 180\.0 MiB"):
        unpad.LLM.together([babbler(), *kinds()], threads=1)


def test_options_go_to_the_models_that_they_fit():
    shared = dict(step_tokens=64, prefix_cache=False)
    of_all = dict(quant="q8_0", context=48, kv_dtype="q8_0")
    of_first = dict(draft="ngram", chat_template="{{ 1 }}", tokenizer=babbler())
    config = EngineConfig(memory="1GiB", **shared, **of_all, **of_first)
    bert, bart, first, second = plan_together([*kinds(), babbler()], config)
    for own, given in ((bert, {}), (bart, {}), (first, of_all | of_first), (second, of_all)):
        assert own == EngineConfig(memory=own.memory, **shared, **given)
    found = plan_together(kinds()[:2], EngineConfig(context=48, draft=None))
    assert [(it.context, it.draft) for it in found] == [(48, None), (None, None)]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_each_model_answers_as_it_does_alone(backend):
    models, ids = [tiny("qwen3_next"), encoder_zoo.tiny("bart")], random_ids(9)
    options = dict(max_new_tokens=5, num_beams=2)
    with together([it.folder for it in models], kv_dtype="float32", backend=backend) as llms:
        for model, llm in zip(models, llms, strict=True):
            with model.llm(backend=backend) as alone:
                assert llm.generate(ids, **options) == alone.generate(ids, **options)


def test_a_vision_tower_has_room_in_a_budget_that_holds_whole_contexts():
    models, chat = [babbler(), seeing().folder], asking(picture(70, 40), "hi")
    with pytest.raises(MemoryBudgetError) as refusal:
        unpad.LLM.together(models, threads=1, memory="1MiB")
    full = float(re.search(r"([\d.]+) MiB for their whole", str(refusal.value))[1])
    with together(models, memory=(memory := int((full + 0.1) * MIB))) as llms:
        assert llms[1].chat(chat, max_new_tokens=1).usage.completion_tokens == 1
        assert llms[1].plan.vision and sum(llm.plan.total for llm in llms) <= memory


def test_a_mixture_of_experts_takes_what_the_others_leave(caplog):
    experts, bert = variant("qwen3_moe", hidden_size=256), encoder_zoo.tiny("bert")
    options = dict(kv_dtype="float32", draft=None)
    with experts.llm(context=64, **options) as alone, bert.llm() as other:
        expected = alone.logits(random_ids(9))
        memory = tight_memory(experts, 64, **options) + other.plan.total - alone.plan.weights // 8
    with together([bert.folder, experts.folder], memory=memory, context=64, **options) as llms:
        np.testing.assert_array_equal(llms[1].logits(random_ids(9)), expected)
        assert sum(llm.plan.total for llm in llms) <= memory
    assert "Experts are read from the checkpoint" in caplog.text


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    yield from hub.serve(tmp_path, monkeypatch)


def test_nothing_is_downloaded_for_models_that_do_not_fit(request):
    models, folder = [hub.REPO, babbler()], tiny("llama").folder
    server = request.getfixturevalue("local_hub")
    shutil.copytree(folder, server.folder, dirs_exist_ok=True)
    with pytest.raises(MemoryBudgetError, match=hub.REPO):
        unpad.LLM.together(models, threads=1, memory="110MiB")
    assert "model.safetensors" not in server.sent
    with together(models, memory="300MiB"):
        assert "model.safetensors" in server.sent


def test_a_model_that_fails_to_load_is_named_and_the_others_are_closed(monkeypatch):
    loaded, load = [], NativeBackend.load

    def fails_second(backend, *sizes):
        if loaded:
            raise CheckpointError("a tensor is cut short")
        loaded.append(backend)
        load(backend, *sizes)

    monkeypatch.setattr(NativeBackend, "load", fails_second)
    with pytest.raises(CheckpointError, match=f"{kinds()[1]}: a tensor is cut short"):
        unpad.LLM.together(kinds(), threads=1)
    assert not loaded[0].programs


@pytest.mark.parametrize(
    ("models", "arguments", "cause"),
    [("a", {}, "list of models"), (None, {}, "list of models"), (["a"], {"contxt": 1}, "contxt")],
)
def test_mistakes_are_named(models, arguments, cause):
    with pytest.raises(OptionError, match=cause):
        unpad.LLM.together(models, **arguments)
