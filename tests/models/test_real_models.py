"""SmolLM2 and GPT-2, as downloaded, against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers

import unpad

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper counted the ships each evening, and wrote their names in a green book. "
    "In 1887 there were forty-two of them; by 1901, only nine came past the rocks, so she began to"
)


@pytest.fixture(scope="module", params=[SMOL, "openai-community/gpt2"])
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


# GPT-2's last hidden state has huge outliers, so rounding its head moves a token's score by about
# 0.5, and the mean of these 40 by about 0.08. The bounds allow three times that.
@pytest.mark.parametrize(
    ("settings", "most"),
    [(dict(quant="q8_0", kv_dtype="q8_0"), 0.25), (dict(quant="q4_0"), 0.5)],
)
def test_quantising_at_load_shrinks_the_weights_and_keeps_the_model(pair, settings, most):
    name, exact, _, _ = pair
    with unpad.LLM(name, threads=1, **settings) as llm:
        assert llm.plan.weights < 0.55 * exact.plan.weights
        assert abs(llm.score(TEXT).mean() - exact.score(TEXT).mean()) < most


def test_a_chat_ends_at_the_end_of_its_turn():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    with unpad.LLM(SMOL, threads=1, quant="q8_0") as llm:
        result = llm.chat(messages, max_new_tokens=60)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert "Paris" in result.text and "<|" not in result.text
    assert (result.finish_reason, result.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
    assert result.usage.prompt_tokens == len(prompt)
