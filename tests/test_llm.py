"""The public class: what it takes, what it returns, and what it refuses."""

import asyncio
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import unpad
from tests.support.zoo import LLAMA, VOCAB, build, random_ids, tight_memory, tiny
from unpad import errors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    with tiny("llama").llm(context=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def talker():
    model = build("llama", **{**LLAMA, "vocab_size": 49152, "tie_word_embeddings": True})
    with model.llm(tokenizer=SMOL) as llm:
        yield llm


def test_one_prompt_gives_one_result_and_a_list_gives_a_list(llm):
    one = llm.generate([1, 2, 3], max_new_tokens=4)
    assert (len(one.token_ids), one.finish_reason, one.text) == (4, "length", "")
    assert (one.usage.prompt_tokens, one.usage.completion_tokens) == (3, 4)
    for prompt in (
        (1, 2, 3),
        np.array([1, 2, 3]),
        torch.tensor([1, 2, 3]),
        list(np.int64([1, 2, 3])),
    ):
        assert llm.generate(prompt, max_new_tokens=4).outputs == one.outputs
    assert [r.outputs for r in llm.generate(np.array([[1, 2, 3]]), max_new_tokens=4)] == [
        one.outputs
    ]
    assert llm.generate([]) == []


def test_scores_are_each_next_tokens_log_probability(llm):
    ids = random_ids(64)
    expected = torch.tensor(tiny("llama").logits(ids)).log_softmax(-1)[range(63), ids[1:]]
    long, short = llm.score([ids, ids[:1]])
    assert (long.dtype, short.shape) == (np.float32, (0,))
    np.testing.assert_allclose(long, expected, atol=1e-4)


def test_logits_are_computed_for_wanted_rows_only():
    with tiny("llama").llm(step_tokens=16, draft=None) as llm:
        llm.generate(random_ids(100), max_new_tokens=5)
        stats = llm.stats
    assert (stats.steps, stats.tokens_computed, stats.logit_rows) == (7 + 4, 104, 5)


def test_new_tokens_are_clamped_to_the_context(llm):
    assert len(llm.generate(random_ids(63)).token_ids) == 1
    assert len(llm.generate(random_ids(60), max_new_tokens=10**12).token_ids) == 4
    assert llm.generate([1], max_new_tokens=0).token_ids == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (random_ids(64), "64 tokens.*context of 64"),
        (random_ids(65), "65 tokens.*holds 64"),
        ([[1], random_ids(65)], "prompt 1: .*65 tokens"),
        ([1, -1], "id -1 .item 1."),
        ([VOCAB], f"id {VOCAB} .*vocabulary of {VOCAB}"),
        ([2**70], "outside the vocabulary"),
        ([1, 2.0], "whole numbers"),
        ([1, True], "whole numbers"),
        ([[]], "empty.*no BOS"),
        ("text", "needs a tokenizer"),
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        (HELLO, "use chat"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(llm, prompt, message):
    steps = llm.stats.steps
    with pytest.raises(errors.PromptError, match=message):
        llm.generate(prompt)
    assert llm.stats.steps == steps
    assert llm.generate([1], max_new_tokens=1).token_ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(quant="q3"), "quant must be one of"),
        (dict(kv_dtype="int8"), "kv_dtype"),
        (dict(device="tpu"), "device"),
        (dict(threads=0), "threads"),
        (dict(context=-5), "context"),
        (dict(step_tokens=1.5), "step_tokens"),
        (dict(memory="lots"), "6GiB"),
        (dict(memory=1000), "needs .* but memory= allows 1000 bytes"),
        (dict(contxt=5), "contxt"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(unpad.UnpadError, match=message):
        tiny("llama").llm(**arguments)


def test_learned_positions_limit_the_context():
    with pytest.raises(errors.OptionError, match=r"2000.*1024 positions"):
        tiny("gpt2").llm(context=2000)


def test_the_context_is_lowered_aloud_to_fit_and_an_explicit_one_is_refused(caplog):
    memory = tight_memory(tiny("llama"), 96)
    with tiny("llama").llm(memory=memory) as llm:
        assert (llm.context, llm.plan.total) == (96, memory)
        assert len(llm.generate([1]).token_ids) == 95
    assert "lowered from 1,024 to 96" in caplog.text
    with pytest.raises(errors.MemoryBudgetError, match="context=96 would fit"):
        tiny("llama").llm(memory=memory, context=97)


def test_the_compute_buffer_does_not_grow_with_the_context():
    plans = [tiny("llama").llm(context=context).plan for context in (64, 131072)]
    assert plans[0].compute == plans[1].compute


def test_the_checkpoints_defaults_apply_until_overridden(tmp_path, llm):
    greedy = llm.generate([1, 2], max_new_tokens=30).token_ids
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    defaults = dict(eos_token_id=[greedy[9], greedy[4]], bos_token_id=1, max_new_tokens=12)
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with unpad.LLM(folder, kv_dtype="float32", threads=1) as own:
        result = own.generate([1, 2])
        end = min(map(greedy.index, defaults["eos_token_id"]))
        assert (result.token_ids, result.finish_reason) == (greedy[: end + 1], "stop")
        assert own.generate([1, 2], ignore_eos=True).token_ids == greedy[:12]
        assert own.generate([[]])[0].outputs == own.generate([1]).outputs


def test_streamed_pieces_join_to_the_unstreamed_output(talker):
    options = dict(temperature=2.0, seed=5, max_new_tokens=40, logprobs=2, num_return_sequences=2)
    result = talker.chat(HELLO, **options)
    pieces = list(talker.stream(HELLO, **options))
    for index, output in enumerate(result.outputs):
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.text for piece in own) == output.text
        assert [token for piece in own for token in piece.token_ids] == output.token_ids
        assert [value for piece in own for value in piece.logprobs] == output.logprobs
        assert [piece.finish_reason for piece in own] == [None] * 39 + ["length"]
    assert [piece.usage for piece in pieces[:-1]] == [None] * 79
    assert pieces[-1].usage.completion_tokens == 80


def test_a_stop_string_cuts_the_text_across_tokens(talker):
    options = dict(temperature=1.0, seed=1, max_new_tokens=30)
    whole = talker.generate("Roses are", **options).text
    stop = whole[20:34]
    result = talker.generate("Roses are", stop=stop, **options)
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")
    streamed = talker.stream("Roses are", stop=[stop], **options)
    assert "".join(piece.text for piece in streamed) == result.text


def test_text_far_past_the_context_is_refused_unread(talker):
    with pytest.raises(errors.ContextLengthError, match="characters"):
        talker.generate("word " * 10**7)


def test_the_async_forms_give_the_same_answers(talker):
    async def ask():
        options = dict(max_new_tokens=6)
        both = await asyncio.gather(
            talker.agenerate("Hi", **options), talker.achat([HELLO], **options)
        )
        return both, [piece.text async for piece in talker.astream("Hi", **options)]

    (generated, [answer]), pieces = asyncio.run(ask())
    assert generated.text == "".join(pieces) == talker.generate("Hi", max_new_tokens=6).text
    assert answer.outputs == talker.chat(HELLO, max_new_tokens=6).outputs


def test_generating_imports_no_torch():
    script = (
        f"import sys, unpad; assert 'numpy' not in sys.modules; "
        f"unpad.LLM({str(tiny('llama').folder)!r}, device='cpu').generate([1], max_new_tokens=2); "
        "assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
