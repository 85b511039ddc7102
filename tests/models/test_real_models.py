"""SmolLM2, GPT-2 and SmolVLM, as downloaded, against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers

import unpad
from tests.support.texts import PROSE
from tests.support.vision_zoo import asking, picture

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = (
    "The lighthouse keeper counted the ships each evening, and wrote their names in a green book. "
    "In 1887 there were forty-two of them; by 1901, only nine came past the rocks, so she began to"
)


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def pair(request):
    model = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    with unpad.LLM(request.param, kv_dtype="float32", threads=1) as llm:
        yield request.param, llm, model, tokenizer


@torch.no_grad()
def test_logits_are_within_the_promised_distance(pair):
    _, llm, model, tokenizer = pair
    expected = model(**tokenizer(TEXT, return_tensors="pt")).logits[0].numpy()
    np.testing.assert_allclose(llm.logits(TEXT), expected, atol=2e-3, rtol=0)


def test_greedy_text_is_the_same(pair):
    _, llm, model, tokenizer = pair
    inputs = tokenizer(TEXT, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0]
    assert TEXT + llm.generate(TEXT, max_new_tokens=20).text == tokenizer.decode(ids)


# Against float32 on PROSE: the ratio of perplexities and the mean KL divergence. Rounding moves a
# ratio by about 0.005, so the divergence is the finer check. GPT-2 loses more at Q8_0 because its
# last hidden state has huge outliers.
MEASURED = {
    (SMOL, "q8_0"): (1.010, 0.0029),
    (SMOL, "q4_0"): (1.151, 0.197),
    (GPT2, "q8_0"): (1.031, 0.0205),
    (GPT2, "q4_0"): (1.122, 0.086),
}
# VNNI and Arm scale 32 activations by a power of two. The others scale 8 or 16 by an integer.
MEASURED_BY_BLOCK = {
    (SMOL, "q8_0"): (1.006, 0.0046),
    (SMOL, "q4_0"): (1.151, 0.198),
    (GPT2, "q8_0"): (1.026, 0.0167),
    (GPT2, "q4_0"): (1.118, 0.0811),
}


def log_probabilities(llm, ids):
    return torch.tensor(llm.logits(ids[:-1])).log_softmax(1)


@pytest.fixture(scope="module")
def float32_prose(pair):
    ids = pair[1].tokenizer.encode(PROSE)
    return ids, log_probabilities(pair[1], ids)


@pytest.mark.parametrize(("quant", "kv_dtype"), [("q8_0", "q8_0"), ("q4_0", "float16")])
def test_quantising_at_load_costs_the_measured_accuracy(pair, float32_prose, quant, kv_dtype):
    (name, exact, _, _), (ids, expected) = pair, float32_prose
    with unpad.LLM(name, threads=1, quant=quant, kv_dtype=kv_dtype) as llm:
        assert llm.plan.weights < 0.71 * exact.plan.weights  # 8.5 bits of 12 or more
        loss = expected - log_probabilities(llm, ids)
    sub_scales = llm.description.split(", ")[1] in ("avx2", "avx512", "portable")
    ratio, divergence = (MEASURED if sub_scales else MEASURED_BY_BLOCK)[name, quant]
    assert loss[range(len(loss)), ids[1:]].mean().exp().item() < ratio + 0.015
    assert 0.6 < (expected.exp() * loss).sum(1).mean().item() / divergence < 1.1


def test_a_chat_ends_at_the_end_of_its_turn():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    with unpad.LLM(SMOL, threads=1, quant="q8_0") as llm:
        result = llm.chat(messages, max_new_tokens=60)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert "Paris" in result.text and "<|" not in result.text
    assert (result.finish_reason, result.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
    assert result.usage.prompt_tokens == len(prompt)


def test_smolvlm_gives_transformers_ids_on_two_images():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    messages = asking(picture(640, 200), picture(30, 90), "How do these differ?")
    one_tile = transformers.Idefics3ImageProcessorPil.from_pretrained(
        name, size={"longest_edge": 512}
    )
    processor = transformers.Idefics3Processor.from_pretrained(name, image_processor=one_tile)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
    with unpad.LLM(name, kv_dtype="float32", image_tokens=64) as llm:
        result = llm.chat(messages, max_new_tokens=12)
    assert result.token_ids == ids[result.usage.prompt_tokens :]
