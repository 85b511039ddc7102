"""Adapters that peft wrote, against peft's own results."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import unpad
from tests.support import encoder_zoo
from tests.support.adapters import adapt, adapters_of, folders, generate_together
from tests.support.devices import DEVICES, on_torch
from tests.support.gguf_models import write_model
from tests.support.zoo import ZOO, random_ids, tiny
from unpad import _native
from unpad.machine import INSTRUCTION_SET_VARIABLE

IDS = random_ids(40)


def check(llm, adapters, ids=IDS, atol=3e-4):
    for name, adapter in adapters.items():
        np.testing.assert_allclose(llm.logits(ids, adapter=name), adapter.logits(ids), atol=atol)


@pytest.mark.parametrize("name", ZOO)
def test_logits_match_pefts_over_a_folder_and_over_a_gguf_file(name):
    adapters = adapters_of(name)
    assert np.abs(adapters["all"].logits(IDS) - tiny(name).logits(IDS)).max() > 0.1
    for model in (tiny(name), replace(tiny(name), folder=write_model(tiny(name)))):
        with model.llm(adapters=folders(adapters), step_tokens=29) as llm:
            check(llm, adapters)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_each_instruction_set_over_several_blocks_of_rows(instruction_set, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
    adapters = adapters_of("deepseek_v3")
    with tiny("deepseek_v3").llm(adapters=folders(adapters), threads=2) as llm:
        check(llm, adapters, random_ids(230))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba", "deepseek_v3"])
def test_mixed_steps_on_the_torch_back_end_follow_peft(name, device):
    """Decoding goes through the static buffers of CUDA graphs, with a filler row."""
    adapters, names = adapters_of(name), ["some", None, "all"]
    prompts = [random_ids(length) for length in (9, 3, 1)]
    with on_torch(name, device, adapters=folders(adapters), draft=None) as llm:
        results = generate_together(llm, prompts, names, max_new_tokens=4, logprobs=True)
        assert llm.stats.filler_rows > 0
    for prompt, chosen, result in zip(prompts, names, results, strict=True):
        logits = adapters.get(chosen, tiny(name)).logits(prompt + result.token_ids[:-1])
        expected = torch.tensor(logits[-4:]).log_softmax(-1)[range(4), result.token_ids]
        np.testing.assert_allclose(result.outputs[0].logprobs, expected, atol=3e-4)


def test_patterns_set_each_modules_rank_and_alpha():
    patterns = dict(
        rank_pattern={"layers.1.mlp.up_proj": 33, "k_proj": 1, r"0\.mlp\.\w+": 16},
        alpha_pattern={"^model.layers.0.self_attn.v_proj": 30, "up_proj": 0.5, "proj": 99},
    )
    base = tiny("llama").model
    adapters = {
        "plain": adapt(base, target_modules="all-linear", **patterns),
        "rs": adapt(base, use_rslora=True, **patterns),
        "layer": adapt(base, target_modules=["q_proj", "v_proj"], layers_to_transform=[1]),
    }
    with tiny("llama").llm(adapters=folders(adapters)) as llm:
        check(llm, adapters)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_adapters_lose_nothing(dtype):
    adapter = adapt(tiny("llama").model)
    for name, weight in adapter.model.named_parameters():
        if ".lora_" in name:
            weight.data = weight.data.to(dtype).float()
    folder = adapter.edited(
        lambda stored: stored.update({k: v.to(dtype) for k, v in stored.items()})
    )
    with tiny("llama").llm(adapter=folder) as llm:
        np.testing.assert_allclose(llm.logits(IDS), adapter.logits(IDS), atol=2e-4)


@pytest.mark.parametrize("name", ["llama", "glm4_moe_lite"])
def test_over_quantised_weights_the_error_is_that_of_quantising(name):
    adapter = adapters_of(name)["all"]
    with tiny(name).llm(quant="q8_0", adapters={"a": adapter.folder}) as llm:
        plain = np.median(np.abs(llm.logits(IDS) - tiny(name).logits(IDS)))
        adapted = np.median(np.abs(llm.logits(IDS, adapter="a") - adapter.logits(IDS)))
    assert 0 < adapted < 1.5 * plain


def test_an_encoder_decoders_beams_match_pefts():
    base, ids = encoder_zoo.tiny("flan-t5"), encoder_zoo.source_ids(12)
    adapter = adapt(base.model, task_type="SEQ_2_SEQ_LM")
    options = dict(num_beams=3, max_new_tokens=6)
    expected = adapter.model.generate(input_ids=torch.tensor([ids]), **options)[0, 1:].tolist()
    with base.llm(adapters={"a": adapter.folder}) as llm:
        results = generate_together(llm, [ids, ids], ["a", None], **options)
    assert [it.token_ids for it in results] == [expected, *base.generate(ids, **options)]
    assert results[0].token_ids != results[1].token_ids


def test_an_embedders_vectors_match_pefts():
    base, ids = encoder_zoo.tiny("bert"), encoder_zoo.source_ids(12)
    adapter = adapt(base.model)
    with torch.no_grad():
        expected = adapter.model(torch.tensor([ids])).last_hidden_state[0].mean(0)
    with base.llm(adapters={"a": adapter.folder}) as llm:
        np.testing.assert_allclose(llm.embed(ids, adapter="a"), expected, atol=1e-4)


def test_published_weights_load_from_their_adapters_folder():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapter = adapt(base, strength=0.05, in_place=True, r=4, target_modules="all-linear")
    with unpad.LLM(adapter.folder, kv_dtype="float32", threads=1) as llm:
        ids = llm.tokenizer.encode("The capital of France is")
        np.testing.assert_allclose(logits := llm.logits(ids), adapter.logits(ids), atol=2e-3)
    with adapter.model.disable_adapter():
        assert np.abs(logits - adapter.logits(ids)).max() > 0.5
