"""Each command on an encoder-decoder, and on a model that cannot do what the command asks."""

import json

import pytest

import unpad
from tests.support.batch_jobs import read_results, save_byte_model, write_rows

CONTEXT = 32


def save(model, folder):
    """With a tokenizer that reads bytes."""
    for name in ("config.json", "model.safetensors"):
        (save_byte_model(folder) / name).unlink()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """Its checkpoint asks for beams, as the published ones do."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = dict(layers=1, attention_heads=2, ffn_dim=32)
    config = transformers.BartConfig(
        vocab_size=257,
        d_model=32,
        max_position_embeddings=CONTEXT,
        init_std=0.5,
        eos_token_id=256,
        forced_eos_token_id=None,
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(num_beams=3, max_length=9, min_length=9)
    return save(model, tmp_path_factory.mktemp("bart"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    import transformers

    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=257, **sizes))
    return save(model, tmp_path_factory.mktemp("bert"))


def test_generate_and_batch_use_the_checkpoints_beams(unpad_command, bart, tmp_path):
    prompts = ["a" * (CONTEXT - 2), "b"]
    with unpad.LLM(bart, threads=1, kv_dtype="float32") as llm:
        expected = llm.generate(prompts, num_beams=3)
    outcome = unpad_command("generate", bart, prompts[0])
    assert outcome.out == expected[0].text + "\n" and "8 new in" in outcome.err
    assert "is full" not in outcome.err  # the prompt has a context of its own
    data, out = write_rows(tmp_path / "in.txt", prompts), tmp_path / "out.jsonl"
    unpad_command("batch", bart, data, "--out", out, "--limit", 1)
    assert (
        json.loads(unpad_command("batch", bart, data, "--out", out, "--json").out)["resumed"] == 1
    )
    results = [(it["token_ids"], it["score"]) for it in read_results(out)]
    assert results == [(it.token_ids, it.outputs[0].score) for it in expected]


def test_a_job_of_an_encoder_decoder_covers_its_other_files(unpad_command, bart, tmp_path):
    data, out = write_rows(tmp_path / "in.txt", ["a", "b"]), tmp_path / "out.jsonl"
    unpad_command("batch", bart, data, "--out", out, "--limit", 1)
    (bart / "source.spm").write_text("changed")
    outcome = unpad_command("batch", bart, data, "--out", out)
    (bart / "source.spm").unlink()
    assert outcome.status == 1 and "different model" in outcome.err


def test_bench_gives_the_prompt_and_the_output_a_context_each(unpad_command, bart):
    flags = ["--max-input-tokens", CONTEXT, "--n-iterations", 1, "--json", "--max-new-tokens"]
    [figures] = unpad_command("bench", bart, *flags, CONTEXT - 1).json_lines()
    tokens = figures["output_tokens_per_second"] * figures["total_seconds"]
    assert tokens == pytest.approx(CONTEXT - 1)
    assert "do not fit" in unpad_command("bench", bart, *flags, CONTEXT).err


def test_a_model_that_lacks_a_call_says_so(unpad_command, bart, bert, tmp_path):
    text, out = write_rows(tmp_path / "in.txt", ["a"]), tmp_path / "out.jsonl"
    for call, arguments in [
        ("generate", ["generate", bert, "a"]),
        ("chat", ["chat", bert]),  # before any message is read
        ("generate", ["bench", bert, "--max-input-tokens", 999]),
        ("generate", ["batch", bert, text, "--out", out]),
        ("score", ["perplexity", bart, text]),
        ("embed", ["embed", bart, text, "--out", out]),
        ("transcribe", ["transcribe", bart, text]),
    ]:
        outcome = unpad_command(*arguments)
        assert outcome.status == 1 and f"does not support {call}; it has" in outcome.err
    assert not out.exists()
