import random

import pytest

from unpad.errors import OptionError
from unpad.text import Detokenizer


def continuation(tokenizer, prompt, text):
    prompt_ids, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + text)
    assert whole[: len(prompt_ids)] == prompt_ids
    return prompt_ids, whole[len(prompt_ids) :]


def run(tokenizer, prompt_ids, ids, stop=()):
    detokenizer = Detokenizer(tokenizer, prompt_ids, stop)
    chunks = [*map(detokenizer.push, ids), detokenizer.finish()]
    assert "".join(chunks) == detokenizer.text
    return detokenizer, chunks


def test_characters_come_whole_wherever_the_output_is_cut(tokenizer):
    prompt_ids, ids = continuation(tokenizer, "a:", "żółw 🐢 龘")
    for cut in range(len(ids) + 1):
        detokenizer, chunks = run(tokenizer, prompt_ids, ids[:cut])
        assert "a:" + detokenizer.text == tokenizer.decode(prompt_ids + ids[:cut], True)
        assert "\ufffd" not in "".join(chunks[:-1])
    assert detokenizer.text == "żółw 🐢 龘"


@pytest.mark.parametrize(
    ("prompt", "text"), [("Roses are", " red"), ("if x:\n", "    "), ("", "a")]
)
def test_spaces_between_prompt_and_output_are_kept(tokenizer, prompt, text):
    prompt_ids = tokenizer.encode(prompt)
    ids = tokenizer.encode(f"x{text}" if prompt else text, add_special_tokens=False)
    ids = ids[len(tokenizer.encode("x", add_special_tokens=False)) :] if prompt else ids
    assert run(tokenizer, prompt_ids, ids)[0].text == text


def test_prompt_and_text_equal_all_ids_decoded_together(tokenizer):
    rng = random.Random(0)
    for _ in range(1000):
        prompt_ids = tokenizer.encode(rng.choice(["", " ", "Roses are", "🐢"]))
        ids = [rng.randrange(rng.choice([5, 300, 900])) for _ in range(rng.randrange(10))]
        text = tokenizer.decode(prompt_ids, True) + run(tokenizer, prompt_ids, ids)[0].text
        assert text == tokenizer.decode(prompt_ids + ids, True)


def test_a_character_that_the_prompt_began_is_finished(spm_gguf):
    ids = spm_gguf.encode("🐢!")
    assert run(spm_gguf, ids[:-2], ids[-2:])[0].text == "🐢!"
    assert run(spm_gguf, ids[:-2], ids[-1:])[0].text == "!"
    assert run(spm_gguf, ids[:-2], [])[0].text == ""


@pytest.mark.parametrize(
    ("output", "stop", "text", "stopped"),
    [
        ("one two three", ["wo thr"], "one t", True),
        ("one two three", ["three", "o three"], "one tw", True),
        ("abc EN", ["END"], "abc EN", False),
        ("aaab", ["aab"], "a", True),
        ("żółw 🐢 龘", ["🐢"], "żółw ", True),
        ("abc", [":a"], "abc", False),  # the prompt is no part of a stop string
    ],
)
def test_text_ends_before_the_earliest_stop(tokenizer, output, stop, text, stopped):
    detokenizer, _ = run(tokenizer, *continuation(tokenizer, "say:", output), stop)
    assert (detokenizer.text, detokenizer.stopped) == (text, stopped)


def test_no_more_is_held_back_than_could_begin_a_stop(smol):
    rng = random.Random(0)
    words = {word: smol.encode(word)[0] for word in ["a", "b", "ab", "ba", "aa", " ", " a"]}
    for _ in range(2000):
        stops = ["".join(rng.choices("ab ", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        detokenizer, whole = Detokenizer(smol, [1], stops), ""
        for word in rng.choices(list(words), k=10):
            detokenizer.push(words[word])
            whole += word
            found = [whole.index(stop) for stop in stops if stop in whole]
            open_ = [i for i in range(len(whole) + 1) for s in stops if s.startswith(whole[i:])]
            assert (detokenizer.text, detokenizer.stopped) == (
                whole[: min(found or open_)],
                bool(found),
            )
            if found:
                assert detokenizer.push(words["a"]) == detokenizer.finish() == ""
                break


@pytest.mark.parametrize(
    ("output", "stop", "text", "stopped"),
    [
        ("a<|im_start|>b", [], "ab", False),
        ("a<|im_start|>b", ["<|im_start|>"], "a", True),
        ("a<|im_start|>b", ["start", "<|"], "ab", False),
        ("a\n<|im_start|>user b", ["\n<|im_start|>user"], "a", True),
        ("a\n<|im_start|>tool b", ["\n<|im_start|>user"], "a\ntool b", False),
        ("a\n<|im_start|>", ["\n<|im_start|>user"], "a\n", False),
        ("xa<|im_start|>b", ["ab", "<|im_start|>c"], "x", True),
        ("a<|im_end|><|im_end|><|im_start|>b", ["<|im_end|><|im_start|>"], "a", True),
    ],
)
def test_special_tokens_are_silent_but_can_be_stops(smol, output, stop, text, stopped):
    detokenizer, _ = run(smol, [1], smol.encode(output), stop)
    assert (detokenizer.text, detokenizer.stopped) == (text, stopped)


def test_ids_that_the_tokenizer_lacks_give_no_text(tokenizer):
    prompt_ids, ids = continuation(tokenizer, "a:", "🐢")
    beyond = tokenizer.vocab_size + 5
    assert run(tokenizer, [*prompt_ids, beyond], [ids[0], beyond, *ids[1:]])[0].text == "🐢"


def test_forks_are_independent(smol):
    detokenizer = Detokenizer(smol, [1], ["END"])
    first, *rest = smol.encode("🐢")
    for token_id in [*smol.encode("abc EN"), first]:
        detokenizer.push(token_id)
    forked = detokenizer.fork()
    for token_id in [*rest, *smol.encode("END")]:
        forked.push(token_id)
    assert (detokenizer.text, detokenizer.stopped) == ("abc ", False)
    assert (forked.text, forked.stopped) == ("abc EN🐢", True)
    assert detokenizer.finish() == "EN\ufffd"


def test_a_very_long_output_is_kept_and_freed(smol):
    detokenizer, _ = run(smol, [1], smol.encode("a") * 200_000, ["aab"])
    assert detokenizer.text == "a" * 200_000


@pytest.mark.parametrize("stop", [[""], [None], [7]])
def test_a_stop_must_be_text(smol, stop):
    with pytest.raises(OptionError, match="non-empty strings"):
        Detokenizer(smol, [1], stop)
