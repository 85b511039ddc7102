"""unpad.hf.AutoModelForCausalLM takes and returns what transformers' models do."""

import logging
import threading

import gguf
import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import unpad.hf
from tests.support.checkpoint_files import write_gguf
from tests.support.decoding import END, assert_nothing_leaked, memory_for, speaking
from tests.support.zoo import ZOO, random_ids, tiny
from unpad import errors

PROMPTS = [random_ids(length, vocab=900) for length in (3, 11, 7)]
ENDS = list(range(END, 1000, 7))


def load(name="llama", **arguments):
    return unpad.hf.AutoModelForCausalLM.from_pretrained(
        speaking(name).folder, threads=1, **arguments
    )


@pytest.fixture(scope="module")
def ours():
    model = load()
    yield model
    assert_nothing_leaked(model.llm)


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(speaking("llama").folder)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(speaking("llama").folder, padding_side="left")


def padded(prompts=PROMPTS, side="left", pad=END):
    def stack(rows, value):
        rows = list(map(torch.tensor, rows))
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, padding_side=side)

    masks = [[1] * len(prompt) for prompt in prompts]
    return dict(input_ids=stack(prompts, pad), attention_mask=stack(masks, 0))


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        return torch.testing.assert_close(found, expected)
    fields = {
        name: value for name, value in expected.items() if name not in ("cache", "past_key_values")
    }
    torch.testing.assert_close(dict(found), fields, atol=1e-4, rtol=1e-4)


def favour_even_ids(input_ids, scores):
    scores = scores.clone()
    scores[:, ::2] += input_ids[:, -1:] % 3
    return scores


def stop_at_multiples_of_three(input_ids, scores, **_):
    return input_ids[:, -1] % 3 == 0


def allow_by_row(row, input_ids):
    return list(range(100 * row + int(input_ids[-1]) % 5, 100 * row + 40))


BEAMS = dict(num_beams=3, num_return_sequences=2)
EVERYTHING = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
IN_THE_ENGINE = [
    dict(),
    dict(max_length=15, min_length=14, eos_token_id=ENDS),
    dict(max_new_tokens=9, eos_token_id=ENDS, pad_token_id=0, return_dict_in_generate=True),
    dict(max_new_tokens=9, eos_token_id=None, repetition_penalty=1.5, no_repeat_ngram_size=2),
    dict(BEAMS, max_new_tokens=9, eos_token_id=torch.tensor(ENDS), pad_token_id=0),
    dict(BEAMS, max_new_tokens=9, eos_token_id=ENDS, pad_token_id=5, length_penalty=0.0),
    dict(generation_config=GenerationConfig(num_beams=2, max_new_tokens=4, early_stopping=True)),
    dict(max_new_tokens=4, do_sample=True, top_k=1, num_return_sequences=2, use_cache=False),
]
STEP_BY_STEP = [
    dict(EVERYTHING, eos_token_id=ENDS),
    dict(EVERYTHING, **BEAMS, eos_token_id=ENDS, length_penalty=0.5),
    dict(BEAMS, return_dict_in_generate=True),
    dict(EVERYTHING, do_sample=True, temperature=0.7, num_return_sequences=2),
    dict(BEAMS, do_sample=True, typical_p=0.8, top_k=None),
    dict(logits_processor=LogitsProcessorList([favour_even_ids]), repetition_penalty=1.2),
    dict(BEAMS, logits_processor=LogitsProcessorList([favour_even_ids])),
    dict(stopping_criteria=StoppingCriteriaList([stop_at_multiples_of_three])),
    dict(BEAMS, stopping_criteria=StoppingCriteriaList([stop_at_multiples_of_three])),
    dict(EVERYTHING, **BEAMS, prefix_allowed_tokens_fn=allow_by_row),
    dict(suppress_tokens=list(range(500)), bad_words_ids=[[600]], forced_eos_token_id=999),
]


@pytest.mark.parametrize("options", IN_THE_ENGINE)
def test_common_options_match_transformers_without_a_callback(ours, theirs, options, monkeypatch):
    monkeypatch.delattr("unpad.hf.generation.ExternalLoop")
    assert_same(ours.generate(**padded(), **options), theirs.generate(**padded(), **options))


@pytest.mark.parametrize("options", STEP_BY_STEP)
def test_callbacks_and_scores_match_transformers(ours, theirs, options):
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        results.append(model.generate(**padded(), max_new_tokens=6, **options))
    assert_same(*results)
    assert_nothing_leaked(ours.llm)


@pytest.mark.parametrize("name", ["gpt2", "mamba"])
@pytest.mark.parametrize("outputs", [dict(), EVERYTHING])
def test_other_architectures_match_transformers(name, outputs):
    options = dict(padded(PROMPTS[1:2]), **BEAMS, **outputs, max_new_tokens=5, use_cache=False)
    assert_same(load(name).generate(**options), speaking(name).model.generate(**options))


@pytest.mark.parametrize("options", [dict(), BEAMS])
def test_transition_scores_match_transformers(ours, theirs, options):
    scores = []
    for model in (ours, theirs):
        out = model.generate(
            **padded(), max_new_tokens=5, eos_token_id=ENDS, **EVERYTHING, **options
        )
        scores.append(
            model.compute_transition_scores(
                out.sequences, out.scores, out.get("beam_indices"), normalize_logits=True
            )
        )
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("path", [dict(), dict(max_time=1e6)])
def test_padding_is_found_from_the_mask_alone(ours, side, path):
    prompts, options = [[END, 5, END], [END, END, 7, 8, 9, END]], dict(path, max_new_tokens=5)
    batch = padded(prompts, side)
    result = ours.generate(**batch, repetition_penalty=1.3, pad_token_id=END, **options)
    assert result[:, :6].equal(batch["input_ids"])
    for row, prompt in zip(result, prompts, strict=True):
        alone = ours.llm.generate(prompt, max_new_tokens=5, repetition_penalty=1.3).token_ids
        assert row[6:].tolist() == alone
        unmasked = ours.generate(torch.tensor([prompt]), repetition_penalty=1.3, **options)
        assert unmasked[0].tolist() == prompt + alone


def test_the_callback_path_computes_each_token_once():
    model = load(prefix_cache=False)
    model.generate(**padded(), num_beams=4, max_new_tokens=5, eos_token_id=None, **EVERYTHING)
    assert model.llm.stats.tokens_computed == sum(map(len, PROMPTS)) + 3 * 4 * 4


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_a_batch_too_large_for_memory_is_preempted_and_finishes(name):
    options = dict(padded(PROMPTS * 2), **BEAMS, **EVERYTHING, max_new_tokens=5)
    tight = load(name, context=32, memory=memory_for(speaking(name), 32, 11, 5, 3))
    torch.testing.assert_close(
        dict(tight.generate(**options)), dict(load(name).generate(**options)), atol=0, rtol=0
    )
    assert tight.llm.stats.preemptions > 0
    assert_nothing_leaked(tight.llm)


def test_a_callback_runs_on_the_calling_thread_and_may_call_the_model_or_raise(ours):
    def processor(input_ids, scores):
        assert threading.current_thread() is threading.main_thread()
        assert ours(input_ids[2:3]).logits[0, -1].log_softmax(-1).allclose(scores[2], atol=1e-5)
        if input_ids.shape[1] == 13:
            raise ValueError("mine")
        return scores

    with pytest.raises(ValueError, match="mine") as caught:
        ours.generate(**padded(PROMPTS[:2]), num_beams=2, logits_processor=[processor])
    assert not isinstance(caught.value, errors.UnpadError)
    assert_nothing_leaked(ours.llm)


def test_sampling_follows_torchs_seed_and_equal_rows_differ(ours):
    def sample(seed):
        torch.manual_seed(seed)
        return ours.generate(torch.tensor([PROMPTS[0]] * 2), do_sample=True).tolist()

    assert sample(0) == sample(0) != sample(1)
    assert sample(0)[0] != sample(0)[1]


def test_sampling_keeps_to_transformers_default_top_k(ours):
    ids = torch.tensor([PROMPTS[0]])
    drawn = ours.generate(ids, do_sample=True, num_return_sequences=200, max_new_tokens=1)[:, -1]
    assert set(drawn.tolist()) <= set(ours(ids).logits[0, -1].topk(50).indices.tolist())


@pytest.mark.parametrize("rows", [1, 3])
def test_streamers_get_the_same_calls(ours, theirs, rows):
    class Recorder(list):
        def put(self, ids):
            self.append(ids.tolist())

        def end(self):
            self.append("end")

    calls = [Recorder(), Recorder()]
    for model, recorder in zip((ours, theirs), calls, strict=True):
        model.generate(**padded(PROMPTS[:rows]), max_new_tokens=5, streamer=recorder)
    assert calls[0] == calls[1]
    assert len(calls[0]) == 7


def test_an_iterator_streamer_works_from_a_thread(ours, tokenizer):
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    inputs = dict(tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)
    threading.Thread(target=ours.generate, kwargs=dict(inputs, streamer=streamer)).start()
    assert "".join(streamer) == tokenizer.decode(ours.generate(**inputs)[0, -8:])


@pytest.mark.parametrize("options", [dict(), BEAMS, dict(batch_size=2), dict(stop_strings=["e"])])
def test_the_pipeline_gives_the_same_text(ours, theirs, tokenizer, options, caplog):
    texts, chat, found = ["Hello there", "The"], [{"role": "user", "content": "Hi"}], []
    options = dict(options, do_sample=False, max_new_tokens=5)
    if "stop_strings" in options:
        options["tokenizer"] = tokenizer
    logging.getLogger("transformers").addHandler(caplog.handler)
    for model in (ours, theirs):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        found.append([pipeline(texts, **options), pipeline(chat, **options), repr(pipeline)])
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert found[0] == found[1]
    assert "not supported" not in caplog.text


@pytest.mark.parametrize("side", ["left", "right"])
def test_forward_gives_logits_and_a_loss(ours, theirs, side):
    batch = padded(side=side)
    real = batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)
    batch["position_ids"] = (real.cumsum(1) - 1).clamp(0)
    found, expected = ours.eval()(**batch, labels=labels), theirs(**batch, labels=labels)
    torch.testing.assert_close(found.logits[real], expected.logits[real], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.loss, expected.loss)
    assert not found.logits[~real].any()
    assert ours(**batch, logits_to_keep=2, return_dict=False)[0].equal(found.logits[:, -2:])
    assert ours.device == theirs.device


def test_the_models_generation_config_gives_the_defaults(theirs):
    model = load()
    assert model.generation_config.eos_token_id == END
    model.generation_config.update(num_beams=2, max_new_tokens=3, bos_token_id=1)
    model.generation_config.cache_implementation = "hybrid"
    assert_same(model.generate(), theirs.generate(num_beams=2, max_new_tokens=3, bos_token_id=1))


@pytest.mark.parametrize("path", [dict(), dict(max_time=1e6)])
def test_generation_ends_with_the_context(path):
    model = load(context=16)
    assert model.generate(**padded(), max_new_tokens=99, **path).shape == (3, 16)
    with pytest.raises(errors.ContextLengthError, match=r"prompt 1.* 16 tokens"):
        model.generate(**padded([[1], [1] * 16]), **path)


@pytest.mark.parametrize(
    "option",
    [
        dict(num_beam_groups=2),
        dict(penalty_alpha=0.6),
        dict(assistant_model=object()),
        dict(prompt_lookup_num_tokens=3),
        dict(guidance_scale=1.5),
        dict(output_attentions=True),
        dict(inputs_embeds=torch.zeros(1, 1, 96)),
        dict(past_key_values=transformers.DynamicCache()),
        dict(cache_implementation="quantized"),
        dict(max_tokens=3),
    ],
    ids=lambda option: next(iter(option)),
)
def test_unsupported_options_are_refused_by_name(ours, option):
    for call in (ours.generate, ours.forward):
        with pytest.raises(errors.UnsupportedError, match=next(iter(option))):
            call(**padded(), **option)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(input_ids="Hello"), "must be a tensor"),
        (dict(input_ids=torch.tensor([1, 2])), r"\[rows, tokens\]"),
        (dict(input_ids=torch.ones(1, 2)), "integers"),
        (dict(input_ids=torch.tensor([[1, 1000]])), "outside the vocabulary"),
        (dict(padded(), attention_mask=torch.ones(3, 2)), "shaped as input_ids"),
        (dict(padded(), attention_mask=torch.zeros(3, 11)), "hides all of row 0"),
        (dict(), "no bos_token_id"),
        (dict(padded(), max_length=5), "max_length is 5"),
        (dict(padded(), max_new_tokens=0), "at least 1"),
        (dict(padded(), num_beams=2, num_return_sequences=3), "num_beams is 2"),
        (dict(padded(), num_beams=2, streamer=object()), "streamer"),
        (dict(padded(), stop_strings=["a"]), "tokenizer"),
        (dict(padded(), bad_words_ids=[1]), "bad_words_ids"),
        (dict(padded(), generation_config={}), "GenerationConfig"),
        (dict(padded(), generation_config=GenerationConfig(token_healing=True)), "token_healing"),
    ],
)
def test_bad_input_is_named(ours, arguments, message):
    with pytest.raises(errors.UnpadError, match=message):
        ours.generate(**arguments)


def test_loading_takes_transformers_arguments_and_names_the_rest():
    model = load(dtype=torch.float32, device_map="cpu", low_cpu_mem_usage=True, quant="q8_0")
    assert isinstance(model, unpad.hf.AutoModelForCausalLM)
    assert model.config.model_type == "llama"
    with pytest.raises(errors.OptionError, match="load_in_8bit"):
        load(load_in_8bit=True)
    with pytest.raises(errors.UnsupportedError, match="cannot train"):
        model.train()


def test_a_gguf_file_loads_with_a_config_and_its_defaults(theirs, tmp_path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)

    def fill(writer):
        writer.add_block_count(2)
        writer.add_context_length(64)
        writer.add_embedding_length(96)
        writer.add_feed_forward_length(168)
        writer.add_head_count(6)
        writer.add_head_count_kv(2)
        writer.add_layer_norm_rms_eps(theirs.config.rms_norm_eps)
        writer.add_eos_token_id(END)
        for name, weight in theirs.state_dict().items():
            if "q_proj" in name or "k_proj" in name:  # GGUF interleaves each head's halves
                weight = weight.view(-1, 2, 8, 96).transpose(1, 2).reshape(-1, 96)
            writer.add_tensor(names.get_name(name, (".weight",)), weight.numpy())

    path = write_gguf(tmp_path / "model.gguf", fill)
    model = unpad.hf.AutoModelForCausalLM.from_pretrained(path, threads=1)
    assert (model.config.hidden_size, model.generation_config.eos_token_id) == (96, [END])
    options = dict(padded(), **BEAMS, max_new_tokens=5)
    assert_same(model.generate(**options), theirs.generate(**options))


@pytest.mark.parametrize("name", ZOO)
def test_every_family_loads_and_has_the_logits_of_transformers(name):
    model, ids = unpad.hf.AutoModelForCausalLM.from_pretrained(tiny(name).folder), random_ids(9)
    with model.llm:
        found = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(found, torch.tensor(tiny(name).logits(ids)), rtol=0, atol=2e-4)
