"""Output limited to a list of choices, and labels scored exactly."""

import random

import numpy as np
import pytest

from tests.support.decoding import (
    END,
    TEXT_VOCAB,
    assert_nothing_leaked,
    assert_same_outputs,
    memory_for,
    reference,
    speaking,
)
from tests.support.zoo import random_ids, tiny
from unpad.decoding.choice_trie import ChoiceTrie
from unpad.errors import ContextLengthError, MemoryBudgetError, OptionError, PromptError
from unpad.frontend.tasks import Generate

WORDS = ["the", "a", "of", "water", "time", "work", "żółw", "🐢", "in", "to"]


def phrases(count, seed=0):
    """Many begin others."""
    rng = random.Random(seed)
    return list({" ".join(rng.choices(WORDS, k=rng.randint(1, 4))): 0 for _ in range(count)})


def next_tokens(spellings, written):
    return sorted({ids[len(written)] for ids in spellings if ids[:-1][: len(written)] == written})


@pytest.fixture(scope="module", params=["llama", "mamba"])
def model(request):
    return speaking(request.param)


@pytest.fixture(scope="module")
def llm(model):
    with model.llm() as llm:
        yield llm
        assert_nothing_leaked(llm)


@pytest.mark.parametrize("ends", [(END,), (999, 0)])
def test_the_trie_allows_just_what_the_spellings_do(llm, ends):
    choices = phrases(200)
    spellings = [[*ids, end] for ids in llm.tokenizer.encode_plain(choices) for end in ends]
    open_nodes, reached = [(ChoiceTrie(choices, llm.tokenizer, ends, TEXT_VOCAB).root, [])], []
    while open_nodes:
        node, written = open_nodes.pop()
        if node.complete:
            assert node.text == llm.tokenizer.decode(written[:-1])
            reached.append(written)
        else:
            allowed = node.allowed().tolist()
            assert allowed == next_tokens(spellings, written)
            open_nodes += [(node.after(token), [*written, token]) for token in allowed]
    assert sorted(reached) == sorted(spellings)


@pytest.mark.parametrize(("beams", "length_penalty"), [(1, 1.0), (2, 0.0), (4, 1.0), (4, 2.0)])
def test_choices_match_prefix_allowed_tokens_fn(model, llm, beams, length_penalty):
    choices, prompts = phrases(300), [random_ids(3), random_ids(9)]
    spellings = [[*ids, END] for ids in llm.tokenizer.encode_plain(choices)]
    options = dict(num_beams=beams, num_return_sequences=beams, eos_token_id=[END])
    options.update(max_new_tokens=max(map(len, spellings)), length_penalty=length_penalty)
    for prompt, result in zip(
        prompts, llm.generate(prompts, choices=choices, **options), strict=True
    ):

        def allowed(_, ids, prompt=prompt):
            return next_tokens(spellings, ids[len(prompt) :].tolist()) or [END]

        expected = reference(model.model, prompt, prefix_allowed_tokens_fn=allowed, **options)
        assert_same_outputs(result, expected)
        assert {output.text for output in result.outputs} <= set(choices)


@pytest.mark.parametrize("ends", [[END], [END, 0, 1]])
def test_beams_wider_than_the_catalogue_rank_each_choice_once(llm, ends):
    choices, prompt = phrases(20), random_ids(5)
    result = llm.generate(
        prompt, choices=choices * 2, num_beams=32, num_return_sequences=32, eos_token_id=ends
    )
    exact = {
        text: max(llm.score([*prompt, *ids, end])[4:].mean() for end in ends)
        for text, ids in zip(choices, llm.tokenizer.encode_plain(choices), strict=True)
    }
    assert [output.text for output in result.outputs] == sorted(exact, key=exact.get, reverse=True)
    for output in result.outputs:
        assert output.score == pytest.approx(exact[output.text], abs=1e-5)


def test_samples_and_streams_keep_to_the_catalogue(llm):
    choices = phrases(30)
    result = llm.generate("Hi", choices=choices, temperature=2.0, num_return_sequences=40, seed=0)
    texts = {output.text for output in result.outputs}
    assert len(texts) > 5
    assert texts <= set(choices)
    assert "".join(piece.text for piece in llm.stream("Hi", choices=["żółw 🐢"])) == "żółw 🐢"


def test_without_an_eos_token_a_choice_ends_with_its_spelling(llm):
    result = llm.generate("Hi", choices=["the water", "the time"], eos_token_id=[], num_beams=2)
    assert result.token_ids == llm.tokenizer.encode(result.text)
    assert result.finish_reason == "stop"
    with pytest.raises(OptionError, match="'the' begins 'the time'"):
        llm.generate("Hi", choices=["the time", "a", "the"], eos_token_id=[])


def test_a_catalogue_is_built_once(llm):
    options = dict(choices=phrases(50, seed=9))
    assert (
        Generate.of(llm._client, options).constraint
        is Generate.of(llm._client, dict(options)).constraint
    )


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([], "empty"),
        (["a", ""], "not empty"),
        ("abc", "list of strings"),
        (["a", 1], "strings"),
        (["a", "b<|im_end|>"], "cannot generate 'b<"),
        (["a", "\ud800"], "surrogate"),
    ],
)
def test_bad_catalogues_are_refused(llm, choices, message):
    with pytest.raises((OptionError, PromptError), match=message):
        llm.generate("Hi", choices=choices)


def test_classify_equals_scoring_each_label_and_its_end(llm):
    labels, prompts = phrases(25), [random_ids(40), random_ids(2)]
    spellings = [[*ids, END] for ids in llm.tokenizer.encode_plain(labels)]
    assert_nothing_leaked(llm)
    before = llm.stats.tokens_computed
    results = llm.classify(prompts, labels)
    nodes = {tuple(ids[:length]) for ids in spellings for length in range(1, len(ids))}
    assert llm.stats.tokens_computed - before == 42 + 2 * len(nodes)
    for prompt, result in zip(prompts, results, strict=True):
        scores = llm.score([prompt + ids for ids in spellings])
        sums = np.array([score[len(prompt) - 1 :].sum(dtype=np.float64) for score in scores])
        expected = np.exp(sums - np.logaddexp.reduce(sums))
        assert list(result.probabilities) == labels
        np.testing.assert_allclose(list(result.probabilities.values()), expected, rtol=1e-5)
        assert result.label == labels[expected.argmax()]
        assert result.confidence == result.probabilities[result.label]


def test_classify_takes_conversations_and_survives_tight_memory(model, llm):
    labels = ["the", "the time", "żółw", "a"]
    chats = [[{"role": "user", "content": word}] for word in WORDS]
    expected = llm.classify([llm.tokenizer.encode_chat(chat) for chat in chats], labels)
    memory = memory_for(model, 128, 100, 20, 4, step_tokens=3)
    with model.llm(context=128, memory=memory, step_tokens=3) as tight:
        results = tight.classify(chats, labels)
        assert [r.probabilities for r in results] == [r.probabilities for r in expected]
        with pytest.raises(MemoryBudgetError, match="would fit"):
            tight.classify("Hi", phrases(300))
        with pytest.raises(ContextLengthError, match="longest label"):
            tight.classify(random_ids(127), labels)
        assert_nothing_leaked(tight)


def test_bad_labels_are_refused(llm):
    with pytest.raises(OptionError, match="not 0"):
        llm.classify("Hi", [])
    with pytest.raises(OptionError, match="'a' is listed twice"):
        llm.classify("Hi", ["a", "b", "a"])
    with tiny("llama").llm() as mute, pytest.raises(PromptError, match="needs a tokenizer"):
        mute.classify([1], ["a"])
