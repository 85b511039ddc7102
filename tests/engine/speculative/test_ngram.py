from hypothesis import given, settings
from hypothesis import strategies as st

from unpad.engine.speculative.ngram import NgramProposer


def draft(prompt, output, most=4):
    ngrams = NgramProposer(prompt)
    return [token for token, _ in ngrams.propose(most)] if ngrams.update(output) else []


def test_the_longest_match_wins_and_then_the_latest():
    assert draft([1, 2, 3, 4, 5, 9, 2, 6, 7], [1, 2], 3) == [3, 4, 5]
    assert draft([2, 3, 2, 6, 7], [2], 2) == [6, 7]
    assert draft([1, 2, 3], [4]) == []


def test_a_loop_repeats():
    assert draft([9, 1, 2], [1, 2], 5) == [1, 2, 1, 2, 1]


def test_any_id_can_be_looked_up():
    assert draft([0, 0xD800, 0xDC00, 262_143, 5_000_000], [0], 3) == [0xD800, 0xDC00, 262_143]


def test_after_an_edit_copying_resumes_where_it_was_left():
    ngrams = NgramProposer([1, 2, 3, 4, 5, 50, 7, 8, 9, *range(100, 200), 7, 30])
    for output in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 51], [1, 2, 3, 4, 5, 51, 7]):
        ngrams.update(output)
    assert [token for token, _ in ngrams.propose(2)] == [8, 9]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    prompt=st.lists(st.integers(0, 2), min_size=1, max_size=12),
    steps=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), max_size=4),
)
def test_the_draft_followed_a_longest_match_however_the_tokens_arrive(prompt, steps):
    ngrams, output = NgramProposer(prompt), []
    for step in steps:
        output += step
        text = prompt + output
        matches = [
            (length, text[end])
            for end in range(len(text))
            for length in range(1, end + 1)
            if text[end - length : end] == text[-length:]
        ]
        assert ngrams.update(output) == bool(matches)
        if matches:
            [(token, _)] = ngrams.propose(1)
            assert (max(matches)[0], token) in matches
